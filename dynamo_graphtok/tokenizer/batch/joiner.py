"""Gather the ids of a batch's groups in one array, with threads that share the copying."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ..stats import Route
from ..text import Flat, Ids
from .columns import TextColumn

CORES = os.cpu_count() or 1
_HEADROOM = 1.3  # over the expected number of ids; pages that are never written take no memory


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """A pool lasts as long as the process, since fastokens keeps a table of words for each thread."""
    return ThreadPoolExecutor(threads, "graphtok-batch")


os.register_at_fork(after_in_child=_pool.cache_clear)


def start_task(threads: int, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Run a task in the pool that has this many threads. With none, run it now."""
    if threads:
        return _pool(threads).submit(task, *arguments)
    done: Future[Any] = Future()
    done.set_result(task(*arguments))
    return done


class IdJoiner:
    """Takes the ids of each group in order.

    Attributes:
        texts: How many texts have their ids.
        routes: Each group, with the way that it took.
    """

    def __init__(self, column: TextColumn) -> None:
        self._column = column
        self._ids: Ids = np.empty(0, np.uint32)
        self._offsets = np.zeros(len(column) + 1, np.int64)
        self._copies: list[Future[Any]] = []
        self.texts = 0
        self.routes: list[tuple[range, Route]] = []

    def append(self, flat: Flat, route: Route, threads: int = 0) -> Future[None]:
        """Copy the next group's ids, in a pool of `threads` if any. Leave them alone until that is done."""
        ids, offsets = flat
        group = range(self.texts, self.texts + len(offsets) - 1)
        start = int(self._offsets[group.start])
        if start + len(ids) > len(self._ids):
            self._grow(start, start + len(ids), group.stop)
        self._offsets[group.start : group.stop + 1] = offsets + start
        self.texts = group.stop
        self.routes.append((group, route))
        destination = self._ids[start : start + len(ids)]
        is_last = group.stop == len(self._column)
        self._copies.append(start_task(0 if is_last else threads, np.copyto, destination, ids))
        return self._copies[-1]

    def _grow(self, kept: int, needed: int, texts: int) -> None:
        """Make room for all the ids, going by the `needed` ids of the first `texts`."""
        total = len(self._column)
        done, rest = self._column.size(range(texts)), self._column.size(range(texts, total))
        per_byte = min(needed / max(done, 1), 1)
        size = int(_HEADROOM * (needed + rest * per_byte)) if texts < total else needed
        self.wait()
        old, self._ids = self._ids, np.empty(size, np.uint32)
        self._ids[:kept] = old[:kept]

    def wait(self) -> None:
        """Wait for the copies that are under way."""
        while self._copies:
            self._copies[-1].result()
            self._copies.pop()

    def result(self) -> Flat:
        self.wait()
        return self._ids[: self._offsets[-1]], self._offsets
