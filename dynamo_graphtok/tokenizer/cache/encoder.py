"""Encode a text through the conversation cache when that is faster than a full encode."""

from __future__ import annotations

import asyncio

from ..dispatcher import Dispatcher
from ..reference import SpecialIds
from ..stats import REPAIRED, Route
from ..text import Ids, join_ids, without_special_ids
from .policy import RepairPolicy
from .repair import ConversationCache, Repair

_INLINE_LOOKUP_BYTES = 8 << 20  # looking up a longer text would hold an event loop for milliseconds


class CachingEncoder:
    """Repairs a text that the cache has most of, and otherwise encodes it in full and caches it."""

    def __init__(self, engines: Dispatcher, cache: ConversationCache) -> None:
        self._engines = engines
        self._policy = RepairPolicy()
        self.cache = cache

    def suits(self, size: int) -> bool:
        """Whether a text of this size should go through the cache."""
        wanted = not self._engines.takes_gpu(size) or self._policy.prefers_repair(size)
        return wanted and self.cache.suits(size)

    def record(self, engine: str, size: int, seconds: float) -> None:
        """Note how long a text took, whether or not it went through the cache."""
        if engine == "gpu":
            self._policy.gpu_took(size, seconds)
        elif engine == "repair":
            self._policy.repair_took(size, seconds)

    def encode(self, namespace: str, data: bytes, special: SpecialIds) -> tuple[Ids, Route]:
        if repair := self.cache.find(namespace, data):
            return self._repair(repair, special)
        ids, route = self._engines.encode(data, *special)
        self.cache.remember(namespace, data, without_special_ids(ids, *special))
        return ids, route

    async def encode_async(self, namespace: str, data: bytes, special: SpecialIds) -> tuple[Ids, Route]:
        if len(data) > _INLINE_LOOKUP_BYTES:
            return await asyncio.to_thread(self.encode, namespace, data, special)
        if repair := self.cache.find(namespace, data):
            if repair.work <= self._engines.cpu.quick_bytes:
                return self._repair(repair, special)
            return await asyncio.to_thread(self._repair, repair, special)
        ids, route = await self._engines.encode_async(data, *special)
        self.cache.remember(namespace, data, without_special_ids(ids, *special))
        return ids, route

    def _repair(self, repair: Repair, special: SpecialIds) -> tuple[Ids, Route]:
        """Encode the windows on the CPU. A repair is chosen when the GPU is slow, and must not wait."""
        parts = self.cache.apply(repair, self._engines.cpu.encode)
        return join_ids(parts, *special), REPAIRED
