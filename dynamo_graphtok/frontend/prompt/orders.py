"""What a tokenized request asks of the workers, and how their replies are to be read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec import Raw
from multidict import CIMultiDictProxy

from dynamo_graphtok.chat.outcomes import HandOver
from dynamo_graphtok.chat.rendering.dynamo.sanitizer import Marked
from dynamo_graphtok.chat.replies import ReplyFormat, ReplyReader, StopConditions

from ..apis.base import Reply, ReplyWriter
from ..apis.checks import check_settings, invalid
from ..apis.completions import COMPLETIONS
from ..apis.completions.request import LenientCompletionRequest, prompt_text
from ..apis.settings import Settings
from ..compat import headers as dynamo_headers
from ..compat import sessions
from ..compat.guidance import Constraints, add_guidance, content_grammar, guided_options
from ..compat.json_values import carried
from ..compat.overflow import longest_prompt
from ..compat.worker_request import worker_request
from ..handover import stock_request
from ..handover.reasons import REASONS, routing_reason
from ..handover.stock_request import StockRequest
from .aside import patiently
from .history import History
from .multiples import check_bytes, check_multiples
from .preprocessor import ChatPrompt, Preprocessor
from .turn import TokenizedPrompt, Turn, history_key

Headers = CIMultiDictProxy[str]


class WorkOrder(NamedTuple):
    """A worker gets `request` once for each of the prompts, with that prompt's ids."""

    settings: Settings
    prompts: list[TokenizedPrompt]
    request: dict[str, Any]
    start_reader: Callable[[], ReplyReader]
    start_writer: Callable[[list[Reply]], ReplyWriter]
    through_stock: StockRequest | None  # if only stock can route it


async def chat_order(model: Preprocessor, turn: Turn, headers: Headers) -> WorkOrder:
    """Raises `HandOver` if only stock can make the prompt."""
    made = await model.chat_prompt(turn, longest_prompt(model.card))
    return await patiently(lambda: _chat_order(model, turn, headers, made))


def _chat_order(model: Preprocessor, turn: Turn, headers: Headers, made: ChatPrompt) -> WorkOrder:
    settings, asked, prompt = made
    (template, replies), switches = model.chat_format, model.switches
    request = _worker_request(model, settings, headers, replies, has_tools=bool(asked.tools))
    has_media, has_session = turn.messages.has_media, "agent_context" in request
    reason = routing_reason(settings, switches, prompt.tokens, has_media=has_media, has_session=has_session)
    try:
        guided_json = add_guidance(request, asked, settings.chat_template_args, prompt.tail, model.card)
        has_grammar = "guided_decoding" in request["sampling_options"]
    except HandOver as grammar:  # stock builds it, as a structural tag
        reason, guided_json, has_grammar = reason or grammar.reason, False, True
    trigger = turn.request.input_trigger(turn.messages[-1]) if has_session or reason else ""
    if has_session:
        request["agent_context"]["input_trigger"] = trigger
    _check_logit_bias(model, settings, reason)
    through_stock = None
    if reason:
        fields = stock_request.chat_fields(settings, request)
        fields["messages"] = stock_request.STAND_IN_MESSAGES[trigger]
        if needs_messages := REASONS[reason].needs_messages or switches.records_payloads:
            # With media, stock also gives the worker its own text of the prompt, which some tokenize.
            marked = prompt.marked if reason == "media" else Marked.OFF
            arranged = template.arranged(turn.whole_messages(), bool(asked.tools), marked)
            fields["messages"] = [*map(stock_request.as_stock_takes, arranged)]
            if settings.continue_final_message:
                fields |= {"continue_final_message": True, "add_generation_prompt": False}
        needs_tools = has_grammar or needs_messages or switches.records_requests  # a trace names the calls
        if asked.tools and needs_tools:
            fields |= stock_request.tool_fields(settings, asked.tools)
        through_stock = StockRequest(reason, carried(fields))
    check_multiples(settings, [prompt], request, through_stock)
    start_reader = _reader(
        replies,
        request,
        tools=asked.tools,
        tool_choice=settings.tool_choice,
        parallel_tool_calls=settings.parallel_tool_calls,
        template_arguments=settings.chat_template_args,
        prompt_tail=prompt.tail,
        guided_json=guided_json,
        continued=turn.final_text() if settings.continue_final_message else None,
    )
    start_writer = functools.partial(turn.request.writer, settings, turn.toolset, switches=switches)
    return WorkOrder(settings, [prompt], request, start_reader, start_writer, through_stock)


