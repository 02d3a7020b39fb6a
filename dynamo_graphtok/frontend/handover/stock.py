"""Hands the requests that are not served here to a stock Dynamo frontend on loopback, each exactly once."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import aiohttp
import msgspec
import numpy as np
import orjson
from aiohttp import web
from msgspec import Raw

from dynamo_graphtok.chat.outcomes import Refusal

from ..apis.base import UNREADABLE
from ..apis.raw_json import raw_fields
from ..models.listing import ModelListing
from ..prompt.transcript import Transcript
from .relay import Upstream

_PATIENCE_SECONDS = 60  # for a stock frontend that is starting again, or still loading the model
_POLL_SECONDS = 0.1
_STAND_IN = Raw(b'{"role":"user","content":"."}')  # valid in all three APIs
_TURN_MESSAGES = 64


class _Named(msgspec.Struct):
    model: str


def model_of(body: bytes) -> str | None:
    with contextlib.suppress(*UNREADABLE):
        return msgspec.json.decode(body, type=_Named).model
    return None


def with_last_turn(body: bytes, list_name: str, messages: Transcript, *, whole: bool = False) -> bytes:
    """Return a request with only the messages that stock needs beside our ids. `body` has its other fields.

    Stock still parses and renders the messages, only to see how the prompt ends. So all before the last
    reply are left out, unless it needs the `whole` conversation.
    """
    fields = raw_fields(body)
    recent = range(len(messages) - 1, max(len(messages) - _TURN_MESSAGES, 0), -1)
    replies = (index for index in recent if messages[index]["role"] == "assistant")
    if not whole and (last_reply := next(replies, None)):
        fields[list_name] = Raw(b"[%b]" % b",".join([_STAND_IN, *messages.elements_from(last_reply)]))
    elif elements := messages.elements_from(0):
        fields[list_name] = Raw(b"[%b]" % b",".join(elements))
    return msgspec.json.encode(fields)


def with_ids(body: bytes, ids: bytes) -> bytes:
    """Return a request in which stock Dynamo finds the prompt's ids, and so tokenizes nothing."""
    fields = raw_fields(body)
    nvext = msgspec.json.decode(fields.get("nvext", b"null")) or {}
    nvext["token_data"] = np.frombuffer(ids, "<u4")
    fields["nvext"] = Raw(orjson.dumps(nvext, option=orjson.OPT_SERIALIZE_NUMPY))
    return msgspec.json.encode(fields)


class StockFrontend:
    """The stock frontend. `ours` lists the models that this process's Dynamo has discovered."""

    def __init__(self, upstream: Upstream, ours: ModelListing) -> None:
        self.upstream, self._ours = upstream, ours
        self._listing = ModelListing(upstream)

    async def send(
        self, request: web.BaseRequest, body: bytes, model: str | None, on_sending: Callable[[], None]
    ) -> aiohttp.ClientResponse:
        """Wait until stock is up and has `model`, if that is given and exists, and then send the request."""
        deadline, has_waited = time.monotonic() + _PATIENCE_SECONDS, False
        while time.monotonic() < deadline:
            if (
                model is None
                or await self._listing.has(model, fresh=True)
                or not await self._ours.has(model, fresh=True)
            ):
                if has_waited:  # Dynamo lists a model a moment before it can route to it
                    await asyncio.sleep(_POLL_SECONDS)
                on_sending()
                with contextlib.suppress(aiohttp.ClientConnectorError):  # nothing was sent
                    return await self.upstream.send(request, body)
            has_waited = True
            await asyncio.sleep(_POLL_SECONDS)
        raise Refusal(503, "The stock Dynamo frontend, which this request needs, is not ready.")
