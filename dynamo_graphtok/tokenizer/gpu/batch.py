"""Encode a batch on the GPU, with thousands of texts in each replay.

A group of texts goes through three steps: a thread copies it into a block of pinned memory, a replay reads it
there and writes its ids to another block, and a thread copies the ids out. Several blocks of each kind take
turns, so the copies, the transfers and the kernels all overlap. The kernels put separators between the texts,
and treat those as added tokens: see kernels/join.cu.
"""

from __future__ import annotations

import concurrent.futures
import mmap
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from dynamo_graphtok.errors import Declined, DeviceError

from ..batch.columns import TextColumn
from ..batch.joiner import CORES, IdJoiner, start_task
from ..reference import SpecialIds
from ..stats import Route
from ..text import ID_BYTES, Flat, Ids
from .device import Device
from .inputs import BATCH, Placed
from .pinned import OutputBlocks, Pinned
from .replay import Replay
from .slot import MOST_SEPARATORS

Fallback = Callable[[range, Declined | DeviceError], tuple[Flat, Route]]  # for what the GPU did not encode
Started = Replay[tuple[int, Ids]] | Declined | DeviceError  # a group's replay, or why it has none

GROUP_BYTES = 5 << 20
_FIRST_GROUP_BYTES = 3 << 20
_FEW_THREADS, _MANY_THREADS = 4, 15
_MANY_FROM = 16  # groups; for fewer, waking more threads takes longer than they save
_INPUT_BLOCKS, _OUTPUT_BLOCKS = 10, 14  # copying ids out is the slower, since it writes to new pages
_REPLAYS = 2  # in flight at once: as many as there are large slots
_SPLIT_FROM = 64 << 10  # bytes; a declined group is tried in halves, down to this size
_PLACE_BYTES = 4  # of a separator, in the input
_ON_GPU = Route("gpu", "")


class Replayer(Protocol):
    """What a batch needs of the GPU engine."""

    def start_group(self, placed: Placed, into: tuple[int, int], /) -> Replay[tuple[int, Ids]]: ...


class BatchBlocks:
    """The pinned memory of an engine's batches. Each block is pinned when it is first needed."""

    def __init__(self, device: Device, max_bytes: int) -> None:
        self.limit = min(GROUP_BYTES, max_bytes - max_bytes // 8)  # normalizing may lengthen a text
        self.inputs = OutputBlocks(device, self.limit + -self.limit % mmap.PAGESIZE)
        self.outputs = OutputBlocks(device, ID_BYTES * self.limit)


class GpuBatch:
    """One batch on its way through the GPU."""

    def __init__(
        self,
        engine: Replayer,
        blocks: BatchBlocks,
        column: TextColumn,
        special: SpecialIds,
        joiner: IdJoiner,
        fallback: Fallback,
    ) -> None:
        self._engine, self._blocks, self._column = engine, blocks, column
        self._joiner, self._fallback = joiner, fallback
        self._prefix, self._suffix = special
        # A text has a separator for each special id, which then takes its place. With no special ids it has
        # one, which the kernels leave out of the ids.
        self._special = [*self._prefix, *self._suffix]
        self._separators = each = max(len(self._special), 1)
        sizes = _FIRST_GROUP_BYTES, min(GROUP_BYTES, blocks.limit)
        self._groups = column.groups(sizes, MOST_SEPARATORS // each, _PLACE_BYTES * each)
        threads = _MANY_THREADS if len(self._groups) >= _MANY_FROM else _FEW_THREADS
        self._threads = min(threads, CORES) if len(self._groups) > 1 else 0

    def run(self) -> None:
        """Encode every group. Raises `InputError` at the first that holds invalid UTF-8."""
        groups = self._groups
        inputs = [self._blocks.inputs.take() for _ in groups[:_INPUT_BLOCKS]]
        outputs = [self._blocks.outputs.take() for _ in groups[:_OUTPUT_BLOCKS]]
        # By the group's index: its copy in, its replay, and its copy out.
        staged: list[Future[Placed | None]] = []
        started: list[Started] = []
        copied: list[Future[None]] = []

        def stage_next() -> None:
            if (index := len(staged)) < len(groups):
                staged.append(
                    start_task(self._threads, self._stage, inputs[index % len(inputs)], groups[index])
                )

        def start_next() -> None:
            if (index := len(started)) < len(groups):
                if index >= len(outputs):
                    copied[index - len(outputs)].result()
                started.append(self._start(staged[index].result(), outputs[index % len(outputs)]))

        try:
            for _ in inputs:
                stage_next()
            for _ in range(_REPLAYS):
                start_next()
            for index, group in enumerate(groups):
                blocks = inputs[index % len(inputs)], outputs[index % len(outputs)]
                outcome = self._outcome(group, started[index], *blocks)
                start_next()  # first, so that the GPU hardly waits
                copied.append(self._joiner.append(*outcome, self._threads))
                stage_next()
        finally:  # another batch may take these blocks only when nothing uses them any more
            tasks: list[Future[Any]] = [*staged, *copied]
            concurrent.futures.wait(tasks)
            for replay in started:
                if isinstance(replay, Replay):
                    replay.wait()
            for pool, used in ((self._blocks.inputs, inputs), (self._blocks.outputs, outputs)):
                for block in used:
                    pool.put(block)

    def _stage(self, block: Pinned, group: range) -> Placed | None:
        """Lay a group out in a block, as kernels/join.cu reads it. Returns None if it is too long."""
        count, size = self._separators * len(group), self._column.size(group)
        position = _PLACE_BYTES * count
        if position + size > self._blocks.limit:
            return None
        offsets = self._column.offsets[group.start : group.stop + 1]
        edges = [offsets[:-1]] * len(self._prefix) + [offsets[1:]] * (self._separators - len(self._prefix))
        before = edges[0] if len(edges) == 1 else np.column_stack(edges).ravel()  # bytes of text
        np.add(before, np.arange(-offsets[0], count - offsets[0]), out=block.ids[:count], casting="unsafe")
        destination = block.ids.view(np.uint8)  # unlike a memoryview, numpy copies without the GIL
        for buffer in self._column.read(group):
            destination[position : (position := position + len(buffer))] = np.frombuffer(buffer, np.uint8)
        return Placed(BATCH, block.address, position, position, size + count, count, not self._special)

    def _start(self, placed: Placed | None, output: Pinned) -> Started:
        try:
            if placed is None:
                return Declined("too_long")
            return self._engine.start_group(placed, (output.address, len(output.ids)))
        except (Declined, DeviceError) as error:
            return error

    def _outcome(self, group: range, started: Started, block: Pinned, output: Pinned) -> tuple[Flat, Route]:
        """Wait for a group's ids, which may lie in `output`.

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
            self._joiner.append(*self._encode_now(first, block, output))
            return self._encode_now(second, block, output)
        return self._with_special_ids(output.ids[:count], places), _ON_GPU

    def _encode_now(self, group: range, block: Pinned, output: Pinned) -> tuple[Flat, Route]:
        started = self._start(self._stage(block, group), output)
        try:
            return self._outcome(group, started, block, output)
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
