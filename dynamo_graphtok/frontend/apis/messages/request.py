"""The top level of a Messages request."""

import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from dynamo_graphtok.chat.rendering import KEEP_REASONING

from ...compat import sessions
from ...compat.card import Card
from ...compat.switches import Switches
from ..base import Message, ReadText, Reply, ReplyWriter, Toolset
from ..conversion import (
    NAME_BYTES,
    additions_to_apply,
    function_tool,
    hosted_refusal,
    latest_definitions,
    missing,
    named_choice,
    require_own_tool,
)
from ..settings import MAX_STOPS, NvExt, ReasoningEffort, Settings, StopString, Temperature, TokenLimit, TopP
from .blocks import has_tool_result, is_prefill, read_turn
from .reply import MessagesWriter

_PREAMBLE = "x-anthropic-billing-header:"
_CHOICES: dict[str, Any] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _SystemBlock(Struct):
    text: str


class _MessagesTool(Struct):
    type: Annotated[str, Meta(min_length=1)] | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _MessagesToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]


class _ContextEdit(Struct):
    type: str
    keep: Any = None

    @property
    def keeps_reasoning(self) -> bool:
        """Whether it keeps more than the last turn's. Templates keep either that or all of it."""
        turns = self.keep.get("value") if isinstance(self.keep, dict) else self.keep or 1
        return self.type.startswith("clear_thinking") and turns != 1


class _ContextManagement(Struct):
    edits: list[_ContextEdit] = []


class _OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _OutputFormat | None = None
    effort: ReasoningEffort | None = None


_tools = msgspec.json.Decoder(list[_MessagesTool] | None).decode


def _with_tools(tools: Toolset, definitions: bytes | Raw) -> Toolset:
    """Extend `tools`. Its `origins` are the types of the hosted tools, by their names."""
    functions, left_out, hosted = list(tools.functions), dict.fromkeys(tools.left_out), dict(tools.origins)
    for tool in _tools(definitions) or ():
        if tool.type is not None and tool.type != "custom":
            left_out[tool.type], hosted[tool.name] = None, tool.type
        elif tool.input_schema is None:
            raise missing("input_schema", f"the tool '{tool.name}'")
        else:
            functions.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
    return Toolset(
        functions, tuple(left_out), hosted, sum(NAME_BYTES + len(k + v) for k, v in hosted.items())
    )


class CountTokensRequest(Struct, kw_only=True, dict=True):
    """A request that need not have `max_tokens`. It is an `ApiRequest`, and ignores unknown fields."""

    model: str
    elements: Annotated[list[Raw], Meta(min_length=1)] = msgspec.field(name="messages")
    system: str | list[_SystemBlock] | None = None
    raw_tools: Raw = msgspec.field(name="tools", default=Raw())
    tool_choice: _MessagesToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    context_management: _ContextManagement | None = None

    stream: bool | None = None
    max_tokens: TokenLimit | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOPS)] | None = None
    cache_salt: str | None = None
    nvext: NvExt | None = None

    @functools.cached_property
    def added_tools(self) -> list[bytes]:
        return []

    @functools.cached_property
    def left_out_files(self) -> list[str]:
        return []

    def prelude(self, tools: Toolset, switches: Switches) -> bytes:
        return b"" if self.system is None else b"system:" + self._system_prompt(switches).encode()

    def _system_prompt(self, switches: Switches) -> str:
        system = self.system or ""
        prompt = system if isinstance(system, str) else "\n".join([block.text for block in system])
        if switches.strip_anthropic_preamble and prompt.lstrip().startswith(_PREAMBLE):
            _, newline, rest = prompt.lstrip().partition("\n")
            return rest if newline else prompt
        return prompt

    def groups(
        self,
        elements: Sequence[memoryview],
        text: ReadText,
        tools: Toolset,
        switches: Switches,
        *,
        opening: bool,
    ) -> Iterator[tuple[int, list[Message]]]:
        added_tools, files = self.added_tools, self.left_out_files
        for element in elements:
            messages = read_turn(element, text, added_tools, files)
            if opening and self.system is not None:
                messages.insert(0, {"role": "system", "content": self._system_prompt(switches)})
            opening = False
            yield 1, messages

    def read_tools(self) -> Toolset:
        return _with_tools(Toolset([], (), {}), self.raw_tools or b"null")

    def add_tools(self, tools: Toolset) -> Toolset:
        for definitions in additions_to_apply(self.added_tools):
            tools = _with_tools(tools, definitions)
        return tools._replace(functions=latest_definitions(tools.functions))

    def settings(self, tools: Toolset, card: Card, switches: Switches) -> Settings:
        require_own_tool(tools)
        settings = Settings(
            model=self.model,
            stream=self.stream,
            chat_template_args=self._template_arguments(card),
            continue_final_message=is_prefill(self.elements[-1]),
            max_completion_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=[*self.stop_sequences] if self.stop_sequences else None,
            cache_salt=self.cache_salt,
            nvext=self.nvext,
        )
        settings.restrict_nvext(switches)
        nvext = settings.nvext or NvExt()
        extra_fields = [*dict.fromkeys([*(nvext.extra_fields or ()), "stop_reason"])]
        settings.nvext = msgspec.structs.replace(nvext, extra_fields=extra_fields)
        if choice := self.tool_choice:
            if choice.name in tools.origins:
                raise hosted_refusal(tools.origins[choice.name], "tool_choice forces it")
            is_named = choice.type == "tool" and choice.name is not None
            settings.tool_choice = named_choice(choice.name or "") if is_named else _CHOICES[choice.type]
            if choice.disable_parallel_tool_use is not None:
                settings.parallel_tool_calls = not choice.disable_parallel_tool_use
        if self.output_config and (output := self.output_config.format):
            schema = {"name": "response", "schema": output.schema}
            settings.response_format = {"type": "json_schema", "json_schema": schema}
        return settings

    def _template_arguments(self, card: Card) -> dict[str, Any] | None:
        """A model that has a reasoning parser thinks unless the request says otherwise."""
        mode, parser = self.thinking.type if self.thinking else None, card.runtime["reasoning_parser"]
        effort = self.output_config.effort if self.output_config else None
        arguments: dict[str, Any] = {}
        if mode == "disabled":  # some templates have no switch but the effort
            arguments, effort = {"enable_thinking": False, "thinking_mode": "disabled"}, "none"
        elif parser:
            arguments = {"enable_thinking": True, "truncate_history_thinking": False}
        elif mode == "enabled":
            arguments = {"enable_thinking": True}
        if effort := effort or ("high" if mode and parser == "mistral" else None):
            arguments["reasoning_effort"] = effort
        if self.context_management and any(edit.keeps_reasoning for edit in self.context_management.edits):
            arguments |= KEEP_REASONING
        return arguments or None

    def input_trigger(self, last: Message) -> str:
        answers_call = last["role"] == "user" and has_tool_result(self.elements[-1])
        return sessions.input_trigger("tool" if answers_call else last["role"])

    def writer(
        self, settings: Settings, tools: Toolset, replies: Sequence[Reply], switches: Switches
    ) -> ReplyWriter:
        return MessagesWriter(settings.model, replies[0])


class MessagesRequest(CountTokensRequest, kw_only=True):
    """A request for a reply."""

    max_tokens: TokenLimit
