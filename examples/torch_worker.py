"""A small Dynamo worker that runs a real model with torch: ids in, ids out, one token a chunk.

It honours temperature, top_p, top_k, seed, logit_bias, logprobs and the token limits. It does no batching.
"""

import argparse
import array
import asyncio
import os
import signal
from collections.abc import AsyncIterator
from typing import Any

import torch
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, DynamicCache, TopKLogitsWarper, TopPLogitsWarper


def top_logprobs(logits: Any, token: int, count: int) -> list[dict[str, Any]]:
    """Score `token`, and then the `count` likeliest tokens, as Dynamo's workers list them."""
    logprobs = logits.log_softmax(-1)
    return [
        {"token_id": each, "rank": int((logprobs >= logprobs[each]).sum()), "logprob": float(logprobs[each])}
        for each in dict.fromkeys([token, *logprobs.topk(count).indices.tolist()])
    ]


class Engine:
    def __init__(self, folder: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)

    async def generate(self, request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
        ids = array.array("I", request["token_ids"]).tolist()  # a list, or bytes with DYN_TOKEN_IDS_AS_BYTES
        sampling = request["sampling_options"] | (request.get("extra_args") or {}).get("sampling_options", {})
        wanted = request["output_options"]
        limit = request["stop_conditions"].get("max_tokens")
        room = self._model.config.max_position_embeddings - len(ids)
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if sampling.get("seed") is None else sampling["seed"])
        cache = DynamicCache()
        # The frontend stops the request at an end-of-sequence token or a stop string.
        for _ in range(min(limit or room, room)):
            if context.is_stopped():
                return
            chunk = await asyncio.to_thread(self._next_chunk, ids, cache, sampling, wanted, generator)
            ids = chunk["token_ids"]
            wanted = {"logprobs": wanted.get("logprobs")}  # the prompt is scored once
            yield chunk
        yield {"token_ids": [], "finish_reason": "length"}

    @torch.inference_mode()
    def _next_chunk(
        self, ids: list[int], cache: Any, sampling: dict[str, Any], wanted: dict[str, Any], generator: Any
    ) -> dict[str, Any]:
        inputs: Any = torch.tensor([ids])
        for_prompt = wanted.get("prompt_logprobs")
        kept = 1 if for_prompt is None else len(ids)
        logits = self._model(inputs, past_key_values=cache, logits_to_keep=kept).logits[0]
        token = self._sample(inputs, logits[-1:], sampling, generator)
        chunk: dict[str, Any] = {"token_ids": [token]}
        if (count := wanted.get("logprobs")) is not None:
            scores = top_logprobs(logits[-1], token, count)
            chunk |= {"log_probs": [scores[0]["logprob"]], "top_logprobs": [scores]}
        if for_prompt is not None:
            rows = (top_logprobs(row, given, for_prompt) for row, given in zip(logits, ids[1:], strict=False))
            places = [{str(score.pop("token_id")): score for score in scores} for scores in rows]
            chunk["engine_data"] = {"prompt_logprobs": [None, *places]}
        return chunk

    def _sample(self, inputs: Any, logits: Any, sampling: dict[str, Any], generator: Any) -> int:
        logits = logits.clone()
        for token, bias in sampling.get("logit_bias", {}).items():
            logits[0, int(token)] += bias
        if sampling.get("temperature") == 0:
            return int(logits.argmax())
        logits = logits / (sampling.get("temperature") or 1.0)
        if (sampling.get("top_k") or 0) > 0:
            logits = TopKLogitsWarper(sampling["top_k"])(inputs, logits)
        logits = TopPLogitsWarper(sampling.get("top_p") or 1.0)(inputs, logits)
        return int(torch.multinomial(logits.softmax(-1), 1, generator=generator))


async def serve(name: str) -> None:
    folder = (
        name if os.path.isdir(name) else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    )
    engine = Engine(folder)
    loop = asyncio.get_running_loop()
    runtime = DistributedRuntime(loop, os.environ.get("DYN_DISCOVERY_BACKEND", "etcd"), "tcp")
    loop.add_signal_handler(signal.SIGTERM, runtime.shutdown)
    endpoint = runtime.endpoint(f"{os.environ.get('DYN_NAMESPACE', 'dynamo')}.torch.generate")
    serving = endpoint.serve_endpoint(engine.generate)
    kinds = ModelType.Chat | ModelType.Completions
    config = ModelRuntimeConfig()
    config.set_engine_specific("logit_bias", "true")  # or else the frontend refuses that field
    card = ModelInput.Tokens, kinds, endpoint, folder, name
    await register_model(*card, worker_type=WorkerType.Aggregated, runtime_config=config)
    await serving


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    asyncio.run(serve(parser.parse_args().model))
