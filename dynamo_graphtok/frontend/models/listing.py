"""The models that one of Dynamo's servers is ready to serve."""

import asyncio
import time

import aiohttp
import orjson

from ..compat.switches import route
from ..handover.relay import Upstream

_FRESH_SECONDS = 1


class ModelListing:
    """Follows the server's /v1/models, asking only while there are requests."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._names: frozenset[str] = frozenset()
        self._asked = 0.0
        self._asking: asyncio.Task[None] | None = None

    async def has(self, name: str, *, fresh: bool = False) -> bool:
        """Tell whether the model is listed.

        A miss always asks Dynamo again. With `fresh`, so does a hit that is over a second old.
        """
        is_listed = name in self._names
        if is_listed and time.monotonic() < self._asked + _FRESH_SECONDS:
            return True
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        if fresh or not is_listed:
            await asyncio.shield(self._asking)
        return name in self._names

    async def names(self) -> frozenset[str]:
        """Return the models that are listed now."""
        # Refresh the list. No model has an empty name, and a miss always asks Dynamo again.
        await self.has("")
        return self._names

    async def _ask(self) -> None:
        try:
            status, page = await self._upstream.get(route("MODELS", "/v1/models"))
        except aiohttp.ClientError:
            status, page = 503, b""
        self._names = (
            frozenset(model["id"] for model in orjson.loads(page)["data"]) if status == 200 else frozenset()
        )
        self._asked = time.monotonic()
