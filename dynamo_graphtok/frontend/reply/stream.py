"""A response of server-sent events, which begins late enough to carry a refusal, and is never long silent."""

import asyncio
import contextlib
from typing import Any

from aiohttp import web

from dynamo_graphtok.chat.replies import Run

from ..handover.relay import open_stream

_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}


class EventStream:
    """Sends one writer's events. Until the first of them, a failure can still be the response's status.

    After `keep_alive_seconds` with no event it sends the writer's keep-alive, unless that time is 0.
    Call `close` when the reply is over.
    """

    def __init__(
        self,
        request: web.BaseRequest,
        headers: dict[str, str],
        writer: Any,  # a ReplyWriter
        keep_alive_seconds: float,
    ) -> None:
        self._request, self._headers, self._writer = request, headers, writer
        self._keep_alive_seconds = keep_alive_seconds
        self._loop = asyncio.get_running_loop()
        self._response: web.StreamResponse | None = None
        self._unsent = b""  # the writer's first events, which leave with the next
        self._last_event = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._late_write: asyncio.Future[None] | None = None
        self._watch()

    @property
    def has_begun(self) -> bool:
        return self._response is not None

    def begin_within(self, seconds: float) -> None:
        """Begin the response after this time at the latest."""
        if not self._timer or self._loop.time() + seconds < self._last_event + self._keep_alive_seconds:
            self._wake_after(seconds)

    async def begin(self) -> web.StreamResponse:
        """Send the headers, if they have not left yet."""
        if self._response is None:
            self._response = await open_stream(self._request, 200, _HEADERS | self._headers)
            self._unsent = self._writer.begin()
        return self._response

    async def write(self, runs: list[Run], *choice: int) -> None:
        """Send the events for these runs of a choice, or a keep-alive if there is no run and one is due."""
        with contextlib.suppress(ConnectionError):  # the client has left, which cancels the handler
            response = await self.begin() if self._response is None else self._response
            events = self._unsent + (self._writer.write(runs, *choice) if runs else b"")
            now, self._unsent = self._loop.time(), b""
            if not events and 0 < self._keep_alive_seconds <= now - self._last_event:
                events = self._writer.keep_alive()
            if events:
                self._last_event = now
                await response.write(events)

    async def end(self, events: bytes) -> None:
        """Send the last events of a response that has begun."""
        assert self._response is not None
        with contextlib.suppress(ConnectionError):
            await self._response.write_eof(self._unsent + events)

    def close(self) -> None:
        for pending in (self._timer, self._late_write):
            if pending:
                pending.cancel()
        self._timer = self._late_write = None

    def _watch(self) -> None:
        if self._keep_alive_seconds:
            self._wake_after(self._last_event + self._keep_alive_seconds - self._loop.time())

    def _wake_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._late_write = asyncio.ensure_future(self._break_silence())

    async def _break_silence(self) -> None:
        await self.write([])
        if self._response is not None:
            self._watch()
