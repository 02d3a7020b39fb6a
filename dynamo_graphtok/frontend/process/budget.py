"""Choose the number of replicas and the sizes of their caches, to fit the cores and memory at hand."""

import dataclasses
from dataclasses import dataclass

from ..options import FrontendOptions
from .limits import Limits

_MIB = 1 << 20
# What processes take with one model of Qwen3's size, before their caches fill.
_SHARED_BYTES = 800 * _MIB  # the supervisor, the stock frontend, the KV indexer and the verifier
_REPLICA_BYTES = 450 * _MIB  # with its encoding threads and room to load a model
_GPU_PROCESS_BYTES = 500 * _MIB
_ARENA_BYTES = 25 * _MIB  # which each replica shares with that process
# What each further tokenizer adds in a replica, and in all of the other processes together.
_TOKENIZER_BYTES, _SHARED_TOKENIZER_BYTES = 200 * _MIB, 300 * _MIB
_PLANNED_TOKENIZERS = 16
_LEAST_HISTORY_BYTES = 16 * _MIB
_LEAST_SPARE_BYTES = 256 * _MIB  # for a further replica's caches, or else it is not worth starting
# The stock frontend's cache and the stored responses each get this part of the spare memory, within bounds.
_POD_CACHE_SHARE, _LEAST_POD_CACHE_BYTES, _MOST_POD_CACHE_BYTES = 1 / 16, 16 * _MIB, 1024 * _MIB
_LEAST_QUEUE_BYTES = 16 * _MIB
_CACHED_SHARE = 0.75  # of the spare memory; the rest is for replies under way and gaps in the heap
# Each size's most and its weight: on the CPU, and on the GPU, where few conversations' ids are kept.
_SIZES = {
    "queue_bytes": [(512 * _MIB, 1), (512 * _MIB, 1)],
    "history_bytes": [(448 * _MIB, 1), (448 * _MIB, 6)],
    "cache_bytes": [(1024 * _MIB, 6), (64 * _MIB, 1)],
}


@dataclass(frozen=True)
class ReplicaPlan:
    options: FrontendOptions  # with every size given
    cores: list[int]  # those that it may run on
    threads: int  # for each of its pools
    stock_cache_bytes: int  # for the tokenizer of the stock frontend, which all replicas share
    history_sizes: list[tuple[int, int]]  # the bytes of history and of ids, with 1, 2, ... tokenizers loaded


def plan_replicas(options: FrontendOptions, limits: Limits, *, has_gpu: bool) -> list[ReplicaPlan]:
    """Plan each replica. What the user has set is kept, and the rest is fitted around it."""
    idle = _REPLICA_BYTES + _ARENA_BYTES * has_gpu
    store = 0 if options.store_url else options.store_bytes
    memory = limits.memory - _SHARED_BYTES - _GPU_PROCESS_BYTES * has_gpu - (store or 0)
    given = sum(getattr(options, name) or 0 for name in _SIZES)
    bounds = [options.max_replicas, limits.usable_cores, memory // (idle + max(given, _LEAST_SPARE_BYTES))]
    count = options.replicas or max(1, min(bounds))
    stock_cache = int((memory - count * (idle + given)) * _POD_CACHE_SHARE)
    stock_cache = min(max(stock_cache, _LEAST_POD_CACHE_BYTES), _MOST_POD_CACHE_BYTES)
    if store is None:
        store = stock_cache
        memory -= store
    room = (memory - stock_cache) // count - idle
    spare = max(0, int(room * _CACHED_SHARE) - given)
    sizes = _sizes(options, spare, on_gpu=has_gpu)
    own = dataclasses.replace(
        options,
        replicas=1,
        verify_share=options.verify_share / count,
        store_bytes=store,
        **sizes,  # type: ignore[arg-type]
    )
    history_sizes = [(own.history_bytes or 0, own.cache_bytes or 0)]
    for further in range(1, _PLANNED_TOKENIZERS):
        left = room - further * (_TOKENIZER_BYTES + _SHARED_TOKENIZER_BYTES // count)
        spare = max(_LEAST_HISTORY_BYTES, int(left * _CACHED_SHARE) - given - sizes.get("queue_bytes", 0))
        fitted = _sizes(dataclasses.replace(options, queue_bytes=own.queue_bytes), spare, on_gpu=has_gpu)
        history, ids = history_sizes[-1]
        history_sizes.append(
            (min(history, fitted.get("history_bytes", history)), min(ids, fitted.get("cache_bytes", ids)))
        )

    share, left_over = divmod(len(limits.cores), count)
    # A replica's threads hand each chunk to one another, which is cheapest within a core. But cores far
    # more numerous than the replicas, or under a quota, are shared with other programs: then none is pinned.
    pinned = share in (1, 2) and not left_over and limits.quota >= len(limits.cores)
    threads = max(1, limits.usable_cores // count)
    plans = []
    for index in range(count):
        cores = limits.cores[index * share : (index + 1) * share] if pinned else limits.cores
        plans.append(ReplicaPlan(own, cores, threads, stock_cache, history_sizes))
    return plans


def _sizes(options: FrontendOptions, spare: int, *, on_gpu: bool) -> dict[str, int]:
    """Share out `spare` by weight. What one size cannot use goes to those that follow it."""
    weights = {name: size[on_gpu][1] for name, size in _SIZES.items() if getattr(options, name) is None}
    sizes = {}
    for name in [*weights]:
        most = _SIZES[name][on_gpu][0]
        sizes[name] = min(most, spare * weights[name] // sum(weights.values())) // _MIB * _MIB
        spare -= sizes[name]
        del weights[name]
    if "queue_bytes" in sizes:
        sizes["queue_bytes"] = max(sizes["queue_bytes"], _LEAST_QUEUE_BYTES)
    return sizes
