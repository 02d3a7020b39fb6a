"""The GPU engine: gives each request a free slot and replays the graph of its bucket."""

from __future__ import annotations

import bisect
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from dynamo_graphtok.errors import Declined, DeviceError

from ..batch.columns import TextColumn
from ..batch.joiner import IdJoiner
from ..reference import SpecialIds
from ..spans import Spans
from ..spec import Spec
from ..text import Ids
from . import driver, timer
from .batch import BatchBlocks, Fallback, GpuBatch
from .device import Device
from .inputs import Packed, Placed, pack_spans, pack_str
from .pinned import OutputBlocks
from .plan import Plan
from .replay import Replay
from .slot import SPECIAL_IDS, Input, Mode, Slot

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")

_LOOP_SPIN_SECONDS = 160e-6  # an event loop has other work, so it spins only through a short replay
_REPLAY_SECONDS, _REPLAY_SECONDS_PER_BYTE = 50e-6, 0.08e-9  # about what a replay takes on an idle H100
_SWITCH_SECONDS = 200e-6  # about what it adds when other processes take turns on the GPU
_RETRY_SPIN_AFTER = 64  # replays, once two spins in a row have timed out
_SHORTEST_SLEEP, _LONGEST_SLEEP = 100e-6, 2e-3

_stranded: list[Device] = []  # a hung kernel may still write to their memory, so it is never freed
_engines: weakref.WeakSet[GpuEngine] = weakref.WeakSet()


def _sleeps() -> Iterator[float]:
    seconds = _SHORTEST_SLEEP
    while True:
        yield seconds
        seconds = min(1.5 * seconds, _LONGEST_SLEEP)


