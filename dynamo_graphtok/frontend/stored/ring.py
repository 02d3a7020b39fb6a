"""A store of values by digest, in memory that a pod's replicas share. It outlasts any one of them.

Entries are appended to a ring, so the newest overwrite the oldest and nothing is ever freed. Each bucket of
the index names its newest entry, and each entry the one before it in that bucket:

    | head | buckets ... | ... entry <- entry <- entry ...              |
                 `---------------------------------^       ^ head % size

A position counts all the bytes ever written, so an entry is intact while `head - position <= size`. One that
is used in the older half of the ring is written again, which keeps what is in use.
"""

import asyncio
import contextlib
import fcntl
import mmap
import os
import struct
import time
from collections.abc import AsyncIterator, Mapping, Sequence

_WORD_BYTES = 8
_BYTES_PER_BUCKET = 512
_LAST_USE = struct.Struct("d")
_HEADER = struct.Struct("d16sQI")  # the time of its last use, its key, the entry before it, its value's size
_RETRY_SECONDS, _TRIES = 0.001, 2000
_LEAST_BYTES = 1 << 16


def ring_memory(size: int) -> int:
    """Return the descriptor of an empty ring. Its pages take memory only once they are written."""
    descriptor = os.memfd_create("stored responses")
    os.ftruncate(descriptor, max(size, _LEAST_BYTES))
    return descriptor


class SharedRing:
    """One process's view of a `ring_memory`. A value expires `seconds` after its last use.

    Attributes:
        most_bytes: The most that one response may take, so that its end does not overwrite its start.
    """

    def __init__(self, descriptor: int, seconds: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0))
        self._descriptor, self._seconds = descriptor, seconds
        self._bucket_count = len(memory) // _BYTES_PER_BUCKET
        ring_start = (1 + self._bucket_count) * _WORD_BYTES
        self._head, self._buckets = memory[:_WORD_BYTES].cast("Q"), memory[_WORD_BYTES:ring_start].cast("Q")
        self._ring = memory[ring_start:]
        self.most_bytes = len(self._ring) // 4

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        async with self._locked():
            return [*map(self._use, keys)]

    async def put(self, values: Mapping[bytes, bytes | memoryview]) -> None:
        """Keep these values. A key always has the same value, so one that is here is only marked as used."""
        async with self._locked():
            for key, value in values.items():
                if not self._renew(self._find(key)):
                    self._append(key, value)

    async def aclose(self) -> None:
        os.close(self._descriptor)

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Take the kernel's lock, which a process that dies lets go. Waiting must not stop the event loop."""
        for _ in range(_TRIES):
            with contextlib.suppress(BlockingIOError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            raise TimeoutError("another replica holds the lock")
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _bucket(self, key: bytes) -> int:
        return int.from_bytes(key) % self._bucket_count

    def _find(self, key: bytes) -> int:
        """Return the position of the key's entry, or 0 if it has none or that has expired."""
        size, position = len(self._ring), self._buckets[self._bucket(key)]
        while position and self._head[0] - position <= size:
            last_use, found, before, _ = _HEADER.unpack_from(self._ring, position % size)
            if found == key:
                return position if time.monotonic() - last_use < self._seconds else 0
            position = before
        return 0

    def _renew(self, position: int) -> bool:
        """Mark an entry as used, unless it must be written again."""
        if not position or self._head[0] - position > len(self._ring) // 2:
            return False
        _LAST_USE.pack_into(self._ring, position % len(self._ring), time.monotonic())
        return True

    def _use(self, key: bytes) -> bytes | None:
        if not (position := self._find(key)):
            return None
        start = position % len(self._ring) + _HEADER.size
        *_, size = _HEADER.unpack_from(self._ring, start - _HEADER.size)
        value = bytes(self._ring[start : start + size])
        if not self._renew(position):
            self._append(key, value)
        return value

    def _append(self, key: bytes, value: bytes | memoryview) -> None:
        """The head moves first and the bucket last, so a process that dies here leaves no broken entry."""
        size, length, bucket = len(self._ring), _HEADER.size + len(value), self._bucket(key)
        position = self._head[0] or size  # 0 stands for no entry
        if position % size + length > size:
            position += size - position % size
        self._head[0], start = position + length, position % size
        _HEADER.pack_into(self._ring, start, time.monotonic(), key, self._buckets[bucket], len(value))
        self._ring[start + _HEADER.size : start + length] = value
        self._buckets[bucket] = position
