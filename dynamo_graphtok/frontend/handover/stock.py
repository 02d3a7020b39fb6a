"""The stock Dynamo frontend that runs on loopback. A request waits until it is ready."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import aiohttp
import msgspec

from dynamo_graphtok.chat.outcomes import Refusal

from ..apis.base import UNREADABLE
from ..models.listing import ModelListing
from .relay import Upstream

_PATIENCE_SECONDS = 60  # for a stock frontend that is starting again, or still loading the model
_POLL_SECONDS = 0.1
_Result = TypeVar("_Result")


class _Named(msgspec.Struct):
    model: str


def model_of(body: bytes) -> str | None:
    with contextlib.suppress(*UNREADABLE):
        return msgspec.json.decode(body, type=_Named).model
    return None


class StockFrontend:
    """The stock frontend. `ours` lists the models that this process's Dynamo has discovered.

    Attributes:
        merge_seconds: How long its streams may pile up before they are read.
    """

    def __init__(self, upstream: Upstream, ours: ModelListing, merge_seconds: float) -> None:
        self.upstream, self._ours, self.merge_seconds = upstream, ours, merge_seconds
        self._listing = ModelListing(upstream)

    async def post(
        self, path: str, body: bytes, headers: Mapping[str, str], model: str
    ) -> aiohttp.ClientResponse:
        return await self.when_ready(model, lambda: self.upstream.post(path, body, headers))

    async def wait_for(self, model: str) -> None:
        await self.when_ready(model, lambda: asyncio.sleep(0))

    async def when_ready(self, model: str | None, send: Callable[[], Awaitable[_Result]]) -> _Result:
        """Wait until stock is up and has `model`, if that is given and exists, and then `send`."""
        deadline, has_waited = time.monotonic() + _PATIENCE_SECONDS, False
        while time.monotonic() < deadline:
            if (
                model is None
                or await self._listing.has(model, fresh=True)
                or not await self._ours.has(model, fresh=True)
            ):
                if has_waited:  # Dynamo lists a model a moment before it can route to it
                    await asyncio.sleep(_POLL_SECONDS)
                with contextlib.suppress(aiohttp.ClientConnectorError):  # nothing was sent
                    return await send()
            has_waited = True
            await asyncio.sleep(_POLL_SECONDS)
        raise Refusal(503, "The stock Dynamo frontend, which this request needs, is not ready.")
