"""The GPU process, which is the only one of a frontend's that loads CUDA.

check DEVICE                         print why the GPU cannot be used, or nothing
serve DEVICE MEMORY_BYTES CHANNEL    drive it for the replicas, until it fails
"""

import contextlib
import functools
import os
import socket
import sys
import traceback

from dynamo_graphtok.errors import DeviceError
from dynamo_graphtok.tokenizer.gpu import driver, occupancy
from dynamo_graphtok.tokenizer.gpu.shared.service import GpuService
from dynamo_graphtok.tokenizer.options import Options

_SWITCH_SECONDS = (
    200e-6  # so that requests wait little for the GIL while another tokenizer's tables are built
)


def _check(options: Options) -> None:
    try:
        driver.find(options.ordinal)
        if not options.needs_gpu:
            occupancy.require_idle(options.ordinal)
    except DeviceError as error:
        print(error)


def _serve(options: Options, memory_bytes: int, channel: socket.socket) -> None:
    def beat() -> None:
        with contextlib.suppress(BlockingIOError):
            channel.send(b".", socket.MSG_DONTWAIT)

    sys.setswitchinterval(_SWITCH_SECONDS)
    new_device = functools.partial(driver.CudaDevice, options.ordinal)
    used = functools.partial(occupancy.used_bytes, options.ordinal)
    try:
        GpuService(
            channel, new_device, memory_bytes, None if options.needs_gpu else occupancy.Tenancy(used)
        ).run(beat)
    except DeviceError as error:
        print(f"The GPU process is ending: {error}", file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    os._exit(1)  # an orderly exit would wait for a hung kernel


def main() -> None:
    match sys.argv[1:]:
        case ["check", device]:
            _check(Options(device))
        case ["serve", device, memory_bytes, channel]:
            _serve(Options(device), int(memory_bytes), socket.socket(fileno=int(channel)))


if __name__ == "__main__":
    main()
