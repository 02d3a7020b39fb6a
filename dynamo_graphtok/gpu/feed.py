"""Copies a text into pinned memory while the graph is already reading it; see kernels/arrival.cuh."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

PARTS = 8  # one flag each, in `Mailbox.parts`
# A flag must not overtake the bytes before it, and Python has no fence: x86 keeps stores in order.
STORES_IN_ORDER = platform.machine() == "x86_64"
_ALIGNMENT = 4096  # no less than a tile with its margins, which then lies in at most two parts
_HELPERS = min(3, len(os.sched_getaffinity(0)) - 1)  # one core moves only about 8 GB/s
_helpers = ThreadPoolExecutor(max(_HELPERS, 1), "graphtok-copy")


def part_bytes(size: int) -> int:
    return -(-size // (PARTS * _ALIGNMENT)) * _ALIGNMENT


def copy_in_parts(data: memoryview, target: memoryview, flags: memoryview) -> None:
    """On this thread, keeping the GIL. `target` is as long as `data`."""
    step = part_bytes(len(data))
    for part in range(PARTS):
        span = slice(part * step, (part + 1) * step)
        target[span] = data[span]
        flags[part] = 1


def copy_with_helpers(data: memoryview, target: memoryview, flags: memoryview) -> None:
    """The same, but idle threads take whichever parts they wake in time for."""
    step = part_bytes(len(data))
    source, destination = np.frombuffer(data, np.uint8), np.frombuffer(target, np.uint8)

    def copy(parts: Iterator[int]) -> None:
        for part in parts:
            span = slice(part * step, (part + 1) * step)
            destination[span] = source[span]  # numpy releases the GIL
            flags[part] = 1

    parts = iter(range(PARTS))
    helpers: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # the main thread has ended, and executors take no more work
        helpers += (_helpers.submit(copy, parts) for _ in range(_HELPERS))
    try:
        copy(parts)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
