"""Send each text to the GPU engine or the CPU engine, and report which one took it and why."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dynamo_graphtok.errors import Declined, DeviceError, GpuInUse, InputError, Uncovered

from .cpu import CpuEngine, ReferenceEngine
from .cuts import Cuts
from .model import TokenizerModel
from .options import Options
from .spec import Spec
from .stats import Route
from .text import Ids, first_difference, join_ids

if TYPE_CHECKING:
    import torch

    from .gpu.engine import GpuEngine
    from .gpu.shared.link import SharedEngine

    Gpu = GpuEngine | SharedEngine

log = logging.getLogger(__name__)

OpenGpu = Callable[[Spec, Options], "Gpu"]

_STR_FROM = 8192  # characters; Python converts a shorter `str` to UTF-8 as fast as the GPU does


class NoGpu(NamedTuple):
    """Why no GPU is in use."""

    reason: str  # a label
    detail: str  # a sentence


def _why(error: DeviceError | Uncovered) -> NoGpu:
    if isinstance(error, Uncovered):
        return NoGpu("uncovered", f"the kernels do not cover this tokenizer: {error}")
    return NoGpu("gpu_in_use" if isinstance(error, GpuInUse) else "no_gpu", str(error))


class Dispatcher:
    """Owns both engines. A text that the GPU declines or fails on goes to the CPU, so none is lost."""

    def __init__(self, model: TokenizerModel, options: Options, opener: OpenGpu) -> None:
        self._model, self._options, self._opener = model, options, opener
        self._lock = threading.Lock()
        self.gpu: Gpu | None = None  # while it is in use
        self._opened: Gpu | None = None  # until it is closed
        self.no_gpu = NoGpu("", "")
        self.gpu_failures = 0
        self.cuts: Cuts | None = model.cuts  # None when no cut is known to be safe
        self._only_reference = False
        self.closed = threading.Event()
        self.gpu_min_bytes = options.gpu_min_bytes or 0
        if model.spec is None:
            self.no_gpu = _why(Uncovered(model.uncovered))
        elif options.device == "cpu":
            self.no_gpu = NoGpu("device_cpu", "the device is set to cpu")
        else:
            try:
                self._adopt_gpu(opener(model.spec, options))
            except (DeviceError, Uncovered) as error:
                self.no_gpu = _why(error)
        if self.gpu is None and options.needs_gpu:
            raise DeviceError(f"cannot use {options.device}: {self.no_gpu.detail}")
        self.cpu: CpuEngine = ReferenceEngine(model.reference)
        if self.gpu is None or not model.is_loading:
            self.cpu = model.cpu
        else:  # fastokens can take longer to load than the GPU, which needs it only for short texts
            threading.Thread(target=self._adopt_fast_cpu, name="graphtok-load").start()

    def _adopt_gpu(self, gpu: Gpu) -> None:
        if self._options.gpu_min_bytes is None:
            self.gpu_min_bytes = gpu.min_bytes
        self.gpu = self._opened = gpu
        self.no_gpu = NoGpu("", "")

    @property
    def wants_gpu(self) -> bool:
        """Whether the GPU is in use, or would be if it could be opened."""
        for_good = self.no_gpu.reason in ("uncovered", "device_cpu")
        return not (for_good or self._only_reference or self.closed.is_set())

    def reopen_gpu(self) -> None:
        """Try to open the GPU again, and use it if it gives the right ids for the model's probes."""
        assert self._model.spec is not None
        with contextlib.ExitStack() as unused:
            try:
                unused.callback((gpu := self._opener(self._model.spec, self._options)).close)
                for data, expected in self._model.probes:
                    with contextlib.suppress(Declined):
                        if first_difference(gpu.encode(data), expected) is not None:
                            raise DeviceError("the GPU gave wrong ids in the self-test")
            except (DeviceError, Uncovered) as error:
                with self._lock:
                    if self.wants_gpu:
                        self.no_gpu = _why(error)
                return
            with self._lock:
                if self.wants_gpu:
                    unused.pop_all()
                    self._adopt_gpu(gpu)
                    log.info("%s: the GPU is in use again", self._model.reference.name)

    def _adopt_fast_cpu(self) -> None:
        cpu = self._model.cpu
        with self._lock:
            if not self._only_reference:
                self.cpu = cpu

    def takes_gpu(self, size: int) -> bool:
        return self.gpu is not None and size >= self.gpu_min_bytes

    def takes_str(self, length: int) -> bool:
        """Whether `encode_str` is worth trying."""
        return length >= _STR_FROM and self.takes_gpu(length)

    def gpu_for(self, size: int) -> tuple[Gpu | None, str]:
        """Return the GPU engine if it should take a text of this size, and otherwise the reason."""
        gpu = self.gpu
        if gpu is None:
            return None, self.no_gpu.reason
        return (gpu, "") if size >= self.gpu_min_bytes else (None, "short")

    def is_quick(self, size: int) -> bool:
        """Whether `encode` is short enough to run on an event loop."""
        return size <= self.cpu.quick_bytes and not self.takes_gpu(size)

    def encode(
        self, data: bytes, prefix: Sequence[int] = (), suffix: Sequence[int] = ()
    ) -> tuple[Ids, Route]:
        """Encode on the engine that suits the text. Bad UTF-8 raises `InputError` or `UnicodeError`."""
        gpu, reason = self.gpu_for(size := len(data))
        if gpu is not None and size > gpu.max_bytes:
            parts, route = self._in_parts(gpu, data, gpu.encode, lambda ids: ids)
            return join_ids(parts, prefix, suffix), route
        if gpu is not None:
            try:
                return gpu.encode(data, prefix, suffix), Route("gpu", "", gpu.bucket(size))
            except (Declined, DeviceError) as error:
                reason = self.reason_for(error)
        return self._on_cpu(data, prefix, suffix, reason)

    async def encode_async(
        self, data: bytes, prefix: Sequence[int], suffix: Sequence[int]
    ) -> tuple[Ids, Route]:
        """`encode` for an event loop."""
        gpu, size = self.gpu, len(data)
        if gpu is not None and self.gpu_min_bytes <= size <= gpu.max_bytes:
            try:
                return await gpu.encode_async(data, prefix, suffix), Route("gpu", "", gpu.bucket(size))
            except (Declined, DeviceError) as error:
                return await asyncio.to_thread(self._on_cpu, data, prefix, suffix, self.reason_for(error))
        if self.is_quick(size):
            return self.encode(data, prefix, suffix)
        return await asyncio.to_thread(self.encode, data, prefix, suffix)

    def encode_str(
        self, text: str, prefix: Sequence[int], suffix: Sequence[int]
    ) -> tuple[Ids, Route, int] | None:
        """Have the GPU convert and encode a string, and add its size in UTF-8. None means: use `encode`."""
        if (gpu := self.gpu) is not None:
            try:
                ids, size, bucket = gpu.encode_str(text, prefix, suffix)
                return ids, Route("gpu", "", bucket), size
            except (Declined, InputError):
                pass
            except DeviceError as error:
                self.reason_for(error)
        return None

    async def encode_str_async(
        self, text: str, prefix: Sequence[int], suffix: Sequence[int]
    ) -> tuple[Ids, Route, int] | None:
        """`encode_str` for an event loop."""
        if (gpu := self.gpu) is not None:
            try:
                ids, size, bucket = await gpu.encode_str_async(text, prefix, suffix)
                return ids, Route("gpu", "", bucket), size
            except (Declined, InputError):
                pass
            except DeviceError as error:
                self.reason_for(error)
        return None

    def encode_to_device(
        self, data: bytes, prefix: Sequence[int], suffix: Sequence[int]
    ) -> tuple[torch.Tensor, Route]:
        """Encode into a CUDA tensor. Ids that the CPU had to make are uploaded."""
        if self._opened is None:
            raise DeviceError(f"ids cannot stay on a GPU: {self.no_gpu.detail}")
        import torch

        def upload(ids: Sequence[int] | Ids) -> torch.Tensor:
            return torch.from_numpy(np.array(ids, np.int32)).to(f"cuda:{self._options.ordinal}")

        gpu, reason = self.gpu, self.no_gpu.reason
        if gpu is not None and len(data) > gpu.max_bytes:
            parts, route = self._in_parts(gpu, data, lambda part: gpu.encode_to_device(part, (), ()), upload)
            return torch.cat([upload(prefix), *parts, upload(suffix)]), route
        if gpu is not None:
            try:
                return gpu.encode_to_device(data, prefix, suffix), Route("gpu", "", gpu.bucket(len(data)))
            except (Declined, DeviceError) as error:
                reason = self.reason_for(error)
        ids, route = self._on_cpu(data, prefix, suffix, reason)
        return upload(ids), route

    def try_gpu(self, data: bytes) -> Ids | None:
        """Encode on the GPU however short the text is, or return None if the GPU does not take it."""
        gpu = self.gpu
        try:
            return gpu.encode(data) if gpu is not None and len(data) <= gpu.max_bytes else None
        except (Declined, DeviceError) as error:
            self.reason_for(error)
            return None

    def _on_cpu(
        self, data: bytes, prefix: Sequence[int], suffix: Sequence[int], reason: str
    ) -> tuple[Ids, Route]:
        cpu = self.cpu
        return cpu.encode(data, prefix, suffix), Route(cpu.name, reason)

    def _in_parts(
        self, gpu: Gpu, data: bytes, on_gpu: Callable[[memoryview], Any], from_cpu: Callable[[Ids], Any]
    ) -> tuple[list[Any], Route]:
        """Encode a text beyond the largest bucket in parts. It counts as the CPU's if any part was."""
        cuts = self._model.cuts
        assert cuts is not None
        results: list[Any] = []
        route = Route("gpu", "", gpu.bucket(gpu.max_bytes))
        for part in cuts.parts(data, gpu.max_bytes):
            skip = cuts.lead_ids if results else 0
            part = memoryview(cuts.lead + part) if skip else part
            if self.gpu is None:
                reason = self.no_gpu.reason
            elif len(part) > gpu.max_bytes:
                reason = "no_safe_cut"
            else:
                try:
                    results.append(on_gpu(part)[skip:])
                    continue
                except (Declined, DeviceError) as error:
                    reason = self.reason_for(error)
            ids, route = self._on_cpu(bytes(part), (), (), reason)
            results.append(from_cpu(ids[skip:]))
        return results, route

    def reason_for(self, error: Declined | DeviceError) -> str:
        """Label why the GPU did not encode a text, and stop using a GPU that has failed."""
        if isinstance(error, Declined):
            return str(error)
        with self._lock:
            if self.gpu is not None and isinstance(error, GpuInUse):
                self._leave_gpu(_why(error))
                log.warning("%s: %s, so the CPU takes over", self._model.reference.name, error)
            elif self.gpu is not None:
                self.gpu_failures += 1
                self._leave_gpu(NoGpu("gpu_failed", f"the GPU failed: {error}"))
                log.error("%s: the GPU failed, so the CPU takes over: %s", self._model.reference.name, error)
            return self.no_gpu.reason

    def _leave_gpu(self, why: NoGpu) -> None:
        self.no_gpu = why  # first, so that whoever sees no GPU finds the reason
        self.gpu = None

    def use_only_reference(self, detail: str) -> None:
        """Stop using the GPU, fastokens and safe cuts, for good."""
        with self._lock:
            self._only_reference = True
            self.cuts = None
            self.cpu = ReferenceEngine(self._model.reference)
            self._leave_gpu(NoGpu("mismatch", detail))

    def after_fork(self) -> None:
        """In a forked child, where CUDA cannot be used: leave the parent's GPU alone."""
        self._lock, self.closed = threading.Lock(), threading.Event()
        self._opened = None
        if self.gpu is not None:
            self._leave_gpu(NoGpu("forked", "the process was forked after the GPU was opened"))

    @property
    def gpu_memory_bytes(self) -> int:
        opened = self._opened
        return opened.memory_bytes if opened else 0

    def close(self) -> None:
        """Free the GPU. Later texts go to the CPU."""
        with self._lock:
            self.closed.set()
            opened, self._opened = self._opened, None
            if self.gpu is not None:
                self._leave_gpu(NoGpu("closed", "the tokenizer was closed"))
        if opened is not None:
            opened.close()
