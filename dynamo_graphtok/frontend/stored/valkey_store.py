"""A store of values by digest on a Valkey or Redis server, which several pods can share."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Mapping, Sequence

from valkey import ValkeyError
from valkey.asyncio import BlockingConnectionPool, Valkey

_PREFIX = b"graphtok:"
_CONNECTIONS = 16
_ANSWER_SECONDS = 2
# Runs one command for each key. The client takes several times as long to send them one by one.
_FOR_EACH = """
local results = {}
for index, key in ipairs(KEYS) do results[index] = redis.call(ARGV[1], key, unpack(ARGV, 2)) end
return results
"""


class ValkeyStore:
    """Has the methods of `SharedRing`. The server's `maxmemory` bounds its bytes."""

    most_bytes = sys.maxsize

    def __init__(self, url: str, seconds: int) -> None:
        pool = BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS)
        self._client, self._seconds = Valkey.from_pool(pool), seconds
        self._for_each = self._client.register_script(_FOR_EACH)

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        async with _in_time():
            return await self._for_each([_PREFIX + key for key in keys], ["GETEX", "EX", self._seconds])

    async def put(self, values: Mapping[bytes, bytes | memoryview]) -> None:
        keys = [_PREFIX + key for key in values]
        async with _in_time(), self._client.pipeline(transaction=False) as writes:
            renewed = await self._for_each(keys, ["EXPIRE", self._seconds])
            for key, value, is_there in zip(keys, values.values(), renewed, strict=True):
                if not is_there:
                    writes.set(key, value, self._seconds)
            await writes.execute()

    async def aclose(self) -> None:
        await self._client.aclose()


@contextlib.asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            yield
    except ValkeyError as error:
        # The library's message may quote the command, and so a prompt.
        raise ConnectionError(type(error).__name__) from None
