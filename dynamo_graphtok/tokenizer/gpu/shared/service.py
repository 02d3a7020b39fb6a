"""Drive one GPU for the links of other processes, with one context and one engine for each tokenizer."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import mmap
import pickle
import select
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

import numpy as np

from dynamo_graphtok.errors import Declined, DeviceError, GpuInUse, InputError, Uncovered

from ...memory import memory_file, release_memory
from ...text import ID_BYTES
from ..device import Device
from ..engine import GpuEngine
from ..inputs import Placed
from ..occupancy import Tenancy
from ..plan import Plan
from ..replay import Replay
from .messages import CELL, MESSAGE_BYTES, MOST_ROUNDS, Offer, cells_for

_LONGEST_ROUND = 1 / MOST_ROUNDS  # seconds
_REPLAY_SECONDS = 150e-6  # about what one takes; a wait this short costs less as a spin than as a sleep
_TICK_SECONDS = 0.1
_STUCK_SECONDS = 120  # for building or freeing an engine


@dataclasses.dataclass(eq=False)
class _Loaded:
    """One tokenizer's engine."""

    key: bytes
    engine: GpuEngine
    offer: Offer
    links: int = 0


@dataclasses.dataclass(eq=False)
class _Served:
    """The service's end of a link."""

    connection: socket.socket
    loaded: _Loaded
    device: Device  # holds the arena, and keeps it pinned
    address: int  # the arena's, for the kernels
    cells: int
    requests: int = 0  # that wait or run
    has_left: bool = False


_Job = tuple[_Served, Placed]


