"""A worker in a namespace of choice, with or without a LoRA adapter. It writes down its last request."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

NAMESPACE, NAME, FOLDER, ADAPTER = sys.argv[1:]


async def generate(request):
    adapter = (request.get("routing") or {}).get("lora_name")
    heard = {"namespace": NAMESPACE, "ids": request["token_ids"], "adapter": adapter}
    Path(os.environ["DYN_FILE_KV"]).with_name("heard.json").write_text(json.dumps(heard))
    yield {"token_ids": [1000], "finish_reason": "stop"}


async def main():
    loop = asyncio.get_running_loop()
    runtime = DistributedRuntime(loop, "file", "tcp", event_plane="zmq")
    loop.add_signal_handler(signal.SIGTERM, runtime.shutdown)
    endpoint = runtime.endpoint(f"{NAMESPACE}.{NAME}.generate")
    serving = endpoint.serve_endpoint(generate)
    card = ModelInput.Tokens, ModelType.Chat, endpoint, FOLDER
    await register_model(
        *card, NAME, worker_type=WorkerType.Aggregated, max_gpu_lora_count=4 if ADAPTER else None
    )
    if ADAPTER:
        lora = {"lora_name": ADAPTER, "base_model_path": FOLDER}
        await register_model(*card, ADAPTER, worker_type=WorkerType.Aggregated, **lora)
    await serving


asyncio.run(main())
