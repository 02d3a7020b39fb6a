"""The plug-in's counters on vLLM's /metrics, and its log. No label or line holds what a client wrote."""

import functools
import logging

from prometheus_client import Counter

from dynamo_graphtok.tokenizer.stats import Encoded

logger = logging.getLogger("vllm.graphtok")  # under vLLM's logger, to share its format and level

_REASONS = {
    "harmony": "gpt-oss chat is rendered and encoded by Harmony",
    "special_renderer": "the model's chat is rendered by code of its own, and not by a template",
    "request_template": "a request's own template runs only in Jinja's sandbox",
    "media": "the messages have parts that are not text",
    "prompt_embeds": "--enable-prompt-embeds has transformers render and encode in one call",
    "unsupported_chat": "the template or one of its options is not reproduced",
    "invalid": "the request seems invalid, and vLLM words the error",
    "tokenizer": "the model's tokenizer is not a plain tokenizer.json",
    "offsets": "the request asks for token offsets",
    "truncation": "the prompt may have to be truncated, or is too long",
}


class Fallback(Exception):
    """vLLM's own code must do this step. The argument is the reason, a key of `_REASONS`."""


_prompts = Counter("graphtok_requests", "Prompts tokenized", ["engine"])
_tokens = Counter("graphtok_prompt_tokens", "Ids in those prompts")
_messages = Counter("graphtok_messages", "Messages, by whether a past turn had them", ["known"])
_fallbacks = Counter("graphtok_vllm_fallbacks", "Steps that were left to vLLM", ["step", "reason"])


def encoded(record: Encoded) -> None:
    _prompts.labels(record.engine).inc()
    _tokens.inc(record.tokens)


def rendered(messages: int, known: int) -> None:
    _messages.labels("true").inc(known)
    _messages.labels("false").inc(messages - known)


def fell_back(step: str, reason: str) -> None:
    """Count a `step`, "render" or "encode", that was left to vLLM, and log the first of its kind."""
    _fallbacks.labels(step, reason).inc()
    _log_once(step, reason)


@functools.cache
def _log_once(step: str, reason: str) -> None:
    logger.info("graphtok leaves a prompt to vLLM to %s (%s): %s", step, reason, _REASONS[reason])
