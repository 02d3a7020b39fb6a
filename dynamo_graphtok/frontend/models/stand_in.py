"""Asks this process's Dynamo server for what only it can give: a trace's context, or its choice of workers.

A served request does not cross that server. But Python cannot make a context that belongs to a trace, and
cannot see how Dynamo weighs several sets of workers for one model, as during a rolling update. In those
cases a stand-in request of a few bytes goes there. Dynamo calls the hook of the set that it chose with the
context that it made, and the stand-in stays open until the real request ends, so that its span covers it.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import orjson
from multidict import CIMultiDictProxy

from dynamo_graphtok.chat.outcomes import HandOver, Refusal

from ..compat.failures import known_status
from ..compat.headers import TRACE_HEADERS
from ..compat.switches import route
from ..handover.relay import Upstream

_KEY = "graphtok-stand-in"


@dataclass
class StandInResult:
    """What Dynamo gave the hook for one stand-in request."""

    model: Any = None  # what the chosen hook was registered with
    context: Any = None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class StandInRequests:
    """Sends stand-in requests, and is the hook at which they arrive."""

    def __init__(self, dynamo: Upstream, metadata_prefix: str) -> None:
        self._dynamo = dynamo
        self._header = metadata_prefix + _KEY  # Dynamo copies such a header into the context
        self._open: dict[str, StandInResult] = {}

    @contextlib.asynccontextmanager
    async def send(self, name: str, headers: CIMultiDictProxy[str]) -> AsyncIterator[StandInResult]:
        """Raises `Refusal`, in Dynamo's words, if it cannot serve the model."""
        number = secrets.token_hex(16)
        result = self._open[number] = StandInResult()
        passed = {header: headers[header] for header in TRACE_HEADERS if header in headers}
        body = orjson.dumps({"model": name, "messages": [{"role": "user", "content": "."}], "stream": True})
        try:
            path = route("CHAT", "/v1/chat/completions")
            async with await self._dynamo.post(path, body, passed | {self._header: number}) as response:
                if not response.ok:
                    page = await response.read()
                    raise Refusal(
                        known_status(response.status), orjson.loads(page)["message"] if page else ""
                    )
                if result.context is None:
                    raise HandOver("worker")
                try:
                    yield result
                finally:
                    result.done.set()
                await response.read()
        finally:
            result.done.set()
            del self._open[number]

    def hook(self, model: Any, request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
        """Dynamo calls this on a thread of its own, before it sends the response's headers."""
        if result := self._open.get(context.metadata.pop(_KEY, "")):
            result.model, result.context = model, context.detached(context.id())
        return _empty_reply(request["model"], result)


async def _empty_reply(name: str, result: StandInResult | None) -> AsyncIterator[dict[str, Any]]:
    if result is None:  # the client has left, or went round the frontend
        raise ConnectionError("no request is waiting for this stand-in")
    chunk = {"id": "", "object": "chat.completion.chunk", "created": 0, "model": name}
    yield chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "."}}]}
    await result.done.wait()
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
