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
# Fields that leave the prompt alone but that only stock Dynamo obeys, by the reason for their hand-over.
_UNSERVED = {
    "logprobs": ("top_logprobs", "prompt_logprobs", "logprob_token_ids"),
    "guided_decoding": ("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    "other_field": ("allowed_token_ids", "bad_words_token_ids", "detokenize", "thinking_token_budget"),
    "media": ("mm_processor_kwargs", "media_io_kwargs"),
}


class LenientChatRequest(Settings, kw_only=True, dict=True):
    """A request that may have unknown fields. It is an `ApiRequest`."""

    elements: Annotated[list[Raw], Meta(min_length=1)] = msgspec.field(name="messages")
    raw_tools: Raw = msgspec.field(name="tools", default=Raw())
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: list[Literal["text"]] | None = None

    # These change nothing on stock Dynamo either.
    user: Annotated[str, Meta(pattern=r"\S")] | None = None
    store: bool | None = None
    metadata: Any = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] | None = None
    prompt_cache_key: str | None = None

    logprobs: bool | None = None
    logit_bias: dict[str, Any] | None = None
    top_logprobs: Any = None
    prompt_logprobs: Any = None
    logprob_token_ids: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    allowed_token_ids: Any = None
    bad_words_token_ids: Any = None
    detokenize: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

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
        if self.stream_options and not self.stream:
            raise Refusal(400, "'stream_options' is allowed only when 'stream' is true.")
        self.continue_final_message = self.continue_final_message or is_partial(self.elements[-1])
        if self.continue_final_message and self.add_generation_prompt:
            raise Refusal(400, "'continue_final_message' and 'add_generation_prompt' exclude each other.")
        arguments = given_arguments(self.chat_template_args, self.chat_template_kwargs)
        self.chat_template_args = fold_thinking(arguments, self.thinking, self.reasoning_effort)
        self.restrict_nvext(switches)
        return self

    def unserved(self) -> str | None:
        if self.logprobs:
            return "logprobs"
        if self.logit_bias:
            return "other_field"
        for reason, names in _UNSERVED.items():
            for name in names:
                if getattr(self, name) is not None:
                    return reason
        return None

    def input_trigger(self, last: Message) -> str:
        return sessions.input_trigger(last["role"])

    def writer(self, settings: Settings, tools: Toolset, reply: Reply, switches: Switches) -> ReplyWriter:
        return ChatWriter(settings, reply, switches)


class ChatRequest(LenientChatRequest, forbid_unknown_fields=True):
    """A request as Dynamo takes it by default, with no unknown field."""
