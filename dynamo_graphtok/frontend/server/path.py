"""The path of a request on any API: read, tokenize, route and answer, or else hand over."""

import contextlib
import functools
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from aiohttp import web

from dynamo_graphtok.chat.outcomes import HandOver

from ..apis.base import UNREADABLE, Api, unreadable
from ..apis.completions import COMPLETIONS
from ..apis.responses import RESPONSES
from ..apis.responses.items import RefersToStore
from ..compat import headers as dynamo_headers
from ..compat.switches import Switches
from ..compat.worker_request import ask_for_interval
from ..handover import not_ours
from ..handover.relay import relay
from ..handover.stock import StockFrontend, model_of
from ..metrics.replica import Metrics
from ..metrics.requests import RequestRecord
from ..models.registry import ModelRegistry
from ..prompt.aside import parsed, patiently
from ..prompt.history import History
from ..prompt.orders import WorkOrder, chat_order, completion_order
from ..prompt.preprocessor import Preprocessor
from ..prompt.turn import TokenizedPrompt, Turn
from ..reply.delivery import Delivery
from ..reply.generations import by_engine, by_stock
from ..stored.responses import Keep, StoredResponses
from .admission import Place, Queue
from .gate import Gate

_Result = TypeVar("_Result")
_NOT_IN_A_HEADER = re.compile(r"[^\w./+-]", re.ASCII)
_LEFT_OUT_CHARACTERS = 512


@dataclass(slots=True)
class Transfer:
    """A request that stock is to answer by itself."""

    reason: str
    body: bytes


class Opened(NamedTuple):
    """A request whose top level has been read, and the model that is to serve it."""

    content: Any  # a `Turn`, or the request of completions
    model: Preprocessor
    context: Any


def tokenized_headers(prompts: Sequence[TokenizedPrompt], turn: Turn | None) -> dict[str, str]:
    """Return the response headers that tell a client how its prompts were made."""
    headers = {"x-graphtok-tokens": str(sum([prompt.tokens for prompt in prompts]))}
    if records := [prompt.encoded for prompt in prompts if prompt.encoded]:
        headers["x-graphtok-engine"] = records[0].engine
        headers["x-graphtok-tokenize-ms"] = f"{sum([each.seconds for each in records]) * 1000:.3f}"
    if turn:
        headers |= _left_out_header(turn.toolset.left_out) | _left_out_header(
            turn.request.left_out_files, "files"
        )
    return headers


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

    async def turn(self, api: Api, body: bytes, request: web.BaseRequest) -> Turn:
        return await patiently(lambda: Turn(api, body, _tenants(request), self.history, self.switches))

    async def open(
        self, request: web.BaseRequest, api: Api, body: bytes, endings: contextlib.AsyncExitStack
    ) -> Opened:
        """Raises `Refusal`, or `HandOver` if stock serves the model, whose workers may take other fields."""
        content: Any
        try:
            if api.name == COMPLETIONS.name:
                name = (content := await parsed(api.decode, body)).model
            else:
                name = (content := await self.turn(api, body, request)).request.model
        except UNREADABLE as error:
            if (given := model_of(body)) is not None:
                await self.models.choose(given, request.headers, endings)
            raise unreadable(error) from None
        return Opened(content, *await self.models.choose(name, request.headers, endings))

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
                return await self.hand_over(request, outcome, place, api)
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
        """Make the workers' requests. The body is let go on return, unless stock needs it."""
        record.start = time.perf_counter()
        await self.gate.enter()
        queued_seconds = time.perf_counter() - record.start
        try:
            content, model, context = await self.open(request, api, body, endings)
            record.model, turn = model.card.name, content if isinstance(content, Turn) else None
            record.streamed = bool((turn.request if turn else content).stream)
            if turn:
                order = await chat_order(model, turn, request.headers)
            else:
                order = await completion_order(
                    model, content, body, request.headers, self.history, _tenants(request)
                )
        except HandOver as error:
            return Transfer(error.reason, body)
        except UNREADABLE as error:
            raise unreadable(error) from None
        headers = tokenized_headers(order.prompts, turn)
        if (echoed := request.headers.get("x-request-id")) and echoed.isascii():
            headers["x-request-id"] = echoed
        if metadata := dynamo_headers.metadata(request.headers, self.switches.metadata_prefix):
            context.metadata = metadata
        keep = await self.stored.begin(turn, _tenants(request)) if turn else None
        return await self._delivery(request, model, context, order, record, headers, queued_seconds, keep)

    async def _delivery(
        self,
        request: web.BaseRequest,
        model: Preprocessor,
        context: Any,
        order: WorkOrder,
        record: RequestRecord,
        headers: dict[str, str],
        queued_seconds: float,
        keep: Keep | None,
    ) -> Delivery:
        chunk_size = model.pace.chunk_size(queued_seconds)
        if order.through_stock:
            await self.stock.wait_for(order.settings.model)
            pin = await self.models.pin(model, order.request, order.prompts[0].ids)
            generations = by_stock(model, order, context, self.stock, request.headers, pin)
            headers |= self.counted(order.through_stock.reason)
            record.leave_to_stock()
        else:
            if (interval := chunk_size.tokens or 1) > 1:
                ask_for_interval(order.request, interval)
            generations = by_engine(model, order, context)
        record.begin(order.prompts[0].tokens)
        replies = [reply for each in generations for reply in each.replies]
        pace = model.pace.apart() if order.through_stock or len(replies) > 1 else model.pace
        limit, writer = order.request["stop_conditions"]["max_tokens"], order.start_writer(replies)
        return Delivery(
            model, generations, replies, limit, writer, record, headers, pace, chunk_size, self.gate, keep
        )

    def counted(self, reason: str) -> dict[str, str]:
        """Count a request that involves stock, and return the header that tells its client why."""
        self.metrics.handovers.labels(reason).inc()
        return {"x-graphtok-handover": reason}

    async def hand_over(
        self, request: web.BaseRequest, transfer: Transfer, place: Place, api: Api | None = None
    ) -> web.StreamResponse:
        """Have stock answer. `api` is None on the routes that are not served here."""
        headers = self.counted(transfer.reason)
        if api and api.name == RESPONSES.name:  # stock would drop a reference
            expanded = await self.stored.expand(transfer.body, _tenants(request), place.grow)
            transfer.body = expanded or transfer.body
            del expanded
        upstream, left_out = await not_ours.pass_on(
            self.stock,
            request,
            transfer.body,
            place.leave,
            no_nvext=self.switches.no_nvext,
            takes_salt=bool(api),
        )
        transfer.body = b""
        return await relay(request, upstream, headers | _left_out_header(left_out), self.stock.merge_seconds)
