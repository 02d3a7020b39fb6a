"""Open the GPU in this process. Importing this module loads no CUDA."""

from __future__ import annotations

import logging
import threading
from typing import TYPE_CHECKING

from dynamo_graphtok.errors import DeviceError

from ..options import Options
from ..spec import Spec

if TYPE_CHECKING:
    from .engine import GpuEngine

log = logging.getLogger(__name__)


def _start_gpu(options: Options) -> type[GpuEngine]:
    """Create the GPU's context, if `options` allow it. This is the first thing that imports CUDA."""
    try:
        from . import driver, engine, occupancy
    except ImportError as error:
        raise DeviceError(f"the GPU engine cannot be imported: {error}") from error
    if not options.needs_gpu:
        occupancy.require_no_engine(options.ordinal)
    driver.context(options.ordinal)
    return engine.GpuEngine


def open_gpu(spec: Spec, options: Options) -> GpuEngine:
    """Build an engine in this process's own CUDA context."""
    return _start_gpu(options).open(spec, options.ordinal, options.gpu_memory_bytes)


def wake_gpu(options: Options) -> None:
    """Start the driver on another thread, so that its start-up overlaps the loading of the files."""

    def start() -> None:
        try:
            _start_gpu(options)
        except DeviceError as error:  # `open_gpu` raises it again
            log.debug("no GPU: %s", error)

    threading.Thread(target=start, name="graphtok-probe").start()
