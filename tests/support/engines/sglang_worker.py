"""A stand-in for `sglang.Engine`, behind Dynamo's handlers and with the card that Dynamo makes for it."""

import dataclasses
from types import SimpleNamespace

from dynamo.common.constants import DisaggregationMode
from dynamo.llm import ModelType, WorkerType

from .absent import provide
from .playback import play, record

_BOOTSTRAP = "127.0.0.1", 1  # only passed on; nothing connects to it


class Settings(SimpleNamespace):
    """Flags that are not given are off."""

    def __getattr__(self, name):
        return None


class Engine:
    def __init__(self, mode, arguments):
        self._mode = mode
        self._scheduler_init_result = SimpleNamespace(scheduler_infos=[{"max_total_num_tokens": 1 << 20}])
        self.tokenizer_manager = SimpleNamespace(
            server_args=arguments,
            model_config=SimpleNamespace(vocab_size=1 << 18, is_multimodal=False),
            tokenizer=SimpleNamespace(encode=lambda *_, **__: [0]),
            mm_processor=None,
            context_len=arguments.context_length,
            num_reserved_tokens=0,
            validate_total_tokens=True,
            abort_request=lambda **_: record("cancellations", mode=mode),
        )

    async def async_generate(
        self,
        input_ids,
        sampling_params,
        rid,
        require_reasoning=False,
        cache_salt=None,
        priority=None,
        **others,
    ):
        call = {"require_reasoning": require_reasoning, "cache_salt": cache_salt, "priority": priority}
        call |= {"token_ids": input_ids, "transfer": others.pop("bootstrap_room", None), **others}
        stop_ids = sorted(sampling_params.get("stop_token_ids", ()))
        record("requests", mode=self._mode, **call, **sampling_params | {"stop_token_ids": stop_ids})
        return self._stream(rid, len(input_ids), sampling_params, others.get("return_logprob"))

    async def _stream(self, name, prompt_tokens, sampling, with_logprobs):
        sent = 0
        async for ids, reason in play(sampling["max_new_tokens"], sampling.get("stop_token_ids")):
            about = {"id": name, "finish_reason": reason and {"type": reason, "matched": ids[-1]}}
            about |= {"prompt_tokens": prompt_tokens, "completion_tokens": len(ids), "cached_tokens": 3}
            if with_logprobs:
                about["output_token_logprobs"] = [(-0.5, token, None) for token in ids[sent:]]
            yield {"output_ids": ids[sent:], "meta_info": about}
            sent = len(ids)


async def register(endpoint, mode, model):
    """Publish the card, and return the handler."""
    provide("dynamo.sglang.gateway", gateway_engine_id=lambda: None)
    provide("sglang.srt.managers.io_struct", GenerateReqInput=dataclasses.make_dataclass("Input", []))
    provide("sglang.srt.speculative.spec_info", SpeculativeAlgorithm=Settings(from_string=_no_algorithm))
    provide("sglang.srt.parser.reasoning_parser", ReasoningParser=lambda **_: Settings(detector=Settings()))
    address = Settings(to_host_port_str=lambda: "{}:{}".format(*_BOOTSTRAP))
    provide("sglang.srt.utils.network", NetworkAddress=lambda *_: address)
    from dynamo.sglang import register
    from dynamo.sglang.request_handlers.llm import DecodeWorkerHandler, PrefillWorkerHandler

    arguments = Settings(
        model_path=model.tokenizer,
        served_model_name=model.name,
        context_length=model.context_length,
        reasoning_parser=model.reasoning_parser,
        page_size=16,
        disaggregation_mode="null" if mode == "aggregated" else mode,
        disaggregation_bootstrap_port=_BOOTSTRAP[1] if mode == "prefill" else None,
    )
    flags = Settings(
        dyn_tool_call_parser=model.tool_call_parser,
        dyn_reasoning_parser=model.reasoning_parser,
        dyn_default_thinking_mode=model.runtime_data.get("default_thinking_mode"),
        structural_tag=model.structural_tag,
        exclude_tools_when_tool_choice_none=True,
        enable_local_indexer=False,
        use_kv_events=False,
    )
    engine = Engine(mode, arguments)
    config = Settings(serving_mode=DisaggregationMode[mode.upper()], server_args=arguments, dynamo_args=flags)
    roles = {
        "aggregated": {"worker_type": WorkerType.Aggregated},
        "decode": {"worker_type": WorkerType.Decode, "needs": [[WorkerType.Prefill]]},
        "prefill": {
            "worker_type": WorkerType.Prefill,
            "needs": [[WorkerType.Decode]],
            "output_type": ModelType.Prefill,
        },
    }
    assert await register._register_model_with_runtime_config(
        engine, endpoint, arguments, flags, **roles[mode]
    )
    return (PrefillWorkerHandler if mode == "prefill" else DecodeWorkerHandler)(engine, config, None)


def _no_algorithm(_):
    return Settings(is_eagle=lambda: False)
