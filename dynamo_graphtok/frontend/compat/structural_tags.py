"""The grammars for tool calls that stock Dynamo sends with a request, by tool-call parser.

Dynamo's vLLM, SGLang and TensorRT-LLM workers ask for them by default, so most agent requests have one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import kimi_k3_arguments
from . import xgrammar as xg
from .schema_references import GrammarCopies, References

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_GLM_MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_GLM_MARKUP += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]


class AllowedCalls(NamedTuple):
    """The calls that a reply may make."""

    tools: list[tuple[str, Any]]  # each name with its schema, or with True for any arguments
    is_forced: bool
    is_named: bool
    only_one: bool


class TagLayout(NamedTuple):
    """How one parser's grammar is built."""

    build: Callable[[AllowedCalls], xg.Part]
    # What reads reasoning that the prompt has opened. It precedes a forced call, or any reply if `always`.
    reasoning: xg.Part = xg.tag("", xg.any_text(), "</think>")
    always: bool = False


def _envelopes(trigger: str, space: str, key: str, closing: str) -> Callable[[AllowedCalls], xg.Part]:
    def build(calls: AllowedCalls) -> xg.Part:
        tags = [
            xg.tag(f'{trigger}{space}{{"name": "{name}", "{key}": ', xg.schema(schema), f"}}{space}{closing}")
            for name, schema in calls.tools
        ]
        return xg.triggered(trigger, tags, calls.is_forced, calls.only_one)

    return build


def _qwen_xml(calls: AllowedCalls) -> xg.Part:
    def content(schema: Any) -> xg.Part:
        is_empty = schema in (_NO_ARGUMENTS, {**_NO_ARGUMENTS, "required": []})
        return xg.text("") if is_empty else xg.schema(schema, "qwen_xml")

    trigger, end = "<tool_call>\n<function=", "\n</function>\n</tool_call>"
    tags = [xg.tag(f"{trigger}{name}>\n", content(schema), end) for name, schema in calls.tools]
    return xg.triggered(trigger, tags, calls.is_forced, calls.only_one)


def _glm(calls: AllowedCalls) -> xg.Part:
    copies = GrammarCopies()

    def content(schema: Any) -> xg.Part:
        if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
            follow = References(schema, copies).follow
            schema = schema | {"properties": {key: follow(value) for key, value in properties.items()}}
        return xg.schema(schema, "glm_xml")

    tags = [xg.tag(f"<tool_call>{name}", content(schema), "</tool_call>") for name, schema in calls.tools]
    if calls.is_named:
        return tags[0]
    excludes = [marker for marker in _GLM_MARKUP if marker != "<tool_call>"]
    return xg.triggered("<tool_call>", tags, calls.is_forced, calls.only_one) | {"excludes": excludes}


def _dsml(section: str) -> TagLayout:
    opening, closing = f"<｜DSML｜{section}>", f"</｜DSML｜{section}>"

    def build(calls: AllowedCalls) -> xg.Part:
        tags = [
            xg.tag(
                f'<｜DSML｜invoke name="{name}">\n', xg.schema(schema, "deepseek_xml"), "</｜DSML｜invoke>\n"
            )
            for name, schema in calls.tools
        ]
        block = xg.tag(opening + "\n", xg.repeated(tags, calls.only_one), closing)
        return xg.triggered(opening, [block], calls.is_forced, calls.only_one)

    return TagLayout(build)


def _kimi_k2(calls: AllowedCalls) -> xg.Part:
    opening, closing = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    index = xg.regex(r"\d+"), xg.text("<|tool_call_argument_begin|>")
    tags = [
        xg.tag(
            f"<|tool_call_begin|>functions.{name}:",
            xg.sequence(*index, xg.schema(schema)),
            "<|tool_call_end|>",
        )
        for name, schema in calls.tools
    ]
    content = tags[0] if calls.is_named else xg.repeated(tags, calls.only_one)
    if calls.is_forced:
        return xg.sequence(xg.text(opening), content, xg.text(closing))
    return xg.triggered(opening, [xg.tag(opening, content, closing)], False, calls.only_one)


def _kimi_k3(calls: AllowedCalls) -> xg.Part:
    copies = GrammarCopies()
    opening, index = "<|open|>tools<|sep|>", (xg.regex("[1-9][0-9]*"), xg.text('"<|sep|>'))
    tags = [
        xg.tag(
            f'<|open|>call tool="{name}" index="',
            xg.sequence(*index, kimi_k3_arguments.arguments(schema, copies)),
            "<|close|>call<|sep|>",
        )
        for name, schema in calls.tools
    ]
    content = xg.one_of(tags) if calls.only_one and not calls.is_forced else xg.repeated(tags, calls.only_one)
    section = xg.tag(opening, content, "<|close|>tools<|sep|>")
    if not calls.is_forced:
        markup = [opening, "<|open|>think<|sep|>", "<|close|>think<|sep|>", "<|open|>call"]
        return xg.sequence(xg.any_text(markup), xg.optional(section))
    return xg.sequence(
        xg.optional(xg.text("<|open|>response<|sep|>")),
        xg.text("") if calls.is_named else xg.any_text(["<|open|>", "<|close|>"]),
        xg.optional(xg.text("<|close|>response<|sep|>")),
        section,
        xg.optional(xg.text("<|close|>message<|sep|>")),
    )


_LAYOUTS = {
    "hermes qwen25": TagLayout(_envelopes("<tool_call>", "\n", "arguments", "</tool_call>")),
    "inkling": TagLayout(
        _envelopes("<|content_invoke_tool_json|>", "", "args", "<|end_message|>"),
        xg.tag("", xg.any_text(), "<|end_message|>"),
    ),
    "qwen3_coder nemotron_nano": TagLayout(_qwen_xml),
    "glm47": TagLayout(_glm, xg.tag("", xg.any_text(_GLM_MARKUP), "</think>"), always=True),
    "deepseek_v3_2": _dsml("function_calls"),
    "deepseek_v4 deepseek-v4 deepseekv4": _dsml("tool_calls"),
    "kimi_k2": TagLayout(_kimi_k2),
    "kimi_k3 kimi-k3": TagLayout(_kimi_k3, xg.tag("", xg.any_text(), "<|close|>think<|sep|>"), always=True),
}
LAYOUTS = {name: layout for names, layout in _LAYOUTS.items() for name in names.split()}
