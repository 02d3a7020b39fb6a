"""Give a frontend's replicas one CUDA context, in a process of its own that can be started again."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import socket
import subprocess
import sys
import threading

from dynamo_graphtok.errors import DeviceError
from dynamo_graphtok.machine import gpu_name
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.gpu.shared.link import SharedEngine, keep_linked
from dynamo_graphtok.tokenizer.model import TokenizerModel
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.spec import Spec
from dynamo_graphtok.tokenizer.verifier.shadow import StartChild

from ..options import FrontendOptions
from .children import OptionalChild

logger = logging.getLogger(__name__)

GPU_MODULE = f"{__package__}.gpu_main"
SILENT_SECONDS = 20  # after which the GPU process counts as hung
_CHECK_SECONDS = 60


def gpu_problem(device: str) -> str:
    """Return why a frontend cannot use the GPU, or "". Another process looks, since CUDA never unloads."""
    if device == "cpu":
        return "the device is set to cpu"
    if device == "auto" and gpu_name() is None:
        return "nvidia-smi finds no GPU"
    command = [sys.executable, "-m", GPU_MODULE, "check", device]
    try:
        return subprocess.check_output(command, text=True, timeout=_CHECK_SECONDS).strip()
    except subprocess.SubprocessError as error:
        return f"the driver could not be started: {error}"


class GpuChild(OptionalChild):
    """The GPU process.

    Attributes:
        channel: Replicas link to it through this socket, which outlasts each process.
    """

    def __init__(self, options: FrontendOptions) -> None:
        self.channel, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptor = self._far_end.fileno()
        command = [GPU_MODULE, "serve", options.device, str(options.gpu_memory_bytes), str(descriptor)]
        env = os.environ | {
            "TOKENIZERS_PARALLELISM": "false",
            "MALLOC_ARENA_MAX": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        super().__init__("The GPU process", command, env, descriptors=[descriptor])

    async def _ended(self) -> int:
        watching = asyncio.create_task(self._kill_when_silent())
        try:
            return await super()._ended()
        finally:
            watching.cancel()

    async def stop(self) -> None:
        await super().stop()
        self.channel.close()
        self._far_end.close()

    async def _kill_when_silent(self) -> None:
        """It sends a byte back through the channel several times a second."""
        silent = 0
        while silent < SILENT_SECONDS:
            await asyncio.sleep(1)
            silent += 1
            with contextlib.suppress(BlockingIOError):
                while self.channel.recv(1, socket.MSG_DONTWAIT):
                    silent = 0
        logger.error("%s has been silent for %d s, and is being killed", self._name, silent)
        self._process.kill()


class GpuAccess:
    """Makes a replica's tokenizers, which encode through the GPU process.

    Args:
        channel: The descriptor of `GpuChild.channel`, or the reason why there is no such process.
        reports_memory: Whether this is the one replica whose metrics count the GPU's memory.
    """

    def __init__(self, channel: int | str, *, reports_memory: bool) -> None:
        self._channel = channel if isinstance(channel, str) else socket.socket(fileno=channel)
        self._reports_memory = reports_memory

    def tokenizer(self, model: TokenizerModel, options: Options, verifier: StartChild) -> Tokenizer:
        """A model that cannot have the GPU gets the CPU, even under `cuda`, and keeps trying."""
        lenient = dataclasses.replace(options, device="auto") if options.needs_gpu else options
        tokenizer = Tokenizer(model, lenient, open_gpu=self._open, start_verifier=verifier)
        engines = tokenizer.engines
        if options.needs_gpu and engines.gpu is None:
            logger.error("%s cannot use %s: %s", model.reference.name, options.device, engines.no_gpu.detail)
        if isinstance(self._channel, socket.socket):
            threading.Thread(target=keep_linked, args=[engines], name="graphtok-gpu", daemon=True).start()
        return tokenizer

    def _open(self, spec: Spec, _: Options) -> SharedEngine:
        if isinstance(self._channel, str):
            raise DeviceError(self._channel)
        engine = SharedEngine.open(self._channel, spec)
        if not self._reports_memory:
            engine.memory_bytes = 0
        return engine
