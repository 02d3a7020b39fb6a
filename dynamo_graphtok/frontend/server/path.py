"""The path of a request on any of the three APIs: read, tokenize, route and answer, or else hand over."""

import contextlib
import functools
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from aiohttp import web

from dynamo_graphtok.chat.outcomes import HandOver

from ..apis.base import UNREADABLE, Api, Reply
from ..apis.responses import RESPONSES
from ..apis.responses.items import RefersToStore
from ..compat import headers as dynamo_headers
from ..compat.switches import Switches
from ..compat.worker_request import ask_for_interval
from ..handover.for_stock import for_stock
from ..handover.relay import relay
from ..handover.stock import StockFrontend, model_of, with_ids, with_last_turn
from ..metrics.replica import Metrics
from ..metrics.requests import RequestRecord
from ..models.registry import ModelRegistry
from ..prompt.history import History
from ..prompt.turn import TokenizedPrompt, Turn
from ..reply.delivery import Delivery
from ..stored.responses import StoredResponses
from .admission import Place, Queue
from .gate import Gate

_Result = TypeVar("_Result")
_NOT_IN_A_HEADER = re.compile(r"[^\w./+-]", re.ASCII)
_LEFT_OUT_CHARACTERS = 512


@dataclass(slots=True)
class Transfer:
    """A request for the stock frontend."""

    reason: str
    body: bytes
    headers: dict[str, str]  # for the response
    model: str | None = None
    ids: bytes = b""  # the prompt's, if they were made here


def tokenized_headers(turn: Turn, prompt: TokenizedPrompt) -> dict[str, str]:
    """Return the response headers that tell a client how its prompt was made."""
    encoded = prompt.encoded
    headers = {
        "x-graphtok-tokens": str(encoded.tokens),
        "x-graphtok-engine": encoded.engine,
        "x-graphtok-tokenize-ms": f"{encoded.seconds * 1000:.3f}",
    }
    return (
        headers
        | _left_out_header(turn.toolset.left_out)
        | _left_out_header(turn.request.left_out_files, "files")
    )


def _tenants(request: web.BaseRequest) -> Sequence[str]:
    return request.headers.getall(dynamo_headers.TENANT, ())


def _left_out_header(types: Sequence[str], what: str = "tools") -> dict[str, str]:
    if not types:
        return {}
    names = ", ".join(_NOT_IN_A_HEADER.sub("_", name) for name in types)
    return {f"x-graphtok-{what}-left-out": names[:_LEFT_OUT_CHARACTERS]}


@dataclass(frozen=True)
class RequestPath:
    queue: Queue
    gate: Gate
    history: History
    stored: StoredResponses
    models: ModelRegistry
    stock: StockFrontend
    metrics: Metrics
    switches: Switches
    merge_seconds: float

    def turn(self, api: Api, body: bytes, request: web.BaseRequest) -> Turn:
        return Turn(api, body, _tenants(request), self.history, self.switches)

    async def with_body(
        self, request: web.BaseRequest, place: Place, use: Callable[[bytes], Awaitable[_Result]]
    ) -> _Result:
        """Read the body and `use` it. One that refers to stored responses is used again, with them in it."""
        body = await place.read(request)
        try:
            return await use(body)
        except RefersToStore:
            if (expanded := await self.stored.expand(body, _tenants(request), place.grow)) is None:
                raise
        del body
        return await use(expanded)

    async def generate(self, request: web.BaseRequest, api: Api) -> web.StreamResponse:
        """Answer a request for a reply. Raises `Refusal` for an error before the response begins."""
        async with contextlib.AsyncExitStack() as endings:
            place = endings.enter_context(Place(self.queue))
            record = endings.enter_context(RequestRecord(self.metrics.requests, api.name))
            prepare = functools.partial(self._prepare, request, api, record=record, endings=endings)
            outcome = await self.with_body(request, place, prepare)
            if isinstance(outcome, Transfer):
                return await self.hand_over(request, api, outcome, place)
            place.leave()
            return await outcome.answer(request)

    async def _prepare(
        self,
        request: web.BaseRequest,
        api: Api,
        body: bytes,
        record: RequestRecord,
        endings: contextlib.AsyncExitStack,
    ) -> Delivery | Transfer:
        """Make the worker's request. The body is let go on return, unless stock needs it."""
        record.start = time.perf_counter()
        await self.gate.enter()
        queued_seconds = time.perf_counter() - record.start
        try:
            turn = self.turn(api, body, request)
            model, context = await self.models.choose(turn.request.model, request.headers, endings)
            record.model = model.card.name
            settings = model.settings(turn)
            record.streamed = bool(settings.stream)
            prompt = await model.tokenize(turn, settings)
        except (HandOver, *UNREADABLE) as error:
            return self.transfer(error, body)
        headers = tokenized_headers(turn, prompt)
        if (echoed := request.headers.get("x-request-id")) and echoed.isascii():
            headers["x-request-id"] = echoed
        try:
            routed, reader = model.request_and_reader(turn, settings, prompt, request.headers)
            if metadata := dynamo_headers.metadata(request.headers, self.switches.metadata_prefix):
                context.metadata = metadata
        except HandOver as error:
            if self.switches.no_nvext:  # stock would ignore the ids
                return self.transfer(error, body)
            whole = turn.messages.has_media or self.switches.records_requests  # stock needs every message
            shortened = with_last_turn(turn.top_level, api.list_name, turn.messages, whole=whole)
            return Transfer(error.reason, shortened, headers, settings.model, prompt.ids)
        tokens = prompt.encoded.tokens
        record.begin(tokens)
        chunk_size = model.pace.chunk_size(queued_seconds)
        if (interval := chunk_size.tokens or 1) > 1:
            ask_for_interval(routed, interval)
        reply = Reply(context.id(), tokens, reader)
        keep = await self.stored.begin(turn, _tenants(request))
        writer = turn.request.writer(settings, turn.toolset, reply, self.switches)
        return Delivery(model, routed, context, reply, writer, record, headers, chunk_size, self.gate, keep)

    def transfer(self, error: Exception, body: bytes) -> Transfer:
        """Prepare to hand over a request whose prompt was not made here."""
        reason = error.reason if isinstance(error, HandOver) else "body"
        is_never_listed = reason == "no_template"
        return Transfer(reason, body, {}, None if is_never_listed else model_of(body))

    async def hand_over(
        self, request: web.BaseRequest, api: Api, transfer: Transfer, place: Place
    ) -> web.StreamResponse:
        self.metrics.handovers.labels(transfer.reason).inc()
        if api.name == RESPONSES.name:  # stock would drop a reference
            transfer.body = (
                await self.stored.expand(transfer.body, _tenants(request), place.grow) or transfer.body
            )
        transfer.body, left_out = for_stock(api, transfer.body)
        if transfer.ids:
            transfer.body = with_ids(transfer.body, transfer.ids)
        upstream = await self.stock.send(request, transfer.body, transfer.model, place.leave)
        transfer.body = transfer.ids = b""
        headers = transfer.headers | _left_out_header(left_out) | {"x-graphtok-handover": transfer.reason}
        return await relay(request, upstream, headers, self.merge_seconds)
