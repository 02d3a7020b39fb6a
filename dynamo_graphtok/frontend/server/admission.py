"""Reads request bodies, and bounds the memory and the work of those that wait for their ids."""

from typing import Self

from aiohttp import web

from dynamo_graphtok.chat.outcomes import Refusal

from ..compat.failures import OVERLOADED

_REQUEST_BYTES = 16 << 10  # what a request holds, and roughly costs, however short it is


class Queue:
    """A request is in the queue from the first byte of its body until it has its ids or is handed over.

    Attributes:
        depth: The requests in it whose bodies are whole.
        nbytes: The bytes that have come, so a slow sender holds only what it has sent.
    """

    def __init__(self, max_depth: int, max_bytes: int, body_limit_mb: int) -> None:
        self.max_depth, self.max_bytes, self.body_limit_mb = max_depth, max_bytes, body_limit_mb
        self.depth = self.nbytes = 0


class Place:
    """One request's place in the queue. Use it in a `with` block."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._nbytes = self._depth = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        self._queue.nbytes -= self._nbytes
        self._queue.depth -= self._depth
        self._nbytes = self._depth = 0

    async def read(self, request: web.BaseRequest) -> bytes:
        """Read the body. Raises `Refusal` with 413 if it is too large, and with 529 if the queue is full."""
        self._check_size(request.content_length or 0)
        self._take(_REQUEST_BYTES)
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces, content = [], request.content
        while not content.at_eof():
            piece, _ = await content.readchunk()
            pieces.append(piece)
            self._take(len(piece))
            self._check_size(self._nbytes - _REQUEST_BYTES)
        self._depth = 1
        self._queue.depth += 1
        return b"".join(pieces)

    def _take(self, size: int) -> None:
        queue = self._queue
        is_alone = queue.nbytes == self._nbytes
        if queue.depth >= queue.max_depth or (queue.nbytes + size > queue.max_bytes and not is_alone):
            # Not 429, which Codex takes for a spent quota and never retries.
            raise Refusal(OVERLOADED, "Too many requests are waiting to be tokenized. Try again shortly.")
        self._nbytes += size
        queue.nbytes += size

    def _check_size(self, size: int) -> None:
        if size > (limit := self._queue.body_limit_mb) << 20:
            raise Refusal(413, f"Request body exceeds the limit of {limit} MB set by DYN_HTTP_BODY_LIMIT_MB")
