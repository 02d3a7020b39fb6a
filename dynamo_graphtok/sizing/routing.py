"""Compare how well a pod routes agents' requests with how well one stock frontend does, on Dynamo's mockers.

The traffic is TraceLab's, shrunk so that it needs little CPU: one token stands for `--scale` tokens, and the
mockers are slowed to match. Every set-up gets the same conversations, each as a closed loop.
"""

import argparse
import asyncio
import json
import random
import re
import string
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
import numpy as np
import psutil

from dynamo_graphtok.local import Cluster, Frontend, Model

from .workload.distributions import COLD_SHARE, OUTPUT_TOKENS, TRACELAB, spread

SETUPS = {
    "stock": None,
    "pod": [],
    "pod-sync": ["--router-replica-sync"],
}
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_CONTEXTS = np.clip(spread(TRACELAB["context_tokens"], 200), 16_000, 256_000)
_SYSTEM_TOKENS = 12_000  # the system prompt and the tools, which all conversations share
_PAUSES = np.minimum(spread(TRACELAB["step_seconds"], 200), 120)
_BLOCK_TOKENS = 16
_CACHE_ROOM = 2  # the workers' caches, over the tokens of all live conversations
_HAS_TOKEN = re.compile(rb'"content":"[^"]|"finish_reason":"')
_IDLE_SECONDS = 10


@dataclass(frozen=True)
class RoutedTurn:
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def _words(rng: random.Random, tokens: float) -> str:
    return " " + " ".join(rng.choices(string.ascii_letters, k=max(1, round(tokens))))


async def _send(session: aiohttp.ClientSession, url: str, text: str, reply_tokens: int) -> RoutedTurn:
    body = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": reply_tokens}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    start, seconds, usage = time.monotonic(), 0.0, {}
    async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if not seconds and _HAS_TOKEN.search(line):
                seconds = time.monotonic() - start
            if b'"usage":{' in line:
                usage = json.loads(line.removeprefix(b"data:"))["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return RoutedTurn(seconds, usage["prompt_tokens"], cached)


async def _traffic(urls: Sequence[str], flags: argparse.Namespace, seed: int) -> tuple[list[RoutedTurn], int]:
    """Open the conversations during the warm-up. Return the turns after it, and the number of all turns."""
    system = _words(random.Random(seed), _SYSTEM_TOKENS / flags.scale)
    turns: list[RoutedTurn] = []
    begin = time.monotonic() + flags.warm_up

    async def converse(number: int) -> int:
        rng, text, sent = random.Random(f"{seed}-{number}"), "", 0
        await asyncio.sleep(flags.warm_up * 0.8 * number / flags.conversations)
        while (now := time.monotonic()) < begin + flags.duration:
            if not text or rng.random() < flags.cold_share:
                text = system + _words(rng, (rng.choice(_CONTEXTS) - _SYSTEM_TOKENS) / flags.scale)
            reply_tokens = max(2, rng.choice(OUTPUT_TOKENS) // max(flags.scale, 16))
            turn = await _send(session, urls[rng.randrange(1 << 30) % len(urls)], text, reply_tokens)
            sent += 1
            if now >= begin:
                turns.append(turn)
            text += _words(rng, rng.expovariate(flags.scale / TRACELAB["turn_tokens_mean"]))
            await asyncio.sleep(min(rng.choice(_PAUSES), begin + flags.duration - time.monotonic()))
        return sent

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True)) as session:
        return turns, sum(await asyncio.gather(*map(converse, range(flags.conversations))))


def _cpu_seconds(frontends: Sequence[Frontend]) -> np.ndarray:
    roots = (psutil.Process(each.process.pid) for each in frontends)
    return np.array([sum(sum(p.cpu_times()[:2]) for p in [root, *root.children()]) for root in roots])


def _start(cluster: Cluster, setup: str, flags: argparse.Namespace) -> Frontend:
    router = ["--router-mode", "kv", *["--no-router-kv-events"] * flags.no_kv_events]
    if (own := SETUPS[setup]) is None:
        return cluster.frontend(stock=True, flags=[*router, "--tokenizer", "fastokens"])
    own = [*own, "--graphtok-device", "cpu", "--graphtok-verify-share", "0"]
    return cluster.frontend(replicas=flags.replicas, flags=[*router, *own])


