"""Encode on a GPU that another process drives. This module loads no CUDA."""

from __future__ import annotations

import asyncio
import bisect
import collections
import dataclasses
import mmap
import pickle
import select
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from dynamo_graphtok.errors import Declined, DeviceError

from ...dispatcher import Dispatcher
from ...memory import memory_file
from ...spans import Spans
from ...spec import Spec
from ...text import ID_BYTES, Ids, join_ids
from ..inputs import UTF8, Packed, pack_spans
from .messages import CELL, MESSAGE_BYTES, Offer, cells_for

_OPEN_SECONDS = 60  # building an engine takes about three
_WATCH_MILLISECONDS = 250
_PATIENCE = 2  # times the service's own limit for a replay, so that it normally notices a hang first
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 60
_ENDED = "the GPU process has ended"


@dataclasses.dataclass(slots=True)
class _Ticket:
    packed: Packed
    future: asyncio.Future[None] | None  # None for a caller that blocks
    outcome: bytes | Exception | None = None
    sent_at: float = 0.0


class SharedEngine:
    """Has the methods of `GpuEngine` that a server needs, for any number of threads and event loops.

    Whoever finds a reply on the socket copies its ids out of the arena, and sends the inputs that were
    waiting for room. So a caller that is cancelled, or whose loop is blocked, holds nobody up.
    """

    def __init__(self, connection: socket.socket, offer: Offer, arena: mmap.mmap) -> None:
        self._buckets, self.min_bytes, self.memory_bytes, timeout = offer
        self.max_bytes, self._patience = self._buckets[-1], _PATIENCE * timeout
        self._socket, self._arena = connection, arena
        connection.setblocking(False)
        weakref.finalize(self, connection.close)  # only once no loop or thread polls its descriptor
        self._lock = threading.Lock()
        self._taken = bytearray(len(arena) // CELL)  # 1 for each cell in use
        self._waiting: collections.deque[_Ticket] = collections.deque()  # for room in the arena
        self._sent: dict[int, _Ticket] = {}  # by offset, the oldest first
        self._loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()  # that read the socket
        self._fault: DeviceError | None = None

    @classmethod
    def open(cls, channel: socket.socket, spec: Spec) -> SharedEngine:
        """Link to the service at the other end of a channel. Raises `DeviceError` or `Uncovered`."""
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with near:
            try:
                with far, open(memory_file("graphtok-spec"), "wb") as file:
                    # The service knows a tokenizer by these bytes, so they leave out what `spec` has cached.
                    pickle.dump(dataclasses.replace(spec), file)
                    file.flush()
                    socket.send_fds(channel, [b"."], [far.fileno(), file.fileno()])
                near.settimeout(_OPEN_SECONDS)
                message, descriptors, *_ = socket.recv_fds(near, MESSAGE_BYTES, 1)
                if not descriptors:
                    raise pickle.loads(message) if message else DeviceError(_ENDED)
                with open(descriptors[0], "r+b") as shared:
                    return cls(near.dup(), pickle.loads(message), mmap.mmap(shared.fileno(), 0))
            except OSError as error:
                raise DeviceError(f"the GPU process does not answer: {error}") from error

    def bucket(self, size: int) -> int:
        return self._buckets[bisect.bisect_left(self._buckets, size)]

    def encode(self, data: bytes | memoryview, prefix: Sequence[int] = (), suffix: Sequence[int] = ()) -> Ids:
        ids = self._replay(Packed(UTF8, [data], len(data)))
        return join_ids([np.frombuffer(ids, np.uint32)], prefix, suffix)

    async def encode_async(
        self, data: bytes | memoryview, prefix: Sequence[int] = (), suffix: Sequence[int] = ()
    ) -> Ids:
        ids = await self._replay_async(Packed(UTF8, [data], len(data)))
        return join_ids([np.frombuffer(ids, np.uint32)], prefix, suffix)

    def encode_spans(self, spans: Spans) -> tuple[bytes, int]:
        packed = pack_spans(spans)
        return self._replay(packed), self.bucket(packed.capacity)

    async def encode_spans_async(self, spans: Spans) -> tuple[bytes, int]:
        packed = pack_spans(spans)
        return await self._replay_async(packed), self.bucket(packed.capacity)

    def _decline(self, *_: object) -> NoReturn:
        raise Declined("shared_gpu")

    encode_str = encode_str_async = encode_batch = encode_to_device = _decline

    def watch(self) -> DeviceError:
        """Block until the link ends, and return why. End it if the service stops answering."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        while self._fault is None:
            poller.poll(_WATCH_MILLISECONDS)
            with self._lock:
                while self._receive_one():
                    pass
                oldest = next(iter(self._sent.values()), None)
                if oldest and time.monotonic() - oldest.sent_at > self._patience:
                    self._end(DeviceError(f"the GPU process did not answer within {self._patience:g} s"))
        return self._fault

    def close(self) -> None:
        """End the link. It takes no lock, since the garbage collector may call it on any thread."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def _replay(self, packed: Packed) -> bytes:
        ticket, poller = self._submit(packed, None), select.poll()
        poller.register(self._socket, select.POLLIN)
        while ticket.outcome is None:
            poller.poll(1)  # briefly, since another thread may take the reply
            self._receive()
        return _ids_of(ticket)

    async def _replay_async(self, packed: Packed) -> bytes:
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            self._loops.add(loop)
            loop.add_reader(self._socket.fileno(), self._on_readable, loop)
        ticket = self._submit(packed, replied := loop.create_future())
        await replied
        return _ids_of(ticket)

    def _on_readable(self, loop: asyncio.AbstractEventLoop) -> None:
        self._receive()
        if self._fault:
            loop.remove_reader(self._socket.fileno())

    def _submit(self, packed: Packed, future: asyncio.Future[None] | None) -> _Ticket:
        if packed.capacity > self.max_bytes:
            raise Declined("too_long")
        ticket = _Ticket(packed, future)
        with self._lock:
            if self._fault:
                _settle(ticket, self._fault)
            else:
                self._waiting.append(ticket)
                self._send_waiting()
        return ticket

    def _receive(self) -> None:
        with self._lock:
            while self._receive_one() and self._sent:
                pass

    # The methods below are called with the lock held.

    def _send_waiting(self) -> None:
        """Send inputs in order, for as long as the arena has room for the next."""
        waiting, arena = self._waiting, self._arena
        while waiting:
            form, parts, capacity, units, separators = waiting[0].packed
            cells = cells_for(capacity)
            if (first := self._taken.find(bytes(cells))) < 0:
                return
            self._taken[first : first + cells] = b"\1" * cells
            offset = end = first * CELL
            for part in parts:
                arena[end : (end := end + len(part))] = part
            self._sent[offset] = ticket = waiting.popleft()
            ticket.sent_at = time.monotonic()
            try:
                self._socket.send(pickle.dumps((offset, form, end - offset, capacity, units, separators)))
            except OSError:  # the service has gone, and a read will find its last words
                return

    def _receive_one(self) -> bool:
        """Settle one ticket, and return whether there was a reply."""
        if self._fault:
            return False
        try:
            message = self._socket.recv(MESSAGE_BYTES)
        except BlockingIOError:
            return False
        except ConnectionResetError:  # reported once, ahead of any message that is left
            return True
        reply = pickle.loads(message) if message else DeviceError(_ENDED)
        if isinstance(reply, DeviceError):
            self._end(reply)
            return False
        offset, result = reply
        ticket = self._sent.pop(offset)
        _settle(ticket, self._arena[offset : offset + ID_BYTES * result] if type(result) is int else result)
        cells = cells_for(ticket.packed.capacity)
        self._taken[offset // CELL : offset // CELL + cells] = bytes(cells)
        self._send_waiting()
        return True

    def _end(self, fault: DeviceError) -> None:
        """Fail every ticket. The arena is never used again, since a hung kernel may yet write to it."""
        if self._fault is None:
            self._fault, self.memory_bytes = fault, 0
            self.close()
            self._arena.close()
            for ticket in (*self._sent.values(), *self._waiting):
                _settle(ticket, fault)
            self._sent.clear()
            self._waiting.clear()


def keep_linked(engines: Dispatcher) -> None:
    """Until `engines` is closed, tell it when its link ends, and link again. This blocks its thread."""
    pause = _FIRST_RETRY_SECONDS
    while engines.wants_gpu:
        if isinstance(gpu := engines.gpu, SharedEngine):
            engines.reason_for(gpu.watch())
            pause = _FIRST_RETRY_SECONDS
        elif not engines.closed.wait(pause):
            engines.reopen_gpu()
            pause = min(2 * pause, _LAST_RETRY_SECONDS)


def _settle(ticket: _Ticket, outcome: bytes | Exception) -> None:
    ticket.outcome = outcome
    if (future := ticket.future) is not None and not future.done():
        if (loop := future.get_loop()) is asyncio._get_running_loop():
            future.set_result(None)
        else:
            loop.call_soon_threadsafe(_settle, ticket, outcome)


def _ids_of(ticket: _Ticket) -> bytes:
    if isinstance(outcome := ticket.outcome, bytes):
        return outcome
    assert outcome is not None
    raise type(outcome)(*outcome.args)  # a copy, whose traceback keeps no other request's body alive
