"""The request that Dynamo's router and workers take, made as stock Dynamo makes it."""

from typing import Any

from dynamo_graphtok.chat.outcomes import HandOver

from ..apis.settings import NvExt, Settings
from .card import Card

_SAMPLING = (
    "n",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "include_stop_str_in_output",
)
_TARGETS = ("backend_instance_id", "prefill_worker_id", "decode_worker_id", "dp_rank", "prefill_dp_rank")
_STOCK_ONLY = ("greed_sampling", "max_thinking_tokens", "metadata_upload", "routing_constraints", "router")


def unserved(settings: Settings, card: Card) -> str | None:
    """Return the reason why only stock Dynamo can make this request or its reply, if there is one."""
    if settings.n not in (None, 1):
        return "several_choices"
    if nvext := settings.nvext:
        if any(getattr(nvext, name) is not None for name in _STOCK_ONLY):
            return "nvext"
        if any(name != "stop_reason" for name in nvext.extra_fields or ()):
            return "nvext_extra_fields"  # the routed engine tells neither the worker nor the router's timing
    if card.runtime["reasoning_parser"] and (settings.chat_template_args or {}).get("force_nonempty_content"):
        return "force_nonempty_content"
    return None


def worker_request(
    settings: Settings,
    card: Card,
    header_hints: dict[str, Any],
    *,
    has_tools: bool,
    keeps_special_tokens: bool,
) -> dict[str, Any]:
    """Return the request, but for its ids. Dynamo converts it key by key, so nulls are mostly left out."""
    sampling = {name: value for name in _SAMPLING if (value := getattr(settings, name)) is not None}
    if settings.top_k == 0:
        sampling["top_k"] = -1
    skip_special_tokens = settings.skip_special_tokens
    if skip_special_tokens is None and keeps_special_tokens:
        skip_special_tokens = False
    nvext = settings.nvext or NvExt()
    salt = header_hints.get("cache_salt") or nvext.cache_salt or settings.cache_salt or None
    request = {
        "model": settings.model,
        "stop_conditions": _stop_conditions(settings, card, has_tools and settings.tool_choice != "none"),
        "sampling_options": sampling,
        "output_options": {"skip_special_tokens": skip_special_tokens},
        "eos_token_ids": [] if settings.ignore_eos else card.eos_ids,
        "mdc_sum": card.checksum,
        "extra_args": _extra_arguments(settings, nvext, salt, card),
        "request_timestamp_ms": nvext.request_timestamp_ms,
    }
    if settings.nvext or header_hints or card.lora_name or salt:
        request["routing"] = _routing(nvext, header_hints) | {"lora_name": card.lora_name, "cache_salt": salt}
    return request


def ask_for_interval(request: dict[str, Any], tokens: int) -> None:
    """Ask the worker for chunks of this many tokens, after the first.

    `dynamo.vllm` copies these options onto vLLM's `SamplingParams`. Other engines do not read them.
    """
    request["extra_args"] = {**(request["extra_args"] or {}), "sampling_options": {"stream_interval": tokens}}


def _stop_conditions(settings: Settings, card: Card, calls_tools: bool) -> dict[str, Any]:
    conditions = {
        "max_tokens": settings.max_completion_tokens or settings.max_tokens,
        "min_tokens": settings.min_tokens,
        "ignore_eos": settings.ignore_eos,
    }
    stop: Any = [settings.stop] if isinstance(settings.stop, str) else settings.stop
    stop_ids = settings.stop_token_ids
    if stop and isinstance(stop[0], int):
        if stop_ids is not None:
            raise HandOver("other_field")
        stop, stop_ids = None, stop
    if settings.ignore_eos:
        return conditions
    hidden, visible = card.eos_ids, None
    if calls_tools and card.runtime["tool_call_parser"] == "harmony":
        # The token that ends a call also ends the reply, and the parser has to see it.
        visible = [token for token in hidden if token == card.added_ids.get("<|call|>")]
        hidden = [token for token in hidden if token not in visible]
    return conditions | {
        "stop": stop,
        "stop_token_ids": stop_ids,
        "stop_token_ids_hidden": hidden,
        "stop_token_ids_visible": visible or None,
    }


def _routing(nvext: NvExt, header_hints: dict[str, Any]) -> dict[str, Any]:
    routing = {name: getattr(nvext, name) for name in _TARGETS}
    if hints := nvext.agent_hints:
        routing |= {
            "expected_output_tokens": hints.osl,
            "priority": hints.priority,
            "priority_jump": hints.latency_sensitivity,
            "strict_priority": hints.strict_priority,
        }
    routing |= header_hints
    if (priority := routing.get("priority")) is not None:
        routing["priority_jump"] = float(max(priority, 0))
    return routing


def _extra_arguments(settings: Settings, nvext: NvExt, salt: str | None, card: Card) -> dict[str, Any] | None:
    passed = {"extra_fields": nvext.extra_fields, "cache_salt": salt}
    extra: dict[str, Any] = {}
    if passed := {name: value for name, value in passed.items() if value is not None}:
        extra["nvext"] = passed
    if card.runtime["reasoning_parser"] and settings.chat_template_args is not None:
        extra["reasoning_parser_kwargs"] = {"chat_template_kwargs": settings.chat_template_args}
    return extra or None
