"""One port for all replicas: the supervisor accepts each connection, and passes its descriptor to one.

It chooses the replica with the fewest open connections. SO_REUSEPORT would choose by a hash, which leaves
replicas idle when a proxy holds few connections, and resets those that wait for a replica that dies.
No byte of a request crosses the supervisor.
"""

import asyncio
import contextlib
import logging
import mmap
import os
import socket
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from dynamo_graphtok.tokenizer.memory import memory_file

logger = logging.getLogger(__name__)

_COUNTER_BYTES = 8
_RETRY_SECONDS = 0.02
_ACCEPTS_AT_ONCE = 64
# The supervisor sends a connection, or the number of connections to give up. A replica sends its state.
_CONNECTION, _READY, _DRAINING = b"c", b"r", b"d"
_MESSAGE_BYTES = 16


def listening_socket(host: str, port: int, backlog: int) -> socket.socket:
    """Listen as Dynamo does: `::` takes IPv4 clients too."""
    is_v6 = ":" in host
    family = socket.AF_INET6 if is_v6 else socket.AF_INET
    listener = socket.create_server(
        (host.strip("[]"), port), family=family, backlog=backlog, dualstack_ipv6=is_v6
    )
    listener.setblocking(False)
    return listener


def _counter(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, _COUNTER_BYTES)).cast("Q")


def _messages(channel: socket.socket) -> Iterator[tuple[bytes, list[int]]]:
    """Yield the messages that wait, each with its descriptors."""
    with contextlib.suppress(BlockingIOError):
        while (message := socket.recv_fds(channel, _MESSAGE_BYTES, 1))[0]:
            for descriptor in message[1]:
                os.set_inheritable(descriptor, False)
            yield message[:2]


class Lane:
    """The supervisor's link to one replica. It outlasts the replica's process, and so does what is in it.

    Attributes:
        descriptors: What the replica must inherit, and give to `Intake`.
    """

    def __init__(self) -> None:
        self.near, self.far = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self.descriptors = self.far.fileno(), memory_file("closed connections")
        os.ftruncate(self.descriptors[1], _COUNTER_BYTES)
        self.closed = _counter(self.descriptors[1])  # shared memory, so that a close wakes nobody
        self.given = 0
        self.state: bytes | None = None

    @property
    def is_ready(self) -> bool:
        return self.state == _READY

    def open_connections(self) -> int:
        return self.given - self.closed[0]


class SharedPort:
    """The supervisor's side. Call `ended` whenever a replica's process ends."""

    def __init__(self, replicas: int) -> None:
        self.lanes = [Lane() for _ in range(replicas)]
        self.all_ready = asyncio.Event()
        self.is_stopping = False
        self._by_turn = list(self.lanes)  # the one that has waited longest comes first
        self._waiting: deque[socket.socket] = deque()
        self._loop = asyncio.get_running_loop()
        for lane in self.lanes:
            self._loop.add_reader(lane.near, self._hear, lane)

    def serve(self, listener: socket.socket) -> None:
        self._loop.add_reader(listener, self._accept, listener)

    def ended(self, lane: Lane) -> None:
        """Take back the connections that the replica had not picked up, for the others."""
        self._hear(lane)
        lane.state, lane.given = None, lane.closed[0]
        for _, descriptors in _messages(lane.far):
            self._waiting.extend(socket.socket(fileno=each) for each in descriptors)
        self._pass_on()

    def _hear(self, lane: Lane) -> None:
        for state, _ in _messages(lane.near):
            lane.state = state
            if lane.is_ready:
                self._even_out()
        if all(each.is_ready for each in self.lanes):
            self.all_ready.set()

    def _even_out(self) -> None:
        """Ask replicas to give up connections beyond their share, so that one that is back gets some."""
        ready = [lane for lane in self.lanes if lane.is_ready]
        share, left_over = divmod(sum(lane.open_connections() for lane in ready), len(ready))
        for rank, lane in enumerate(sorted(ready, key=Lane.open_connections, reverse=True)):
            with contextlib.suppress(OSError):
                lane.near.send(b"%d" % max(0, lane.open_connections() - share - (rank < left_over)))

    def _accept(self, listener: socket.socket) -> None:
        is_stuck = False
        try:
            for _ in range(0 if self._waiting else _ACCEPTS_AT_ONCE):
                self._waiting.append(listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:
            logger.warning("Cannot accept a connection: %s", error)
            is_stuck = True
        self._pass_on()
        if self._waiting or is_stuck:  # later clients wait in the kernel's backlog
            self._loop.remove_reader(listener)
            self._loop.call_later(_RETRY_SECONDS, self._resume, listener)

    def _resume(self, listener: socket.socket) -> None:
        self.serve(listener)
        self._accept(listener)

    def _pass_on(self) -> None:
        while self._waiting and self._give(self._waiting[0]):
            self._waiting.popleft().close()

    def _give(self, connection: socket.socket) -> bool:
        # While all are draining, they still answer health checks and refuse new work.
        takers = [lane for lane in self._by_turn if lane.is_ready or (lane.state and self.is_stopping)]
        for lane in sorted(takers, key=Lane.open_connections):
            with contextlib.suppress(OSError):  # its lane is full
                socket.send_fds(lane.near, [_CONNECTION], [connection.fileno()])
                lane.given += 1
                self._by_turn.remove(lane)
                self._by_turn.append(lane)
                return True
        return False


class Intake:
    """A replica's side.

    Args:
        descriptors: Its lane's.
        serve: Serves a connection, and returns when that has closed.
        shed: Has this many connections closed after their next response.
    """

    def __init__(
        self,
        descriptors: tuple[int, int],
        serve: Callable[[socket.socket], Coroutine[Any, Any, None]],
        shed: Callable[[int], None],
    ) -> None:
        self._channel, self._closed = socket.socket(fileno=descriptors[0]), _counter(descriptors[1])
        self._serve, self._shed = serve, shed
        self._connections: set[asyncio.Task[None]] = set()

    def open(self) -> None:
        asyncio.get_running_loop().add_reader(self._channel, self._receive)
        self._channel.send(_READY)

    def withdraw(self) -> None:
        """Ask for no more connections, unless all replicas are draining."""
        self._channel.send(_DRAINING)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._channel)

    def _receive(self) -> None:
        for message, descriptors in _messages(self._channel):
            if descriptors:
                task = asyncio.create_task(self._serve(socket.socket(fileno=descriptors[0])))
                self._connections.add(task)
                task.add_done_callback(self._note_close)
            elif message == _CONNECTION:
                logger.warning("A connection was dropped: this process has too many open files")
                self._closed[0] += 1
            else:
                self._shed(int(message))

    def _note_close(self, task: asyncio.Task[None]) -> None:
        self._connections.remove(task)
        self._closed[0] += 1
