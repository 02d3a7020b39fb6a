"""The models that Dynamo has discovered, each with its preprocessor or the reason why it has none."""

import asyncio
import contextlib
import functools
import json
import logging
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from dynamo._core import Context
from dynamo.llm import PythonAsyncEngine
from multidict import CIMultiDictProxy

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.chat.rendering import ChatTemplate
from dynamo_graphtok.chat.replies import ReplyFormat
from dynamo_graphtok.errors import TokenizerFileError, Uncovered
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.memory import release_memory, trim_heap
from dynamo_graphtok.tokenizer.stats import Stats

from ..apis.base import UnknownModel
from ..compat.card import PARSERS, Card, read_card
from ..compat.headers import request_id
from ..compat.switches import Switches
from ..handover.relay import Upstream
from ..metrics.replica import Metrics
from ..options import SANITIZED, FrontendOptions
from ..prompt.preprocessor import ChatFormat, Preprocessor
from ..reply.pacing import Pace
from .listing import ModelListing
from .lora import AdapterBases, with_adapter
from .peers import Peers
from .pins import WorkerPin, pin_worker
from .stand_in import StandInRequests

logger = logging.getLogger(__name__)

_VERIFIER_START_SECONDS = 10
_ARRIVAL_SECONDS = 60
_RETURN_SECONDS = 900  # for a model's last worker to start again. Agents retry a 503, and give up at a 404.
_POLL_SECONDS = 0.1
_RELEASE_SECONDS = 0.5  # for Dynamo to drop the rest of a model
_LISTING_SECONDS = 1  # from the end of a model's loading until Dynamo lists it, at the most
_WARM_UP_TEXT = b"def warm_up(tokens: int = 1024) -> None: ...\n" * 1024

LoadTokenizer = Callable[[Card], Tokenizer]


