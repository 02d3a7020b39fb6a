"""A small Dynamo worker that runs a real model with torch: ids in, ids out, one token a chunk.

It honours temperature, top_p, top_k, seed and the token limits. It is an example, with no batching.
"""

import argparse
import array
import asyncio
import os
import signal
from collections.abc import AsyncIterator
from typing import Any

import torch
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, DynamicCache, TopKLogitsWarper, TopPLogitsWarper


class Engine:
    def __init__(self, folder: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)

    async def generate(self, request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
        ids = array.array("I", request["token_ids"]).tolist()  # a list, or bytes with DYN_TOKEN_IDS_AS_BYTES
        sampling = request["sampling_options"]
        limit = request["stop_conditions"].get("max_tokens")
        room = self._model.config.max_position_embeddings - len(ids)
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if sampling.get("seed") is None else sampling["seed"])
        cache = DynamicCache()
        # The frontend stops the request at an end-of-sequence token or a stop string.
        for _ in range(min(limit or room, room)):
            if context.is_stopped():
                return
            ids = [await asyncio.to_thread(self._next_token, ids, cache, sampling, generator)]
            yield {"token_ids": ids}
        yield {"token_ids": [], "finish_reason": "length"}

    @torch.inference_mode()
    def _next_token(self, ids: list[int], cache: Any, sampling: dict[str, Any], generator: Any) -> int:
        inputs: Any = torch.tensor([ids])
        logits = self._model(inputs, past_key_values=cache, logits_to_keep=1).logits[:, -1]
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
    await register_model(ModelInput.Tokens, kinds, endpoint, folder, name, worker_type=WorkerType.Aggregated)
    await serving


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    asyncio.run(serve(parser.parse_args().model))
