"""The top level of a Responses request."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import KEEP_REASONING

from ...compat import sessions
from ...compat.card import Card
from ...compat.switches import Switches
from ...compat.thinking import fold_thinking, given_arguments
from ..base import Message, ReadText, Reply, ReplyWriter, Toolset
from ..conversion import hosted_refusal, missing, named_choice, require_own_tool
from ..raw_json import NULL
from ..settings import U32, NvExt, ReasoningEffort, Settings, Temperature, TokenLimit, TopLogprobs, TopP
from .items import Group, RefersToStore, read_items, with_opening
from .reply import ResponsesWriter
from .tools import CUSTOM, FUNCTION, SEARCH, Origins, read_toolset, with_added

_optional_string = msgspec.json.Decoder(str | None).decode


class _Reasoning(Struct, omit_defaults=True):
    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    mode: str | None = None
    context: str | None = None


class _TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    description: str | None = None
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(Struct, omit_defaults=True):
    format: _TextFormat = msgspec.field(default_factory=lambda: _TextFormat("text"))
    verbosity: Literal["low", "medium", "high"] | None = None


class _ResponsesToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[_ResponsesToolChoice] | None" = None


class ResponsesRequest(Struct, kw_only=True, dict=True):
    """An `ApiRequest`. Like Dynamo, it ignores unknown fields."""

    model: str
    input: str | list[Raw] = msgspec.field(default_factory=list)
    instructions: Raw = NULL
    raw_tools: Raw = msgspec.field(name="tools", default=Raw())
    tool_choice: Literal["auto", "none", "required"] | _ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    chat_template_args: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: U32 | None = None

    stream: bool | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None
    max_output_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None  # Dynamo's other name for it
    temperature: Temperature | None = None
    top_p: TopP | None = None
    cache_salt: str | None = None
    nvext: NvExt | None = None

    store: bool | None = None
    previous_response_id: str | None = None

    # These are only echoed.
    graphtok_continues: str | None = None  # the previous response, once its items are in `input`
    metadata: dict[str, str] | None = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Literal["in_memory", "24h"] | None = None
    safety_identifier: str | None = None

    # Any other value of these is refused.
    background: bool | None = None
    prompt: None = None

    conversation: Any = None

    def __post_init__(self) -> None:
        if self.previous_response_id is not None:
            raise RefersToStore
        if self.input == []:
            raise ValueError("`input` is missing or empty")

    @property
    def elements(self) -> list[Raw]:
        return [] if isinstance(self.input, str) else self.input

    @functools.cached_property
    def added_tools(self) -> list[bytes]:
        return []

    @functools.cached_property
    def left_out_files(self) -> list[str]:
        return []

    def prelude(self, tools: Toolset, switches: Switches) -> bytes:
        question = self.input.encode() if isinstance(self.input, str) else b""
        return b"".join([tools.origins.naming, memoryview(self.instructions), question])

    def groups(
        self,
        elements: Sequence[memoryview],
        text: ReadText,
        tools: Toolset,
        switches: Switches,
        *,
        opening: bool,
    ) -> Iterator[Group]:
        if isinstance(self.input, str):
            groups: Iterator[Group] = iter([(0, [{"role": "user", "content": self.input}])])
        else:
            groups = read_items(elements, text, tools.origins, self.added_tools, self.left_out_files)
        return with_opening(groups, _optional_string(self.instructions)) if opening else groups

    def read_tools(self) -> Toolset:
        return read_toolset(self.raw_tools)

    def add_tools(self, tools: Toolset) -> Toolset:
        return with_added(tools, self.added_tools)

    def settings(self, tools: Toolset, card: Card, switches: Switches) -> Settings:
        if self.conversation is not None:
            raise Refusal(400, "This server stores no conversations. Use 'previous_response_id'.")
        if self.background:
            raise Refusal(400, "This server runs no responses in the background.", param="background")
        if self.max_tokens and self.max_output_tokens:
            raise Refusal(400, "Give either 'max_output_tokens' or 'max_tokens', not both.")
        arguments = given_arguments(self.chat_template_args, self.chat_template_kwargs)
        if self.reasoning and self.reasoning.context == "all_turns":
            arguments = KEEP_REASONING | (arguments or {})
        effort = self.reasoning.effort if self.reasoning else None
        tool_choice = self._tool_choice(tools.origins)
        require_own_tool(tools)
        settings = Settings(
            model=self.model,
            stream=self.stream,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self._response_format(),
            chat_template_args=fold_thinking(arguments, None, effort),
            reasoning_effort=effort,
            thinking_token_budget=self.thinking_token_budget,
            max_completion_tokens=self.max_output_tokens or self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ()),
            top_logprobs=self.top_logprobs,
            cache_salt=self.cache_salt,
            nvext=self.nvext,
        )
        settings.restrict_nvext(switches)
        return settings

    def _tool_choice(self, origins: Origins) -> Any:
        choice = self.tool_choice
        if not isinstance(choice, _ResponsesToolChoice):
            return choice
        if choice.type != "allowed_tools":
            return self._named_choice(choice, origins)
        own = [tool for tool in choice.tools or () if tool.type in (FUNCTION, CUSTOM, SEARCH)]
        tools = [self._named_choice(tool, origins) for tool in own]
        return {"type": choice.type, choice.type: {"mode": choice.mode or "auto", "tools": tools}}

    @staticmethod
    def _named_choice(choice: _ResponsesToolChoice, origins: Origins) -> dict[str, Any]:
        if choice.type == SEARCH and SEARCH in origins.by_function:
            return named_choice(SEARCH)
        if choice.type not in (FUNCTION, CUSTOM):
            raise hosted_refusal(choice.type, "tool_choice forces it")
        if choice.name is None:
            raise missing("name", "this 'tool_choice'")
        # A choice with no namespace may also mean the only tool of that name in any namespace.
        spaces = {o.namespace: name for name, o in origins.by_function.items() if o.name == choice.name}
        if choice.namespace in spaces:
            return named_choice(spaces[choice.namespace])
        if choice.namespace is None and len(spaces) == 1:
            return named_choice(*spaces.values())
        if choice.namespace is None and spaces:
            raise Refusal(400, f'tool named "{choice.name}" in tool_choice is ambiguous without a namespace')
        raise Refusal(400, f'tool named "{choice.name}" in tool_choice is not present in tools')

    def _response_format(self) -> dict[str, Any] | None:
        if self.text is None or self.text.format.type == "text":
            return None
        schema = msgspec.to_builtins(self.text.format)
        if (kind := schema.pop("type")) == "json_object":
            return {"type": kind}
        return {"type": kind, "json_schema": schema}

    def input_trigger(self, last: Message) -> str:
        return sessions.input_trigger(last["role"])

    def writer(
        self, settings: Settings, tools: Toolset, replies: Sequence[Reply], switches: Switches
    ) -> ReplyWriter:
        echo = {
            "background": False,
            "billing": None,
            "conversation": None,
            "instructions": self.instructions,
            "max_output_tokens": settings.max_completion_tokens,
            "max_tool_calls": None,
            "metadata": self.metadata or {},
            "model": settings.model,
            "object": "response",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": self.graphtok_continues,
            "prompt": None,
            "prompt_cache_key": self.prompt_cache_key,
            "prompt_cache_retention": self.prompt_cache_retention,
            "reasoning": self.reasoning,
            "safety_identifier": self.safety_identifier,
            "service_tier": self.service_tier or "auto",
            "temperature": 1.0 if self.temperature is None else self.temperature,
            "text": self.text or _Text(),
            "tool_choice": self.tool_choice or "auto",
            "top_logprobs": self.top_logprobs or 0,
            "top_p": 1.0 if self.top_p is None else self.top_p,
            "truncation": self.truncation or "disabled",
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "store": bool(self.store),
        }
        return ResponsesWriter(
            echo,
            tools.origins,
            replies[0],
            has_summary=bool(self.reasoning and self.reasoning.summary),
            is_encrypted="reasoning.encrypted_content" in (self.include or ()),
        )
