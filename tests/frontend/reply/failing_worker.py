"""A worker of any role, which fails in the way that failure.json, beside the cluster's discovery, names."""

import asyncio
import builtins
import json
import os
import signal
import sys
from pathlib import Path

from dynamo.llm import ModelInput, ModelType, WorkerType, exceptions, register_model
from dynamo.runtime import DistributedRuntime

NAME, FOLDER, ROLE = sys.argv[1:]
PEERS = {"Prefill": [[WorkerType.Decode]], "Decode": [[WorkerType.Prefill]], "Aggregated": []}


async def generate(_request):
    failure = json.loads(Path(os.environ["DYN_FILE_KV"]).with_name("failure.json").read_text())
    await asyncio.sleep(failure.get("delay", 0))
    for chunk in failure.get("chunks", ()):
        yield chunk
    if raised := failure.get("raises"):
        name, *arguments = raised
        raise (getattr(exceptions, name, None) or getattr(builtins, name))(*arguments)


async def main():
    loop = asyncio.get_running_loop()
    runtime = DistributedRuntime(loop, "file", "tcp", event_plane="zmq")
    loop.add_signal_handler(signal.SIGTERM, runtime.shutdown)
    endpoint = runtime.endpoint(f"{os.environ['DYN_NAMESPACE']}.{NAME}{ROLE}.generate")
    serving = endpoint.serve_endpoint(generate)
    kind = ModelType.Prefill if ROLE == "Prefill" else ModelType.Chat
    role = {"worker_type": getattr(WorkerType, ROLE), "needs": PEERS[ROLE]}
    await register_model(ModelInput.Tokens, kind, endpoint, FOLDER, NAME, **role)
    await serving


asyncio.run(main())
