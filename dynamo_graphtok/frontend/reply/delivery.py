"""Answers a client from the workers' streams: as server-sent events, or whole."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import Run

from ..apis.base import Reply
from ..compat.failures import KINDS, WorkerFailure, refusal_for
from ..compat.overflow import ContextOverflow, check_budget, longest_prompt
from ..compat.worker_request import interval_setting
from ..metrics.requests import RequestRecord
from ..prompt.aside import before_writing, patiently
from ..prompt.preprocessor import Preprocessor
from ..server.drain import refused_at_drains_end
from ..server.gate import Gate
from ..stored.responses import Keep
from .coalescer import ChunkCoalescer
from .generations import Generation
from .pacing import ChunkSize, Pace
from .routes import ChoiceChunks, EngineRoute, WorkerRoute, deal
from .stream import EventStream

logger = logging.getLogger(__name__)

_TELLING_CHUNKS = 16  # so many single tokens in a row show that a worker ignores the interval


@dataclass(slots=True)
class Delivery:
    """Sends requests to workers and their replies to the client, keeping nothing of the prompts."""

    model: Preprocessor
    generations: list[Generation]
    replies: list[Reply]  # those of all generations, by the number of their choice
    max_tokens: int | None
    writer: Any  # a ReplyWriter, which takes several choices if there are several
    record: RequestRecord
    headers: dict[str, str]
    pace: Pace
    chunk_size: ChunkSize
    gate: Gate
    keep: Keep | None

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        """Raises `Refusal` for a failure that comes before the response has begun."""
        if self.record.streamed:
            return await self._stream(request)
        await self._generate(None)
        body = await self._last_bytes(self.writer.whole)
        self.record.succeeded(self.replies)
        if self.keep:
            await self.keep(self.writer)
        return web.Response(body=body, content_type="application/json", headers=self.headers)

    async def _stream(self, request: web.BaseRequest) -> web.StreamResponse:
        writer = self.writer
        stream = EventStream(request, self.headers, writer, self.model.switches.keep_alive_seconds)
        try:
            await self._generate(stream)
        except Refusal as refusal:
            for choice, reply in enumerate(self.replies):
                if reply.finish_reason is None:
                    reply.reader.finish(at_limit=True)
                await self._flush(stream, choice)
            if not (stream.has_begun or (writer.streams_overflow and isinstance(refusal, ContextOverflow))):
                raise
            response, last = await stream.begin(), writer.fail(refusal)
            self.record.failed(refusal.status)
        except asyncio.CancelledError:
            if self.keep and stream.has_begun:  # a client that stops a reply may still refer to its start
                writer.fail(Refusal(499, KINDS[499].message))
                await self.keep(writer)
            raise
        else:
            stream.close()  # no keep-alive may use the writer beside its end
            response, last = await stream.begin(), await self._last_bytes(writer.end)
            self.record.succeeded(self.replies)
        finally:
            stream.close()
        if self.keep:  # before the end, upon which the client may refer to it
            await self.keep(writer)
        await stream.end(last)
        return response

    async def _last_bytes(self, write: Callable[..., bytes]) -> bytes:
        """Have the writer finish. Logprobs and echoes can make that long, and it then runs in a thread."""
        runs, logs = [*map(_last_runs, self.replies)], [reply.log for reply in self.replies if reply.log]
        if not logs and len(runs) == 1:
            return write(*runs)

        def step() -> bytes:
            before_writing(sum([log.unwritten for log in logs]))
            return write(*runs)

        return await patiently(step)

    async def _generate(self, stream: EventStream | None) -> None:
        """Route the requests, and read their replies to the end. Raises `Refusal`."""
        for reply in self.replies:
            check_budget(reply.prompt_tokens, self.max_tokens, self.model.card)
        with refused_at_drains_end():
            if len(self.generations) == 1:
                return await self._read(0, stream)
            await _all_or_none(self._read(index, stream) for index in range(len(self.generations)))

    async def _read(self, index: int, stream: EventStream | None) -> None:
        """Route one generation's request, and read all of its choices."""
        (route, replies), switches = self.generations[index], self.model.switches
        coalescers = [
            ChunkCoalescer(
                reply,
                self.record,
                self.pace,
                self.chunk_size,
                self.gate,
                functools.partial(self._flush, stream, choice) if stream else None,
            )
            for choice, reply in enumerate(replies, index * len(replies))
        ]
        try:
            chunks = await _opened(route)
            if stream:
                stream.begin_within(switches.error_peek_seconds)
            if len(replies) == 1:
                await coalescers[0].read(chunks, switches.stream_timeout_seconds)
            else:
                await _read_choices(chunks, coalescers, switches.stream_timeout_seconds)
        except WorkerFailure as failure:
            limit = longest_prompt(self.model.card)
            raise refusal_for(failure.args[0], replies[0].prompt_tokens, self.max_tokens, limit) from None
        finally:
            if not any(coalescer.ended for coalescer in coalescers):
                route.cancel()
        if isinstance(route, EngineRoute) and not self.pace.was_ignored:  # stock asks for no interval
            self._advise_on_chunks()

    def _advise_on_chunks(self) -> None:
        """Log, once for a model, that its workers need a setting to send larger chunks."""
        tokens, chunks, _ = self.record.after_first_chunk()
        if (asked := self.chunk_size.tokens or 1) > 1 and tokens == chunks >= _TELLING_CHUNKS:
            self.pace.was_ignored, card = True, self.model.card
            logger.warning(
                "The workers of %s send one token at a time. To save this frontend's CPU time, %s.",
                card.name,
                interval_setting(card, asked),
            )

    async def _flush(self, stream: EventStream, choice: int) -> None:
        if runs := self.replies[choice].reader.take():
            await (stream.write(runs, choice) if choice else stream.write(runs))


async def _opened(route: WorkerRoute) -> AsyncIterator[Any]:
    try:
        return await route.open()
    except Exception as error:
        raise WorkerFailure(error.with_traceback(None)) from None


async def _read_choices(chunks: AsyncIterator[Any], coalescers: list[ChunkCoalescer], timeout: float) -> None:
    choices = [ChoiceChunks() for _ in coalescers]
    dealing = asyncio.create_task(deal(chunks, choices))
    try:
        await _all_or_none(each.read(own, timeout) for each, own in zip(coalescers, choices, strict=True))
    finally:
        dealing.cancel()


async def _all_or_none(steps: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run them at once. The first that fails cancels the others, and its error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for step in steps:
                group.create_task(step)
                await asyncio.sleep(0)  # other requests get a turn between the starts
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _last_runs(reply: Reply) -> list[Run]:
    runs = reply.reader.take()
    if reply.finish_reason == "stop" and reply.reader.has_broken_call:
        reply.finish_reason = "length"  # the only way in which the APIs mark a call as unfinished
    elif reply.finish_reason == "stop" and reply.reader.call_count and not reply.reader.cut_short:
        reply.finish_reason = "tool_calls"
    return runs
