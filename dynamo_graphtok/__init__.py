"""An exact tokenizer for LLM serving: one CUDA graph per request, and repair of appended turns."""

from .errors import DeviceError, InputError, TokenizerFileError
from .tokenizer import Tokenizer

__all__ = ["DeviceError", "InputError", "Tokenizer", "TokenizerFileError"]
