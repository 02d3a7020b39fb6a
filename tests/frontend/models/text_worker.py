"""A worker that takes chat requests as text, so Dynamo calls no hook for it. It counts their messages."""

import asyncio
import sys
from pathlib import Path

from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

FOLDER, GATE = sys.argv[1], Path(sys.argv[2])


async def generate(request):
    while GATE.exists():
        GATE.with_name(f"waiting-{request['seed']}").touch()
        await asyncio.sleep(0.02)
    choice = {"index": 0, "delta": {"role": "assistant", "content": str(len(request["messages"]))}}
    yield {
        "id": "1",
        "object": "chat.completion.chunk",
        "created": 0,
        "model": "text",
        "choices": [{**choice, "finish_reason": "stop"}],
    }


async def main():
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("local.text.generate")
    serving = endpoint.serve_endpoint(generate)
    await register_model(
        ModelInput.Text, ModelType.Chat, endpoint, FOLDER, "text", worker_type=WorkerType.Aggregated
    )
    await serving


asyncio.run(main())
