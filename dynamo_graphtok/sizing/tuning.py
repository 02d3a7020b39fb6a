"""Finds the settings at which stock Dynamo with fastokens is fastest, so that it is compared at its best."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from .errors import SizingError

_CACHE_MIB_PER_CORE = 1024  # what GraphTok's frontend has by default
# glibc otherwise returns each request's large buffers to the kernel, and faults them in again.
KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

Context = TypeVar("Context", bound=Hashable)


@dataclass(frozen=True)
class StockSettings:
    processes: int
    cache_mib_per_core: int
    keep_heap: bool

    def env(self, cores: int) -> dict[str, str]:
        cache_bytes = (self.cache_mib_per_core << 20) * cores // self.processes
        cache = (
            {"DYN_TOKENIZER_CACHE_BYTES": str(cache_bytes)} if cache_bytes else {"DYN_TOKENIZER_CACHE": "0"}
        )
        return cache | (KEEP_HEAP if self.keep_heap else {})


def first_settings(cores: int, fixed: Mapping[str, Any]) -> StockSettings:
    settings = {**asdict(StockSettings(max(1, cores // 2), 0, True)), **fixed}
    kinds = {name: type(value) for name, value in settings.items()}
    if kinds != {"processes": int, "cache_mib_per_core": int, "keep_heap": bool}:
        raise SizingError(
            "--stock-settings takes whole processes and cache_mib_per_core, and a boolean keep_heap"
        )
    if not 1 <= settings["processes"] <= cores or settings["cache_mib_per_core"] < 0:
        raise SizingError(f"--stock-settings needs 1 to {cores} processes, and a cache of 0 or more")
    return StockSettings(**settings)


def tune(
    cores: int,
    fixed: Mapping[str, Any],
    contexts: Sequence[Context],
    measure: Callable[[StockSettings, list[Context]], list[float]],
) -> dict[Context, StockSettings]:
    """Change one setting at a time, and keep the change for each context at which it raises the rate.

    The best differs by context: the cache pays for short ones only. `measure` starts a frontend once
    and returns its rate at each context.
    """
    best = dict.fromkeys(contexts, first_settings(cores, fixed))
    rates: dict[tuple[StockSettings, Context], float] = {}
    changes: list[dict[str, Any]] = [
        {"processes": cores},
        {"processes": 1},
        {"keep_heap": False},
        {"cache_mib_per_core": _CACHE_MIB_PER_CORE},
    ]
    for change in changes:
        if change.keys() & fixed.keys():
            continue
        pairs = {context: (holder, replace(holder, **change)) for context, holder in best.items()}
        rivals = {context: pair for context, pair in pairs.items() if pair[0] != pair[1]}
        for settings in dict.fromkeys(settings for pair in rivals.values() for settings in pair):
            if new := [c for c in rivals if settings in rivals[c] and (settings, c) not in rates]:
                rates |= {(settings, c): rate for c, rate in zip(new, measure(settings, new), strict=True)}
        for context, (holder, rival) in rivals.items():
            best[context] = rival if rates[rival, context] > rates[holder, context] else holder
    return best