def _trial(setup: str, flags: argparse.Namespace, seed: int) -> list[RoutedTurn]:
    blocks = flags.conversations * _CONTEXTS.mean() / flags.scale / _BLOCK_TOKENS * _CACHE_ROOM
    engine = ["--num-workers", flags.workers, "--block-size", _BLOCK_TOKENS, "--stagger-delay", 0]
    engine += ["--num-gpu-blocks-override", round(blocks / flags.workers), "--speedup-ratio", flags.speedup]
    with Cluster({"DYN_LOG": "error"}) as cluster:
        if flags.direct_events:
            del cluster.env["DYN_ZMQ_BROKER_URL"]
        cluster.mocker(Model("m", flags.tokenizer, chat_template=_TEMPLATE), flags=[*map(str, engine)])
        frontend = _start(cluster, setup, flags)
        bystanders = [_start(cluster, each, flags) for each in flags.bystanders]
        cluster.wait_ready(600)
        time.sleep(_IDLE_SECONDS / 2)
        times = [_cpu_seconds(bystanders)]
        time.sleep(_IDLE_SECONDS * bool(bystanders))
        times.append(_cpu_seconds(bystanders))
        start, (turns, sent) = time.monotonic(), asyncio.run(_traffic(frontend.urls, flags, seed))
        idle = (times[1] - times[0]) / _IDLE_SECONDS
        extra = _cpu_seconds(bystanders) - times[1] - idle * (time.monotonic() - start)
    for name, cores, seconds in zip(flags.bystanders, idle, extra, strict=True):
        print(f"An idle {name}: {cores:.3f} cores, and {1000 * seconds / sent:.2f} ms for each request")
    return turns


def _describe(turns: Sequence[RoutedTurn]) -> str:
    cached = sum(each.cached_tokens for each in turns) / sum(each.prompt_tokens for each in turns)
    seconds = [each.first_token_seconds for each in turns]
    median, p99 = np.quantile(seconds, [0.5, 0.99])
    times = f"mean {np.mean(seconds):.3f} s, P50 {median:.3f} s, P99 {p99:.3f} s"
    return f"{len(turns)} requests, {cached:.2%} of tokens cached, first token {times}"


def main() -> None:
    parser = argparse.ArgumentParser(
        f"python -m {__package__}.routing",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--setups", nargs="+", choices=SETUPS, default=[*SETUPS], help="the frontends that take turns")
    add("--bystanders", nargs="+", choices=SETUPS, default=[], help="idle frontends whose CPU time is shown")
    add("--tokenizer", default="openai-community/gpt2", help="a Hugging Face name or a folder")
    add("--no-kv-events", action="store_true", help="route without the workers' KV events")
    add("--direct-events", action="store_true", help="use no broker, so that Dynamo binds every interface")
    for name, default, text in (
        ("replicas", 8, "of a pod"),
        ("workers", 16, "simulated engines"),
        ("conversations", 140, "that are live at once"),
        ("cold-share", COLD_SHARE, "of turns that begin a new conversation"),
        ("scale", 16, "real tokens that one token stands for"),
        ("speedup", 0.1, "of the mockers' timing model"),
        ("warm-up", 100, "seconds"),
        ("duration", 500, "seconds of each trial"),
        ("rounds", 1, "trials of each set-up, each round with other conversations"),
    ):
        add(f"--{name}", type=type(default), default=default, help=text)
    flags = parser.parse_args()
    pooled: dict[str, list[RoutedTurn]] = {setup: [] for setup in flags.setups}
    for seed in range(flags.rounds):
        for setup, turns in pooled.items():
            turns += (new := _trial(setup, flags, seed))
            print(f"Round {seed + 1}, {setup}: {_describe(new)}", flush=True)
    for setup, turns in pooled.items():
        print(f"All rounds, {setup}: {_describe(turns)}")


if __name__ == "__main__":
    main()
