"""Holds new requests back while the replies under way are behind, so that an overload only lengthens a queue.

A new request costs one turn of the event loop, and a reply one for each chunk. Left alone, an overloaded
replica would start requests faster than it ends them, until every reply crawled and memory ran out.

So after every few requests the gate sends a ping through Dynamo's runtime and back, the way that a chunk
comes. As many more may start when it returns. Its time is also how long a waiting chunk takes to read, so
a slow one is sent again: every reply that is behind reads one more chunk meanwhile.
"""

import asyncio
import functools
import time
from collections import deque

from dynamo._core import Context

_REQUESTS_PER_PING = 4
_PINGS_AT_ONCE = 2  # so that there is work to do while one is under way
_SLOW_SECONDS = 0.01
# Stop waiting after this many slow pings, since something other than replies may be slowing the loop.
_MOST_REPEATS = 8
_PEAKS_KEPT = 64


class Gate:
    """Lets requests through in the order that they came."""

    def __init__(self) -> None:
        # A ping waits for this context to stop. It already has, so the wait takes only the round trip.
        self._stopped = Context()
        self._stopped.stop_generating()
        self._permits = asyncio.Semaphore(_REQUESTS_PER_PING * _PINGS_AT_ONCE)
        self._passed = 0
        self._peaks = deque[tuple[float, float]](maxlen=_PEAKS_KEPT)  # each is longer than all later ones

    async def enter(self) -> None:
        await self._permits.acquire()
        self._passed += 1
        if not self._passed % _REQUESTS_PER_PING:
            self._ping(_MOST_REPEATS)

    def slowest_ping(self, seconds: float) -> float:
        """Return the time of the slowest ping that ended in the last `seconds`, or 0 if none did."""
        since = time.perf_counter() - seconds
        return next((took for end, took in self._peaks if end >= since), 0.0)

    def _ping(self, repeats: int) -> None:
        ping = self._stopped.async_killed_or_stopped()
        ping.add_done_callback(functools.partial(self._on_return, time.perf_counter(), repeats))

    def _on_return(self, start: float, repeats: int, _: object) -> None:
        end = time.perf_counter()
        while self._peaks and self._peaks[-1][1] <= end - start:
            self._peaks.pop()
        self._peaks.append((end, end - start))
        if repeats and end - start > _SLOW_SECONDS:
            return self._ping(repeats - 1)
        for _ in range(_REQUESTS_PER_PING):
            self._permits.release()