class GpuService:
    """Serves on the calling thread, and builds and frees engines on another.

    A CUDA context cannot be used after a fault, so `run` then raises, and the process must end.
    """

    def __init__(
        self,
        channel: socket.socket,
        new_device: Callable[[], Device],
        memory_bytes: int,
        tenancy: Tenancy | None,
    ) -> None:
        """`memory_bytes` is the cap for each tokenizer. With a `tenancy`, the GPU is never shared."""
        self._channel, self._new_device = channel, new_device
        self._memory_bytes, self._tenancy = memory_bytes, tenancy
        self._poller = select.epoll()
        self._poller.register(channel, select.EPOLLIN)
        self._links: dict[int, _Served] = {}  # by descriptor
        self._waiting: dict[GpuEngine, collections.deque[_Job]] = {}  # for a free slot
        self._running: dict[Replay[int], _Job] = {}
        self._loader = ThreadPoolExecutor(1, "graphtok-load")
        self._loaded: dict[bytes, _Loaded] = {}  # only the loader's thread touches it
        self._chores: collections.deque[Future[None]] = collections.deque()  # of the loader, in order
        self._chore_began = self._last_tick = self._round_seconds = 0.0
        self._arrivals = 0  # since the last tick

    def run(self, on_tick: Callable[[], None]) -> NoReturn:
        """Serve, and call `on_tick` ten times a second. Raises `DeviceError` after telling the links."""
        try:
            while True:
                self._read(0 if self._running else _TICK_SECONDS)
                if self._waiting or self._running:
                    self._run_round()
                if time.monotonic() > self._last_tick + _TICK_SECONDS:
                    self._tick()
                    on_tick()
        except DeviceError as error:
            for link in [*self._links.values()]:
                _send(link.connection, error)
            raise

    def _tick(self) -> None:
        """Look for trouble, and fit the rounds to the load."""
        if self._tenancy and self._tenancy.is_intruded():
            raise GpuInUse("another process has started to use the GPU")
        now = time.monotonic()
        while self._chores and self._chores[0].done():
            self._chores.popleft().result()
            self._chore_began = now
        if self._chores and now - self._chore_began > _STUCK_SECONDS:
            raise DeviceError(f"the driver did not answer within {_STUCK_SECONDS} s")
        is_busy = self._arrivals / (now - self._last_tick) > MOST_ROUNDS
        self._round_seconds = _LONGEST_ROUND if is_busy else 0.0
        self._last_tick, self._arrivals = now, 0

    def _read(self, timeout: float) -> None:
        for descriptor, _ in self._poller.poll(timeout):
            if link := self._links.get(descriptor):
                self._read_requests(link)
            else:
                _, (connection, file), *_ = socket.recv_fds(self._channel, 1, 2)
                self._add_chore(self._admit, socket.socket(fileno=connection), file)

    def _read_requests(self, link: _Served) -> None:
        while True:
            try:
                message = link.connection.recv(MESSAGE_BYTES)
            except BlockingIOError:
                return
            except ConnectionResetError:
                break
            if not message:
                break
            offset, form, size, capacity, units, separators = pickle.loads(message)
            engine = link.loaded.engine
            fits = 0 <= offset <= CELL * (link.cells - cells_for(capacity)) and not offset % CELL
            if not (fits and max(size, units, separators) <= capacity <= engine.max_bytes):
                break  # the kernels would reach outside this link's arena
            link.requests += 1
            self._arrivals += 1
            placed = Placed(form, link.address + offset, size, capacity, units, separators)
            self._waiting.setdefault(engine, collections.deque()).append((link, placed))
        self._poller.unregister(link.connection)
        del self._links[link.connection.fileno()]
        link.has_left = True
        self._release_if_done(link)

    def _run_round(self) -> None:
        """Answer what has been read. Under load, then let the next requests gather."""
        began = time.monotonic()
        while self._start_waiting():
            if (elapsed := time.monotonic() - began) > _LONGEST_ROUND:
                return  # so that a slow replay holds up no later request
            if self._round_seconds or elapsed > 2 * _REPLAY_SECONDS:
                time.sleep(_REPLAY_SECONDS)
            self._collect()
        if (rest := began + self._round_seconds - time.monotonic()) > 0:
            time.sleep(rest)

    def _start_waiting(self) -> bool:
        """Start what the slots have room for, and return whether anything runs."""
        for engine, jobs in [*self._waiting.items()]:
            while jobs:
                placed = jobs[0][1]
                room = CELL * cells_for(placed.capacity) // ID_BYTES
                if (replay := engine.start_placed(placed, (placed.address, room))) is None:
                    break
                self._running[replay] = jobs.popleft()
            else:
                del self._waiting[engine]
        return bool(self._running)

    def _collect(self) -> None:
        """Answer for the replays that have ended."""
        for replay in [each for each in self._running if each.poll()]:
            link, placed = self._running.pop(replay)
            try:
                result: int | Exception = replay.result()
            except (Declined, InputError) as error:
                result = error
            _send(link.connection, (placed.address - link.address, result))
            link.requests -= 1
            self._release_if_done(link)

    def _release_if_done(self, link: _Served) -> None:
        """An arena stays pinned until the last of its replays has ended, even if its process has died."""
        if link.has_left and not link.requests:
            link.connection.close()
            self._add_chore(self._release, link.device, link.loaded)

    def _add_chore(self, function: Callable[..., None], *arguments: object) -> None:
        if not self._chores:
            self._chore_began = time.monotonic()
        self._chores.append(self._loader.submit(function, *arguments))

    # The methods below run on the loader's thread.

    def _admit(self, connection: socket.socket, file: int) -> None:
        connection.setblocking(False)
        with open(file, "rb") as source:
            source.seek(0)
            spec = source.read()
        try:
            with self._tenancy.taking(self._memory_bytes) if self._tenancy else contextlib.nullcontext():
                self._link(connection, self._engine_for(spec))
        except (DeviceError, Uncovered) as error:
            with connection:
                _send(connection, error)
            # The context may be broken. If other engines use it, their next replay will tell.
            if not (self._loaded or isinstance(error, GpuInUse | Uncovered)):
                raise
        finally:
            del spec
            release_memory()

    def _engine_for(self, spec: bytes) -> _Loaded:
        if (key := hashlib.sha256(spec).digest()) not in self._loaded:
            plan = Plan(pickle.loads(spec), is_shared=True)
            engine = GpuEngine(self._new_device(), plan, self._memory_bytes)
            offer = Offer(engine.buckets, engine.min_bytes, engine.memory_bytes, plan.timeout)
            self._loaded[key] = _Loaded(key, engine, offer)
        return self._loaded[key]

    def _link(self, connection: socket.socket, loaded: _Loaded) -> None:
        cells, device = cells_for(loaded.engine.max_bytes), self._new_device()
        loaded.links += 1
        with open(memory_file("graphtok-arena"), "r+b") as file:
            file.truncate(cells * CELL)
            try:
                address = device.pin(np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8))
            except DeviceError:
                self._release(device, loaded)
                raise
            with contextlib.suppress(OSError):  # it has left, which the serving thread will see
                socket.send_fds(connection, [pickle.dumps(loaded.offer)], [file.fileno()])
        self._links[connection.fileno()] = _Served(connection, loaded, device, address, cells)
        self._poller.register(connection, select.EPOLLIN)

    def _release(self, device: Device, loaded: _Loaded) -> None:
        device.close()
        loaded.links -= 1
        if not loaded.links:
            self._loaded.pop(loaded.key).engine.close()


def _send(connection: socket.socket, message: object) -> None:
    with contextlib.suppress(OSError):  # the link has ended, which the next read will see
        connection.send(pickle.dumps(message))
