"""Dynamo's `dynamo_frontend_*` series about requests, for those that never cross Dynamo's HTTP server.

Dynamo's planner reads them, so they have Dynamo's names, labels and buckets. The stock frontend counts the
requests that it serves or routes, and its figures are added in.
"""

import bisect
import functools
import itertools
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Self

from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from dynamo_graphtok.chat.outcomes import Refusal

from ..apis.base import Reply
from ..compat.failures import KINDS

UNKNOWN_MODEL = "unknown_model"  # Dynamo's label, which keeps clients from adding series
_CLIENT_LEFT = 499

# A histogram's help, the variable that sets its buckets, and Dynamo's lowest, highest and number of them.
_HISTOGRAMS = {
    "request_duration_seconds": ("Duration of requests", "REQUEST_DURATION", 1, 512, 10),
    "time_to_first_token_seconds": ("Time to the first token", "TTFT", 0.001, 480, 18),
    "inter_token_latency_seconds": ("Time between tokens", "ITL", 0.001, 80, 20),
    "input_sequence_tokens": ("Tokens in a prompt", "INPUT_SEQUENCE", 50, 128_000, 12),
    "cached_tokens": ("Tokens of a prompt that the worker had cached", "INPUT_SEQUENCE", 50, 128_000, 12),
    "output_sequence_tokens": ("Tokens in a reply", "OUTPUT_SEQUENCE", 50, 32_000, 10),
}
_REQUEST = ("model", "endpoint", "request_type")
# The other series' help and labels.
_TOTALS = {
    "requests_started_total": ("Requests accepted", _REQUEST),
    "requests_total": ("Requests ended", (*_REQUEST, "status", "error_type")),
    "model_cancellation_total": ("Requests whose client left", _REQUEST),
    "model_rejection_total": ("Requests refused for overload", ("model", "endpoint")),
    "output_tokens_total": ("Tokens in replies", ("model",)),
    "inflight_requests": ("Requests under way", ("model",)),
    "active_requests": ("Requests under way", ("model",)),
    "queued_requests": ("Requests that wait for their first token", ("model",)),
    "disconnected_clients": ("Clients that left before the end of their reply", ()),
}


def _bounds(variable: str, *defaults: float) -> list[float]:
    """Zero, and then steps of equal ratio, each rounded to two digits."""
    names = (f"DYN_METRICS_{variable}_{part}" for part in ("MIN", "MAX", "COUNT"))
    low, high, count = (
        float(os.environ.get(name, usual)) for name, usual in zip(names, defaults, strict=True)
    )
    steps = (low * (high / low) ** (step / (count - 1)) for step in range(1, int(count)))
    return sorted({0.0, *(float(f"{bound:.2g}") for bound in steps)})


