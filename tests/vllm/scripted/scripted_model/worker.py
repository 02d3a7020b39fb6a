import functools
import json
import time
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from . import FOLDER, RECORDS, record

CACHED_TOKENS = 1 << 21
BYTES_PER_TOKEN = 4


class Playback(NamedTuple):
    prompt_tokens: int
    ids: list[int]
    delay: float
    logprobs: int | None


def _start(request):
    options = request.sampling_params
    if RECORDS:
        record(
            "requests",
            token_ids=list(request.prompt_token_ids),
            cached_tokens=request.num_computed_tokens,
            seed=options.seed,
            stream_interval=options.stream_interval,
            structural_tag=getattr(options.structured_outputs, "structural_tag", None),
            json_schema=getattr(options.structured_outputs, "json", None),
        )
    path = FOLDER / f"script-{options.seed}.json"
    script = json.loads((path if path.exists() else FOLDER / "script.json").read_bytes())
    return Playback(len(request.prompt_token_ids), script["ids"], script["chunk_delay"], options.logprobs)


def _logprobs(sampled, count):
    """Each row has the sampled id, and then the `count` likeliest: that id again, and the next ones."""
    ranks = np.array([0, *range(count)])
    ids = np.array([row or [0] for row in sampled]) + ranks
    return LogprobsLists(ids, np.tile(-1.0 - ranks, (len(ids), 1)), np.ones(len(ids), int))


def _record_hashes():
    """Record each prompt's block hashes in the engine, and whether its server sent them."""
    preprocess = EngineCore.preprocess_add_request

    @functools.wraps(preprocess)
    def recording(self, request):
        were_sent = getattr(request, "block_hashes", None) is not None
        result = preprocess(self, request)
        record("hashes", were_sent=were_sent, hashes=b"".join(result[0].block_hashes).hex())
        return result

    EngineCore.preprocess_add_request = recording


def _nothing(self, *_, **__):
    return None


class PlaybackWorker(WorkerBase):
    """Samples the next id of each request's script, which repeats if it does not end the reply."""

    load_model = initialize_from_config = synchronize_device = _nothing
    reset_encoder_cache = reset_mm_cache = get_kv_connector_handshake_metadata = _nothing

    def init_device(self):
        if RECORDS:  # the worker runs in the engine's process
            _record_hashes()
        self.playing = {}
        self.layer = {
            "block_size": self.cache_config.block_size,
            "num_kv_heads": 1,
            "head_size": 1,
            "dtype": torch.bfloat16,
        }

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return CACHED_TOKENS * BYTES_PER_TOKEN  # nothing is allocated

    def get_kv_cache_spec(self):  # vLLM 0.31
        return {"layer": kv_cache_interface.FullAttentionSpec(**self.layer)}

    def get_kv_cache_layer_configs(self):  # vLLM 0.36
        return {"layer": FullAttentionManager.layer_config(kv_cache_interface.AttentionSpec(**self.layer))}

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self.playing.pop(name, None)
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            self.playing[request.req_id] = _start(request)
            computed[request.req_id] = request.num_computed_tokens
        names, sampled = list(step.num_scheduled_tokens), []
        for name in names:
            playback = self.playing[name]
            place = computed[name] + step.num_scheduled_tokens[name] - playback.prompt_tokens
            sampled.append([playback.ids[place % len(playback.ids)]] if place >= 0 else [])
        time.sleep(max((self.playing[name].delay for name in names), default=0))
        output = {"req_ids": names, "sampled_token_ids": sampled}
        if counts := [self.playing[name].logprobs for name in names if self.playing[name].logprobs]:
            output["logprobs"] = _logprobs(sampled, max(counts))
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # vLLM 0.31
            output["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        return ModelRunnerOutput(**output)
