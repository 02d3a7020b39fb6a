"""Reads a worker's chunks, and passes their text on in as few writes as `--graphtok-merge-ms` allows."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from dynamo_graphtok.chat.outcomes import Refusal

from ..apis.base import Reply
from ..compat.failures import KINDS, WorkerFailure
from ..metrics.requests import RequestRecord
from ..server.gate import Gate
from .pacing import MAX_INTERVAL, ChunkSize, Pace

_END_SECONDS = 0.05  # a stream ends just after its finish reason, and closing it sooner is a cancellation
_MEASURED_TOKENS = 8  # a shorter reply says little about the pace
_TIMED_OUT = "timed out"
# The ends of a stream that are not the end of a reply. Each has a status that clients retry.
_UNFINISHED = {
    "cancelled": (503, "The worker aborted the reply."),
    None: (502, "The worker's stream ended before the reply did."),
    _TIMED_OUT: (504, KINDS[504].message),
}


def _without_nulls(usage: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in usage.items()
        if value is not None
    }


class ChunkCoalescer:
    """Gathers one reply's chunks, and has its reader decode and parse them together.

    That happens for each chunk up to the first visible text, and then when an interval's tokens have piled up
    or the oldest has waited enough. `flush` then sends what the reader has. It is None for a whole reply.
    """

    def __init__(
        self,
        reply: Reply,
        record: RequestRecord,
        pace: Pace,
        size: ChunkSize,
        gate: Gate,
        flush: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self._reply, self._record, self._pace, self._gate, self._flush = reply, record, pace, gate, flush
        self._hold_seconds = size.seconds
        self._interval = (size.tokens or MAX_INTERVAL) if size.seconds else 1
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._late_flush: asyncio.Future[None] | None = None
        self._ids: list[int] = []
        self._has_shown = flush is None
        self.ended = False  # whether the worker's stream did

    async def read(self, chunks: AsyncIterator[Any], timeout_seconds: float) -> None:
        """Read to the end of the reply, and set its finish reason.

        Raises:
            WorkerFailure: The worker or the router reported an error.
            Refusal: The reply broke off, or nothing came for `timeout_seconds`, if that is not 0.
        """
        reader, finish_reason, next_item = self._reply.reader, None, aiter(chunks).__anext__
        try:
            async with asyncio.timeout(timeout_seconds or None) as limit:
                while True:
                    try:  # not `async for`: only what the stream raises is the worker's failure
                        chunk = (await next_item()).data()
                    except StopAsyncIteration:
                        self.ended = True
                        break
                    except Exception as error:
                        raise WorkerFailure(error.with_traceback(None)) from None
                    if chunk is None:  # an annotation
                        continue
                    finish_reason = self._take_in(chunk) or finish_reason
                    if finish_reason:
                        limit.reschedule(self._loop.time() + _END_SECONDS + self._gate.slowest_ping(1))
                        continue
                    if len(self._ids) >= self._interval or not self._has_shown:
                        self._feed()
                        if self._flush and reader.has_output and not reader.stopped:
                            self._has_shown = True
                            await self._flush()
                    elif self._timer is None:
                        self._timer = self._loop.call_later(self._hold_seconds, self._on_timer, limit)
                    if reader.stopped and self._may_cancel():
                        break
                    if timeout_seconds:
                        limit.reschedule(self._loop.time() + timeout_seconds)
        except TimeoutError:
            if not finish_reason:
                finish_reason = _TIMED_OUT
        except WorkerFailure as failure:
            finish_reason = {"error": failure.args[0]}
        finally:
            self._feed()
            if self._late_flush:
                self._late_flush.cancel()
        if not reader.stopped:
            if isinstance(finish_reason, dict):
                raise WorkerFailure(finish_reason["error"])
            if finish_reason in _UNFINISHED:
                raise Refusal(*_UNFINISHED[finish_reason])
        self._measure()
        self._finish(finish_reason)

    def _take_in(self, chunk: dict[str, Any]) -> Any:
        """Return the chunk's finish reason."""
        reply, ids = self._reply, chunk["token_ids"]
        if reply.log:
            reply.log.add(chunk)
        if ids:
            self._ids += ids
            self._record.received(len(ids))
            if not self._pace.is_known:
                self._measure()
        elif text := chunk.get("text"):  # from an engine that decodes
            self._feed(text)
        if usage := chunk.get("completion_usage"):
            reply.worker_usage |= _without_nulls(usage)
        if finish_reason := chunk.get("finish_reason"):
            reply.stop_reason = chunk.get("stop_reason")
        return finish_reason

    def _may_cancel(self) -> bool:
        return self._reply.log is None or self._reply.log.is_complete

    def _measure(self) -> None:
        tokens, chunks, seconds = self._record.after_first_chunk()
        if tokens >= _MEASURED_TOKENS:
            self._pace.observe(tokens, chunks, seconds, self._gate.slowest_ping(seconds))

    def _feed(self, text: str = "") -> None:
        if self._timer:
            self._timer.cancel()
        ids, self._ids, self._timer = self._ids, [], None
        if (ids or text) and not self._reply.reader.stopped:
            self._reply.reader.feed(ids, text)

    def _on_timer(self, limit: asyncio.Timeout) -> None:
        self._feed()
        if not self._reply.reader.stopped:
            self._late_flush = asyncio.ensure_future(self._flush()) if self._flush else None
        elif self._may_cancel() and not limit.expired():
            limit.reschedule(self._loop.time())  # stop waiting for the next chunk

    def _finish(self, finish_reason: Any) -> None:
        reply, reader = self._reply, self._reply.reader
        reader.finish(at_limit=finish_reason not in ("stop", "eos"))
        if reader.stop_reason is not None:
            reply.stop_reason = reader.stop_reason
        reply.worker_finish_reason = finish_reason or "stop"
        reply.finish_reason = "stop" if reader.stopped or finish_reason == "eos" else finish_reason
