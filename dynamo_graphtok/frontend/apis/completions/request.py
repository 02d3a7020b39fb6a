"""The top level of a completions request."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from dynamo_graphtok.chat.outcomes import HandOver, Refusal

from ...compat.switches import Switches
from ..base import Reply, ReplyWriter
from ..raw_json import NULL, QUOTE
from ..settings import MAX_CHOICES, U32, Sampling, Settings, TopLogprobs
from .reply import CompletionWriter

Prompt = Raw | list[int]  # a JSON string that is still in the body, or ids

_elements = msgspec.json.Decoder(Annotated[list[Raw], Meta(min_length=1)]).decode
_ids = msgspec.json.Decoder(Annotated[list[U32], Meta(min_length=1)]).decode
_text = msgspec.json.Decoder(str).decode


class LenientCompletionRequest(Sampling, kw_only=True):
    """A request that may have unknown fields."""

    prompt: Raw = NULL
    prompt_embeds: Raw = NULL
    suffix: str | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    max_tokens: U32 | None = None
    best_of: Annotated[int, Meta(ge=1)] | None = None
    logprobs: TopLogprobs | None = None

    # These change nothing.
    user: str | None = None
    metadata: Any = None

    def prompts(self, settings: Settings) -> list[Prompt]:
        """Return each prompt. Raises `Refusal`, or `HandOver` if the worker is to get embeddings instead."""
        if self.prompt_embeds != NULL:
            raise HandOver("route")
        if settings.nvext and settings.nvext.token_data:
            return [settings.nvext.token_data]
        try:
            prompts = _read_prompts(self.prompt)
        except msgspec.ValidationError as error:
            message = f"'prompt' must be a text, a list of token ids, or a list of either: {error}"
            raise Refusal(400, message, param="prompt") from None
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise Refusal(400, f"The prompts times 'n' give more than {MAX_CHOICES} choices.", param="prompt")
        return prompts

    def settings(self, switches: Switches) -> Settings:
        if self.suffix:
            raise Refusal(400, "'suffix' is not supported. Write the model's own markers into 'prompt'.")
        if self.best_of not in (None, self.n or 1):
            raise Refusal(
                400, "'best_of' must equal 'n', since workers do not rank choices.", param="best_of"
            )
        if self.max_tokens == 0 and not self.echo:
            raise Refusal(400, "'max_tokens' can be 0 only with 'echo'.", param="max_tokens")
        settings = Settings(**{name: getattr(self, name) for name in Sampling.__struct_fields__})
        settings.max_tokens = 1 if self.max_tokens == 0 else self.max_tokens  # workers refuse 0
        if self.logprobs is not None:
            settings.logprobs, settings.top_logprobs = True, self.logprobs
            if self.echo:
                settings.prompt_logprobs = max(self.logprobs, self.prompt_logprobs or 0)
        settings.restrict_nvext(switches)
        return settings

    def writer(
        self, settings: Settings, echoes: Sequence[str], replies: Sequence[Reply], switches: Switches
    ) -> ReplyWriter:
        """`echoes` has the text of each prompt if the request has `echo`, and is otherwise empty."""
        return CompletionWriter(
            settings,
            replies,
            switches,
            echoes,
            only_echoes=self.max_tokens == 0,
            lists_prompt_logprobs=self.prompt_logprobs is not None,
        )


class CompletionRequest(LenientCompletionRequest, forbid_unknown_fields=True):
    """A request as Dynamo takes it by default, with no unknown field."""


def prompt_text(prompt: Raw) -> str:
    return _text(prompt)


def _read_prompts(given: Raw) -> list[Prompt]:
    view = memoryview(given)
    if view[0] == QUOTE:
        return [given]
    if bytes(view[1:]).lstrip()[:1] not in (b'"', b"["):
        return [_ids(given)]
    return [each if memoryview(each)[0] == QUOTE else _ids(each) for each in _elements(given)]
