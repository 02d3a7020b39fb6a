"""A GPU, through the CUDA driver API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from dynamo_graphtok.errors import DeviceError

from .plan import Launch, Program
from .ptx import compile_ptx

_AMPERE = 80  # the first with warp reductions
_HOPPER = 90  # the first whose launches can overlap the end of the kernel before
_DRIVER_VERSION = 13000
_RELEASE_SECONDS = 0.2  # how long `close` waits for the release, which on an idle GPU is shorter
_started_in: list[int] = []  # the id of the process that first called the driver


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    result, *values = function(*arguments)
    if result:
        raise DeviceError(f"{function.__name__} failed with {result.name}")
    return values[0] if values else None


def _attribute(device: cu.CUdevice, name: str) -> int:
    return _call(
        cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
    )


def _capability(device: cu.CUdevice) -> int:
    return 10 * _attribute(device, "COMPUTE_CAPABILITY_MAJOR") + _attribute(
        device, "COMPUTE_CAPABILITY_MINOR"
    )


def context(ordinal: int) -> cu.CUcontext:
    """Return the GPU's primary context, which torch shares and which lasts as long as the process."""
    return _primary_context(int(find(ordinal)))


@functools.cache
def _primary_context(device: int) -> cu.CUcontext:
    return _call(cu.cuDevicePrimaryCtxRetain, cu.CUdevice(device))


def has_context(ordinal: int) -> bool:
    """Whether any library in this process has created the GPU's primary context."""
    return bool(cu.cuDevicePrimaryCtxGetState(find(ordinal))[-1])


def identity(ordinal: int) -> uuid.UUID:
    """Return the UUID of a GPU, or of a MIG slice."""
    return uuid.UUID(bytes=bytes(_call(cu.cuDeviceGetUuid, find(ordinal)).bytes))


def find(ordinal: int) -> cu.CUdevice:
    """Return a GPU that the kernels can run on, or raise `DeviceError`. This takes none of its memory."""
    if not _started_in:
        _started_in.append(os.getpid())
    if _started_in[0] != os.getpid():
        raise DeviceError("CUDA cannot be used in a process that was forked after CUDA started")
    try:
        _call(cu.cuInit, 0)
    except RuntimeError as error:  # `DeviceError`, or the bindings' own when there is no driver at all
        raise DeviceError(f"no usable NVIDIA driver: {str(error).splitlines()[0]}") from error
    if _call(cu.cuDriverGetVersion) < _DRIVER_VERSION:
        raise DeviceError("the NVIDIA driver is older than 580 (CUDA 13)")
    if not 0 <= ordinal < (count := _call(cu.cuDeviceGetCount)):
        raise DeviceError(f"there is no GPU {ordinal}: CUDA sees {count}")
    device = _call(cu.cuDeviceGet, ordinal)
    if _capability(device) < _AMPERE:
        raise DeviceError(f"GPU {ordinal} is older than compute capability 8.0")
    return device


