"""The frontend's other processes, as one replica sees them."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import TypeVar

import aiohttp
import orjson

from ..handover.relay import Upstream
from .listing import ModelListing

BUSY_THRESHOLD_PATH = "/busy_threshold"
THRESHOLDS_SET = signal.SIGUSR1  # to the supervisor, which until then keeps workers' reports from the routers
_ANSWER_SECONDS = 5
_CATCH_UP_SECONDS = 300  # after that, a model that only this replica cannot load no longer keeps it out
_POLL_SECONDS = 0.2

T = TypeVar("T")


async def answers(questions: Iterable[Awaitable[T]], seconds: float = _ANSWER_SECONDS) -> list[T | None]:
    """Ask several processes at once. One that is down, or takes longer than `seconds`, gives None."""

    async def answer(question: Awaitable[T]) -> T | None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            return await asyncio.wait_for(question, seconds)
        return None

    return await asyncio.gather(*map(answer, questions))


async def _post_thresholds(upstream: Upstream, body: bytes) -> None:
    async with await upstream.post(BUSY_THRESHOLD_PATH, body, {}) as response:
        await response.read()


async def _listed(listings: Iterable[ModelListing]) -> frozenset[str]:
    return frozenset().union(*filter(None, await answers(listing.names() for listing in listings)))


async def catch_up(newcomer: Upstream, others: Sequence[Upstream]) -> None:
    """Wait until a restarted process lists every model that the others do, and give it their thresholds."""
    own, theirs = ModelListing(newcomer), [*map(ModelListing, others)]
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    while not await own.names() >= await _listed(theirs) and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    await asyncio.sleep(_POLL_SECONDS)  # Dynamo lists a model a moment before it can route to it
    for status, page in filter(None, await answers(each.get(BUSY_THRESHOLD_PATH) for each in others)):
        if status == 200 and (models := orjson.loads(page)["thresholds"]):
            await answers(_post_thresholds(newcomer, orjson.dumps(each)) for each in models)
            return


class Peers:
    """Clients of the other processes' loopback ports.

    Args:
        stock: The stock frontend.
        replicas: The other replicas.
        supervisor: The supervisor, if all replicas share a port. It has the health and metrics of all.
        counts_stock: Whether this replica's metrics include the stock frontend's requests.
    """

    def __init__(
        self, stock: Upstream, replicas: Sequence[Upstream], supervisor: Upstream | None, counts_stock: bool
    ) -> None:
        self.stock, self.supervisor, self.counts_stock = stock, supervisor, counts_stock
        self.routers = [*replicas, stock]
        self._listings = [*map(ModelListing, self.routers)]

    async def have(self, model: str) -> bool:
        """Tell whether any of them lists this model."""
        return model in await _listed(self._listings)

    async def set_thresholds(self, body: bytes) -> None:
        """Repeat a `POST /busy_threshold` on each of them."""
        os.kill(os.getppid(), THRESHOLDS_SET)
        await answers(_post_thresholds(each, body) for each in self.routers)
