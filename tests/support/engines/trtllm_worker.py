"""A stand-in for TensorRT-LLM's `LLM`, behind Dynamo's handlers.

Dynamo makes this engine's card in the middle of starting the engine, so the card is made again here.
"""

import dataclasses
import itertools
import json
from types import SimpleNamespace

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model

from .absent import provide
from .playback import play, record

_SAMPLING = """max_tokens min_tokens n temperature top_p top_k min_p seed presence_penalty frequency_penalty
    repetition_penalty include_stop_str_in_output guided_decoding stop_token_ids ignore_eos logprobs"""
SamplingParams, DisaggregatedParams = (
    dataclasses.make_dataclass(name, [(field, object, None) for field in fields.split()])
    for name, fields in (
        ("SamplingParams", _SAMPLING),
        ("DisaggregatedParams", "request_type disagg_request_id ctx_request_id opaque_state"),
    )
)
_transfers = itertools.count(1)


class Generation:
    def __init__(self, mode, sampling, transfer):
        self._mode, self._sampling, self._transfer = mode, sampling, transfer

    def abort(self):
        record("cancellations", mode=self._mode)

    async def __aiter__(self):
        async for ids, reason in play(self._sampling.max_tokens, self._sampling.stop_token_ids):
            output = SimpleNamespace(
                token_ids=ids,
                logprobs=self._sampling.logprobs and [-0.5] * len(ids),
                finish_reason=reason,
                stop_reason=None,
                disaggregated_params=self._transfer,
            )
            yield SimpleNamespace(finished=bool(reason), cached_tokens=3, outputs=[output])


class LLM:
    args = None

    def __init__(self, mode):
        self._mode = mode

    def generate_async(self, inputs, sampling_params, disaggregated_params, cache_salt=None, **others):
        transfer = disaggregated_params and disaggregated_params.disagg_request_id
        call = {"token_ids": inputs, "transfer": transfer, "cache_salt": cache_salt, **others}
        record("requests", mode=self._mode, **call, **vars(sampling_params))
        if self._mode == "prefill":
            disaggregated_params.ctx_request_id = transfer
        return Generation(self._mode, sampling_params, disaggregated_params)


async def register(endpoint, mode, model):
    """Publish the card, and return the handler."""
    provide("tensorrt_llm.llmapi", DisaggregatedParams=DisaggregatedParams)
    provide("tensorrt_llm.llmapi.llm", SamplingParams=SamplingParams)
    provide("tensorrt_llm.llmapi.disagg_utils", get_global_disagg_request_id=lambda _: next(_transfers))
    provide("tensorrt_llm.executor.request", DEFAULT_REQUEST_PRIORITY=0.5)
    from dynamo.trtllm.request_handlers import handler_base, handlers
    from dynamo.trtllm.utils.trtllm_utils import publish_trtllm_token_budget

    card = ModelRuntimeConfig()
    card.context_length = model.context_length
    card.tool_call_parser, card.reasoning_parser = model.tool_call_parser, model.reasoning_parser
    card.set_structural_tag(model.structural_tag)
    publish_trtllm_token_budget(card, model.context_length)
    for key, value in model.runtime_data.items():
        card.set_engine_specific(key, json.dumps(value))
    kind = ModelType.Prefill if mode == "prefill" else ModelType.Chat | ModelType.Completions
    needs = {"prefill": [[WorkerType.Decode]], "decode": [[WorkerType.Prefill]]}.get(mode, [])
    role = {"worker_type": getattr(WorkerType, mode.title()), "needs": needs}
    await register_model(
        ModelInput.Tokens,
        kind,
        endpoint,
        model.tokenizer,
        model.name,
        kv_cache_block_size=32,
        runtime_config=card,
        **role,
    )
    config = handler_base.RequestHandlerConfig(
        engine=SimpleNamespace(llm=LLM(mode)),
        default_sampling_params=SamplingParams(),
        publisher=None,
        disaggregation_mode=handler_base.DisaggregationMode[mode.upper()],
        max_seq_len=model.context_length,
    )
    return handlers.get_request_handler(config)
