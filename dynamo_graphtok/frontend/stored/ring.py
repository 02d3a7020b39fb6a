"""A store of values by digest, in memory that a pod's replicas share. It outlasts any one of them.

Entries are appended to a ring, so the newest overwrite the oldest and nothing is ever freed. Each bucket of
the index names its newest entry, and each entry the one before it in that bucket:

    | head | buckets ... | ... entry <- entry <- entry ...              |
                 `---------------------------------^       ^ head % size

A position counts all the bytes ever written, so an entry is intact while `head - position <= size`. One that
is used in the older half of the ring is written again, which keeps what is in use. A value that grows is
given spare room, and is replaced where it lies for as long as it fits.
"""

import asyncio
import contextlib
import fcntl
import math
import mmap
import os
import secrets
import struct
import threading
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from dynamo_graphtok.tokenizer.memory import memory_file

# The memory begins with a secret, and then these words. Each sector of the ring has a count of its values.
_SECRET_BYTES, _WORD_BYTES = 32, 8
_HEAD, _SIZE, _START, _BUCKET_COUNT, _COUNTS = range(5)
_SECTORS = 64
_BUCKETS = _COUNTS + 2 * _SECTORS
_BYTES_PER_BUCKET = 512
# An entry begins with the time of its last use, its key, the entry before it, its room and its value's size.
_HEADER, _LAST_USE, _VALUE_SIZE = struct.Struct("d16sQQQ"), struct.Struct("d"), struct.Struct("Q")
_SPARE_SHARE = 8  # a value that grows gets this part of its size as spare room
_RETRY_SECONDS, _TRIES = 0.001, 2000
_BRIEF_RETRY_SECONDS, _BRIEF_WAIT_SECONDS = 0.00002, 0.02
_LEAST_BYTES = 1 << 16


def _ring_start(buckets: int) -> int:
    return _SECRET_BYTES + (_BUCKETS + buckets) * _WORD_BYTES


def ring_memory(size: int) -> int:
    """Return the descriptor of an empty ring. Its pages take memory only once they are written."""
    descriptor, size = memory_file("graphtok ring"), max(size, _LEAST_BYTES)
    os.ftruncate(descriptor, size)
    buckets = size // _BYTES_PER_BUCKET
    size -= _ring_start(buckets)
    words = struct.pack("4Q", size, size, size, buckets)  # the head starts a lap ahead: 0 stands for no entry
    os.write(descriptor, secrets.token_bytes(_SECRET_BYTES) + words)
    return descriptor


