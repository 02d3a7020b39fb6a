"""Schedule requests. A schedule holds exactly rate x duration of them, so its mean is the rate."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dynamo_graphtok.errors import InputError

from . import traces
from .distributions import BURSTS, spread

MAX_REQUESTS = 5_000_000  # every sample stays in memory


@dataclass(frozen=True)
class TraceReplay:
    trace: traces.Trace
    start: float | None  # None takes the busiest stretch

    def window(self, duration: float) -> tuple[float, np.ndarray, np.ndarray]:
        """Return where the stretch starts, and its ticks' times and counts. A short trace is played again."""
        times, counts = self.trace.times, self.trace.counts
        start = self.start
        if start is None:
            before = np.concatenate([[0], np.cumsum(counts)])
            start = float(times[np.argmax(before[np.searchsorted(times, times + duration)] - before[:-1])])
        length = times[-1] + self.trace.tick if self.trace.tick else math.floor(times[-1]) + 1
        laps = math.ceil((start + duration) / length)
        times = (times + length * np.arange(laps)[:, None]).ravel() - start
        inside = (times >= 0) & (times < duration)
        counts = np.tile(counts, laps)[inside]
        if not counts.sum():
            raise InputError(f"{self.trace.name} has no request in the {duration:g} s from {start:g} s")
        return start, times[inside], counts


Pattern = str | TraceReplay


def pattern(name: str, trace_start: float | None = None) -> Pattern:
    if name.lower() in ("bursts", "poisson"):
        return name.lower()
    if not Path(name).exists():
        raise InputError(f"--arrivals {name} is neither bursts, poisson nor a file")
    trace = traces.read(Path(name))
    if trace_start is not None and trace_start > trace.times[-1]:
        raise InputError(f"--trace-start is past the end of {name}, which lasts {trace.times[-1]:g} s")
    return TraceReplay(trace, trace_start)


def describe(pattern: Pattern, duration: float) -> str:
    if isinstance(pattern, str):
        return pattern
    start, _, counts = pattern.window(duration)
    tick = pattern.trace.tick
    return (
        f"{pattern.trace.name} from {start:g} s ({counts.sum():.0f} requests), counts multiplied to reach "
        f"the rate and {f'spread over ticks of {tick:g} s' if tick else 'sent at their own times'}"
    )


def due_times(pattern: Pattern, rate: float, duration: float, seed: int) -> np.ndarray:
    """Return the time of each request, as rising seconds in [0, duration)."""
    total = max(1, round(rate * duration))
    if total > MAX_REQUESTS:
        raise InputError(f"rate times duration is {total:,} requests; a run takes at most {MAX_REQUESTS:,}")
    if pattern == "even":  # for timing a few requests that do not overlap
        return np.arange(total) * (duration / total)
    random = np.random.default_rng(seed)
    if isinstance(pattern, TraceReplay):
        _, times, weights = pattern.window(duration)
        widths = np.minimum(pattern.trace.tick, duration - times)
        weights = weights * widths if pattern.trace.tick else weights
    else:
        ticks = 1 if pattern == "poisson" else math.ceil(duration / BURSTS["tick_seconds"])
        widths = np.full(ticks, duration / ticks)
        times, weights = np.arange(ticks) * widths, _burst_levels(ticks, random)
    tick = np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(total) + 0.5) / total)
    return np.sort(times[tick] + widths[tick] * random.random(total))


def _burst_levels(ticks: int, random: np.random.Generator) -> np.ndarray:
    """Return the busiest hour's levels, ordered so that busy ticks cluster as they did there."""
    drift = random.standard_normal(ticks)
    for tick in range(1, ticks):
        drift[tick] += BURSTS["autocorrelation"] * drift[tick - 1]
    levels = spread(BURSTS["level"], ticks)[np.argsort(np.argsort(drift))]
    # End where the excess over the mean is lowest: a server that keeps up has no backlog there.
    return np.roll(levels, -1 - np.argmin(np.cumsum(levels - levels.mean())))
