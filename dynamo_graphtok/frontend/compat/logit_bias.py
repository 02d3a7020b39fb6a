"""Get `logit_bias` to a vLLM worker. Dynamo's request has no field for it, and stock drops it.

The options in `extra_args` cannot carry it either, since JSON makes its keys strings. But vLLM's workers
also take sampling parameters in vLLM's own form, which then replace all of Dynamo's.
"""

import json
from typing import Any

from ..apis.checks import invalid
from .card import Card

_CAPABILITY = "vllm_inference_v1_generate"
_ENGINES_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_STOP_IDS = ("stop_token_ids", "stop_token_ids_hidden", "stop_token_ids_visible")


def add_logit_bias(request: dict[str, Any], bias: dict[str, float], card: Card, reason: str | None) -> None:
    """Change a finished worker's request. `reason` is why stock would route it. Raises `Refusal`."""
    extra, stops, output = request["extra_args"] or {}, request["stop_conditions"], request["output_options"]
    sampling = request["sampling_options"] | extra.get("sampling_options", {})
    if not card.engine_data.get(_CAPABILITY):
        raise invalid("logit_bias", "is obeyed only by vLLM's workers, and this model has others")
    if reason or "bad_words_token_ids" in sampling:
        cause = f"a request that stock Dynamo routes ({reason})" if reason else "bad words"
        raise invalid("logit_bias", f"cannot go with {cause}")
    if grammar := sampling.pop("guided_decoding", None):
        sampling["structured_outputs"] = {
            name: json.dumps(value) if name == "structural_tag" else value
            for name, value in grammar.items()
            if name != "backend"
        }
    given = sampling | {name: stops[name] for name in ("max_tokens", "min_tokens", "ignore_eos")}
    given |= {
        "logit_bias": bias,
        "stop_token_ids": [token for name in _STOP_IDS for token in stops.get(name) or ()],
        "thinking_token_budget": stops["max_thinking_tokens"],
        "logprobs": None if sampling.get("logprob_token_ids") else output.get("logprobs"),
        "prompt_logprobs": output.get("prompt_logprobs"),
    }
    parameters = {name: card.generation.get(name) for name in _ENGINES_DEFAULTS}
    parameters |= {name: value for name, value in given.items() if value is not None}
    routing = request.get("routing") or {}
    request["extra_args"] = extra | {
        "vllm_tito": {
            "sampling_params": {name: value for name, value in parameters.items() if value is not None},
            "cache_salt": routing.get("cache_salt"),
            "priority": -(routing.get("priority") or 0),  # vLLM serves the lowest first
        }
    }
