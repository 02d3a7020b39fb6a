"""The frontend with a stand-in GPU that misbehaves when a prompt tells it to."""

import asyncio
import os
import time
from pathlib import Path

from dynamo_graphtok.errors import DeviceError
from dynamo_graphtok.frontend.process import gpu, launch
from dynamo_graphtok.frontend.process.main import main
from dynamo_graphtok.tokenizer import Tokenizer
from tests.support.tokenizers import ScriptedGpu

GATE = Path(os.environ["GATE"])  # loading, and prompts that say HOLD, wait while this file exists


class FaultyGpu(ScriptedGpu):
    min_bytes = 0

    async def encode_async(self, data, *around):
        while b"HOLD" in data and GATE.exists():
            await asyncio.sleep(0.02)
        if b"HANG" in data:
            raise DeviceError("the graph did not finish in time")
        ids = self.encode(data, *around)
        ids[-1] += b"LIE" in data
        return ids


def with_faulty_gpu(self, model, options, original=Tokenizer.__init__, **more):
    while GATE.exists():
        time.sleep(0.02)
    original(self, model, options, **more | {"open_gpu": lambda *_: FaultyGpu(model)})


Tokenizer.__init__ = with_faulty_gpu
gpu.gpu_name = lambda: None  # so that no GPU process starts, even on a host that has a GPU
launch.REPLICA_MODULE = __spec__.name
main()
