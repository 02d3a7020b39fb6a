"""A slot serves one request at a time: it has a stream, buffers, and a graph for each bucket and input."""

from __future__ import annotations

import bisect
import enum
import platform
import struct
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dynamo_graphtok.errors import Declined, DeviceError, InputError

from ..text import Ids
from .device import Device
from .inputs import CHARACTERS, FORMS, UTF8, Packed, Placed
from .pinned import OutputBlocks, Pinned
from .plan import Launch, Plan, Status, declaration

Input = bytes | memoryview | Packed | Placed

SPECIAL_IDS = 1024  # room beside a full bucket's ids for those that go before and after them
MOST_SEPARATORS: int = declaration()["constants"]["MOST_SEPARATORS"]

_SPIN_SECONDS = 600e-6  # a blocking call spins through an ordinary replay, since a sleep would delay it
_POLL_SECONDS = 50e-6
_CHECK_AFTER_SECONDS = 5e-3  # asking the driver for errors is dear, and a shorter wait is ordinary
_REQUEST = struct.Struct("IIQIIQI")  # `Request` in kernels/common.cuh
_REPLY = 16  # where `Mailbox.reply` is, in 64-bit words
_STATUS_SHIFT, _SIZE_SHIFT = 32, 40  # in the reply
_MAILBOX_IDS = 1024  # the mailbox's page, counted in ids; the separators' places follow it
_LEND_FROM = 8192  # ids; fewer are as quickly copied, and do not deserve a block
_DONE = int(Status.DONE)
# x86 keeps loads in order, so ids read after the reply are the ones written before it. Arm may not.
_NEEDS_BARRIER = platform.machine() != "x86_64"


class Mode(enum.Enum):
    """How a text reaches the device, and how the kernels are launched."""

    FASTEST = enum.auto()  # the driver sends a large text, and may wait for the device meanwhile
    NONBLOCKING = enum.auto()  # every text goes through pinned memory: an event loop must not wait
    UNFUSED = enum.auto()  # the same as FASTEST, but kernel by kernel


class _Graph(NamedTuple):
    chain: list[Launch]
    replay: Callable[[], None]


