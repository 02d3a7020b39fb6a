"""Answers a client from a worker's stream: as server-sent events, or whole."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiohttp import web

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import Run

from ..apis.base import Reply, ReplyWriter
from ..compat.failures import refusal_for
from ..handover.relay import open_stream
from ..metrics.requests import RequestRecord
from ..prompt.preprocessor import Preprocessor
from ..server.gate import Gate
from .coalescer import ChunkCoalescer
from .pacing import ChunkSize

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}
_KEEP_ALIVE = b":\n\n"


class Delivery:
    """Sends a request to Dynamo's router and its reply to the client, keeping nothing of the prompt."""

    def __init__(
        self,
        model: Preprocessor,
        routed: dict[str, Any],
        context: Any,
        reply: Reply,
        writer: ReplyWriter,
        record: RequestRecord,
        headers: dict[str, str],
        chunk_size: ChunkSize,
        gate: Gate,
    ) -> None:
        self._router, self._pace, self._switches = model.router, model.pace, model.switches
        self._routed, self._context = routed, context
        self._chunk_size, self._gate = chunk_size, gate
        self._reply, self._writer, self._record, self._headers = reply, writer, record, headers
        self._worker_finished = False

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        """Raises `Refusal` for a failure that comes before the response has begun."""
        try:
            chunks = await self._route()
            if self._record.streamed:
                return await self._stream(request, chunks)
            await self._read(chunks, None)
        finally:
            if not self._worker_finished:
                self._context.stop_generating()
        body = self._writer.whole(self._last_runs())
        self._record.succeeded(self._reply)
        return web.Response(body=body, content_type="application/json", headers=self._headers)

    async def _route(self) -> AsyncIterator[Any]:
        try:
            routing = self._router.generate(self._routed, context=self._context)
            self._routed.clear()
            return await routing
        except Exception as error:
            raise refusal_for(error) from None

    async def _read(self, chunks: AsyncIterator[Any], flush: Callable[[], Awaitable[None]] | None) -> None:
        coalescer = ChunkCoalescer(self._reply, self._record, self._pace, self._chunk_size, self._gate, flush)
        await coalescer.read(chunks, self._switches.stream_timeout_seconds)
        self._worker_finished = coalescer.ended

    def _last_runs(self) -> list[Run]:
        reply, runs = self._reply, self._reply.reader.take()
        if reply.finish_reason == "stop" and reply.reader.call_count and not reply.reader.cut_short:
            reply.finish_reason = "tool_calls"
        return runs

    async def _stream(self, request: web.BaseRequest, chunks: AsyncIterator[Any]) -> web.StreamResponse:
        if self._switches.error_peek_seconds:
            chunks = await _peek(chunks, self._switches.error_peek_seconds)
        reader, writer = self._reply.reader, self._writer
        response = await open_stream(request, 200, _STREAM_HEADERS | self._headers, writer.begin())

        async def flush() -> None:
            if runs := reader.take():
                with contextlib.suppress(ConnectionError):  # the client has left, which cancels the handler
                    await response.write(writer.write(runs))

        keep_alive = self._switches.keep_alive_seconds and asyncio.create_task(self._keep_alive(response))
        try:
            await self._read(chunks, flush)
        except Refusal as refusal:
            reader.finish(at_limit=True)
            await flush()
            last = writer.fail(refusal)
            self._record.failed(refusal.status)
        else:
            last = writer.end(self._last_runs())
            self._record.succeeded(self._reply)
        finally:
            if keep_alive:
                keep_alive.cancel()
        with contextlib.suppress(ConnectionError):
            await response.write_eof(last)
        return response

    async def _keep_alive(self, response: web.StreamResponse) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._switches.keep_alive_seconds)
                await response.write(_KEEP_ALIVE)


async def _peek(chunks: AsyncIterator[Any], seconds: float) -> AsyncIterator[Any]:
    """Wait a while for the first chunk, so that a worker's refusal can still be the response's status."""
    first: asyncio.Future[Any] = asyncio.ensure_future(anext(chunks, None))
    await asyncio.wait([first], timeout=seconds)
    if first.done() and isinstance(error := first.exception(), Exception):
        raise refusal_for(error)

    async def again() -> AsyncIterator[Any]:
        if (item := await first) is not None:
            yield item
            async for item in chunks:
                yield item

    return again()