def _on_new_thread(function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
    """The tokenizer libraries keep caches for each thread, and free them only when it ends."""
    thread = ThreadPoolExecutor(1, "graphtok-load")
    result = asyncio.wrap_future(thread.submit(function, *arguments))
    thread.shutdown(wait=False)
    return result


@dataclass(frozen=True, eq=False)
class WorkerSet:
    """The workers that serve a model with one card. Dynamo holds this for as long as there are any."""

    model: Preprocessor | str  # or the reason for handing over all of its requests
    tokenizer: "SharedTokenizer | None" = None

    def takes_ids_of(self, card: Card) -> bool:
        return isinstance(self.model, Preprocessor) and self.model.card.takes_ids_of(card)


class ModelRegistry:
    """Loads each model as Dynamo finds it. `on_fatal` is called if a model's card cannot be read."""

    def __init__(
        self,
        options: FrontendOptions,
        switches: Switches,
        dynamo: Upstream,
        peers: Peers,
        metrics: Metrics,
        load_tokenizer: LoadTokenizer,
        on_fatal: Callable[[], None],
    ) -> None:
        self._options, self._switches, self._metrics, self._on_fatal = options, switches, metrics, on_fatal
        self.listing, self._peers, self._load_tokenizer = ModelListing(dynamo), peers, load_tokenizer
        self._loading: list[list[str]] = []  # each model's names
        self._stand_ins = StandInRequests(dynamo, switches.metadata_prefix)
        self._dynamo, self._adapters = dynamo, AdapterBases()
        self._by_name: dict[str, list[weakref.ref[WorkerSet]]] = {}
        self._awaited_until: dict[str, float] = {}  # by the name of a model that has lost a set of workers
        self._tokenizers: weakref.WeakValueDictionary[str, SharedTokenizer] = weakref.WeakValueDictionary()
        self._one_at_a_time = asyncio.Lock()
        self._loaded_any, self._loop = False, asyncio.get_running_loop()
        metrics.stats_by_model = self._stats

    @property
    def warming(self) -> bool:
        """Whether the first model is still loading. Later ones do not stop the others being served."""
        return self._one_at_a_time.locked() and not self._loaded_any

    def preprocessors(self) -> list[Preprocessor]:
        sets = {each: None for name in [*self._by_name] for each in self._worker_sets(name)}
        return [each.model for each in sets if isinstance(each.model, Preprocessor)]

    def _stats(self) -> dict[str, Stats]:
        return {model.card.name: model.tokenizer.stats() for model in self.preprocessors()}

    def _worker_sets(self, name: str) -> list[WorkerSet]:
        references = self._by_name.get(name, [])
        alive = [each for reference in references if (each := reference())]
        if not alive:
            self._by_name.pop(name, None)
        elif len(alive) < len(references):
            references[:] = map(weakref.ref, alive)
        return alive

    async def choose(
        self, name: str, headers: CIMultiDictProxy[str], endings: contextlib.AsyncExitStack
    ) -> tuple[Preprocessor, Any]:
        """Return the preprocessor for a request, and the context to route it with.

        Raises:
            Refusal: There is no such model, or it is not ready.
            HandOver: Only stock Dynamo serves it.
        """
        try:
            return await self._choose(name, headers, endings)
        except Refusal as refusal:
            is_awaited = name in self._by_name or time.monotonic() < self._awaited_until.get(name, 0)
            if refusal.status == 404 and is_awaited:
                raise Refusal(503, "The model has no worker at the moment. Try again shortly.") from None
            raise

    async def _choose(
        self, name: str, headers: CIMultiDictProxy[str], endings: contextlib.AsyncExitStack
    ) -> tuple[Preprocessor, Any]:
        # This comes first: any call into Dynamo frees the sets that it has dropped.
        context = Context(request_id(headers))
        is_listed = await self.listing.has(name) or await self._arrives(name)
        switches = self._switches
        is_traced = switches.exports_traces or (switches.logs_traces and "traceparent" in headers)
        if not (sets := self._worker_sets(name)):
            return await self._choose_adapter(name, headers, endings, None if is_traced else context)
        chosen = sets[0]
        if is_traced or len(sets) > 1 or not is_listed:
            result = await endings.enter_async_context(self._stand_ins.send(name, headers))
            chosen, context = result.model, result.context
        if isinstance(chosen.model, str):
            raise HandOver(chosen.model)
        return chosen.model, context

    async def _choose_adapter(
        self, name: str, headers: CIMultiDictProxy[str], endings: contextlib.AsyncExitStack, context: Any
    ) -> tuple[Preprocessor, Any]:
        """As `choose`, for a name that no factory was called for. Without `context`, Dynamo makes one."""
        if name in self._awaited_until:
            await self.listing.names()  # the last answer may be from before its workers left
        if not await self.listing.has(name, fresh=True) or self._worker_sets(name):  # which has just come
            self._adapters.forget(name)
            raise UnknownModel(name)
        if not self._adapters.may_have(name, self.preprocessors()):
            raise HandOver("worker")  # Dynamo has no hook for workers that take text
        if context is None or (base := self._adapters.recent(name)) is None:
            try:
                result = await endings.enter_async_context(self._stand_ins.send(name, headers))
            except HandOver:
                self._adapters.note(name, None)
                raise
            base, context = result.model, result.context
            if isinstance(base.model, Preprocessor) and len(self._worker_sets(base.model.card.name)) == 1:
                self._adapters.note(name, base)
        if isinstance(base.model, str):
            raise HandOver(base.model)
        return with_adapter(base.model, name), context

    async def pin(self, model: Preprocessor, worker_request: dict[str, Any], ids: bytes) -> WorkerPin | None:
        """Return the worker that stock must be held to, unless these ids suit all of the model's workers."""
        name = model.card.base_name
        sets = self._worker_sets(name)
        is_loading = self._one_at_a_time.locked() and any(name in names for names in self._loading)
        if is_loading or not all(each.takes_ids_of(model.card) for each in sets):
            return await pin_worker(self._dynamo, model.endpoint, worker_request, ids)
        return None

    async def _arrives(self, name: str) -> bool:
        """Wait for a model that is loading, or that another process has: a client may have seen it listed."""
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while time.monotonic() < deadline and (
            any(name in names for names in self._loading) or await self._peers.have(name)
        ):
            is_listed = await self.listing.has(name)
            await asyncio.sleep(_POLL_SECONDS)  # Dynamo lists a model a moment before it can route to it
            if is_listed:
                return True
        return False

    async def factory(self, instance: Any, published: Any, router: Any) -> PythonAsyncEngine:
        """Dynamo's `chat_engine_factory`. It lists the model only once this has returned."""
        names = [published.name(), *(json.loads(published.to_json_str()).get("aliases") or ())]
        self._loading.append(names)
        async with self._one_at_a_time:
            try:
                workers = await _on_new_thread(self._load, published, router, instance.triple())
            except (HandOver, Uncovered, TokenizerFileError) as error:
                logger.warning("Stock Dynamo will serve every request for %s: %s", names[0], error)
                workers = WorkerSet(error.reason if isinstance(error, HandOver) else "tokenizer")
            except Exception:
                logger.exception(
                    "Cannot read the card of %s: this Dynamo or its worker may be too new", names[0]
                )
                self._on_fatal()
                raise
            finally:
                self._loop.call_later(_LISTING_SECONDS, self._loading.remove, names)
            self._loaded_any = True
        for name in names:
            self._by_name.setdefault(name, []).append(weakref.ref(workers))
        weakref.finalize(workers, self._await_return, names)
        return PythonAsyncEngine(functools.partial(self._stand_ins.hook, workers), asyncio.get_running_loop())

    def _await_return(self, names: list[str]) -> None:
        self._awaited_until.update(dict.fromkeys(names, time.monotonic() + _RETURN_SECONDS))

    def _load(self, published: Any, router: Any, endpoint: tuple[str, str, str]) -> WorkerSet:
        card = read_card(published)
        if (shared := self._tokenizers.get(card.tokenizer_checksum)) is None:
            shared = SharedTokenizer(self._load_tokenizer(card), is_verified=bool(self._options.verify_share))
            self._tokenizers[card.tokenizer_checksum] = shared
            weakref.finalize(shared, self._release_soon).atexit = False
        tokenizer, pace = shared.tokenizer, Pace(self._options.merge_ms / 1000)
        stats = tokenizer.stats()
        logger.info("%s is tokenized by the %s engine. %s", card.name, stats.engine, stats.detail)
        chat, plain = self._chat_format(card, tokenizer), ReplyFormat(tokenizer.model.decoder)
        model = Preprocessor(
            card, tokenizer, chat, plain, router, endpoint, pace, self._metrics, self._switches
        )
        trim_heap()
        return WorkerSet(model, shared)

    def _chat_format(self, card: Card, tokenizer: Tokenizer) -> ChatFormat | str | None:
        parsers = {name: card.runtime[name] for name in PARSERS}
        if card.template is None:
            return None
        try:
            if isinstance(card.template, HandOver):
                raise HandOver(card.template.reason, str(card.template))
            if not ReplyFormat.supports(**parsers):
                raise HandOver("parser", f"its replies cannot be read here, with {parsers}")
            template = ChatTemplate(card.template, card.template_tokens)
        except HandOver as error:
            logger.warning("Stock Dynamo will serve the conversations of %s: %s", card.name, error)
            return error.reason
        default = SANITIZED[self._options.sanitize_control_tokens]
        if default is None and card.sanitize_control_tokens:
            default = True
        template = template.sanitizing(tokenizer.model.spellings, card.chat_control_tokens, default)
        return ChatFormat(template, ReplyFormat(tokenizer.model.decoder, **parsers))

    def _release_soon(self) -> None:
        """Free a tokenizer that has been let go, on any thread. Full collections are too rare to wait for."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._loop.call_later, _RELEASE_SECONDS, release_memory)


class SharedTokenizer:
    """A warm tokenizer, which is closed when this is let go. Adapters and fine-tunes share one."""

    def __init__(self, tokenizer: Tokenizer, *, is_verified: bool) -> None:
        self.tokenizer = tokenizer
        weakref.finalize(self, self.tokenizer.close)
        self.tokenizer.encode(_WARM_UP_TEXT, False, cache=False)
        if is_verified:
            self._wait_for_verifier()

    def _wait_for_verifier(self) -> None:
        """Its process loads the reference, which would otherwise compete with the first requests."""
        deadline = time.monotonic() + _VERIFIER_START_SECONDS
        while time.monotonic() < deadline:
            stats = self.tokenizer.stats()
            if stats.verified or stats.engine == "reference":
                return
            time.sleep(0.02)
