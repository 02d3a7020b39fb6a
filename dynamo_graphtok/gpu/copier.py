"""Copies a large text into pinned memory on several cores.

One core moves about 9 GB/s, which makes the copy the longest step of a large encode.
"""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable

import numpy as np

from .pinned import Pinned

_PART_BYTES = 900_000  # a smaller part is copied sooner than a thread wakes
_MOST_PARTS = min(4, len(os.sched_getaffinity(0)))


def _serve(tasks: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        tasks.get()()


@functools.cache
def _tasks() -> queue.SimpleQueue[Callable[[], None]]:
    """Bare threads: an executor's bookkeeping costs 0.1 ms here."""
    tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    for _ in range(_MOST_PARTS - 1):
        threading.Thread(target=_serve, args=(tasks,), name="graphtok-copy", daemon=True).start()
    return tasks


def copy(data: bytes | memoryview, target: Pinned) -> None:
    size = len(data)
    helpers = min(size // _PART_BYTES, _MOST_PARTS) - 1
    if helpers < 1:
        target.bytes[:size] = data
        return
    source = np.frombuffer(data, np.uint8)
    address = source.ctypes.data
    done: queue.SimpleQueue[object] = queue.SimpleQueue()

    def move(start: int, length: int) -> None:
        ctypes.memmove(target.host_address + start, address + start, length)  # releases the GIL
        done.put(source)  # naming it keeps the text alive, should the caller be interrupted

    share = (size - _PART_BYTES) // (helpers + 1)  # this thread has a head start, so it takes more
    for helper in range(helpers):
        _tasks().put(functools.partial(move, helper * share, share))
    move(helpers * share, size - helpers * share)
    for _ in range(helpers + 1):
        done.get()
