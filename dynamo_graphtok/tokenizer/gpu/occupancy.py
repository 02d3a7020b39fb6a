"""Tell whether another process is using a GPU, without taking any of its memory.

An engine fills its GPU, and can run out of memory if a tokenizer has taken some. A container does not see
other containers' processes, so the memory in use is the only reliable sign of them.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from dynamo_graphtok.errors import DeviceError, GpuInUse

from . import driver

_IDLE_BYTES = 128 << 20  # more than the driver keeps for itself, and less than any CUDA context
_ENGINE_BYTES = 2 << 30  # more than a desktop or another tokenizer holds, and less than any engine
_CONTEXT_BYTES = 1 << 30  # at the most
_QUIET_SECONDS = 600  # longer than Kubernetes waits before it starts a failed engine again


@functools.cache
def _handle(ordinal: int) -> Any:
    """NVML numbers GPUs differently from CUDA, and knows a MIG slice only by its UUID."""
    identity = driver.identity(ordinal)
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{identity}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{identity}")


def used_bytes(ordinal: int) -> int:
    """Return the memory that all processes hold on a GPU. Raises `DeviceError` if it is not usable."""
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(_handle(ordinal), pynvml.nvmlMemory_v2).used)
    except pynvml.NVMLError as error:
        raise DeviceError(f"cannot tell whether GPU {ordinal} is in use: {error}") from error


def require_idle(ordinal: int, allowed: int = _IDLE_BYTES) -> None:
    """Raise `GpuInUse` if processes hold more than `allowed` bytes of a GPU."""
    if (used := used_bytes(ordinal)) > allowed:
        raise GpuInUse(f"other processes hold {used >> 20} MiB of GPU {ordinal}; ask for cuda to share it")


def require_no_engine(ordinal: int) -> None:
    """Raise `GpuInUse` if an engine seems to be on a GPU that this process is not yet using."""
    if not driver.has_context(ordinal):
        require_idle(ordinal, _ENGINE_BYTES)


class Tenancy:
    """Lets a process hold a GPU only while no other does, which includes an engine that is just starting."""

    def __init__(self, used: Callable[[], int]) -> None:
        """`used` returns the bytes that all processes hold on the GPU."""
        self._used, self._lock = used, threading.Lock()
        self._own: int | None = None  # the most that this process may be holding; None until it holds any
        self._is_taking = False
        self._last_seen = -math.inf  # another process

    @contextlib.contextmanager
    def taking(self, most_bytes: int) -> Iterator[None]:
        """Allow the block to take memory. Raises `GpuInUse` if another process was there a short time ago."""
        self.is_intruded()
        with self._lock:
            if time.monotonic() - self._last_seen < _QUIET_SECONDS:
                raise GpuInUse("another process is using the GPU, or was in the last ten minutes")
            self._own = (_CONTEXT_BYTES if self._own is None else self._own) + most_bytes
            self._is_taking = True
        try:
            yield
        finally:
            with self._lock:
                self._is_taking = False
            self.is_intruded()

    def is_intruded(self) -> bool:
        """Look at the GPU, and return whether this process holds memory beside another."""
        with self._lock:
            used = self._used()
            if self._own is not None and not self._is_taking:
                self._own = min(self._own, used)
            if used <= (self._own or 0) + _IDLE_BYTES:
                return False
            self._last_seen = time.monotonic()
            return self._own is not None
