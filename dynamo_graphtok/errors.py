"""The errors that callers may catch, and the two that route work to the CPU engine."""


class InputError(ValueError):
    """The text cannot be encoded: invalid UTF-8, a lone surrogate, or over the size limit."""


class TokenizerFileError(ValueError):
    """The tokenizer's files are missing or broken."""


class DeviceError(RuntimeError):
    """The GPU was asked for and cannot be used, or it failed."""


class Uncovered(Exception):
    """The tokenizer's pipeline is not one that this project reproduces. The message says which part."""


class Declined(Exception):
    """The GPU engine leaves this text to the CPU engine. The message is a short reason, fit for a label."""