class _Distribution:
    """A histogram that can take one value many times, as a chunk of many tokens needs."""

    def __init__(self, bounds: list[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.sum += value * times


class RequestMetrics:
    """The series of one replica. `prefix` is Dynamo's `--metrics-prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = re.sub(r"[^a-zA-Z0-9_]", "_", prefix)
        bounds = {name: _bounds(*settings) for name, (_, *settings) in _HISTOGRAMS.items()}  # type: ignore[arg-type]
        self.histograms = defaultdict[str, dict[str, _Distribution]](
            lambda: {name: _Distribution(each) for name, each in bounds.items()}
        )
        self.totals = Counter[tuple[str, ...]]()  # by a series' name and the values of its labels
        names = "|".join([*_HISTOGRAMS, *_TOTALS])
        self._lines = re.compile(
            rf"^(?:# \w+ )?{self._prefix}_(?:{names})(?:_bucket|_sum|_count)?[ {{].*\n", re.M
        )

    @functools.cached_property
    def unpublished(self) -> "RequestMetrics":
        """Series that no page shows."""
        return RequestMetrics(self._prefix)

    def without_these(self, text: str) -> str:
        """Return one of Dynamo's pages of metrics less these series."""
        return self._lines.sub("", text)

    def families(self, stock_text: str) -> Iterator[Metric]:
        """Yield these series, with those of the stock frontend's page added in."""
        values: dict[str, Counter[tuple[str, frozenset[tuple[str, str]]]]] = defaultdict(Counter)
        for family in text_string_to_metric_families("".join(self._lines.findall(stock_text))):
            for sample in family.samples:
                values[family.name][sample.name, frozenset(sample.labels.items())] += sample.value  # type: ignore[assignment]
        for series, suffix, labels, value in self._samples():
            name = f"{self._prefix}_{series}"
            values[name.removesuffix("_total")][name + suffix, frozenset(labels.items())] += value  # type: ignore[assignment]
        for series, (text, *_) in (_HISTOGRAMS | _TOTALS).items():
            kind = (
                "histogram" if series in _HISTOGRAMS else "counter" if series.endswith("_total") else "gauge"
            )
            family = Metric(f"{self._prefix}_{series}".removesuffix("_total"), text, kind)
            for (name, label_set), value in values[family.name].items():
                family.add_sample(name, dict(label_set), value)
            yield family

    def _samples(self) -> Iterator[tuple[str, str, dict[str, str], float]]:
        for (series, *labels), total in self.totals.items():
            yield series, "", dict(zip(_TOTALS[series][1], labels, strict=True)), total
        for model, histograms in self.histograms.items():
            for series, each in histograms.items():
                edges = [*(f"{bound:f}".rstrip("0").rstrip(".") for bound in each.bounds), "+Inf"]
                for edge, count in zip(edges, itertools.accumulate(each.counts), strict=True):
                    yield series, "_bucket", {"model": model, "le": edge}, count
                yield series, "_sum", {"model": model}, each.sum
                yield series, "_count", {"model": model}, sum(each.counts)


class RequestRecord:
    """Counts one request. Use it in a `with` block, which notes a refusal, a fault or a client that leaves.

    A request that neither begins nor is refused has been handed over, and the stock frontend counts it.
    """

    def __init__(self, metrics: RequestMetrics, endpoint: str) -> None:
        self.model, self.streamed, self.start = UNKNOWN_MODEL, False, time.perf_counter()
        self._metrics, self._totals, self._endpoint = metrics, metrics.totals, endpoint
        self._tokens = self._first_tokens = self._later_chunks = 0
        self._first = self._last = 0.0
        self._has_begun = self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._has_ended or not (self._has_begun or isinstance(error, Refusal)):
            return
        if not self._has_begun:
            self.begin(0)
        if isinstance(error, Exception) and not isinstance(error, ConnectionError):
            self.failed(error.status if isinstance(error, Refusal) else 500)
        else:
            self._totals["model_cancellation_total", *self._labels] += 1
            self._totals["disconnected_clients",] += 1
            self.failed(_CLIENT_LEFT)

    def leave_to_stock(self) -> None:
        """Count nothing more, since stock routes the request and so counts it."""
        self._metrics = self._metrics.unpublished
        self._totals = self._metrics.totals

    def begin(self, prompt_tokens: int) -> None:
        """Count the request as one that is served here."""
        self._has_begun, self._prompt_tokens = True, prompt_tokens
        self._labels = self.model, self._endpoint, "stream" if self.streamed else "unary"
        self._histograms = self._metrics.histograms[self.model]
        self._between_tokens = self._histograms["inter_token_latency_seconds"]
        self._totals["requests_started_total", *self._labels] += 1
        for gauge in ("inflight_requests", "active_requests", "queued_requests"):
            self._totals[gauge, self.model] += 1

    def received(self, tokens: int) -> None:
        """Count a chunk from the worker."""
        now = time.perf_counter()
        if self._tokens:
            self._between_tokens.observe((now - self._last) / tokens, tokens)
            self._later_chunks += 1
        else:
            self._first, self._first_tokens = now, tokens
            self._histograms["time_to_first_token_seconds"].observe(now - self.start)
            self._histograms["input_sequence_tokens"].observe(self._prompt_tokens)
            self._totals["queued_requests", self.model] -= 1
        self._last = now
        self._tokens += tokens
        self._totals["output_tokens_total", self.model] += tokens

    def after_first_chunk(self) -> tuple[int, int, float]:
        """Return the tokens and the chunks that came after the first chunk, and their seconds."""
        return self._tokens - self._first_tokens, self._later_chunks, self._last - self._first

    def succeeded(self, replies: Sequence[Reply]) -> None:
        if (
            cached := replies[0].worker_usage.get("prompt_tokens_details", {}).get("cached_tokens")
        ) is not None:
            self._histograms["cached_tokens"].observe(cached)
        self._end("success", "", sum([reply.reader.token_count for reply in replies]))

    def failed(self, status: int) -> None:
        if (label := KINDS[status].metric_label) == "overload":
            self._totals["model_rejection_total", self.model, self._endpoint] += 1
        self._end("error", label, self._tokens)

    def _end(self, status: str, error_type: str, tokens: int) -> None:
        self._has_ended = True
        self._totals["requests_total", *self._labels, status, error_type] += 1
        self._totals["inflight_requests", self.model] -= 1
        self._totals["active_requests", self.model] -= 1
        self._histograms["request_duration_seconds"].observe(time.perf_counter() - self.start)
        if self._tokens:
            self._histograms["output_sequence_tokens"].observe(tokens)
        else:
            self._totals["queued_requests", self.model] -= 1
