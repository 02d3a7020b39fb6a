"""The request that Dynamo's router and workers take, made as stock Dynamo makes it."""

from typing import Any

import msgspec

from ..apis.settings import NvExt, Settings
from .card import Card
from .json_values import carried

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
# Dynamo's types lack these, so they travel in `extra_args`, where vLLM's workers read them.
_PASSED_ON = ("allowed_token_ids", "bad_words_token_ids", "logprob_token_ids", "detokenize")
_NO_NVEXT = NvExt()


def worker_request(
    settings: Settings,
    card: Card,
    header_hints: dict[str, Any],
    salt: str | None,
    *,
    has_tools: bool,
    keeps_special_tokens: bool,
) -> dict[str, Any]:
    """Return the request, but for its ids. Dynamo converts it key by key, so nulls are mostly left out."""
    nvext = settings.nvext or _NO_NVEXT
    sampling = {name: value for name in _SAMPLING if (value := getattr(settings, name)) is not None}
    if nvext.greed_sampling:
        sampling |= {"temperature": None, "top_p": None}
    if settings.top_k == 0:
        sampling["top_k"] = -1
    request: dict[str, Any] = {
        "model": settings.model,
        "stop_conditions": _stop_conditions(settings, card, has_tools and settings.tool_choice != "none"),
        "sampling_options": sampling,
        "output_options": _output_options(settings, keeps_special_tokens),
        "eos_token_ids": [] if settings.ignore_eos else card.eos_ids,
        "mdc_sum": card.checksum,
        "extra_args": _extra_arguments(settings, nvext, salt, card),
    }
    if settings.nvext:
        request |= {"annotations": nvext.annotations or [], "router": msgspec.to_builtins(nvext.router)}
        request["request_timestamp_ms"] = nvext.request_timestamp_ms
    if settings.nvext or header_hints or card.lora_name or salt:
        request["routing"] = _routing(nvext, header_hints) | {"lora_name": card.lora_name, "cache_salt": salt}
    return request


def ask_for_interval(request: dict[str, Any], tokens: int) -> None:
    """Ask the worker for chunks of this many tokens, after the first.

    `dynamo.vllm` copies these options onto vLLM's `SamplingParams`. Other engines do not read them.
    """
    extra = request["extra_args"] or {}
    options = extra.get("sampling_options", {}) | {"stream_interval": tokens}
    request["extra_args"] = extra | {"sampling_options": options}


def thinking_budget(settings: Settings) -> int | None:
    budget = settings.thinking_token_budget
    return settings.nvext.max_thinking_tokens if budget is None and settings.nvext else budget


def _output_options(settings: Settings, keeps_special_tokens: bool) -> dict[str, Any]:
    skips = settings.skip_special_tokens
    options: dict[str, Any] = {
        "skip_special_tokens": False if skips is None and keeps_special_tokens else skips
    }
    if settings.logprobs:
        options["logprobs"] = 1 if settings.top_logprobs is None else settings.top_logprobs
    for name in ("prompt_logprobs", "return_tokens_as_token_ids"):
        if (value := getattr(settings, name)) is not None:
            options[name] = value
    return options


def interval_setting(card: Card, tokens: int) -> str:
    """Say how to get chunks of this many tokens from workers that ignore `ask_for_interval`."""
    if card.engine_data.get("sglang_generate"):
        return f"start SGLang with --stream-interval {tokens}"
    return f"set their stream interval (for TensorRT-LLM, `stream_interval: {tokens}` in --extra-engine-args)"


def _stop_conditions(settings: Settings, card: Card, calls_tools: bool) -> dict[str, Any]:
    conditions = {
        "max_tokens": settings.max_completion_tokens or settings.max_tokens,
        "min_tokens": settings.min_tokens,
        "ignore_eos": settings.ignore_eos,
        "max_thinking_tokens": thinking_budget(settings),
    }
    stop: Any = [settings.stop] if isinstance(settings.stop, str) else settings.stop
    stop_ids = settings.stop_token_ids
    if stop and isinstance(stop[0], int):
        stop, stop_ids = None, [*dict.fromkeys([*stop, *(stop_ids or ())])]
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
    if constraints := msgspec.to_builtins(nvext.routing_constraints):
        routing["routing_constraints"] = constraints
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
    passed: dict[str, Any] = {"extra_fields": nvext.extra_fields, "cache_salt": salt}
    if nvext.metadata_upload:
        passed["metadata_upload"] = {"url": nvext.metadata_upload.url.strip()}
    if nvext.token_data:
        passed["token_in"] = True
    extra: dict[str, Any] = {}
    if options := {name: value for name in _PASSED_ON if (value := getattr(settings, name)) is not None}:
        extra["sampling_options"] = options
    if settings.logit_bias:
        biases = {str(token): bias for token, bias in settings.logit_bias.items()}
        extra.setdefault("sampling_options", {})["logit_bias"] = biases
    if passed := {name: value for name, value in passed.items() if value is not None}:
        extra["nvext"] = passed
    if card.runtime["reasoning_parser"] and settings.chat_template_args is not None:
        extra["reasoning_parser_kwargs"] = {"chat_template_kwargs": carried(settings.chat_template_args)}
    return extra or None