class GpuEngine:
    """Encodes on one GPU, from any number of threads and event loops.

    Every encode may raise `InputError` for invalid input, `Declined` for a text that the CPU must take, and
    `DeviceError`. After a `DeviceError` every later request raises one too.
    """

    def __init__(self, device: Device, plan: Plan, memory_bytes: int) -> None:
        self._release = weakref.finalize(self, device.close)
        self._release.atexit = False
        self._device = device
        self._fault: str | None = None
        self._slots: list[Slot] = []
        self._running: set[Replay[Any]] = set()
        self._without_spin = 0  # how many more async replays will take the GPU to be shared
        self._vain_spins = 0
        _engines.add(self)
        with ThreadPoolExecutor(1) as compiler:
            loaded = compiler.submit(device.load, plan.program())
            layout, self.memory_bytes = plan.slots_within(memory_bytes)  # builds the tables meanwhile
            loaded.result()
        self.min_bytes, self._takes_batches = plan.min_bytes, plan.takes_batches
        self.buckets = sorted({bucket for buckets in layout for bucket in buckets})
        self.max_bytes = self.buckets[-1]

        tables = {name: device.upload(array) for name, array in plan.tables.arrays.items()}
        # Stacks, by capacity: the slot that was used last is the likeliest to be in the CPU's cache.
        self._free: dict[int, list[Slot]] = {size: [] for size in sorted(buckets[-1] for buckets in layout)}
        self.outputs = {size: OutputBlocks(device, 4 * (size + SPECIAL_IDS)) for size in self._free}
        self._batch_blocks = BatchBlocks(device, self.max_bytes)
        for buckets in layout:
            self.outputs[buckets[-1]].allow_loan()
            self._slots.append(slot := Slot(device, plan, tables, buckets, self.outputs[buckets[-1]]))
            self._finish(slot, Slot.warm_up)
        self.encode(b"warm up")

    @classmethod
    def open(cls, spec: Spec, ordinal: int, memory_bytes: int) -> GpuEngine:
        """Build an engine on a CUDA GPU. Raises `DeviceError`, or `Uncovered` for an unsuitable tokenizer."""
        device = driver.CudaDevice(ordinal)
        return cls(device, Plan(spec), memory_bytes)

    def bucket(self, size: int) -> int:
        """The capacity of the graph that takes `size` bytes."""
        return self.buckets[bisect.bisect_left(self.buckets, size)]

    def encode(self, data: bytes | memoryview, prefix: Sequence[int] = (), suffix: Sequence[int] = ()) -> Ids:
        """Encode UTF-8 text with one launch and one wait. The ids lie between `prefix` and `suffix`."""
        slot = self._start(self._take(len(data), len(prefix) + len(suffix)), data, Mode.FASTEST, len(prefix))
        return self._finish(slot, Slot.ids, prefix, suffix)

    async def encode_async(
        self, data: bytes | memoryview, prefix: Sequence[int] = (), suffix: Sequence[int] = ()
    ) -> Ids:
        """`encode` for an event loop."""
        return await self._replay_async(data, len(data), prefix, suffix, Slot.ids, prefix, suffix)

    def encode_str(self, text: str, prefix: Sequence[int], suffix: Sequence[int]) -> tuple[Ids, int, int]:
        """Encode a string that the GPU converts to UTF-8. Returns the ids, that size, and the bucket."""
        packed = _packed_str(text)
        slot = self._take(packed.capacity, len(prefix) + len(suffix))
        self._start(slot, packed, Mode.FASTEST, len(prefix))
        return *self._finish(slot, Slot.ids_and_size, prefix, suffix), self.bucket(packed.capacity)

    async def encode_str_async(
        self, text: str, prefix: Sequence[int], suffix: Sequence[int]
    ) -> tuple[Ids, int, int]:
        """`encode_str` for an event loop."""
        packed, around = _packed_str(text), (prefix, suffix)
        ids, size = await self._replay_async(packed, packed.capacity, *around, Slot.ids_and_size, *around)
        return ids, size, self.bucket(packed.capacity)

    def encode_spans(self, spans: Spans) -> tuple[bytes, int]:
        """Assemble and encode spans in one replay. Returns little-endian uint32 ids, and the bucket."""
        packed = pack_spans(spans)
        slot = self._start(self._take(packed.capacity), packed, Mode.FASTEST)
        return self._finish(slot, Slot.id_bytes), self.bucket(packed.capacity)

    async def encode_spans_async(self, spans: Spans) -> tuple[bytes, int]:
        """`encode_spans` for an event loop."""
        packed = pack_spans(spans)
        ids = await self._replay_async(packed, packed.capacity, (), (), Slot.id_bytes)
        return ids, self.bucket(packed.capacity)

    def encode_batch(
        self, column: TextColumn, special: SpecialIds, joiner: IdJoiner, fallback: Fallback
    ) -> None:
        """Give `joiner` the ids of every text. Once it has some, `fallback` takes what the GPU does not."""
        if not self._takes_batches:
            raise Declined("batch")
        GpuBatch(self, self._batch_blocks, column, special, joiner, fallback).run()

    def encode_unfused(self, data: bytes | memoryview) -> Ids:
        """Launch the same kernels one by one, to measure what the graph saves."""
        return self._finish(self._start(self._take(len(data)), data, Mode.UNFUSED), Slot.ids)

    def encode_into(self, data: bytes | memoryview, address: int, room: int) -> int:
        """Write up to `room` ids at a device address, and return their number."""
        slot = self._start(self._take(len(data)), data, Mode.FASTEST, into=(address, room))
        return self._finish(slot, Slot.wait)

    def encode_to_device(
        self, data: bytes | memoryview, prefix: Sequence[int] = (), suffix: Sequence[int] = ()
    ) -> torch.Tensor:
        """Encode into an int32 CUDA tensor. The ids never visit the host."""
        import torch

        where = torch.device("cuda", self._device.ordinal)
        room = 3 * len(data) + 1  # a token is at least a byte, and NFC at most triples the bytes
        ids = torch.empty(room, dtype=torch.int32, device=where)
        # torch may have just taken this memory from work that is still queued.
        torch.cuda.current_stream(where).synchronize()
        ids = ids[: self.encode_into(data, ids.data_ptr(), room)]
        return torch.cat([ids.new_tensor(prefix), ids, ids.new_tensor(suffix)])

    def start_group(self, placed: Placed, into: tuple[int, int]) -> Replay[tuple[int, Ids]]:
        """Start a replay for some texts of a batch, as soon as a slot is free."""
        slot = self._start(self._take(placed.capacity), placed, Mode.NONBLOCKING, into=into)
        return Replay(slot, functools.partial(self._finish, slot, Slot.count_and_separators), self._running)

    def start_placed(self, placed: Placed, into: tuple[int, int]) -> Replay[int] | None:
        """Start a replay that writes `into` (address, room) and counts the ids, unless no slot is free."""
        if (slot := self._take_free(placed.capacity, 0)) is None:
            return None
        self._start(slot, placed, Mode.NONBLOCKING, into=into)
        return Replay(slot, functools.partial(self._finish, slot, Slot.wait), self._running)

    def close(self) -> None:
        """Wait for the requests in flight, then free the GPU's memory. Returned arrays stay valid."""
        self._fault = self._fault or "the GPU engine is closed"
        slots, self._slots = self._slots, []
        for slot in slots:
            while slot not in self._free[slot.capacity]:
                self._collect_ended()
                time.sleep(_SHORTEST_SLEEP)
        self._release()

    def _collect_ended(self) -> None:
        for replay in list(self._running):
            replay.poll()

    def _take_free(self, size: int, specials: int) -> Slot | None:
        """Take the smallest free slot that fits."""
        if self._fault:
            raise DeviceError(self._fault)
        if size > self.max_bytes or specials > SPECIAL_IDS:
            raise Declined("too_long")
        if self._running:
            self._collect_ended()
        for capacity, free in self._free.items():
            if size <= capacity:
                try:
                    slot = free.pop()
                except IndexError:
                    continue
                if not self._fault:  # checked again, since `close` may have seen this slot as free
                    return slot
                free.append(slot)
        return None

    def _take(self, size: int, specials: int = 0) -> Slot:
        while (slot := self._take_free(size, specials)) is None:
            time.sleep(_SHORTEST_SLEEP)
        return slot

    def _start(
        self, slot: Slot, data: Input, mode: Mode, skip: int = 0, into: tuple[int, int] | None = None
    ) -> Slot:
        """Launch a replay. Unless this raises, `_finish` must follow."""
        try:
            slot.load(data, mode)
            slot.launch(skip, into)
        except BaseException as error:
            self._give_back(slot, error)
            raise
        return slot

    def _finish(self, slot: Slot, collect: Callable[..., Result], *arguments: Sequence[int]) -> Result:
        """Get the result with one of `Slot`'s methods, and free the slot."""
        try:
            result = collect(slot, *arguments)
        except BaseException as error:
            self._give_back(slot, error)
            raise
        self._free[slot.capacity].append(slot)
        return result

    async def _replay_async(
        self,
        data: Input,
        size: int,
        prefix: Sequence[int],
        suffix: Sequence[int],
        collect: Callable[..., Result],
        *arguments: Sequence[int],
    ) -> Result:
        """Spin through a short replay on an idle GPU. During any longer wait, the loop does other work."""
        specials = len(prefix) + len(suffix)
        if (slot := self._take_free(size, specials)) is None:
            sleeps = _sleeps()
            while (slot := self._take_free(size, specials)) is None:
                await timer.sleep(next(sleeps))
        self._start(slot, data, Mode.NONBLOCKING, len(prefix))
        replay = Replay(slot, functools.partial(self._finish, slot, collect, *arguments), self._running)
        expected = _REPLAY_SECONDS + _REPLAY_SECONDS_PER_BYTE * size
        if self._without_spin:
            self._without_spin -= 1
            await timer.sleep(expected + _SWITCH_SECONDS)
        elif expected > _LOOP_SPIN_SECONDS:
            await timer.sleep(expected)
        elif slot.spin(_LOOP_SPIN_SECONDS):
            self._vain_spins = 0
            return replay.result()
        else:
            self._vain_spins += 1
            self._without_spin = _RETRY_SPIN_AFTER if self._vain_spins > 1 else 0
        sleeps = _sleeps()
        while not replay.poll():
            await timer.sleep(next(sleeps))
        return replay.result()

    def _give_back(self, slot: Slot, error: BaseException) -> None:
        """Free a slot after an error. Its graph may still run, and that reply must not pass for the next."""
        try:
            if isinstance(error, DeviceError):
                self._fail(str(error))
            else:
                slot.settle()
        except DeviceError as late:
            self._fail(str(late))
        finally:
            self._free[slot.capacity].append(slot)

    def _fail(self, fault: str) -> None:
        self._fault = self._fault or fault
        if self._release.detach():
            _stranded.append(self._device)


def _packed_str(text: str) -> Packed:
    if (packed := pack_str(text)) is None:
        raise Declined("str_layout")
    return packed


def _in_forked_child() -> None:
    """CUDA does not survive a fork, so the child neither uses nor frees anything of its parent's."""
    for engine in _engines:
        engine._slots = []
        engine._fail("the process was forked after the GPU was opened")


os.register_at_fork(after_in_child=_in_forked_child)
