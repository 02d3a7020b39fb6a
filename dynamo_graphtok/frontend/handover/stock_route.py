"""Route a prompt's ids through the stock frontend, and turn its stream back into the worker's chunks."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

import aiohttp
import msgspec
import numpy as np
import orjson
from blake3 import blake3
from msgspec import Raw, Struct
from multidict import CIMultiDict, CIMultiDictProxy

from dynamo_graphtok.chat.outcomes import Refusal

from ..apis.conversion import dumps
from ..apis.settings import asks_for_worker
from ..compat.failures import known_status
from ..compat.headers import HINT_HEADERS
from ..compat.switches import Switches
from ..models.pins import WorkerPin
from ..reply.routes import Received
from .relay import end_to_end, pieces
from .stock import StockFrontend
from .stock_request import StockRequest

_ABOUT_THE_BODY = ("content-length", "content-encoding", "accept-encoding")
_LOADING_SECONDS, _POLL_SECONDS = 20, 0.1
_LONGEST_SESSION = 256
_MOST_HEADERS = 90  # Dynamo takes 100, and a few are added
_MEANINGFUL = ("x-dynamo-", "x-claude-code-", "x-codex-", "x-session-", "x-tenant-", "thread-", "trace")
_TOKEN_PREFIX = len("token_id:")
_ROUTERS_FIELDS = ("worker_id", "timing", "token_ids")
_ENGINES_FIELDS = ("prompt_logprobs", "routed_experts")


class _StockChoice(Struct):
    logprobs: dict[str, Any] | None = None


class _StockChunk(Struct):
    """Stock's own reading of the reply is skipped."""

    choices: list[_StockChoice] = []
    nvext: dict[str, Raw] = {}
    usage: dict[str, Any] | None = None
    error: dict[str, Any] | None = None


_stock_chunk, _value = msgspec.json.Decoder(_StockChunk).decode, msgspec.json.Decoder().decode


def stock_headers(
    given: CIMultiDictProxy[str], session: str | None, pin: WorkerPin | None, switches: Switches
) -> CIMultiDict[str]:
    """Return the client's headers that stock is to see. `session` is the one that they name."""
    unwanted = (*_ABOUT_THE_BODY, "x-dynamo-request-id", *(HINT_HEADERS if switches.no_nvext or pin else ()))
    readable = [pair for pair in end_to_end(given, unwanted).items() if pair[1].isascii()]
    if len(readable) > _MOST_HEADERS:  # others are read only for a request trace
        meaningful = (*_MEANINGFUL, switches.metadata_prefix)
        readable.sort(key=lambda pair: not pair[0].lower().startswith(meaningful))
    headers = CIMultiDict(readable[:_MOST_HEADERS])
    if session and switches.session_affinity and (pin or len(session) > _LONGEST_SESSION):
        # Stock refuses a longer name, and a session that it has bound to another worker than the pinned one.
        headers["x-dynamo-session-id"] = blake3(f"{session} {pin and pin.worker}".encode()).hexdigest()
    return headers


