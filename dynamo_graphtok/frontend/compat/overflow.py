"""Finds that a request does not fit the model's context: from the worker's card, or from its refusal.

Agents compact their history only if the error is worded as their vendor words it, so this is a class of
its own, which each API's adapter recognizes.
"""

import re

from dynamo_graphtok.chat.outcomes import Refusal

from .card import Card

_PROMPT, _LIMIT = r"(?P<prompt>\d+)", r"(?P<limit>\d+)"
_ENGINES_WORDS = [
    re.compile(pattern)
    for pattern in (
        # vLLM
        rf"prompt \(length {_PROMPT}\)[\w ()]+ longer than the maximum model length of {_LIMIT}",
        # SGLang, whose last wording is also that of vLLM's API server
        rf"input \({_PROMPT} tokens\) is longer than the model's context length \({_LIMIT} tokens",
        rf"Input length \({_PROMPT} tokens\) exceeds the maximum allowed length \({_LIMIT} tokens",
        rf"prompt is too long after expanding multimodal tokens.{{0,99}}=> {_PROMPT} >= {_LIMIT}",
        rf"maximum context length (?:is|of) {_LIMIT} tokens",
        # TensorRT-LLM
        rf"prompt length \({_PROMPT}[\w .,()]+ should not exceed max_(?:num_tokens|seq_len) \({_LIMIT}",
        rf"max_seq_len \({_LIMIT}\) - `splited_prompt_len` \({_PROMPT}",
        rf"Prompt length \({_PROMPT}\) exceeds maximum input length \({_LIMIT}",
    )
]


class ContextOverflow(Refusal):
    """The prompt, or the prompt and the reply that it asks for, pass `limit`. The message is OpenAI's.

    Attributes:
        reply_tokens: What the request asked for, or 0 if asking for less would not help.
    """

    def __init__(self, limit: int, prompt_tokens: int, asked: int | None = None) -> None:
        self.limit, self.prompt_tokens = limit, prompt_tokens
        self.reply_tokens = (asked or 0) if prompt_tokens < limit else 0
        total = prompt_tokens + self.reply_tokens
        cause = f"your messages resulted in {total} tokens. Please reduce the length of the messages."
        if self.reply_tokens:
            cause = (
                f"you requested {total} tokens ({prompt_tokens} in the messages, {asked} in the completion). "
                "Please reduce the length of the messages or completion."
            )
        super().__init__(
            400,
            f"This model's maximum context length is {limit} tokens. However, {cause}",
            {"type": "context_length", "limit": limit, "actual": total},
            code="context_length_exceeded",
        )


def check_budget(prompt_tokens: int, asked: int | None, card: Card) -> None:
    """Raise `ContextOverflow` for what the worker's published budget excludes."""
    if budget := card.engine_data.get("token_budget"):
        limit = budget["combined_limit"]
        rule = "reject_prompt_overflow" if prompt_tokens >= limit else "reject_total_overflow"
        if budget[rule] and prompt_tokens + (asked or 1) > limit:
            raise ContextOverflow(limit, prompt_tokens, asked)


def longest_prompt(card: Card) -> int | None:
    """Return the most tokens that a prompt may have; None if that is unknown or the worker cuts prompts."""
    if budget := card.engine_data.get("token_budget"):
        return budget["combined_limit"] if budget["reject_prompt_overflow"] else None
    return card.context_length


def overflow_in(words: str, prompt_tokens: int, asked: int | None) -> ContextOverflow | None:
    """Return the overflow that an engine's error tells of. Its own count wins, since it expands images."""
    for pattern in _ENGINES_WORDS:
        if match := pattern.search(words):
            return ContextOverflow(
                int(match["limit"]), int(match.groupdict().get("prompt", prompt_tokens)), asked
            )
    return None
