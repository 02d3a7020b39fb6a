"""The error that the sizing commands show without a traceback."""


class SizingError(Exception):
    """Bad input, or a test that cannot go on. The message names the cause."""
