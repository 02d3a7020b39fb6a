"""What stock Dynamo tells a worker about a reply's shape: `tool_choice`, `response_format`, reasoning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.chat.replies.reasoning import REASONING_FORMATS

from ..apis.settings import Sampling
from . import xgrammar as xg
from .card import Card
from .json_values import carried
from .structural_tags import LAYOUTS, AllowedCalls

Function = Mapping[str, Any]

_KIMI_K3 = ("kimi_k3", "kimi-k3")
_MINIMAX_M3 = ("minimax_m3", "minimax-m3", "minimax_m3_nom", "minimax-m3-nom")
_TOLD_OF_OPEN_REASONING = (*_KIMI_K3, *_MINIMAX_M3, "minimax_m2", "deepseek_v41")
_THINKING_SWITCHES = ("thinking", "enable_thinking", "thinking_mode")
_GRAMMARS = ("json", "regex", "choice", "grammar")
_GUIDED = {key: f"guided_{key}" for key in (*_GRAMMARS, "whitespace_pattern")}
_GUIDED["backend"] = "guided_decoding_backend"
_ANY_OBJECT = {"type": "object", "properties": {}}
_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$comment",
    "readOnly",
    "writeOnly",
}
_EMPTY_OBJECT = {"properties": {}, "required": [], "minProperties": 0, "maxProperties": 0}
_BYTES_PER_JSON_BYTE = 5  # small dicts take about this much more memory than their JSON
_USUAL_POLICY = {"exclude_special_tokens": None, "tool_arguments_any_order": False}


@dataclass(slots=True)
class TagMemo:
    """The last structural tag that was built for one list of tools, which an agent sends on every turn."""

    last: tuple[Any, dict[str, Any] | None] = ((), None)  # its key and itself, in one value for threads
    nbytes: int = 0


class Constraints(NamedTuple):
    """The fields of a chat completion that constrain its reply."""

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: Mapping[str, Any] | None = None
    memo: TagMemo | None = None  # goes with `tools`
    guided: Mapping[str, Any] = {}  # what `guided_options` returns
    limits_thinking: bool = False

    @property
    def is_named(self) -> bool:
        return isinstance(self.tool_choice, Mapping)

    @property
    def is_forced(self) -> bool:
        return self.tool_choice == "required" or self.is_named

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.get("type") != "text"


def guided_options(settings: Sampling) -> dict[str, Any]:
    """Return a request's `guided_*` fields, by their names in the worker's request."""
    return {key: value for key, name in _GUIDED.items() if (value := getattr(settings, name))}


def constrained_arguments(
    arguments: dict[str, Any] | None, asked: Constraints, card: Card
) -> dict[str, Any] | None:
    """Return the template's arguments after Dynamo's rules for thinking on Kimi and MiniMax M3.

    Call it before rendering, once the request's own switches and the worker's default are in `arguments`.
    """
    parsers = card.runtime["tool_call_parser"], card.runtime["reasoning_parser"]
    is_set = not (arguments or {}).keys().isdisjoint(_THINKING_SWITCHES)
    if parsers[1] in _KIMI_K3 and asked.is_named:
        changes: dict[str, Any] = {"thinking": False, "enable_thinking": False}
    elif parsers[1] in (*_KIMI_K3, "kimi_k25") and not is_set:
        changes = {"thinking": True, "enable_thinking": True}
    elif (
        any(name in _MINIMAX_M3 for name in parsers) and not is_set and (asked.is_forced or asked.wants_json)
    ):
        changes = {"thinking_mode": "disabled", "thinking": False, "enable_thinking": False}
    else:
        return arguments
    return (arguments or {}) | changes


def add_guidance(
    request: dict[str, Any],
    asked: Constraints,
    arguments: Mapping[str, Any] | None,
    prompt_tail: str,
    card: Card,
) -> bool:
    """Add `guided_decoding`, and what goes with it, to a worker's request.

    Args:
        request: The worker's request, which is changed in place.
        asked: What the client asked for.
        arguments: What the template was given.
        prompt_tail: The end of the prompt, which may have opened the reasoning.
        card: The model's card.

    Returns:
        Whether the worker will write plain JSON, which is `guided_json` for `ReplyFormat.start`.

    Raises:
        HandOver: Stock builds a grammar that is not reproduced here.
        Refusal: The constraints contradict each other.
    """
    reasoning_parser = card.runtime["reasoning_parser"]
    is_open = prompt_tail.rstrip().endswith(_opening_tag(card))
    may_reason = bool(reasoning_parser) and _requires_reasoning(reasoning_parser, asked, arguments or {})
    boundary = (card.runtime.get("structural_tag") or {}).get("reasoning_boundary", "auto")
    # vLLM holds a grammar back until the reasoning ends. SGLang does so if reasoning is required.
    worker_waits = card.engine_data.get("tool_call_structural_tag_excludes_reasoning") is True or (
        may_reason
        and boundary == "auto"
        and card.engine_data.get("tool_call_structural_tag_reasoning_gate") is True
    )
    guided = _guided_decoding(asked, is_open and not worker_waits, card)
    if guided:
        request["sampling_options"]["guided_decoding"] = guided
    if may_reason and not (is_open and boundary == "structural_tag" and "structural_tag" in (guided or ())):
        request["require_reasoning"] = True
    if is_open and reasoning_parser in _TOLD_OF_OPEN_REASONING:
        request["extra_args"] = (request.get("extra_args") or {}) | {"reasoning_ended": False}
    return guided is not None and "structural_tag" not in guided


def _opening_tag(card: Card) -> str:
    if card.runtime["tool_call_parser"] in _KIMI_K3 or card.runtime["reasoning_parser"] in _KIMI_K3:
        return "<|open|>think<|sep|>"
    return "<mm:think>" if card.runtime["reasoning_parser"] in _MINIMAX_M3 else "<think>"


def _requires_reasoning(parser: str, asked: Constraints, arguments: Mapping[str, Any]) -> bool:
    """Tell whether the worker is to let the model reason before it applies the grammar."""
    if not (asked.is_forced or asked.limits_thinking or (asked.wants_json and parser != "gpt_oss")):
        return False
    if parser in ("deepseek_r1", "step3", "kimi", "gpt_oss"):
        return True
    if parser in ("qwen3", "glm45"):
        return arguments.get("thinking") is not False
    form = REASONING_FORMATS[parser]
    return form.default is not None and form.is_enabled(arguments)


def _guided_decoding(asked: Constraints, starts_in_reasoning: bool, card: Card) -> dict[str, Any] | None:
    policy, parser = card.runtime.get("structural_tag"), card.runtime["tool_call_parser"]
    if content := content_grammar(asked):
        may_call = asked.tools and asked.tool_choice != "none"
        if may_call and policy and policy.get("allow_tool_calls_with_structured_output"):
            raise HandOver("structural_tag")
        return content
    if not asked.tools:
        return None
    functions = _chosen(asked)
    if parser in LAYOUTS and _wants_tag(asked, functions, card):
        key, memo = (
            (card, asked.tool_choice, asked.parallel_tool_calls, starts_in_reasoning),
            asked.memo or TagMemo(),
        )
        last_key, tag = memo.last
        if last_key != key:
            tag = carried(_structural_tag(asked, functions, starts_in_reasoning, card))
            memo.last, memo.nbytes = (key, tag), _BYTES_PER_JSON_BYTE * len(msgspec.json.encode(tag))
        return {"structural_tag": tag}
    if not asked.is_forced or parser in _KIMI_K3:
        return None
    if not asked.is_named:
        return {"json": carried(_list_schema(functions, asked.parallel_tool_calls is False))}
    schema = _parameters(functions[0])
    return {"regex": r"\{\}"} if _takes_nothing(schema) else {"json": carried(schema)}


def content_grammar(asked: Constraints) -> dict[str, Any] | None:
    """Return the `guided_decoding` that the reply's text must follow, if any. A forced call has no text."""
    if not (asked.guided or asked.wants_json):
        return None
    if asked.is_forced:
        if asked.guided.keys().isdisjoint(_GRAMMARS):
            return None
        raise Refusal(400, "A 'guided_*' field cannot go with a 'tool_choice' that forces a call.")
    guided = {**asked.guided}
    match asked.response_format:
        case {"type": "json_object"}:
            guided.setdefault("json", {"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            guided.setdefault("json", schema)
    if len(given := [key for key in _GRAMMARS if key in guided]) > 1:
        raise Refusal(400, f"A reply can follow only one grammar, and this request has: {', '.join(given)}.")
    return carried(guided) if given else None


def restricts_calls(asked: Constraints, card: Card) -> bool:
    """Tell whether a grammar will keep the model from calling a tool that is not among `asked.tools`."""
    policy, parser = card.runtime.get("structural_tag") or {}, card.runtime["tool_call_parser"]
    is_tagged = parser in LAYOUTS and card.runtime["structural_tag_mode"] != "off"
    return (asked.is_forced and parser not in _KIMI_K3) or (is_tagged and policy.get("scope") == "always")


def _chosen(asked: Constraints) -> list[Function]:
    functions = [tool["function"] for tool in asked.tools]
    if isinstance(choice := asked.tool_choice, Mapping):
        return [function for function in functions if function["name"] == choice["function"]["name"]][:1]
    return functions


def _wants_tag(asked: Constraints, functions: list[Function], card: Card) -> bool:
    policy, parser = card.runtime.get("structural_tag"), card.runtime["tool_call_parser"]
    if card.runtime["structural_tag_mode"] == "off":  # Kimi's formats have no fallback to plain JSON
        return asked.is_forced if parser == "kimi_k2" else asked.is_named and parser in _KIMI_K3
    if asked.tool_choice == "none" and card.runtime["exclude_tools_when_tool_choice_none"]:
        return False
    is_usual = policy and all(policy.get(name, usual) == usual for name, usual in _USUAL_POLICY.items())
    if (
        asked.tool_choice == "none"
        or not (policy and is_usual)
        or policy.get("reasoning_boundary") == "backend"
    ):
        raise HandOver("structural_tag")
    is_strict = asked.parallel_tool_calls is False or any(function.get("strict") for function in functions)
    return asked.is_forced or policy["scope"] == "always" or is_strict


def _structural_tag(
    asked: Constraints, functions: list[Function], starts_in_reasoning: bool, card: Card
) -> dict[str, Any]:
    policy, layout = card.runtime.get("structural_tag") or {}, LAYOUTS[card.runtime["tool_call_parser"]]

    def schema(function: Function) -> Any:
        is_enforced = policy.get("schema") == "strict" or function.get("strict") is not False
        return function["parameters"] if is_enforced and function.get("parameters") is not None else True

    tools = [(function["name"], schema(function)) for function in functions]
    grammar = layout.build(
        AllowedCalls(tools, asked.is_forced, asked.is_named, asked.parallel_tool_calls is False)
    )
    if starts_in_reasoning and (asked.is_forced or layout.always):
        grammar = xg.sequence(layout.reasoning, grammar)
    return {"type": "structural_tag", "format": grammar}


def _parameters(function: Function) -> Any:
    return _ANY_OBJECT if function.get("parameters") is None else function["parameters"]


def _takes_nothing(schema: Any) -> bool:
    if (
        not isinstance(schema, dict)
        or schema.get("type") != "object"
        or schema.get("additionalProperties") is not False
    ):
        return False
    rest = schema.keys() - {"type", "additionalProperties"} - _ANNOTATIONS
    return all(key in _EMPTY_OBJECT and schema[key] == _EMPTY_OBJECT[key] for key in rest)


def _list_schema(functions: list[Function], only_one: bool) -> dict[str, Any]:
    """Return the schema of a list of calls. The tools' `$defs` move to its top, where references look."""
    definitions: dict[str, Any] = {}
    calls = []
    for function in functions:
        schema = _parameters(function)
        own = schema.get("$defs", {})
        if not isinstance(own, dict) or any(definitions.setdefault(k, v) != v for k, v in own.items()):
            problem = "must be an object that agrees with the other tools', since a call is required"
            raise Refusal(400, f"The '$defs' of '{function['name']}' {problem}.", param="tools")
        name = {"type": "string", "enum": [function["name"]]}
        parameters = {key: value for key, value in schema.items() if key != "$defs"}
        calls.append(
            {"properties": {"name": name, "parameters": parameters}, "required": ["name", "parameters"]}
        )
    schema = {"type": "array", "minItems": 1, "items": {"type": "object", "anyOf": calls}}
    return schema | ({"maxItems": 1} if only_one else {}) | ({"$defs": definitions} if definitions else {})
