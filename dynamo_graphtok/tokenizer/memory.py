"""Take memory that processes can share from the system, and give freed memory back."""

import ctypes
import gc
import os

_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """Return the descriptor of a new file in memory. Conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def trim_heap() -> None:
    """glibc keeps what has been freed, about 200 MB after a tokenizer's loading, until it is asked for it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_memory() -> None:
    """Collect cycles of references, which a closed `Tokenizer` is part of, and then trim the heap."""
    gc.collect()
    trim_heap()
