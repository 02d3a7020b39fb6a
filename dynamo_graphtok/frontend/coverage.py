"""Find out what a model will get from the frontend, without Dynamo or a GPU: for `graphtok check`."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from dynamo_graphtok.chat.files import read_chat_files
from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.chat.rendering import ChatTemplate
from dynamo_graphtok.chat.replies import CALLS, ReplyFormat, formats
from dynamo_graphtok.errors import Uncovered
from dynamo_graphtok.tokenizer import files
from dynamo_graphtok.tokenizer.gpu.plan import Plan
from dynamo_graphtok.tokenizer.model import TokenizerModel

from .compat.card import native_template

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Look up.", "parameters": _CITY}}
]
_FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
_QUESTION = {"role": "user", "content": "Is it raining in Oslo?"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "Yes."}
_SAMPLE = b"def main():\n    return 'Hello, world', 42\n"


class Coverage(NamedTuple):
    """Whether a model gets one thing, with the cause or other detail."""

    topic: str
    served: bool
    detail: str = ""


def check_tokenizer(model: TokenizerModel) -> Iterator[Coverage]:
    """Build the kernels' tables and the CPU engine. That needs no GPU."""
    if model.spec is None or model.cuts is None:
        yield from (
            Coverage(topic, False, f"not covered: {model.uncovered}")
            for topic in ("GPU", "Cache", "Fast CPU")
        )
        return
    try:
        Plan(model.spec).tables  # noqa: B018
        yield Coverage("GPU", True)
    except Uncovered as error:
        yield Coverage("GPU", False, f"not covered: {error}")
    has_cuts = model.cuts.first(_SAMPLE, 0, len(_SAMPLE)) is not None
    yield Coverage(
        "Cache", has_cuts, "" if has_cuts else "its pre-tokenizer leaves no safe cut in ordinary text"
    )
    yield Coverage("Fast CPU", model.cpu.name == "cpu", model.cpu_problem)


def check_chat(
    model: TokenizerModel,
    name: str,
    revision: str | None,
    tool_parser: str | None,
    reasoning_parser: str | None,
) -> Iterator[Coverage]:
    """Render a short conversation as the frontend would, and read the template's own tool call back."""
    replies: list[str] = []
    try:
        template = _template(name, revision)
        template.render([_QUESTION], None, {})
        try:
            template.render([_QUESTION, _CALL, _RESULT], _TOOLS, {})
            replies = _replies_with_a_call(template)
            yield Coverage("Template", True)
        except Refusal as refusal:
            yield Coverage("Template", True, f"it refuses tool calls: {refusal.message}")
    except HandOver as reason:
        yield Coverage("Template", False, str(reason))
    except Refusal as refusal:
        yield Coverage("Template", False, f"it refuses a plain question: {refusal.message}")
    yield _check_parsers(model, replies, tool_parser, reasoning_parser)


def _template(name: str, revision: str | None) -> ChatTemplate:
    chat = read_chat_files(name, revision)
    model_type = files.model_config(name, revision).get("model_type")
    source = native_template(str(model_type), name) if model_type else None
    if source is None:
        if not chat.templates:
            raise HandOver("template", "it has no chat template")
        if list(chat.templates) != ["default"]:
            raise HandOver("template", "it has several chat templates")
        source = chat.templates["default"]
    return ChatTemplate(
        source, {role: chat.special_tokens.get(role) for role in ("bos_token", "eos_token", "unk_token")}
    )


def _replies_with_a_call(template: ChatTemplate) -> list[str]:
    """Return the template's text for a tool call, with and without the turn's opening, if it has any."""
    whole = template.render([_QUESTION, _CALL], _TOOLS, {}, add_generation_prompt=False).prompt.decode()
    prompts = (
        template.render([_QUESTION], _TOOLS, {}, add_generation_prompt=opens) for opens in (True, False)
    )
    replies = (whole[len(os.path.commonprefix([whole, each.prompt.decode()])) :] for each in prompts)  # noqa: RUF071
    return [reply for reply in replies if _FUNCTION["name"] in reply]


def _leftover(model: TokenizerModel, parser: str, reply: str) -> float:
    """Return how much text a parser leaves beside the call, or infinity if it does not find the call."""
    reader = ReplyFormat(model.decoder, parser, "gpt_oss" if parser == "harmony" else None).start(
        tools=_TOOLS
    )
    reader.feed(model.cpu.encode_str(reply).tolist())
    reader.finish()
    runs: list[tuple[str, Any]] = [*reader.take()]
    calls = [(call.name, json.loads(call.arguments)) for kind, run in runs if kind == CALLS for call in run]
    if calls != [("weather", {"city": "Oslo"})]:
        return math.inf
    return sum(len(run.strip()) for kind, run in runs if kind != CALLS)


def _best_parsers(model: TokenizerModel, replies: list[str]) -> list[str]:
    """Several parsers find bare JSON anywhere, so keep those that also take its markup."""
    left = {name: min(_leftover(model, name, reply) for reply in replies) for name in formats.TOOL_FORMATS}
    return [name for name, size in left.items() if size == min(left.values()) < math.inf]


def _check_parsers(
    model: TokenizerModel, replies: list[str], tool_parser: str | None, reasoning_parser: str | None
) -> Coverage:
    if not ReplyFormat.supports(tool_parser, reasoning_parser):
        names = " with ".join(filter(None, (tool_parser, reasoning_parser)))
        return Coverage("Parsers", False, f"{names} is not served, so stock Dynamo reads the replies")
    if not replies:
        return Coverage("Parsers", True, "" if tool_parser else "no tool call to try them on")
    best = _best_parsers(model, replies)
    if tool_parser in best:
        return Coverage("Parsers", True)
    fits = f"the template's tool calls fit {', '.join(best) or 'no parser that is served'}"
    if tool_parser:
        return Coverage("Parsers", True, f"{tool_parser} is served, but {fits}")
    return Coverage("Parsers", bool(best), fits)
