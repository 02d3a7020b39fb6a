"""Hold requests while the pod's KV index is starting, where Dynamo's router would fail them.

The router asks the index before it chooses a worker, so such a request can safely be routed again.
"""

import asyncio
import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import aiohttp

from ..compat.switches import route
from ..handover.relay import Upstream

_OFFLINE = "Indexer is offline"
_FAILED_QUERIES = re.compile(rb"^\w+_remote_indexer_query_failures_total\b.* [1-9]\S*$", re.MULTILINE)
_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.25
INDEX_IS_STUCK, STUCK_SECONDS = signal.SIGUSR2, 10  # a replica tells the supervisor, after waiting so long


async def _pause(deadline: float) -> None:
    if deadline - time.monotonic() < _PATIENCE_SECONDS - STUCK_SECONDS:
        os.kill(os.getppid(), INDEX_IS_STUCK)
    await asyncio.sleep(_POLL_SECONDS)


class PatientRouter:
    """Wraps Dynamo's `RoutedEngine`."""

    def __init__(self, router: Any) -> None:
        self._router = router

    def generate(self, request: dict[str, Any], context: Any) -> Awaitable[Any]:
        return self._generate(dict(request), context)  # the caller may empty its own

    async def _generate(self, request: dict[str, Any], context: Any) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return await self._router.generate(request, context=context)
            except Exception as error:
                if _OFFLINE not in str(error) or time.monotonic() > deadline:
                    raise
            await _pause(deadline)


class PatientStock(Upstream):
    """A client of the stock frontend, whose 500 names no cause: only its metrics show a failed query."""

    _failed_queries, _last_rise = frozenset[bytes](), -math.inf

    async def send(self, *arguments: Any) -> aiohttp.ClientResponse:
        return await self._patiently(partial(super().send, *arguments))

    async def post(self, *arguments: Any) -> aiohttp.ClientResponse:
        return await self._patiently(partial(super().post, *arguments))

    async def _patiently(
        self, ask: Callable[[], Awaitable[aiohttp.ClientResponse]]
    ) -> aiohttp.ClientResponse:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            asked, response = time.monotonic(), await ask()
            if response.status != 500 or asked > deadline or await self._last_failed_query() < asked:
                return response
            response.close()
            await _pause(deadline)

    async def _last_failed_query(self) -> float:
        """Return when the count of failed queries was last seen to have risen."""
        with contextlib.suppress(aiohttp.ClientError):
            _, page = await self.get(route("METRICS", "/metrics"))
            # Whole samples are compared, since a new process may reach the same count under other labels.
            if not (samples := frozenset(_FAILED_QUERIES.findall(page))) <= self._failed_queries:
                self._last_rise = time.monotonic()
            self._failed_queries = samples
        return self._last_rise
