"""Record the measurements of each request, and judge a trial by them."""

import csv
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from ..results import BACKLOG, INVALID, MISS, PASS, StepSummary, Trial

READ_PAUSE = 0.25  # between reads of a reply after its first token, and so the precision of `total_s`
_SLICES = 10


class Sample(NamedTuple):
    due_s: float  # from the trial's start; the lead-in is negative
    late_s: float  # from then until the generator took it up
    ttft_s: float | None  # from when it was due
    total_s: float
    kind: str
    conversation: int
    replica: int
    request_bytes: int
    prompt_tokens: int | None  # as the server counted them
    error: str
    api: str = "chat"
    engine: str = ""
    handover: str = ""  # why stock Dynamo served it
    cached_tokens: int | None = None  # of the prompt, which the worker had

    def missed(self, target: float) -> bool:
        return bool(self.error) or self.ttft_s is None or self.ttft_s > target


def write(path: Path, samples: Sequence[Sample]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(Sample._fields)
        writer.writerows([round(v, 6) if isinstance(v, float) else v for v in row] for row in samples)


def allowed_misses(requests: int) -> int:
    return requests // 100


def summarize(samples: Sequence[Sample]) -> StepSummary:
    """Count what was sent, what failed, and which engine served it."""
    errors = Counter(sample.error for sample in samples if sample.error)
    tokens = [sample.prompt_tokens for sample in samples if sample.prompt_tokens is not None]
    cached = [sample.cached_tokens for sample in samples if sample.cached_tokens is not None]
    engines = Counter(sample.engine for sample in samples if sample.engine and not sample.handover)
    handovers = Counter(sample.handover for sample in samples if sample.handover)
    answered = max(1, len(samples) - errors.total())
    return StepSummary(
        requests=len(samples),
        errors=errors.total(),
        error_messages=dict(errors.most_common(5)),
        kinds=dict(Counter(sample.kind for sample in samples)),
        request_bytes_mean=round(sum(sample.request_bytes for sample in samples) / max(1, len(samples))),
        prompt_tokens_mean=round(sum(tokens) / len(tokens)) if tokens else None,
        cached_share=sum(cached) / sum(tokens) if cached and any(tokens) else None,
        apis=dict(Counter(sample.api for sample in samples)),
        engine_shares={engine: count / answered for engine, count in engines.most_common(8)},
        handed_over_share=handovers.total() / answered,
        handover_reasons=dict(handovers.most_common(5)),
    )


def judge(samples: Sequence[Sample], target: float, timeout: float, even_replies: bool = False) -> Trial:
    """Decide whether the samples hold the P99 `target`.

    Percentiles are samples, never rounded or interpolated, and a failed request counts as a timeout.
    With `even_replies`, all replies should take equally long, so ones that slow down are a backlog too.
    """
    failed = max(timeout, 2 * target)
    waits = np.array(
        [failed if sample.error or sample.ttft_s is None else sample.ttft_s for sample in samples]
    )
    ranked = np.sort(waits)
    rank = len(samples) - 1 - allowed_misses(len(samples))
    late = float(np.sort([sample.late_s for sample in samples])[rank])
    due = np.array([sample.due_s for sample in samples])
    growth = _backlog_growth(waits)
    if even_replies:
        growth = max(growth, _backlog_growth(np.array([sample.total_s for sample in samples])) - READ_PAUSE)
    if late > max(0.1, 0.05 * target):
        verdict = INVALID
    elif ranked[rank] > target:
        verdict = MISS
    else:
        verdict = BACKLOG if growth > max(0.1 * target, 0.01 * np.ptp(due)) else PASS
    return Trial(
        **asdict(summarize(samples)),
        verdict=verdict,
        valid=verdict != INVALID,
        ttft_p50_s=float(ranked[(len(ranked) - 1) // 2]),
        ttft_p99_s=float(ranked[rank]),
        ttft_p99_interval_s=_interval(ranked),
        ttft_max_s=float(ranked[-1]),
        misses=int((waits > target).sum()),
        backlog_growth_s=growth,
        send_delay_p99_s=late,
    )


def _backlog_growth(waits: np.ndarray) -> float:
    """Return how much the wait grew from the calmest part of the trial's start to that of its end.

    The queue of a burst drains between peaks and is not counted. The queue of an overload never drains.
    """
    if len(waits) < 3 * _SLICES:
        return 0.0
    medians = [float(np.median(part)) for part in np.array_split(waits, _SLICES)]
    return min(medians[-2:]) - min(medians[:2])


def _interval(ranked: np.ndarray) -> tuple[float, float | None]:
    """Return the order statistics that hold the true P99 with 95% confidence, if samples are independent.

    Under 368 samples, even the slowest is no upper bound.
    """
    count = len(ranked)
    above = np.arange(count)  # how many samples exceed the true P99 is binomial
    steps = np.log((count - above) / (above + 1) * (0.01 / 0.99))
    at_most = np.cumsum(np.exp(count * math.log(0.99) + np.concatenate([[0], np.cumsum(steps)])))
    few, many = np.searchsorted(at_most, [0.025, 0.975])
    return float(ranked[max(0, count - 1 - many)]), float(ranked[count - few]) if few else None
