"""Find the settings at which stock Dynamo with fastokens is fastest, so that it is compared at its best."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from dynamo_graphtok.errors import InputError

from ..results import FrontendSettings

CACHE_MIB_PER_CORE = 2048  # the memory in which a GraphTok replica is meant to hold its conversations


def stock_settings(cores: int, given: Mapping[str, Any]) -> FrontendSettings:
    """Return the settings that usually suit stock best, with the `given` ones in their place.

    Raises `InputError` if the settings are unknown or out of range.
    """
    usual = {"processes": max(1, cores // 2), "cache_mib_per_core": 0, "keep_heap": True}
    settings: dict[str, Any] = {**usual, **given}
    kinds = {name: type(value) for name, value in settings.items()}
    if kinds != {"processes": int, "cache_mib_per_core": int, "keep_heap": bool}:
        raise InputError(
            "--stock-settings takes whole processes and cache_mib_per_core, and a boolean keep_heap"
        )
    if not 1 <= settings["processes"] <= cores or settings["cache_mib_per_core"] < 0:
        raise InputError(f"--stock-settings needs 1 to {cores} processes, and a cache of 0 or more")
    return FrontendSettings(**settings)


def tune(
    cores: int, fixed: Mapping[str, Any], measure: Callable[[FrontendSettings], float]
) -> FrontendSettings:
    """Change one setting at a time, and keep each change that raises the rate that `measure` returns."""
    best = dict(fixed)
    rate = functools.cache(measure)
    changes: list[dict[str, Any]] = [
        {"processes": cores},
        {"processes": 1},
        {"keep_heap": False},
        {"cache_mib_per_core": CACHE_MIB_PER_CORE},
    ]
    for change in changes:
        now, changed = stock_settings(cores, best), stock_settings(cores, best | change)
        if changed != now and not change.keys() & fixed.keys() and rate(now) < rate(changed):
            best |= change
    return stock_settings(cores, best)
