"""Run a request's long steps in a thread, so that other requests and probes do not wait for them.

A step starts on the event loop, where nearly all end within a millisecond. It is given up, and started again
in a thread, when it is about to parse much JSON or when its template has run for a while. The request's later
steps then go straight to a thread.

Python takes turns between threads, but not inside one call of a library, such as a parse. Those stay short
because a body may hold only so many values.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering.patience import PATIENCE, UNLIMITED, Interrupted, Patience

_Result = TypeVar("_Result")

MOST_VALUES = 2_000_000  # a prompt may be a list of ids
MOST_OBJECTS = 500_000  # strings, arrays and objects, which cost ten times as much as numbers
MOST_TEMPLATE_SECONDS = 30  # of CPU time

_SLICE_SECONDS = 0.02
_QUICK_BYTES, _QUICK_COMMAS = 1 << 20, 10_000  # either takes about a slice at worst
_BLOCK = 1 << 20
# The loop gives up the interpreter at every system call, and waits this long to get it back from a thread.
_SWITCH_SECONDS, _USUAL_SWITCH_SECONDS = 0.0002, sys.getswitchinterval()

_threads = ThreadPoolExecutor(64, "graphtok-aside")
_running = threading.Semaphore(2)  # more would only take turns from the loop, and one may be held for long
_under_way: set[Patience] = set()
_is_long = ContextVar("is_long", default=False)  # of the request whose task this is


class _InThread(Patience):
    """Lets waiting steps take turns, and ends a template that takes too long or whose client has left."""

    is_wanted = True

    def run(self, step: Callable[[], _Result]) -> _Result:
        PATIENCE.set(self)
        with _running:
            self._start, self.until = time.thread_time(), time.monotonic() + _SLICE_SECONDS
            if not self.is_wanted:
                raise Interrupted
            return step()

    def expire(self) -> None:
        if not self.is_wanted:
            raise Interrupted
        if time.thread_time() - self._start > MOST_TEMPLATE_SECONDS:
            raise Refusal(
                400, f"The model's chat template takes over {MOST_TEMPLATE_SECONDS} s on this request."
            )
        _running.release()
        time.sleep(_SWITCH_SECONDS)
        _running.acquire()
        self.until = time.monotonic() + _SLICE_SECONDS


async def patiently(step: Callable[[], _Result]) -> _Result:
    """Run a step that is safe to start twice, and that changes nothing which other requests use."""
    if not _is_long.get():
        outside = PATIENCE.set(Patience(time.monotonic() + _SLICE_SECONDS))
        try:
            return step()
        except Interrupted:
            _is_long.set(True)
        finally:
            PATIENCE.reset(outside)
    _under_way.add(patience := _InThread())
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads, patience.run, step)
    finally:
        patience.is_wanted = False
        _under_way.remove(patience)
        if not _under_way:
            sys.setswitchinterval(_USUAL_SWITCH_SECONDS)


async def parsed(parse: Callable[[bytes], _Result], body: bytes) -> _Result:
    """Parse a whole body, `patiently`."""

    def step() -> _Result:
        before_parsing(body)
        return parse(body)

    return await patiently(step)


def before_parsing(*texts: bytes | memoryview) -> None:
    """Tell `patiently` what its step will parse. Each text starts outside any JSON string.

    Raises:
        Refusal: There are too many values.
    """
    if (size := sum(map(len, texts))) <= 2 * _QUICK_COMMAS:
        return
    if _holds_the_loop() and (size > _QUICK_BYTES or _count(texts, b",") > _QUICK_COMMAS):
        raise Interrupted
    if size > 2 * MOST_OBJECTS and isinstance(PATIENCE.get(), _InThread) and _may_have_too_many(texts):
        _check_values(b"".join(texts))


def before_writing(values: int) -> None:
    """Tell `patiently` that its step will work through this many values, before it changes anything."""
    if values > _QUICK_COMMAS and _holds_the_loop():
        raise Interrupted


def _holds_the_loop() -> bool:
    return (patience := PATIENCE.get()) is not UNLIMITED and not isinstance(patience, _InThread)


def slices(values: Any) -> Iterator[Any]:
    """Cut a list or an array into parts that a library handles quickly, for a step that runs `patiently`."""
    before_writing(len(values))
    return (values[start : start + _QUICK_COMMAS] for start in range(0, len(values), _QUICK_COMMAS))


def _count(texts: Sequence[bytes | memoryview], characters: bytes) -> int:
    arrays = [np.frombuffer(text, np.uint8) for text in texts]
    return sum([int(np.count_nonzero(each == character)) for each in arrays for character in characters])


def _may_have_too_many(texts: Sequence[bytes | memoryview]) -> bool:
    """Count as if nothing stood inside a string. That clears real prompts in a tenth of the time."""
    objects = _count(texts, b'"') // 2 + 1 + _count(texts, b"[{:")
    return objects > MOST_OBJECTS or _count(texts, b",") > MOST_VALUES


def _check_values(text: bytes) -> None:
    """Count the values of some JSON, with those of the JSON that calls have as `arguments`."""
    blocks, start = [], 0
    while start < len(text):
        blocks.append(text[start : start + _BLOCK].replace(b"\\\\", b"").replace(b'\\"', b""))
        start += _BLOCK + blocks[-1].endswith(b"\\")  # the escaped character follows
    parts = b"".join(blocks).split(b'"', 2 * MOST_OBJECTS + 2)
    nested = [parts[at + 2] for at in range(1, len(parts) - 2, 2) if parts[at] == b"arguments"]
    arguments, syntax = b"".join(nested), b"".join([*parts[::2], *nested])
    objects = len(parts) // 2 + syntax.count(b"[") + syntax.count(b"{") + arguments.count(b":")
    if objects > MOST_OBJECTS or syntax.count(b",") > MOST_VALUES:
        raise Refusal(
            413,
            f"The request holds over {MOST_VALUES:,} JSON values, "
            f"or over {MOST_OBJECTS:,} strings, arrays and objects.",
        )
