"""A request's way to a worker, and the chunks that come back."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple, Protocol


class WorkerRoute(Protocol):
    """One request to a worker: through Dynamo's routed engine, or through the stock frontend."""

    async def open(self) -> AsyncIterator[Any]:
        """Send it, and let go of it. Each item's `data()` is a worker's chunk, or None for an annotation."""

    def cancel(self) -> None:
        """Stop a reply that has not ended."""


class Received(NamedTuple):
    """A chunk in the form in which the routed engine gives it."""

    chunk: dict[str, Any]

    def data(self) -> dict[str, Any]:
        return self.chunk


class EngineRoute(NamedTuple):
    router: Any  # Dynamo's RoutedEngine
    request: dict[str, Any]
    context: Any

    async def open(self) -> AsyncIterator[Any]:
        """With disaggregated workers, this returns only after the prefill."""
        routing = self.router.generate(self.request, context=self.context)
        self.request.clear()
        return await routing

    def cancel(self) -> None:
        self.context.stop_generating()


class ChoiceChunks:
    """The chunks of one choice, among the several that a worker's stream interleaves."""

    def __init__(self) -> None:
        self.queue: asyncio.Queue[Received | Exception] = asyncio.Queue()

    def __aiter__(self) -> "ChoiceChunks":
        return self

    async def __anext__(self) -> Received:
        if isinstance(item := await self.queue.get(), Exception):
            raise item
        return item


async def deal(chunks: AsyncIterator[Any], choices: list[ChoiceChunks]) -> None:
    """Give each chunk to its choice, and the stream's end or failure to all."""
    end: Exception = StopAsyncIteration()
    try:
        async for item in chunks:
            if (chunk := item.data()) is not None:
                choices[chunk.get("index") or 0].queue.put_nowait(Received(chunk))
    except Exception as error:
        end = error
    for choice in choices:
        choice.queue.put_nowait(end)
