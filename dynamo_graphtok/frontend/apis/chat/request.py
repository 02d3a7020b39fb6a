"""The top level of a chat completion request."""

import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from dynamo_graphtok.chat.outcomes import Refusal

from ...compat import sessions
from ...compat.card import Card
from ...compat.switches import Switches
from ...compat.thinking import fold_thinking, given_arguments
from ..base import Message, ReadText, Reply, ReplyWriter, Toolset
from ..settings import Settings
from .messages import is_partial, read_message
from .reply import ChatWriter


class _Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


_tools = msgspec.json.Decoder(Annotated[list[_Tool], Meta(min_length=1)] | None).decode


class LenientChatRequest(Settings, kw_only=True, dict=True):
    """A request that may have unknown fields. It is an `ApiRequest`."""

    elements: Annotated[list[Raw], Meta(min_length=1)] = msgspec.field(name="messages")
    raw_tools: Raw = msgspec.field(name="tools", default=Raw())
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: list[Literal["text"]] | None = None

    # These are hints, which change nothing.
    user: str | None = None
    store: bool | None = None
    metadata: Any = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Any = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    prediction: Any = None
    web_search_options: Any = None
    audio: Any = None

    @property
    def added_tools(self) -> list[bytes]:
        return []

    @functools.cached_property
    def left_out_files(self) -> list[str]:
        return []

    def prelude(self, tools: Toolset, switches: Switches) -> bytes:
        return b""

    def groups(
        self,
        elements: Sequence[memoryview],
        text: ReadText,
        tools: Toolset,
        switches: Switches,
        *,
        opening: bool,
    ) -> Iterator[tuple[int, list[Message]]]:
        files = self.left_out_files
        return ((1, [read_message(element, text, files)]) for element in elements)

    def read_tools(self) -> Toolset:
        return Toolset(msgspec.to_builtins(_tools(self.raw_tools or b"null") or []))

    def add_tools(self, tools: Toolset) -> Toolset:
        return tools

    def settings(self, tools: Toolset, card: Card, switches: Switches) -> Settings:
        self.continue_final_message = self.continue_final_message or is_partial(self.elements[-1])
        if self.continue_final_message and self.add_generation_prompt:
            raise Refusal(400, "'continue_final_message' and 'add_generation_prompt' exclude each other.")
        arguments = given_arguments(self.chat_template_args, self.chat_template_kwargs)
        self.chat_template_args = fold_thinking(arguments, self.thinking, self.reasoning_effort)
        self.restrict_nvext(switches)
        return self

    def input_trigger(self, last: Message) -> str:
        return sessions.input_trigger(last["role"])

    def writer(
        self, settings: Settings, tools: Toolset, replies: Sequence[Reply], switches: Switches
    ) -> ReplyWriter:
        return ChatWriter(settings, replies, switches)


class ChatRequest(LenientChatRequest, forbid_unknown_fields=True):
    """A request as Dynamo takes it by default, with no unknown field."""
