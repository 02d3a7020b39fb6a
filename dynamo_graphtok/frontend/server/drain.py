"""Lets the replies under way reach their clients before a replica ends."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any, cast

from aiohttp import web

from dynamo_graphtok.chat.outcomes import Refusal

from .connection import DRAIN_POLL_SECONDS, Connection
from .http2 import Http2Clients

SHUTTING_DOWN = "The frontend is shutting down."
_LAST_ERRORS_SECONDS = 1


class Drain:
    """One replica's shutdown.

    Attributes:
        has_begun: From then on, the server must refuse new work.
        work: The server keeps here the task of each request that is to be waited for.
    """

    def __init__(self, server: web.Server, http2: Http2Clients) -> None:
        self._server, self._http2 = server, http2
        self.has_begun = False
        self.work: set[Any] = set()

    async def run(self, seconds: float) -> None:
        """Wait until every client has its whole reply. After `seconds`, end the rest with an error."""
        self.has_begun = True
        for limit in (seconds, _LAST_ERRORS_SECONDS):
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(self._finish(), limit)
            for task in self.work:
                task.cancel(SHUTTING_DOWN)

    async def _finish(self) -> None:
        while self.work or self._http2.streams:  # which other replicas may be answering
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        await asyncio.gather(*(cast(Connection, each).deliver() for each in self._server.connections))


@contextlib.contextmanager
def refused_at_drains_end() -> Iterator[None]:
    """Raise `Refusal` if the drain's time runs out in this block. Elsewhere that closes the connection."""
    try:
        yield
    except asyncio.CancelledError as cancellation:
        if cancellation.args != (SHUTTING_DOWN,):
            raise
        cast(asyncio.Task[Any], asyncio.current_task()).uncancel()
        raise Refusal(503, SHUTTING_DOWN) from None