class Slot:
    """Call `load`, then `launch`, then one of the methods that wait for the result."""

    def __init__(
        self, device: Device, plan: Plan, tables: dict[str, int], buckets: list[int], blocks: OutputBlocks
    ) -> None:
        self.capacity = capacity = buckets[-1]
        self._buckets, self._timeout, self._send_above = buckets, plan.timeout, plan.send_above
        mailbox, self._input = Pinned(device, 4 * (_MAILBOX_IDS + MOST_SEPARATORS)), Pinned(device, capacity)
        self._mailbox = mailbox.bytes.cast("Q")
        self._places = mailbox.ids[_MAILBOX_IDS:]
        self._blocks = blocks
        self._output: Pinned | None = None
        self._unfinished: Ids | None = None  # keeps a lent block from reuse if a wait is interrupted
        self._first_poll = 0.0

        sizes = plan.scratch(capacity)
        state = device.upload(np.zeros(sizes.pop("state"), np.uint8))
        addresses = {name: device.allocate(size) for name, size in sizes.items()}
        addresses |= tables | {"state": state, "mailbox": mailbox.address}
        addresses["separator_places"] = mailbox.address + 4 * _MAILBOX_IDS
        self._stream = device.stream()
        self._argument = argument = plan.argument(addresses, capacity)
        self._graphs: dict[str, list[_Graph]] = {}
        for form in FORMS:
            chains = [plan.launches(form, bucket, device.multiprocessors) for bucket in buckets]
            self._graphs[form] = [_Graph(chain, self._stream.graph(chain, argument)) for chain in chains]
        # Where the driver sends a large input of each form.
        self._sent_to = {UTF8: addresses["device_text"], CHARACTERS: addresses["fetched"]}

    def load(self, data: Input, mode: Mode) -> None:
        """Copy an input to where the graph can read it, unless it is there already, and choose that graph."""
        if isinstance(data, Placed):
            form, address, size, capacity, units, separators, drops = data
        else:
            drops = False
            if isinstance(data, Packed):
                form, parts, capacity, units, separators = data
            else:
                form, parts, capacity, units, separators = UTF8, (data,), len(data), 0, 0
            if (
                len(parts) == 1
                and (size := len(parts[0])) > self._send_above
                and mode is not Mode.NONBLOCKING
            ):
                self._stream.send(parts[0], address := self._sent_to[form])
            else:
                address, pinned, size = self._input.address, self._input.bytes, 0
                for part in parts:
                    pinned[size : (size := size + len(part))] = part
        self._graph = self._graphs[form][bisect.bisect_left(self._buckets, capacity)]
        self._loaded = (size, units, separators, address, drops, mode is Mode.UNFUSED)

    def launch(self, skip: int = 0, into: tuple[int, int] | None = None) -> None:
        """Start the graph. The ids go `skip` ids into the slot's output block, or `into` (address, room)."""
        self._unfinished = None
        if into is None:
            self._output = block = self._output or self._blocks.take()
            into = (block.address + 4 * skip, self.capacity)
        size, units, separators, address, drops, unfused = self._loaded
        _REQUEST.pack_into(self._mailbox, 0, size, into[1], into[0], units, separators, address, drops)
        self._first_poll = 0.0
        self._mailbox[_REPLY] = 0
        if unfused:
            self._stream.launch_each(self._graph.chain, self._argument)
        else:
            self._graph.replay()

    def warm_up(self) -> None:
        """Run each form's kernels once, on an empty text, so that the driver has loaded them."""
        for form in FORMS:
            self.load(Packed(form, [], 0), Mode.NONBLOCKING)
            self.launch(into=(0, 0))
            self.wait()

    def spin(self, seconds: float) -> bool:
        """Poll for the reply, and return whether it came. This keeps the GIL, which is slow to get back."""
        mailbox, clock = self._mailbox, time.perf_counter
        deadline = clock() + seconds
        while not mailbox[_REPLY]:
            if clock() > deadline:
                return False
        return True

    def has_replied(self) -> bool:
        """Poll once. Raises `DeviceError` if the graph has failed, or has run past its time limit."""
        now = time.monotonic()
        if self._mailbox[_REPLY]:
            return True
        self._first_poll = self._first_poll or now
        if now - self._first_poll > _CHECK_AFTER_SECONDS:
            self._stream.check()
        if now - self._first_poll > self._timeout:
            raise DeviceError(f"the graph did not finish within {self._timeout:g} s")
        return False

    def settle(self) -> int:
        """Wait for the reply. The driver's own wait has no time limit, so this polls."""
        self.spin(_SPIN_SECONDS)
        while not self.has_replied():
            time.sleep(_POLL_SECONDS)
        return self._mailbox[_REPLY]

    def wait(self) -> int:
        """Wait, and return the number of ids. Raises `InputError` or `Declined` if there are none."""
        reply = self._mailbox[_REPLY] or self.settle()
        if _NEEDS_BARRIER:
            self._stream.synchronize()  # brief: the last kernel is ending
        status = reply >> _STATUS_SHIFT & 0xFF
        if status == _DONE:
            return reply & 0xFFFFFFFF
        if status == Status.INVALID_UTF8:
            raise InputError("the text is not valid UTF-8")
        if status == Status.INVALID_JSON:
            raise InputError("a string of the request is not valid JSON")
        raise Declined(Status(status).name.lower())

    def ids(self, prefix: Sequence[int] = (), suffix: Sequence[int] = ()) -> Ids:
        """Wait, and return the ids as an array that the caller owns."""
        block = self._output
        assert block is not None
        # Making the array takes a while, so do it while the graph runs.
        self._output = None
        self._unfinished = lent = self._blocks.lend(block) if self._loaded[0] >= _LEND_FROM else None
        if lent is None:
            self._output = block
        end = len(prefix) + self.wait()
        self._unfinished = None
        count = end + len(suffix)
        if prefix:
            block.ids[: len(prefix)] = prefix
        if suffix:
            block.ids[end:count] = suffix
        return block.ids[:count].copy() if lent is None or count < _LEND_FROM else lent[:count]

    def ids_and_size(self, prefix: Sequence[int], suffix: Sequence[int]) -> tuple[Ids, int]:
        """Wait, and return the ids with the text's size in UTF-8."""
        return self.ids(prefix, suffix), self._mailbox[_REPLY] >> _SIZE_SHIFT

    def id_bytes(self) -> bytes:
        """Wait, and return the ids as little-endian uint32."""
        assert self._output is not None
        return self._output.pages[: 4 * self.wait()]

    def count_and_separators(self) -> tuple[int, Ids]:
        """Wait, and return the number of a batch's ids, with the index among them of each separator."""
        return self.wait(), np.sort(self._places[: self._loaded[2]])
