"""Requests that the preprocessor cannot serve exactly go, as the client wrote them, to stock Dynamo."""

import asyncio
import contextlib
import time

import aiohttp
import orjson
from aiohttp import web

from .outcomes import Refusal
from .relay import Upstream, route

_PATIENCE_SECONDS = 60  # for a stock frontend that is starting again, or still loading the model


async def hand_over(stock: Upstream, request: web.BaseRequest, body: bytes) -> aiohttp.ClientResponse:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(aiohttp.ClientConnectorError):  # nothing was sent
            response = await stock.send(request, body)
            if response.status == 400 and (completed := _with_content(body)):
                response.release()
                return await stock.send(request, completed)
            if response.status not in (404, 503) or await _lists_model(stock, body):
                if response.status != 404:
                    return response
                response.release()  # it has found the model in the meantime
                return await stock.send(request, body)
            response.release()
        await asyncio.sleep(0.1)
    raise Refusal(503, "")


def _parsed(body: bytes) -> dict:
    with contextlib.suppress(ValueError):
        return orjson.loads(body)
    return {}


async def _lists_model(stock: Upstream, body: bytes) -> bool:
    response = await stock.get(route("MODELS", "/v1/models"))
    listed = [model["id"] for model in (await response.json())["data"]] if response.ok else []
    return _parsed(body).get("model") in listed


def _with_content(body: bytes) -> bytes | None:
    """The body with `content: ""` for null and [], on which many templates fail. None if it has neither."""
    request = _parsed(body)
    lacking = [m for m in request.get("messages", ()) if m.get("content") in (None, [])]
    for message in lacking:
        message["content"] = ""
    return orjson.dumps(request) if lacking else None
