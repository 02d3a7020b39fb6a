"""Pick the next rate to try from the stored probes and trials, so that a search needs no other state."""

import math
import statistics
from collections.abc import Sequence

from ..results import PASS, CapacityRun, Probe, Trial, TuningProbe
from ..workload.traffic import COLD_START

_FIRST_STEP = 0.1  # or the precision, if that is coarser
_LARGEST_STEP = 3.0


def bracket(trials: Sequence[Trial]) -> tuple[Trial | None, Trial | None]:
    """Return the highest pass below every failure, and the lowest failure."""
    by_rate = sorted(trials, key=lambda trial: trial.rate)
    failed = next((trial for trial in by_rate if trial.verdict != PASS), None)
    passed = [trial for trial in by_rate if not failed or trial.rate < failed.rate]
    return (passed[-1] if passed else None), failed


def next_rate(
    trials: Sequence[Trial], first: float, precision: float, lowest: float, highest: float
) -> float | None:
    """Take ever longer steps from `first` until a pass and a failure enclose the answer, then bisect.

    Returns None when the search is over.
    """
    passed, failed = bracket(trials)
    step = min((1 + max(precision, _FIRST_STEP)) ** (2 ** min(len(trials) - 1, 5)), _LARGEST_STEP)
    if passed and failed:
        if failed.rate / passed.rate <= 1.002 + precision:  # rates are rounded
            return None
        rate = math.sqrt(passed.rate * failed.rate)
    elif passed:
        if highest / passed.rate <= 1 + precision / 2:
            return None
        rate = passed.rate * step
    else:
        rate = failed.rate / step if failed else first
    rate = min(float(f"{max(rate, lowest):.4g}"), highest)
    return None if any(trial.rate == rate for trial in trials) else rate


def saturated_rate(run: CapacityRun | TuningProbe) -> float | None:
    """Return the rate at which the run's traffic saturates the frontend, or None if it was not probed.

    It blends the median probe of next turns with that of cold steps. No higher rate can be held for long.
    If every probe sent new conversations, the short first one only warmed the frontend up.
    """
    probes = run.probes if isinstance(run, CapacityRun) else [run.saturation]
    if not probes:
        return None
    next_turns, cold = statistics.median(probe.rate for probe in probes), cold_probe(run)
    if probes[0].kinds.keys() == {COLD_START} or not (cold and 0 < cold.rate < next_turns):
        return next_turns
    cold_share = run.method.traffic.cold_share
    return 1 / (cold_share / cold.rate + (1 - cold_share) / next_turns)


def cold_probe(run: CapacityRun | TuningProbe) -> Probe | None:
    """Return the measure of cold steps. Format 1 took it from the warm-up."""
    return run.cold or run.warm_up


def capacity(run: CapacityRun) -> float | None:
    """Return the highest rate that passed, capped at saturation: a short trial can pass above it."""
    passed, _ = bracket(run.trials)
    return min(passed.rate, saturated_rate(run) or math.inf) if passed else None
