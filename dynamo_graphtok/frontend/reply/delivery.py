"""Answers a client from a worker's stream: as server-sent events, or whole."""

import functools
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import Run

from ..apis.base import Reply, ReplyWriter
from ..compat.failures import WorkerFailure, refusal_for
from ..compat.overflow import ContextOverflow, check_budget
from ..metrics.requests import RequestRecord
from ..prompt.preprocessor import Preprocessor
from ..server.drain import refused_at_drains_end
from ..server.gate import Gate
from ..stored.responses import Keep
from .coalescer import ChunkCoalescer
from .pacing import ChunkSize
from .stream import EventStream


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
        keep: Keep | None,
    ) -> None:
        self._router, self._pace, self._switches = model.router, model.pace, model.switches
        self._card, self._routed, self._context = model.card, routed, context
        self._chunk_size, self._gate, self._keep = chunk_size, gate, keep
        self._reply, self._writer, self._record, self._headers = reply, writer, record, headers

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        """Raises `Refusal` for a failure that comes before the response has begun."""
        if self._record.streamed:
            return await self._stream(request)
        await self._generate(None)
        body = self._writer.whole(self._last_runs())
        self._record.succeeded(self._reply)
        if self._keep:
            await self._keep(self._writer)
        return web.Response(body=body, content_type="application/json", headers=self._headers)

    async def _generate(self, stream: EventStream | None) -> None:
        """Route the request, and read its reply to the end. Raises `Refusal`."""
        sizes = self._reply.prompt_tokens, self._routed["stop_conditions"]["max_tokens"]
        check_budget(*sizes, self._card)
        flush = functools.partial(self._flush, stream) if stream else None
        coalescer = ChunkCoalescer(self._reply, self._record, self._pace, self._chunk_size, self._gate, flush)
        try:
            with refused_at_drains_end():
                chunks = await self._route()
                if stream:
                    stream.begin_within(self._switches.error_peek_seconds)
                await coalescer.read(chunks, self._switches.stream_timeout_seconds)
        except WorkerFailure as failure:
            raise refusal_for(failure.args[0], *sizes) from None
        finally:
            if not coalescer.ended:
                self._context.stop_generating()

    async def _route(self) -> AsyncIterator[Any]:
        """With disaggregated workers, this returns only after the prefill."""
        try:
            routing = self._router.generate(self._routed, context=self._context)
            self._routed.clear()
            return await routing
        except Exception as error:
            raise WorkerFailure(error.with_traceback(None)) from None

    async def _flush(self, stream: EventStream) -> None:
        if runs := self._reply.reader.take():
            await stream.write(runs)

    def _last_runs(self) -> list[Run]:
        reply, runs = self._reply, self._reply.reader.take()
        if reply.finish_reason == "stop" and reply.reader.call_count and not reply.reader.cut_short:
            reply.finish_reason = "tool_calls"
        return runs

    async def _stream(self, request: web.BaseRequest) -> web.StreamResponse:
        writer = self._writer
        stream = EventStream(request, self._headers, writer, self._switches.keep_alive_seconds)
        try:
            await self._generate(stream)
        except Refusal as refusal:
            self._reply.reader.finish(at_limit=True)
            await self._flush(stream)
            if not (stream.has_begun or (writer.streams_overflow and isinstance(refusal, ContextOverflow))):
                raise
            response, last = await stream.begin(), writer.fail(refusal)
            self._record.failed(refusal.status)
        else:
            response, last = await stream.begin(), writer.end(self._last_runs())
            self._record.succeeded(self._reply)
        finally:
            stream.close()
        if self._keep:  # before the end, upon which the client may refer to it
            await self._keep(writer)
        await stream.end(last)
        return response
