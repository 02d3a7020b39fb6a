"""A light Dynamo worker that plays scripted replies, and can record what it gets.

`dynamo_graphtok.local.Cluster.scripted_worker` starts it on a folder, through which the two talk:
worker.json holds the cards, script.json and script-SEED.json the replies, and *.jsonl the records.
"""

import array
import asyncio
import dataclasses
import os
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import orjson
import uvloop
from dynamo.llm import KvEventPublisher, ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.llm.exceptions import HttpError
from dynamo.runtime import DistributedRuntime

from .kv_events import BLOCK_TOKENS, PrefixCache
from .models import Script
from .playback import Chunk, Pacer, Playback, as_requested, make_chunks, stream_interval


class Player:
    """Answers requests with the scripts in `folder`."""

    def __init__(self, folder: Path, record: bool, cache: PrefixCache | None = None) -> None:
        self._folder, self._recording, self._cache = folder, record, cache
        self._pacer = Pacer()

    async def generate(
        self, request: dict[str, Any], context: Any, response_sender: Any = None
    ) -> AsyncIterator[Chunk]:
        """Play one reply.

        Dynamo passes `response_sender` to a handler that names it, and pushing chunks through it is cheaper
        than yielding them. Callers in this process, such as a health check, pass none.
        """
        prompt = request["token_ids"]
        packed = isinstance(prompt, bytes)
        seed = request["sampling_options"].get("seed")
        script = self._script(seed)
        if self._recording:
            ids = array.array("I", prompt).tolist()
            about = {"trace_id": context.trace_id, "metadata": context.metadata.copy()}
            self._record(
                "requests",
                {**request, "token_ids": ids, "id": context.id(), "packed": packed, "context": about},
            )
        if self._cache:
            self._cache.tokens = script.kv_cache_tokens or self._cache.tokens
            cached = self._cache.admit(prompt)
            if script.cached_tokens is None:
                script = dataclasses.replace(script, cached_tokens=cached)
        prompt_tokens = len(prompt) // 4 if packed else len(prompt)
        limit = request["stop_conditions"].get("max_tokens")
        chunks = make_chunks(script, stream_interval(script, request), prompt_tokens, limit)
        chunks = as_requested(chunks, request, memoryview(prompt).cast("I") if packed else prompt)
        queue: asyncio.Queue[Chunk | None] = asyncio.Queue()
        send = queue.put_nowait if response_sender is None else response_sender.send
        reply = Playback(
            self._pacer, script, chunks, send, context.is_stopped, lambda: queue.put_nowait(None)
        )
        try:
            while chunk := await queue.get():
                yield chunk
        finally:
            reply.stop()
            if self._recording and not reply.finished:
                cancelled = {"id": context.id(), "seed": seed, "tokens_sent": reply.tokens_sent}
                self._record("cancellations", cancelled)
        if script.error is not None and reply.finished:
            raise (
                HttpError(script.error_status, script.error)
                if script.error_status
                else RuntimeError(script.error)
            )

    def _script(self, seed: int | None) -> Script:
        path = self._folder / f"script-{seed}.json"
        if seed is None or not path.exists():
            path = self._folder / "script.json"
        return Script(**orjson.loads(path.read_bytes()))

    def _record(self, kind: str, record: dict[str, Any]) -> None:
        with (self._folder / f"{kind}.jsonl").open("ab") as file:
            file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


async def _serve(
    runtime: DistributedRuntime, card: dict[str, Any], folder: Path, settings: dict[str, Any]
) -> None:
    config = ModelRuntimeConfig()
    config.context_length = card["context_length"]
    config.tool_call_parser = card["tool_call_parser"]
    config.reasoning_parser = card["reasoning_parser"]
    config.set_structural_tag(card["structural_tag"])
    for key, value in card["runtime_data"].items():
        config.set_engine_specific(key, orjson.dumps(value).decode())
    endpoint = runtime.endpoint(card["endpoint"])
    cache = None
    if tokens := settings["kv_cache_tokens"]:
        cache = PrefixCache(KvEventPublisher(endpoint, kv_block_size=BLOCK_TOKENS), tokens)
    serving = endpoint.serve_endpoint(Player(folder, settings["record"], cache).generate)
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat | ModelType.Completions,
        endpoint,
        card["folder"],
        card["name"],
        worker_type=WorkerType.Aggregated,
        kv_cache_block_size=BLOCK_TOKENS,
        runtime_config=config,
    )
    await serving


async def main(folder: Path) -> None:
    settings = orjson.loads((folder / "worker.json").read_bytes())
    loop = asyncio.get_running_loop()
    runtime = DistributedRuntime(loop, os.environ["DYN_DISCOVERY_BACKEND"], "tcp", event_plane="zmq")
    loop.add_signal_handler(signal.SIGTERM, runtime.shutdown)
    await asyncio.gather(*(_serve(runtime, card, folder, settings) for card in settings["cards"]))


if __name__ == "__main__":
    uvloop.run(main(Path(sys.argv[1])))