async def completion_order(
    model: Preprocessor,
    completion: LenientCompletionRequest,
    body: bytes,
    headers: Headers,
    history: History,
    tenants: Sequence[str],
) -> WorkOrder:
    """`completion` has been decoded from `body`."""
    settings, switches = completion.settings(model.switches), model.switches
    check_settings(settings)
    prompts, echoes, key = [], [], history_key(history, COMPLETIONS, tenants, settings)
    for given in await patiently(lambda: completion.prompts(settings)):
        if isinstance(given, Raw):
            prompts.append(
                await model.text_prompt(body, given, bool(completion.add_special_tokens), history, key)
            )
        else:
            prompts.append(model.given_prompt(given))
        if completion.echo:
            echoes.append(prompt_text(given) if isinstance(given, Raw) else await model.text_of(given))
            check_bytes(sum(map(len, echoes)))
    request = await patiently(
        lambda: _worker_request(model, settings, headers, model.plain_replies, has_tools=False)
    )
    if grammar := await patiently(lambda: content_grammar(Constraints(guided=guided_options(settings)))):
        request["sampling_options"]["guided_decoding"] = grammar
    if has_session := "agent_context" in request:
        request["agent_context"]["input_trigger"] = "other"
    longest = max([prompt.tokens for prompt in prompts])
    reason = routing_reason(settings, switches, longest, has_media=False, has_session=has_session)
    _check_logit_bias(model, settings, reason)
    through_stock = None
    if reason:
        fields = stock_request.completion_fields(settings, request)
        through_stock = StockRequest(reason, await patiently(lambda: carried(fields)))
    await patiently(lambda: check_multiples(settings, prompts, request, through_stock, sum(map(len, echoes))))
    start_writer = functools.partial(completion.writer, settings, echoes, switches=switches)
    return WorkOrder(
        settings, prompts, request, _reader(model.plain_replies, request), start_writer, through_stock
    )


def _worker_request(
    model: Preprocessor, settings: Settings, headers: Headers, replies: ReplyFormat, *, has_tools: bool
) -> dict[str, Any]:
    if settings.bad_words:  # as in vLLM, a word is also banned where it follows a space
        words = [space + word.lstrip() for word in settings.bad_words for space in ("", " ")]
        banned = [model.tokenizer.encode(word, False, cache=False).tolist() for word in words]
        settings.bad_words_token_ids = [*(settings.bad_words_token_ids or ()), *filter(None, banned)]
    request = worker_request(
        settings,
        model.card,
        {} if model.switches.no_nvext else dynamo_headers.routing_hints(headers),
        dynamo_headers.salt(
            headers, settings.nvext.cache_salt if settings.nvext else None, settings.cache_salt
        ),
        has_tools=has_tools,
        keeps_special_tokens=replies.keeps_special_tokens,
    )
    if session := sessions.agent_context(headers):
        request |= {"agent_context": session, "image_cache_scope": session["session_id"]}
    return request


def _check_logit_bias(model: Preprocessor, settings: Settings, reason: str | None) -> None:
    """Stock drops it. So do Dynamo's own workers, or they fail on its keys, which JSON has made strings."""
    if settings.logit_bias and (reason or not model.card.engine_data.get("logit_bias")):
        cause = f"a request that stock Dynamo routes ({reason})" if reason else "this model's workers"
        raise invalid("logit_bias", f"cannot be obeyed for {cause}")


def _reader(replies: ReplyFormat, request: dict[str, Any], **expected: Any) -> Callable[[], ReplyReader]:
    given = request["stop_conditions"] | request["sampling_options"]
    stops = StopConditions(*map(given.get, StopConditions._fields))
    skips = request["output_options"]["skip_special_tokens"]
    return functools.partial(replies.start, stops=stops, skip_special_tokens=skips, **expected)
