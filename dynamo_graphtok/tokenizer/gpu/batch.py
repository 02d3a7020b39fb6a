"""Encode a batch on the GPU, with thousands of texts in each replay.

A group of texts goes through three steps: a thread copies it into a block of pinned memory, a replay reads it
there and writes its ids over it, and a thread copies the ids out. Several blocks take turns, so the copies,
the transfers and the kernels all overlap. The kernels put separators between the texts, and treat those as
added tokens: see kernels/join.cu.
"""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from dynamo_graphtok.errors import Declined, DeviceError

from ..batch.columns import TextColumn
from ..batch.joiner import COPY_THREADS, IdJoiner, start_task
from ..reference import SpecialIds
from ..stats import Route
from ..text import Flat, Ids
from .inputs import BATCH, Placed
from .pinned import OutputBlocks, Pinned
from .replay import Replay
from .slot import MOST_SEPARATORS

Fallback = Callable[[range, Declined | DeviceError], tuple[Flat, Route]]  # for what the GPU did not encode
Started = Replay[tuple[int, Ids]] | Declined | DeviceError  # a group's replay, or why it has none

GROUP_BYTES = 3 << 20
_BLOCKS = max(COPY_THREADS, 4)
_REPLAYS = 2  # in flight at once: as many as there are large slots
_SPLIT_FROM = 64 << 10  # bytes; a declined group is tried in halves, down to this size
_PLACE_BYTES = 4  # of a separator, in the input
_ON_GPU = Route("gpu", "")


class Replayer(Protocol):
    """What a batch needs of the GPU engine."""

    max_bytes: int

    def start_group(self, placed: Placed, into: tuple[int, int], /) -> Replay[tuple[int, Ids]]: ...


def group_bytes(max_bytes: int) -> int:
    """The most input for one replay. The rest of the largest bucket is for text that normalizing adds."""
    return min(GROUP_BYTES, max_bytes - max_bytes // 8)


class GpuBatch:
    """One batch on its way through the GPU."""

    def __init__(
        self, engine: Replayer, column: TextColumn, special: SpecialIds, joiner: IdJoiner, fallback: Fallback
    ) -> None:
        self._engine, self._column, self._joiner, self._fallback = engine, column, joiner, fallback
        self._prefix, self._suffix = special
        # A text has a separator for each special id, which then takes its place. With no special ids it has
        # one, which the kernels leave out of the ids.
        self._special = [*self._prefix, *self._suffix]
        self._separators = max(len(self._special), 1)
        self._limit = group_bytes(engine.max_bytes)
        self._groups = column.groups(
            self._limit, MOST_SEPARATORS // self._separators, _PLACE_BYTES * self._separators
        )
        self._threads = COPY_THREADS if len(self._groups) > 1 else 0

    def run(self, spare: OutputBlocks) -> None:
        """Encode every group. Raises `InputError` at the first that holds invalid UTF-8."""
        groups = self._groups
        blocks = [spare.take() for _ in groups[:_BLOCKS]]
        staged: collections.deque[Future[Any]] = collections.deque()
        running: collections.deque[Started] = collections.deque()
        try:
            for block, group in zip(blocks, groups, strict=False):
                staged.append(start_task(self._threads, self._stage, block, group))
            for block in blocks[:_REPLAYS]:
                running.append(self._start(block, staged.popleft().result()))
            for index, group in enumerate(groups):
                block = blocks[index % len(blocks)]
                flat, route = self._outcome(block, group, running[0])
                running.popleft()
                if (ahead := index + _REPLAYS) < len(groups):  # first, so that the GPU hardly waits
                    running.append(self._start(blocks[ahead % len(blocks)], staged.popleft().result()))
                following = groups[later] if (later := index + len(blocks)) < len(groups) else None
                staged.append(
                    self._joiner.append(flat, route, functools.partial(self._stage, block, following))
                )
        finally:  # another batch may take these blocks only when nothing uses them any more
            concurrent.futures.wait(staged)
            for replay in running:
                if isinstance(replay, Replay):
                    replay.wait()
            for block in blocks:
                spare.put(block)

    def _stage(self, block: Pinned, group: range | None) -> Placed | None:
        """Lay a group out in a block, as kernels/join.cu reads it. Returns None if it is too long."""
        if group is None:
            return None
        count, size = self._separators * len(group), self._column.size(group)
        position = _PLACE_BYTES * count
        if position + size > self._limit:
            return None
        offsets = self._column.offsets[group.start : group.stop + 1]
        places = block.ids[:count].reshape(len(group), -1)
        places[:, : len(self._prefix)] = (offsets[:-1] - offsets[0])[:, None]
        places[:, len(self._prefix) :] = (offsets[1:] - offsets[0])[:, None]
        block.ids[:count] += np.arange(count, dtype=np.uint32)
        destination = block.ids.view(np.uint8)  # unlike a memoryview, numpy copies without the GIL
        for buffer in self._column.read(group):
            destination[position : (position := position + len(buffer))] = np.frombuffer(buffer, np.uint8)
        return Placed(BATCH, block.address, position, position, size + count, count, not self._special)

    def _start(self, block: Pinned, placed: Placed | None) -> Started:
        try:
            if placed is None:
                return Declined("too_long")
            return self._engine.start_group(placed, (block.address, len(block.ids)))
        except (Declined, DeviceError) as error:
            return error

    def _outcome(self, block: Pinned, group: range, started: Started) -> tuple[Flat, Route]:
        """Wait for a group's ids, which may lie in its block.

        A declined group is tried in halves. The joiner gets all parts but the last, which is returned.
        """
        try:
            if not isinstance(started, Replay):
                raise started
            while self._threads and not started.poll():
                time.sleep(0)  # a replay's own wait keeps the GIL from the threads
            count, places = started.result()
        except (Declined, DeviceError) as error:
            if isinstance(error, DeviceError) or len(group) == 1 or self._column.size(group) < _SPLIT_FROM:
                return self._fallback(group, error)
            first, second = group[: len(group) // 2], group[len(group) // 2 :]
            self._joiner.append(*self._encode_now(block, first)).result()
            return self._encode_now(block, second)
        return self._with_special_ids(block.ids[:count], places), _ON_GPU

    def _encode_now(self, block: Pinned, group: range) -> tuple[Flat, Route]:
        started = self._start(block, self._stage(block, group))
        try:
            return self._outcome(block, group, started)
        finally:
            if isinstance(started, Replay):
                started.wait()

    def _with_special_ids(self, ids: Ids, places: Ids) -> Flat:
        """Put the special ids at the separators' places, and find each text's offset from those."""
        by_text = places.reshape(-1, self._separators)
        if self._special:
            ids[by_text] = self._special
        offsets = np.zeros(len(by_text) + 1, np.int64)
        if self._prefix:
            offsets[:-1], offsets[-1] = by_text[:, 0], len(ids)
        else:
            offsets[1:] = by_text[:, -1] + bool(self._suffix)
        return ids, offsets
