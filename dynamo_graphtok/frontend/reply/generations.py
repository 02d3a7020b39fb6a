"""Turn an order into requests to workers, each with the replies that it is to give."""

from typing import Any, NamedTuple

from multidict import CIMultiDictProxy

from ..apis.base import Reply
from ..apis.token_log import TokenLog
from ..handover.stock import StockFrontend
from ..handover.stock_route import StockRoute, stock_headers
from ..models.pins import WorkerPin
from ..prompt.orders import WorkOrder
from ..prompt.preprocessor import Preprocessor
from ..prompt.turn import TokenizedPrompt
from .routes import EngineRoute, WorkerRoute


class Generation(NamedTuple):
    route: WorkerRoute
    replies: list[Reply]  # one for each choice that the worker makes


def by_engine(model: Preprocessor, order: WorkOrder, context: Any) -> list[Generation]:
    """Send each prompt to Dynamo's routed engine. The worker makes all of its choices."""
    generations, name = [], context.id()
    for index, prompt in enumerate(order.prompts):
        own = context.detached(f"{name}-{index}") if index else context
        route = EngineRoute(model.router, order.request | {"token_ids": prompt.ids}, own)
        replies = [_reply(model, order, prompt, name) for _ in range(order.settings.n or 1)]
        generations.append(Generation(route, replies))
    return generations


def by_stock(
    model: Preprocessor,
    order: WorkOrder,
    context: Any,
    stock: StockFrontend,
    given: CIMultiDictProxy[str],
    pin: WorkerPin | None,
) -> list[Generation]:
    """Send each choice of each prompt to stock. `given` are the client's headers."""
    assert order.through_stock
    headers = stock_headers(given, order.request.get("image_cache_scope"), pin, model.switches)
    if trace := context.trace_headers():  # a stand-in request has begun the trace
        headers["traceparent"] = trace["traceparent"]
    generations: list[Generation] = []
    for prompt in order.prompts:
        for choice in range(order.settings.n or 1):
            own = headers.copy()
            if not generations:  # the router tells requests apart by their ids
                own["x-dynamo-request-id"] = context.id()
            route = StockRoute(stock, order.through_stock, prompt.ids, choice, own, pin)
            generations.append(Generation(route, [_reply(model, order, prompt, context.id())]))
    return generations


def _reply(model: Preprocessor, order: WorkOrder, prompt: TokenizedPrompt, name: str) -> Reply:
    settings, log = order.settings, None
    if TokenLog.is_needed(settings):
        log = TokenLog(settings, model.tokenizer.model.decoder, prompt.ids)
    return Reply(name, prompt.tokens, order.start_reader(), log, settings.extra_fields)