class StockRoute:
    """A `WorkerRoute` for one choice of one prompt. Stock gives no ids back for a reply that has several."""

    def __init__(
        self,
        stock: StockFrontend,
        request: StockRequest,
        ids: bytes,
        choice: int,
        headers: Mapping[str, str],
        pin: WorkerPin | None,
    ) -> None:
        fields = request.fields
        self._stock, self._path, self._headers, self._model = stock, request.path, headers, fields["model"]
        nvext = fields["nvext"] | {"token_data": np.frombuffer(ids, "<u4")}
        self._is_query = asks_for_worker(nvext.get("annotations", ()))
        self._pin = pin
        if pin:
            nvext["backend_instance_id"] = nvext["decode_worker_id"] = pin.worker
        if choice and "seed" in fields:  # as vLLM seeds its choices
            fields = fields | {"seed": (fields["seed"] + choice) % (1 << 63)}
        self._fields = fields | {"nvext": nvext}
        self._response: aiohttp.ClientResponse | None = None

    async def open(self) -> AsyncIterator[Any]:
        body, self._fields = dumps(self._fields), {}
        deadline = time.monotonic() + _LOADING_SECONDS
        for attempt in itertools.count(1):
            self._response = response = await self._stock.post(self._path, body, self._headers, self._model)
            if response.ok:
                break
            page = await response.read()
            if response.status != 400 or not self._pin or time.monotonic() > deadline:
                raise _refusal(response.status, orjson.loads(page))
            if attempt >= self._pin.attempts:  # stock has not loaded that set of workers yet
                await asyncio.sleep(_POLL_SECONDS)
        return self._chunks(response)

    def cancel(self) -> None:
        if self._response:
            self._response.close()  # Dynamo cancels the request of a client that has left

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncGenerator[Received]:
        """Yield one chunk for each read, and a last one with the finish reason and the usage."""
        last: dict[str, Any] = {"token_ids": [], "finish_reason": "stop" if self._is_query else None}
        rest, count = bytearray(), 0
        # If stock ends, the reply is left without a finish reason.
        with contextlib.closing(response), contextlib.suppress(aiohttp.ClientError):
            async for data in pieces(response, self._stock.merge_seconds):
                rest += data
                if b"\n" not in data:  # one event can have many megabytes
                    continue
                *lines, rest = rest.split(b"\n")
                given = [_stock_chunk(line[6:]) for line in lines if line.startswith(b"data: {")]
                if (chunk := _merged(given, last))["token_ids"] or len(chunk) > 1:
                    count += len(chunk["token_ids"])
                    yield Received(chunk)
                for error in filter(None, [each.error for each in given]):
                    raise _refusal(error["code"], error)
        if count < (last.get("completion_usage") or {}).get("completion_tokens", 0):
            raise Refusal(
                502, "The stock Dynamo frontend, which routed this request, lost part of the reply."
            )
        yield Received(last)


def _refusal(status: int, error: dict[str, Any]) -> Refusal:
    return Refusal(known_status(status), error["message"])


def _merged(given: list[_StockChunk], last: dict[str, Any]) -> dict[str, Any]:
    """Return the worker's chunk that these add up to. What ends the reply goes into `last`."""
    chunk: dict[str, Any] = {"token_ids": []}
    for each in given:
        nvext = {name: raw if name == "prompt_logprobs" else _value(raw) for name, raw in each.nvext.items()}
        chunk["token_ids"] += nvext.pop("completion_token_ids", ())
        if each.usage:
            last["completion_usage"] = each.usage | {"completion_tokens_details": None}
        if each.choices and (logprobs := each.choices[0].logprobs):
            for name, values in zip(
                ("scored_ids", "log_probs", "top_logprobs"), _scores(logprobs), strict=True
            ):
                chunk.setdefault(name, []).extend(values)
        if not nvext:
            continue
        if reason := nvext.get("detailed_finish_reason"):
            last |= {"finish_reason": reason, "stop_reason": nvext.get("stop_reason")}
        chunk.setdefault("routing", {}).update(
            {name: nvext[name] for name in _ROUTERS_FIELDS if name in nvext}
        )
        engines = {name: nvext[name] for name in _ENGINES_FIELDS if name in nvext}
        chunk.setdefault("engine_data", {}).update(nvext.get("engine_data") or {}, **engines)
    return chunk


def _scores(logprobs: dict[str, Any]) -> tuple[list[int], list[float], list[Any]]:
    """Read the logprobs of a chat or a completions chunk, whose tokens are named by their ids."""
    if "tokens" in logprobs:
        names, values = logprobs["tokens"], logprobs["token_logprobs"]
        tops = [[*(top or {}).items()] for top in logprobs["top_logprobs"]] or [[]] * len(names)
    else:
        entries = logprobs["content"] or ()
        names, values = [each["token"] for each in entries], [each["logprob"] for each in entries]
        tops = [[(top["token"], top["logprob"]) for top in each["top_logprobs"]] for each in entries]
    candidates = [
        [{"token_id": int(name[_TOKEN_PREFIX:]), "logprob": logprob} for name, logprob in top] for top in tops
    ]
    return [int(name[_TOKEN_PREFIX:]) for name in names], values, candidates
