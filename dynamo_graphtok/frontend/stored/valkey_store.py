"""A store of values by digest on a Valkey or Redis server, which several pods can share."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from valkey import ValkeyError
from valkey.asyncio import BlockingConnectionPool, Valkey

_PREFIX = b"graphtok:"
_CONNECTIONS = 16
_ANSWER_SECONDS = 2


class ValkeyStore:
    """Has the methods of `SharedRing`. The server's `maxmemory` bounds its bytes."""

    most_bytes = sys.maxsize

    def __init__(self, url: str, seconds: int) -> None:
        pool = BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS)
        self._client, self._seconds = Valkey.from_pool(pool), seconds

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        async with self._commands() as commands:
            for key in keys:
                commands.getex(_PREFIX + key, self._seconds)
            return await commands.execute()

    async def put(self, values: Mapping[bytes, bytes | memoryview]) -> None:
        async with self._commands() as commands:
            for key in values:
                commands.expire(_PREFIX + key, self._seconds)
            for (key, value), is_there in zip(values.items(), await commands.execute(), strict=True):
                if not is_there:
                    commands.set(_PREFIX + key, value, self._seconds)
            await commands.execute()

    async def aclose(self) -> None:
        await self._client.aclose()

    @contextlib.asynccontextmanager
    async def _commands(self) -> AsyncIterator[Any]:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS), self._client.pipeline(transaction=False) as commands:
                yield commands
        except ValkeyError as error:
            # The library's message may quote the command, and so a prompt.
            raise ConnectionError(type(error).__name__) from None
