"""Look after the KV indexer, without which the pod routes nothing."""

import asyncio
import contextlib
import logging
import time

import psutil

from ..models.rerouting import STUCK_SECONDS
from .children import Child

logger = logging.getLogger(__name__)

_LONGEST_REBUILD_SECONDS, _LEAST_GROWTH_BYTES = 20, 16 << 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 960


class IndexKeeper:
    """Set `child` once the indexer has started. `has_models` is whether workers were running by then."""

    def __init__(self, *, uses_events: bool, has_models: bool) -> None:
        self._uses_events, self._has_models = uses_events, has_models
        self._last_rebuilding = self._spared_until = 0.0
        self._pause = _FIRST_PAUSE_SECONDS
        self.child: Child | None = None

    async def rebuilt(self) -> None:
        """Wait until the indexer has read the caches of the running workers.

        Dynamo offers an index at once, and does not tell when it is whole. Only its memory shows that.
        """
        if not (self.child and self._uses_events and (self._has_models or self.child.has_restarted)):
            return
        with contextlib.suppress(psutil.Error):  # it has ended
            process = psutil.Process(self.child.pid)
            for _ in range(_LONGEST_REBUILD_SECONDS):
                before, self._last_rebuilding = process.memory_info().rss, time.monotonic()
                await asyncio.sleep(1)
                if process.memory_info().rss < before + _LEAST_GROWTH_BYTES:
                    return

    def restart_if_stuck(self) -> None:
        """Answer a replica whose requests find no index. That may not be the cure, so it gets ever rarer."""
        now, child = time.monotonic(), self.child
        if child and now > max(self._spared_until, max(child.started, self._last_rebuilding) + STUCK_SECONDS):
            logger.error("The KV indexer has not answered for %d s", STUCK_SECONDS)
            self._spared_until, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            child.kill()
