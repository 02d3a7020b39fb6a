"""Check that a GPU has room for the plug-in. An engine whose scratch memory is taken dies under load."""

from typing import Any

from dynamo_graphtok.errors import DeviceError

from .options import PluginOptions

_CONTEXT_BYTES = 530 << 20  # a CUDA context, with the kernels
_ENGINE_MARGIN_BYTES = 1 << 30  # the least that vLLM keeps free for peaks that it did not measure


def check_room(options: PluginOptions, config: Any, free: int, total: int) -> None:
    """Raise `DeviceError` unless every API server fits on the chosen GPU.

    Args:
        options: They name the GPU, and cap each server's memory.
        config: The engine's `VllmConfig`, or None for a server without an engine.
        free: The GPU's free bytes. They include what an idle engine will need again.
        total: Its size in bytes.
    """
    servers, room, remedy = 1, free, "Free some"
    if config is not None:
        parallel = config.parallel_config
        servers = parallel._api_process_count
        if options.ordinal < parallel.world_size * max(parallel.data_parallel_size_local, 1):
            share = config.cache_config.gpu_memory_utilization or 1  # unset, the engine takes all it can
            room, remedy = min(free, int(total * (1 - share))), "Lower --gpu-memory-utilization"
    needed = servers * (_CONTEXT_BYTES + options.gpu_memory_bytes) + _ENGINE_MARGIN_BYTES
    if room < needed:
        raise DeviceError(
            f"GRAPHTOK_DEVICE={options.device} needs {needed >> 20} MiB of the GPU's {total >> 20}, and only "
            f"{room >> 20} are spare. {remedy}, or unset GRAPHTOK_DEVICE to encode on the CPU."
        )
