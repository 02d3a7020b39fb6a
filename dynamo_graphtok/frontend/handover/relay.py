"""Passing requests to a Dynamo HTTP server on loopback, and its responses back."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ..apis.openai_errors import with_error_object
from ..compat.switches import route

LOOPBACK = "127.0.0.1"
_MAX_HEADERS = 100  # that Dynamo takes
_EAGER_READS = 2  # the events before the first token, and that token
_PILE_BYTES = 16 << 10
_PER_CONNECTION = ("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect")
HEADER_LIMITS: dict[str, Any] = dict.fromkeys(("max_line_size", "max_field_size"), 408 << 10)  # Dynamo's


def reserve_port() -> socket.socket:
    """A loopback port that only a server with SO_REUSEADDR, as Dynamo's is, can take while this is open."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    return holder


def end_to_end(
    headers: CIMultiDict[str] | CIMultiDictProxy[str], without: Iterable[str] = ()
) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    for name in (*_PER_CONNECTION, *without):
        kept.popall(name, None)
    return kept


def proxy_session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    """Return a client that adds nothing to requests, changes nothing in responses, and never times out."""
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        auto_decompress=False,
        **HEADER_LIMITS,
    )


class Upstream:
    """A client of one of Dynamo's servers."""

    def __init__(self, port: int) -> None:
        self.port = port
        # No keep-alive: Dynamo leaves Nagle's algorithm on, which can hold a first token for 40 ms on a
        # connection that has been used before.
        self._session = proxy_session(aiohttp.TCPConnector(limit=0, keepalive_timeout=0))

    async def send(
        self, request: web.BaseRequest, body: bytes, without: Iterable[str] = ()
    ) -> aiohttp.ClientResponse:
        """Send a client's request with this body. It returns when the response's headers have come."""
        headers = end_to_end(request.headers, without)
        headers["content-length"] = str(len(body))
        if len(headers) < _MAX_HEADERS:
            headers["connection"] = "close"
        # Only the path and the query are the client's, whatever host its request line names.
        url = URL.build(
            scheme="http",
            host=LOOPBACK,
            port=self.port,
            path=request.rel_url.raw_path,
            query_string=request.rel_url.raw_query_string,
            encoded=True,
        )
        return await self._session.request(
            request.method, url, headers=headers, data=body or None, allow_redirects=False
        )

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        headers = CIMultiDict(headers)
        headers.update({"content-type": "application/json", "connection": "close"})
        return await self._session.post(f"http://{LOOPBACK}:{self.port}{path}", data=body, headers=headers)

    async def get(self, path: str) -> tuple[int, bytes]:
        """Return a page's status and content."""
        async with self._session.get(f"http://{LOOPBACK}:{self.port}{path}") as response:
            return response.status, await response.read()

    async def wait_until_listening(self) -> None:
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                await self.get(route("LIVE", "/live"))
                return
            await asyncio.sleep(0.05)

    async def aclose(self) -> None:
        await self._session.close()


async def open_stream(
    request: web.BaseRequest, status: int, headers: Mapping[str, str], first: bytes = b""
) -> web.StreamResponse:
    """Begin a response whose length may be unknown."""
    response = web.StreamResponse(status=status, headers=headers)
    if request.version < aiohttp.HttpVersion11:  # it has no chunks, so only closing can end the response
        response.force_close()
    await response.prepare(request)
    if first:
        await response.write(first)
    return response


async def relay(
    request: web.BaseRequest,
    upstream: aiohttp.ClientResponse,
    extra: Mapping[str, str],
    merge_seconds: float = 0,
) -> web.StreamResponse:
    """Pass a response on. Leaving early closes the connection to Dynamo, which then cancels the request."""
    async with upstream:
        headers = end_to_end(upstream.headers)
        headers.update(extra)
        if not upstream.ok and upstream.content_type == "application/json":
            headers.popall("content-length", None)
            body = with_error_object(upstream.status, await upstream.read())
            return web.Response(status=upstream.status, body=body, headers=headers)
        response = await open_stream(request, upstream.status, headers)
        try:
            async for data in pieces(upstream, merge_seconds):
                await (response.write_eof if upstream.content.at_eof() else response.write)(data)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:  # with no last chunk, so that the client knows the reply was cut short
                request.transport.abort()
        return response


async def pieces(upstream: aiohttp.ClientResponse, merge_seconds: float) -> AsyncIterator[bytes]:
    """Yield a response's content.

    Once a stream is flowing it is read only every `merge_seconds`: each read costs far more than its bytes.
    """
    is_stream = upstream.content_type == "text/event-stream"
    transport = upstream.connection.transport if upstream.connection and is_stream else None
    reads, timer = 0, None
    while data := await upstream.content.readany():
        yield data
        reads += 1
        if transport and merge_seconds and reads > _EAGER_READS:
            if timer:
                timer.cancel()
            _wake_after(transport, _PILE_BYTES)
            timer = asyncio.get_running_loop().call_later(merge_seconds, _wake_after, transport, 1)


def _wake_after(transport: asyncio.Transport, size: int) -> None:
    """Have the kernel wake the reader only for this many bytes, or when Dynamo closes at the stream's end."""
    if not transport.is_closing():
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
