"""Measure the time to first token, and the frontend's CPU time, for agents' turns on real vLLM.

The model has Qwen3-8B's shapes and random weights, so only its tokenizer is downloaded. It needs a GPU with
about 48 GB. Flags that are not listed here go to vLLM.
"""

import argparse
import contextlib
import functools
import itertools
import json
import shutil
from pathlib import Path

import numpy as np

from dynamo_graphtok.inputs import values
from dynamo_graphtok.local.cluster import Cluster
from dynamo_graphtok.local.models import Model
from dynamo_graphtok.machine import cpu_name, gpu_name, installed_versions
from dynamo_graphtok.sizing.workload import corpus
from dynamo_graphtok.sizing.workload.traffic import Traffic

from ..servers import qwen3
from .checks import check_worker
from .stacks import dynamo_stack, vllm_stack
from .turns import DECODING, Conversations, decoding

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1_000_000,
    "bos_token_id": 151643,
}
LOADS = {"alone": lambda *_: contextlib.nullcontext(), "decoding": decoding}


def parse_arguments():
    parser = argparse.ArgumentParser("make ttft", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--dynamo", action="store_true", help="compare Dynamo's frontends, and not vLLM's API servers")
    add("--scripted", action="store_true", help="script the model, which needs no GPU")
    add("--tokenizer", help="a Qwen3 model's name, or a folder with its tokenizer")
    add("--context-tokens", type=values.count, nargs="+", default=[120_000, 32_000])
    add("--turns", type=int, default=32, help="next turns of a cached conversation, for each case")
    add("--new", type=int, default=3, help="new conversations, for each case")
    add("--loads", choices=LOADS, nargs="+", default=list(LOADS), help=f"decoding has {DECODING} sequences")
    add("--transcripts", help="recorded conversations to take the turns from")
    add("--out", type=Path, default=Path("results/ttft"), help="the folder for every sample, and the logs")
    return parser.parse_known_args()


def print_table(title, rounds, names):
    """Each round gave all frontends the same turn, so the differences within rounds show the noise."""
    print(f"\n{title}: {len(rounds)} requests each\n")
    print("| Frontend | First token, ms | P10–P90 | Later than ours | CPU ms | Tokens | Not cached |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    ours = np.array([each[names[0]].first_token_ms for each in rounds])
    for name in names:
        times, cpu, tokens, new = np.array([each[name] for each in rounds]).T
        (low, high), later = np.percentile(times, [10, 90]), times - ours
        error = f" ± {2 * later.std(ddof=1) / len(later) ** 0.5:.1f}" if len(later) > 1 else ""
        print(
            f"| {name} | {times.mean():.1f} | {low:.0f}–{high:.0f} | {later.mean():.1f}{error} "
            f"| {cpu.mean():.1f} | {tokens.mean():.0f} | {new.mean():.0f} |",
            flush=True,
        )


def measure_cases(stack, model, options, file):
    """Measure cached conversations first: new ones would push them out of the engine's cache."""
    conversations = {}
    for tokens in options.context_tokens:
        traffic = Traffic(model.name, options.tokenizer, tokens, 1, transcripts=options.transcripts)
        conversations[tokens] = Conversations(corpus.build(traffic, tokens), tokens)
        conversations[tokens].warm_up(stack.contenders)
    kinds = [(kind, count) for kind, count in (("cached", options.turns), ("new", options.new)) if count > 0]
    for (kind, count), load, tokens in itertools.product(kinds, options.loads, conversations):
        background = functools.partial(LOADS[load], stack, model.name)
        rounds = getattr(conversations[tokens], kind)(stack.contenders, count, background)
        print_table(f"{tokens} tokens, {kind}, {load}", rounds, list(stack.contenders))
        plain = [{name: sample._asdict() for name, sample in each.items()} for each in rounds]
        print(json.dumps({"tokens": tokens, "kind": kind, "load": load, "rounds": plain}), file=file)


def main():
    options, engine_flags = parse_arguments()
    options.tokenizer = options.tokenizer or (str(qwen3().tokenizer) if options.scripted else "Qwen/Qwen3-8B")
    options.out.mkdir(parents=True, exist_ok=True)
    length = max(163_840, max(options.context_tokens) * 5 // 4)
    model = Model("qwen3", options.tokenizer, length, config=QWEN3_8B)
    engine = "a scripted model" if options.scripted else gpu_name()
    if engine is None:
        raise SystemExit("There is no GPU. `make vllm-bench` measures with a scripted model.")
    print(f"{cpu_name()}, {engine}, {installed_versions(['vllm', 'torch', 'ai-dynamo'])}", flush=True)
    with Cluster() as cluster, open(options.out / "samples.jsonl", "w", buffering=1) as file:
        try:
            start_stack = dynamo_stack if options.dynamo else vllm_stack
            stack = start_stack(cluster, model, options.scripted, engine_flags)
            measure_cases(stack, model, options, file)
            if options.dynamo:
                check_worker(cluster, stack, model)
        finally:
            for process in cluster.processes:
                shutil.copy(process.log_path, options.out)


if __name__ == "__main__":
    main()
