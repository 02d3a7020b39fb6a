"""The errors that callers may catch, and the two that route work to the CPU engine."""


class InputError(ValueError):
    """The input cannot be used: invalid UTF-8 or JSON, a lone surrogate, or text over the size limit."""


class UnsupportedChat(InputError):
    """`ChatTokenizer` cannot reproduce transformers' prompt for this template, option or conversation."""


class TokenizerFileError(ValueError):
    """The tokenizer's files are missing or broken."""


class DeviceError(RuntimeError):
    """The GPU was asked for and cannot be used, or it failed."""


class GpuInUse(DeviceError):
    """The device is "auto", and another process is using the GPU."""


class Uncovered(Exception):
    """The tokenizer's pipeline is not one that this project reproduces. The message says which part."""


class Declined(Exception):
    """The GPU engine cannot encode this text, so the CPU engine must. The message is a metric's label."""
