"""Reads request bodies, and bounds the memory and the work of those that wait for their ids."""

import asyncio
from typing import Self

from aiohttp import StreamReader, web

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.tokenizer.memory import trim_heap

from ..compat.failures import OVERLOADED

_REQUEST_BYTES = 16 << 10  # what a request holds, and roughly costs, however short it is
_SLOWEST_UPLOAD = 4096  # bytes a second. One that sends less falls behind, as if it had paused.
_YIELDS_AFTER_SECONDS = 2  # an upload that is this far behind gives up its room when the queue is full
_TRIM_FROM_BYTES, _TRIM_AFTER_SECONDS = 4 << 20, 2


class Queue:
    """A request is in the queue from the first byte of its body until it has its ids or is handed over.

    Attributes:
        depth: The requests in it whose bodies are whole.
        nbytes: The bytes that have come, so a slow sender holds only what it has sent.
        uploads: The places that wait for more of their bodies. Each may fall `stall_seconds` behind.
    """

    def __init__(self, max_depth: int, max_bytes: int, body_limit_mb: int, stall_seconds: float) -> None:
        self.max_depth, self.max_bytes, self.body_limit_mb = max_depth, max_bytes, body_limit_mb
        self.stall_seconds = stall_seconds
        self.depth = self.nbytes = 0
        self.uploads: set[Place] = set()
        self._trims_at = 0.0

    def trim_soon(self) -> None:
        """Give the memory that a huge request has freed back to the system, in a thread and not too often."""
        loop = asyncio.get_running_loop()
        if loop.time() > self._trims_at:
            self._trims_at = loop.time() + _TRIM_AFTER_SECONDS
            loop.call_at(self._trims_at, loop.run_in_executor, None, trim_heap)


class Place:
    """One request's place in the queue. Use it in a `with` block."""

    _limit: asyncio.Timeout
    _kept_up_until: float  # when its upload last kept the slowest pace

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._nbytes = self._depth = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        if self._nbytes > _TRIM_FROM_BYTES:
            self._queue.trim_soon()
        self._queue.nbytes -= self._nbytes
        self._queue.depth -= self._depth
        self._nbytes = self._depth = 0

    async def read(self, request: web.BaseRequest) -> bytes:
        """Read the body.

        Raises:
            Refusal: It is too large (413), it has stopped coming (408), or the queue is full (529).
        """
        self._check_size(request.content_length or 0)
        self.grow(_REQUEST_BYTES)
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces = await self._upload(request.content)
        self._depth = 1
        self._queue.depth += 1
        return b"".join(pieces)

    async def _upload(self, content: StreamReader) -> list[bytes]:
        queue, now, pieces = self._queue, asyncio.get_running_loop().time, []
        self._kept_up_until = now()
        queue.uploads.add(self)
        try:
            async with asyncio.timeout(None) as self._limit:
                while not content.at_eof():
                    if not content.is_eof():  # a body that has all come needs no timer
                        self._limit.reschedule(self._kept_up_until + queue.stall_seconds)
                    piece, _ = await content.readchunk()
                    if self not in queue.uploads:
                        raise TimeoutError
                    pieces.append(piece)
                    self._kept_up_until = min(now(), self._kept_up_until + len(piece) / _SLOWEST_UPLOAD)
                    self.grow(len(piece))
        except TimeoutError:
            if self not in queue.uploads:
                raise _full() from None
            raise Refusal(408, "The request's body stopped arriving.") from None
        finally:
            queue.uploads.discard(self)
        return pieces

    def grow(self, size: int) -> None:
        """Take room for more of the request. Raises `Refusal` if it is then too large, or there is none."""
        self._check_size(self._nbytes + size - _REQUEST_BYTES)
        queue = self._queue
        if not self._has_room(size):
            for other in queue.uploads - {self}:
                other._yield_if_stalled()
        if not self._has_room(size) or (not self._depth and queue.depth >= queue.max_depth):
            raise _full()
        self._nbytes += size
        queue.nbytes += size

    def _has_room(self, size: int) -> bool:
        """A request that is alone in the queue always has."""
        return self._queue.nbytes + size <= self._queue.max_bytes or self._queue.nbytes == self._nbytes

    def _yield_if_stalled(self) -> None:
        now = asyncio.get_running_loop().time()
        if now - self._kept_up_until > _YIELDS_AFTER_SECONDS and not self._limit.expired():
            self._queue.uploads.remove(self)
            self._limit.reschedule(now)
            self.leave()

    def _check_size(self, size: int) -> None:
        if size > (limit := self._queue.body_limit_mb) << 20:
            raise Refusal(413, f"Request body exceeds the limit of {limit} MB set by DYN_HTTP_BODY_LIMIT_MB")


def _full() -> Refusal:
    # Not 429, which Codex takes for a spent quota and never retries.
    return Refusal(OVERLOADED, "Too many requests are waiting to be tokenized. Try again shortly.")