class CudaDevice:
    """Implements `Device`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.context = context(ordinal)
        device = find(ordinal)
        self.multiprocessors = _attribute(device, "MULTIPROCESSOR_COUNT")
        self.architecture = _HOPPER if _capability(device) >= _HOPPER else _AMPERE
        self._releases = contextlib.ExitStack()  # of the graphs, the streams and, last, the module
        self._memory = contextlib.ExitStack()
        self._pinned: list[NDArray[Any]] = []
        self._streams: list[CudaStream] = []

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current, and afterwards restore the one that another library may have set."""
        _call(cu.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def own(self, release: Callable[[Any], Any], create: Callable[..., Any], *arguments: Any) -> Any:
        """Create a resource that `close` releases."""
        with self.current():
            resource = _call(create, *arguments)
        self._releases.callback(release, resource)
        return resource

    def load(self, program: Program) -> None:
        module = self.own(cu.cuModuleUnload, cu.cuModuleLoadData, compile_ptx(program, self.architecture))
        self.kernel = functools.cache(lambda name: _call(cu.cuModuleGetFunction, module, name.encode()))

    def allocate(self, size: int) -> int:
        with self.current():
            address = _call(cu.cuMemAlloc, max(size, 1))
        self._memory.callback(cu.cuMemFree, address)
        return int(address)

    def upload(self, array: NDArray[Any]) -> int:
        address = self.allocate(array.nbytes)
        with self.current():
            _call(cu.cuMemcpyHtoD, address, array.ctypes.data, array.nbytes)
            _call(cu.cuStreamSynchronize, 0)  # a copy from pageable memory may return before it lands
        return address

    def pin(self, array: NDArray[Any]) -> int:
        with self.current():
            _call(cu.cuMemHostRegister, array.ctypes.data, array.nbytes, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
            self._pinned.append(array)
            self._memory.callback(cu.cuMemHostUnregister, array.ctypes.data)
            return int(_call(cu.cuMemHostGetDevicePointer, array.ctypes.data, 0))

    def stream(self) -> CudaStream:
        self._streams.append(stream := CudaStream(self))
        return stream

    def close(self) -> None:
        """Release on another thread, because the driver first waits for all work in the context.

        While `cuMemFree` and `cuMemHostUnregister` wait, they block every other thread's launches, such as
        torch's. `cuModuleUnload` waits without that, so it goes first.
        """
        releasing = threading.Thread(target=self._release, name="graphtok-release", daemon=True)
        releasing.start()
        releasing.join(_RELEASE_SECONDS)

    def _release(self) -> None:
        with contextlib.suppress(DeviceError), self.current():
            while self._streams:
                self._streams.pop().synchronize()
            self._releases.close()
            self._memory.close()
            self._pinned.clear()


class CudaStream:
    """Implements `Stream`."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._stream = device.own(
            cu.cuStreamDestroy, cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        )

    def send(self, data: bytes | memoryview, address: int) -> None:
        """The driver overlaps its own copy into pinned memory with the transfer."""
        source = np.frombuffer(data, np.uint8).ctypes.data
        with self._device.current():
            _call(cu.cuMemcpyHtoDAsync, address, source, len(data), self._stream)

    def _launch(self, launch: Launch, argument: bytes, overlap: bool) -> None:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.hStream = self._stream
        if overlap:  # see `await_previous_stage` in kernels/common.cuh
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        parameters = ctypes.c_char_p(argument)  # its own address is that of a list of one pointer
        _call(
            cu.cuLaunchKernelEx, config, self._device.kernel(launch.kernel), ctypes.addressof(parameters), 0
        )

    def graph(self, launches: list[Launch], argument: bytes) -> Callable[[], None]:
        device, stream = self._device, self._stream
        with device.current():
            _call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            for index, launch in enumerate(launches):
                self._launch(launch, argument, overlap=index > 0 and device.architecture >= _HOPPER)
        graph = device.own(cu.cuGraphDestroy, cu.cuStreamEndCapture, stream)
        executable = device.own(cu.cuGraphExecDestroy, cu.cuGraphInstantiate, graph, 0)
        with device.current():
            _call(cu.cuGraphUpload, executable, stream)
        own_context = device.context

        def replay() -> None:
            cu.cuCtxPushCurrent(own_context)
            (result,) = cu.cuGraphLaunch(executable, stream)
            cu.cuCtxPopCurrent()
            if result:
                raise DeviceError(f"cuGraphLaunch failed with {result.name}")

        return replay

    def launch_each(self, launches: list[Launch], argument: bytes) -> None:
        parameters = ctypes.c_char_p(argument)
        address, kernel, stream = ctypes.addressof(parameters), self._device.kernel, self._stream
        with self._device.current():
            for each in launches:
                shape = (each.blocks, 1, 1, each.threads, 1, 1)
                _call(cu.cuLaunchKernel, kernel(each.kernel), *shape, 0, stream, address, 0)

    def synchronize(self) -> None:
        with self._device.current():
            _call(cu.cuStreamSynchronize, self._stream)

    def check(self) -> None:
        with self._device.current():
            (result,) = cu.cuStreamQuery(self._stream)
        if result not in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY):
            raise DeviceError(f"the graph failed with {result.name}")
