"""The frontend, whose real GPU process drives the emulator. Files in $GPU_FOLDER steer that GPU.

used    the MiB that other processes hold on it
hold    graphs wait while it exists
error   what the streams report
old     the driver is too old
"""

import os
import sys
import time
from pathlib import Path

from dynamo_graphtok.errors import DeviceError

FOLDER = Path(os.environ["GPU_FOLDER"])


def read(name):
    try:
        return (FOLDER / name).read_text()
    except FileNotFoundError:
        return ""


def run_gpu_process():
    from dynamo_graphtok.frontend.process import gpu_main
    from dynamo_graphtok.tokenizer.gpu import driver, occupancy, plan
    from tests.support import emulator

    def run(*arguments, original=emulator.EmulatedStream.run):
        while (FOLDER / "hold").exists():
            (FOLDER / "held").touch()
            time.sleep(0.01)
        original(*arguments)

    def check(_stream):
        if error := read("error"):
            raise DeviceError(error)

    def find(_ordinal):
        if (FOLDER / "old").exists():
            raise DeviceError("the NVIDIA driver is older than 580 (CUDA 13)")

    emulator.EmulatedStream.run, emulator.EmulatedStream.check = run, check
    driver.find, driver.CudaDevice = find, lambda _ordinal: emulator.EmulatedDevice()
    occupancy.used_bytes = lambda _ordinal: int(read("used") or 0) << 20
    plan.declaration()["pools"] = [{"slots": 2, "buckets": [16384, 131072]}]
    plan.declaration()["limits"]["timeout_seconds"] = 300
    gpu_main.main()


if sys.argv[1] in ("check", "serve"):
    run_gpu_process()
else:
    from dynamo_graphtok.frontend.process import gpu
    from dynamo_graphtok.frontend.process.main import main

    gpu.GPU_MODULE, gpu.gpu_name = __spec__.name, lambda: "emulator"
    main()
