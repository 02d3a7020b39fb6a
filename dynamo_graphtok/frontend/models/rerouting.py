"""Route a request again where Dynamo's router would fail it before any of its reply has come.

That happens while the pod's KV index is starting, and when the chosen worker leaves before it has the
request. The second gets one more try only, in case it was the request that ended the worker.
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

from ..compat.failures import status_of
from ..compat.switches import route
from ..handover.relay import Upstream

_OFFLINE = "Indexer is offline"
_NO_INDEX, _WORKER_GONE = 500, 503  # the statuses that the two failures would have
_COUNTERS = {
    _NO_INDEX: re.compile(rb"^\w+_remote_indexer_query_failures_total\b.* [1-9]\S*$", re.MULTILINE),
    _WORKER_GONE: re.compile(rb'^\w+_migration_total\{migration_type="new_request".*$', re.MULTILINE),
}
_PATIENCE_SECONDS = 30
_PAUSE_SECONDS = 0.25  # in which the router also hears of workers that left together
INDEX_IS_STUCK, STUCK_SECONDS = signal.SIGUSR2, 10  # a replica tells the supervisor, after waiting so long


class _Patience:
    """Decides how long one request is tried."""

    def __init__(self) -> None:
        self._start, self._workers_gone = time.monotonic(), 0

    def ends(self, failure: int) -> bool:
        if failure == _WORKER_GONE:
            self._workers_gone += 1
            return self._workers_gone > 1
        if (waited := time.monotonic() - self._start) > STUCK_SECONDS:
            os.kill(os.getppid(), INDEX_IS_STUCK)
        return waited > _PATIENCE_SECONDS


class PatientRouter:
    """Wraps Dynamo's `RoutedEngine`."""

    def __init__(self, router: Any) -> None:
        self._router = router

    def generate(self, request: dict[str, Any], context: Any) -> Awaitable[Any]:
        return self._generate(dict(request), context)  # the caller may empty its own

    async def _generate(self, request: dict[str, Any], context: Any) -> Any:
        patience = _Patience()
        while True:
            try:
                return await self._router.generate(request, context=context)
            except Exception as error:
                status = status_of(error)
                if (status != _WORKER_GONE and _OFFLINE not in str(error)) or patience.ends(status):
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)


class PatientStock(Upstream):
    """A client of the stock frontend, whose errors name no cause: only its metrics show one."""

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self._seen = dict.fromkeys(_COUNTERS, (frozenset[bytes](), -math.inf))  # samples, and their last rise

    async def send(self, *arguments: Any) -> aiohttp.ClientResponse:
        return await self._patiently(partial(super().send, *arguments))

    async def post(self, *arguments: Any) -> aiohttp.ClientResponse:
        return await self._patiently(partial(super().post, *arguments))

    async def _patiently(
        self, ask: Callable[[], Awaitable[aiohttp.ClientResponse]]
    ) -> aiohttp.ClientResponse:
        patience = _Patience()
        while True:
            asked, response = time.monotonic(), await ask()
            status = response.status
            if status not in _COUNTERS or await self._last_rise(status) < asked or patience.ends(status):
                return response
            response.close()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _last_rise(self, status: int) -> float:
        """Return when the count of the router's failures with this status was last seen to have risen."""
        with contextlib.suppress(aiohttp.ClientError):
            _, page = await self.get(route("METRICS", "/metrics"))
            # Whole samples are compared, since a new process may reach the same count under other labels.
            samples, (known, rise) = frozenset(_COUNTERS[status].findall(page)), self._seen[status]
            self._seen[status] = samples, rise if samples <= known else time.monotonic()
        return self._seen[status][1]
