"""A client's connection: HTTP/1, HTTP/2 without TLS, or a WebSocket, which is piped to the stock frontend."""

import asyncio
import fcntl
import logging
import re
import socket
import sys
import termios
from typing import Any, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.http_parser import HttpRequestParserPy

from ..handover.relay import HEADER_LIMITS, LOOPBACK
from .http2 import Http2Bridge, Http2Clients

logger = logging.getLogger(__name__)

DRAIN_POLL_SECONDS = 0.05
_HTTP2_PREFACE = b"PRI * HTTP/2"
_READ_BUFFER_BYTES = 8 << 20  # so that reading does not pause inside a long prompt
_READER_STALLS = 4  # a reader gets this many times as long as a sender, since it keeps nobody waiting
_FIRST_ONE_COUNTS = re.compile(
    rb"(content-(?:type|location|range)|etag|host|max-forwards|server|user-agent):", re.IGNORECASE
).match


class _RequestParser(HttpRequestParserPy):
    """Takes the first of a repeated header, as Dynamo does, where aiohttp would refuse the request.

    Headers that frame the body stay as strict as they were. Unlike aiohttp's compiled parser, this one also
    passes a body's pieces on without copying them.
    """

    def parse_headers(self, lines: list[bytes]) -> Any:
        kept: dict[bytes | int, bytes] = {}
        for number, line in enumerate(lines):
            single = _FIRST_ONE_COUNTS(line)
            kept.setdefault(single[1].lower() if single else number, line)
        return super().parse_headers([*kept.values()])


def _send(transport: asyncio.Transport, data: bytes) -> None:
    """One side can still talk just after the other has closed, and uvloop raises on a write then."""
    if not transport.is_closing():
        transport.write(data)


class Connection(web.RequestHandler):
    """Reads a client's requests. `closed` is set when it has gone.

    It is cut off if a request's headers take over `stall_seconds`, or if it stops reading its reply.
    """

    def __init__(self, server: web.Server, http2: Http2Clients, stall_seconds: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
            **HEADER_LIMITS,
        )
        self._parser = _RequestParser(  # in place of the one that aiohttp has just made
            self,
            self._loop,
            _READ_BUFFER_BYTES,
            max_headers=self.max_headers,
            payload_exception=web.RequestPayloadError,
            auto_decompress=False,
            max_msg_queue_size=self._max_msg_queue_size,
            **HEADER_LIMITS,
        )
        self._http2, self._stall_seconds = http2, stall_seconds
        self._stall_timer: asyncio.TimerHandle | None = None
        self._bridge: Http2Bridge | None = None
        self._is_new = True
        self.closed = asyncio.Event()
        self._far_end: asyncio.Transport | None = None
        self._piping: asyncio.Task[None] | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wire = transport  # aiohttp forgets it on closing, while it may still have bytes to send
        # The kernel then ends a connection whose bytes have waited this long for room at the client.
        milliseconds = round(1000 * _READER_STALLS * self._stall_seconds)
        transport.get_extra_info("socket").setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds
        )

    def data_received(self, data: bytes) -> None:
        was_new, self._is_new = self._is_new, False
        if self._far_end:
            _send(self._far_end, data)
            return
        if was_new and data.startswith(_HTTP2_PREFACE) and self.transport and not self.ssl_context:
            self.keep_alive(False)  # stops aiohttp's idle timer, which sees none of these requests
            self._bridge = Http2Bridge(self.transport, self._http2, _READER_STALLS * self._stall_seconds)
        if self._bridge:
            self._bridge.receive(data)
            self._time_headers(self._bridge.awaits_headers)
        else:
            super().data_received(data)
            if data:
                is_idle = not self._request_count or (self._waiter is not None and not self._waiter.done())
                self._time_headers(is_idle)

    def _time_headers(self, are_unfinished: bool) -> None:
        if are_unfinished:
            self._stall_timer = self._stall_timer or self._loop.call_later(
                self._stall_seconds, self._wire.close
            )
        elif self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None

    async def deliver(self) -> None:
        """Return once the client has all that was written, so that the end of this process loses none."""
        if self._bridge:
            await self._bridge.finish(self.closed)
        # Look twice, since under TLS the bytes between the library and the kernel are not counted.
        was_sending = True
        while not self.closed.is_set() and ((is_sending := self._is_sending()) or was_sending):
            was_sending = is_sending
            await asyncio.sleep(DRAIN_POLL_SECONDS)

    def _is_sending(self) -> bool:
        if self._far_end:  # a WebSocket has no end to wait for
            return False
        if self._wire.is_closing() or self._wire.get_write_buffer_size():
            return True
        return any(fcntl.ioctl(self._wire.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4)))

    def pipe(self, port: int, first: bytes) -> asyncio.Task[None]:
        """Send `first` and all that follows to `port`. The task ends with the pipe."""
        assert self.transport
        self.keep_alive(False)  # stops aiohttp's idle timer, which sees none of a pipe's traffic
        self.transport.pause_reading()
        self._piping = asyncio.create_task(self._pipe(self.transport, port, first))
        return self._piping

    async def _pipe(self, client: asyncio.Transport, port: int, first: bytes) -> None:
        try:
            self._far_end, far_end = await self._loop.create_connection(
                lambda: _FarEnd(client), LOOPBACK, port
            )
            _send(self._far_end, first)
            client.resume_reading()
            await far_end.closed.wait()
        except OSError as error:
            logger.warning("Dynamo did not take a piped connection: %s", error)
        finally:
            client.close()
            if self._far_end:
                self._far_end.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._far_end:
            self._far_end.pause_reading()
        elif self._bridge:
            self._bridge.writable.clear()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._far_end:
            self._far_end.resume_reading()
        elif self._bridge:
            self._bridge.writable.set()

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._piping:
            self._piping.cancel()
        elif self._bridge:
            self._bridge.close()
        self._time_headers(False)
        self.closed.set()
        super().connection_lost(exc)

    def log_exception(self, *args: Any, **keywords: Any) -> None:
        # A parser's error quotes the bytes that it stumbled on, which may be part of a prompt.
        if not isinstance(
            keywords.get("exc_info") or sys.exception(), HttpProcessingError | web.RequestPayloadError
        ):
            super().log_exception(*args, **keywords)


class _FarEnd(asyncio.Protocol):
    def __init__(self, client: asyncio.Transport) -> None:
        self._client = client
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        _send(self._client, data)

    def pause_writing(self) -> None:
        self._client.pause_reading()

    def resume_writing(self) -> None:
        self._client.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def upgrade(request: web.BaseRequest, port: int) -> web.StreamResponse:
    """Pipe a WebSocket, from its opening request on."""
    lines = [f"GET {request.raw_path} HTTP/1.1".encode(), *(b": ".join(pair) for pair in request.raw_headers)]
    await cast(Connection, request.protocol).pipe(port, b"\r\n".join([*lines, b"", b""]))
    return web.StreamResponse()