class SharedRing:
    """One process's view of a `ring_memory`. A value expires `seconds` after its last use.

    `get` and `put` are for values that never change, and wait for the lock. `read` and the methods after it
    are for a cache, and are called inside `briefly_locked`.

    Attributes:
        secret: Random bytes, the same in every process that has this memory.
    """

    def __init__(self, descriptor: int, seconds: float = math.inf) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0))
        self._descriptor, self._seconds = descriptor, seconds
        self.secret = bytes(memory[:_SECRET_BYTES])
        self._bucket_count = memory[_SECRET_BYTES : _ring_start(0)].cast("Q")[_BUCKET_COUNT]
        start = _ring_start(self._bucket_count)
        self._words, self._ring = memory[_SECRET_BYTES:start].cast("Q"), memory[start:]
        self._threads = threading.Lock()  # the kernel's lock is the whole process's
        self._is_stuck = False

    @property
    def most_bytes(self) -> int:
        """The most that one user of the ring may write at a time, so that its end spares its start."""
        return self._words[_SIZE] // 4

    @property
    def nbytes(self) -> int:
        """How much of the ring has been written."""
        return min(self._words[_HEAD] - self._words[_START], self._words[_SIZE])

    @property
    def count(self) -> int:
        """How many keys have a value that grows, apart from those in the sector that is being overwritten."""
        last = self._sector(self._words[_HEAD])
        return sum([self._words[self._counter(last - back)] for back in range(_SECTORS)])

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        async with self._locked():
            return [*map(self._use, keys)]

    async def put(self, values: Mapping[bytes, bytes | memoryview]) -> None:
        """Keep these values. A key always has the same value, so one that is here is only marked as used."""
        async with self._locked():
            for key, value in values.items():
                if not self._renew(self._find(key)[0]):
                    self._append(key, [value], len(value))

    async def aclose(self) -> None:
        os.close(self._descriptor)

    @contextlib.contextmanager
    def briefly_locked(self) -> Iterator[bool]:
        """Take the lock on any thread, and tell whether that worked.

        A process that is stopped may hold it for long. So after one wait in vain, calls only try once.
        """
        with self._threads:
            until = time.monotonic() + _BRIEF_WAIT_SECONDS
            while not (has_lock := self._try_lock()) and not self._is_stuck and time.monotonic() < until:
                time.sleep(_BRIEF_RETRY_SECONDS)
            self._is_stuck = not has_lock
            try:
                yield has_lock
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def read(self, key: bytes, most_bytes: float = math.inf) -> bytes:
        """Return a value, or nothing if there is none or it is larger than `most_bytes`."""
        position, _, size = self._find(key)
        start = position % self._words[_SIZE] + _HEADER.size
        return bytes(self._ring[start : start + size]) if size <= most_bytes else b""

    def ends_with(self, key: bytes, end: bytes) -> bool:
        position, _, size = self._find(key)
        stop = position % self._words[_SIZE] + _HEADER.size + size
        return size >= len(end) and self._ring[stop - len(end) : stop] == end

    def replace(self, key: bytes, *parts: bytes, grows: bool = False, same: int = 0) -> bool:
        """Make the parts, joined, the key's value, and tell whether it could stay where it was.

        The first `same` bytes of the first part must be those of the present value, and are then not written.
        A process that dies here leaves the key with its old value or with none.
        """
        (position, room, _), size = self._find(key), sum(map(len, parts))
        if size <= room and self._renew(position):
            self._write(position, [memoryview(parts[0])[same:], *parts[1:]], same)
            return True
        if size <= self.most_bytes:
            new = self._append(key, parts, size + size // _SPARE_SHARE if grows else size)
            if grows:
                self._words[self._counter(self._sector(new))] += 1
                if position and self._words[old := self._counter(self._sector(position))]:
                    self._words[old] -= 1
        return False

    def shrink(self, size: int) -> None:
        """If the memory is larger than `size`, empty the ring and give the rest back."""
        words, start = self._words, _ring_start(self._bucket_count)
        if (size := max(size, _LEAST_BYTES, start + _LEAST_BYTES // 2) - start) < words[_SIZE]:
            self._advance(words[_HEAD] + 2 * words[_SIZE])
            words[_START], words[_SIZE] = words[_HEAD], size
            os.ftruncate(self._descriptor, start + size)

    def _try_lock(self) -> bool:
        """Take the kernel's lock, which a process that dies lets go."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Wait for the lock without stopping the event loop."""
        for _ in range(_TRIES):
            if self._try_lock():
                break
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            raise TimeoutError("another replica holds the lock")
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _bucket(self, key: bytes) -> int:
        return _BUCKETS + int.from_bytes(key) % self._bucket_count

    def _sector(self, position: int) -> int:
        return position * _SECTORS // self._words[_SIZE]

    def _counter(self, sector: int) -> int:
        return _COUNTS + sector % (2 * _SECTORS)

    def _find(self, key: bytes) -> tuple[int, int, int]:
        """Return the position, room and size of the key's entry, or zeros if it has none or that expired."""
        words = self._words
        head, size, position = words[_HEAD], words[_SIZE], words[self._bucket(key)]
        while position and head - position <= size:
            last_use, found, before, room, length = _HEADER.unpack_from(self._ring, position % size)
            if found == key:
                return (position, room, length) if time.monotonic() - last_use < self._seconds else (0, 0, 0)
            position = before
        return 0, 0, 0

    def _renew(self, position: int) -> bool:
        """Mark an entry as used, unless it must be written again."""
        size = self._words[_SIZE]
        if not position or self._words[_HEAD] - position > size // 2:
            return False
        _LAST_USE.pack_into(self._ring, position % size, time.monotonic())
        return True

    def _use(self, key: bytes) -> bytes | None:
        if not (position := self._find(key)[0]):
            return None
        value = self.read(key)
        if not self._renew(position):
            self._append(key, [value], len(value))
        return value

    def _advance(self, head: int) -> None:
        for sector in range(self._sector(self._words[_HEAD]), self._sector(head)):
            self._words[self._counter(sector + 1)] = 0
        self._words[_HEAD] = head

    def _append(self, key: bytes, parts: Sequence[bytes | memoryview], room: int) -> int:
        """The head moves first and the bucket last, so a process that dies here leaves no broken entry."""
        words, length, bucket = self._words, _HEADER.size + room, self._bucket(key)
        position, size = words[_HEAD], words[_SIZE]
        if position % size + length > size:
            position += size - position % size
        self._advance(position + length)
        _HEADER.pack_into(self._ring, position % size, time.monotonic(), key, words[bucket], room, 0)
        self._write(position, parts)
        words[bucket] = position
        return position

    def _write(self, position: int, parts: Sequence[bytes | memoryview], skipped: int = 0) -> None:
        """The value's size is zero until all of it is there."""
        ring = self._ring
        start = position % self._words[_SIZE] + _HEADER.size
        end = start + skipped
        _VALUE_SIZE.pack_into(ring, start - _VALUE_SIZE.size, 0)
        for part in parts:
            ring[end : end + len(part)] = part
            end += len(part)
        _VALUE_SIZE.pack_into(ring, start - _VALUE_SIZE.size, end - start)
