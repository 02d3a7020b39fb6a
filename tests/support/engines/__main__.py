import asyncio
import json
import sys

from dynamo.runtime import DistributedRuntime

from dynamo_graphtok.local.cluster import NAMESPACE
from dynamo_graphtok.local.models import Model

from . import sglang_worker, trtllm_worker

ENGINES = {"sglang": sglang_worker, "trtllm": trtllm_worker}


async def main():
    runtime, serving = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq"), []
    for engine, mode, fields in json.loads(sys.argv[2]):
        model = Model(**fields)
        endpoint = runtime.endpoint(f"{NAMESPACE}.{model.name}-{mode}.generate")
        handler = await ENGINES[engine].register(endpoint, mode, model)
        serving.append(endpoint.serve_endpoint(handler.generate))
    await asyncio.gather(*serving)


asyncio.run(main())
