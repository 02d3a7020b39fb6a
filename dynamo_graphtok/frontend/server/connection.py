"""A client's connection: HTTP/1, HTTP/2 without TLS, or a WebSocket, which is piped to the stock frontend."""

import asyncio
import logging
import re
import sys
from typing import Any, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.http_parser import HttpRequestParserPy

from ..handover.relay import HEADER_LIMITS, LOOPBACK
from .http2 import Http2Bridge, Http2Clients

logger = logging.getLogger(__name__)

_HTTP2_PREFACE = b"PRI * HTTP/2"
_READ_BUFFER_BYTES = 8 << 20  # so that reading does not pause inside a long prompt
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
    """Reads a client's requests. `closed` is set when it has gone."""

    def __init__(self, server: web.Server, http2: Http2Clients) -> None:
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
        self._http2 = http2
        self._bridge: Http2Bridge | None = None
        self._is_new = True
        self.closed = asyncio.Event()
        self._far_end: asyncio.Transport | None = None
        self._piping: asyncio.Task[None] | None = None

    def data_received(self, data: bytes) -> None:
        was_new, self._is_new = self._is_new, False
        if self._far_end:
            _send(self._far_end, data)
        elif self._bridge:
            self._bridge.receive(data)
        elif was_new and data.startswith(_HTTP2_PREFACE) and self.transport and not self.ssl_context:
            self.keep_alive(False)  # stops aiohttp's idle timer, which sees none of these requests
            self._bridge = Http2Bridge(self.transport, self._http2)
            self._bridge.receive(data)
        else:
            super().data_received(data)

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
