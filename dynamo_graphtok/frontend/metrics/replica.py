"""Prometheus metrics, served after Dynamo's own on /metrics. No label holds anything that a client wrote."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from dynamo_graphtok.tokenizer.tokenizer import Encoded, Stats

from ..prompt.history import History
from ..server.admission import Queue
from .requests import RequestMetrics

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5)
# Metric -> its type, the field of a tokenizer's `stats()`, and its help.
_TOKENIZER_STATS = {
    "gpu_memory_bytes": (GaugeMetricFamily, "gpu_memory_bytes", "GPU memory held beyond the CUDA context"),
    "gpu_failures": (CounterMetricFamily, "gpu_failures", "GPU errors and hangs, each redone on the CPU"),
    "cache_hits": (CounterMetricFamily, "cache_hits", "Prompts whose earlier ids were reused"),
    "cache_misses": (CounterMetricFamily, "cache_misses", "Prompts that the cache of ids did not know"),
    "verified": (CounterMetricFamily, "verified", "Prompts that the reference encoded again"),
    "mismatches": (CounterMetricFamily, "mismatches", "Prompts on which the reference disagreed"),
}


@functools.cache
def _child(metric: Any, *labels: object) -> Any:
    """`labels` takes a lock and converts its values, which costs more than the counting does."""
    return metric.labels(*labels)


class Metrics:
    """One replica's metrics. `stats_by_model` is set by whoever owns the tokenizers."""

    def __init__(self, queue: Queue, history: History, dynamo_prefix: str) -> None:
        disable_created_metrics()
        self._queue, self._history = queue, history
        self.stats_by_model: Callable[[], dict[str, Stats]] = dict
        self.requests = RequestMetrics(dynamo_prefix)
        self._stock_text = ""
        self._registry = registry = CollectorRegistry(auto_describe=False)
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"graphtok_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(f"graphtok_{name}", text, labels, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Prompts tokenized", "model", "engine", "bucket")
        self._tokens = counter("prompt_tokens", "Ids in those prompts", "model")
        self._fallbacks = counter("fallbacks", "Prompts that the GPU did not encode", "model", "reason")
        self._messages = counter("messages", "Messages, by whether a past turn had them", "model", "known")
        self._tokenize = histogram("tokenize_seconds", "From a prompt's plan to its ids", "model", "engine")
        self._render = histogram("render_seconds", "From messages to a prompt's plan", "model")
        self.handovers = counter("handovers", "Requests relayed to stock Dynamo", "reason")
        self.refusals = counter("refusals", "Requests refused here, not by Dynamo", "status")

    def rendered(self, model: str, seconds: float, messages: int, known: int) -> None:
        _child(self._render, model).observe(seconds)
        _child(self._messages, model, "true").inc(known)
        _child(self._messages, model, "false").inc(messages - known)

    def encoded(self, model: str, record: Encoded) -> None:
        _child(self._requests, model, record.engine, record.bucket).inc()
        _child(self._tokens, model).inc(record.tokens)
        _child(self._tokenize, model, record.engine).observe(record.seconds)
        if record.reason:
            _child(self._fallbacks, model, record.reason).inc()

    def collect(self) -> Iterator[Metric]:
        yield from self.requests.families(self._stock_text)
        history = self._history
        yield GaugeMetricFamily("graphtok_queue_depth", "Requests waiting for their ids", self._queue.depth)
        yield GaugeMetricFamily("graphtok_queue_bytes", "Memory that those requests hold", self._queue.nbytes)
        yield GaugeMetricFamily("graphtok_history_bytes", "Size of the parsed conversations", history.size)
        yield GaugeMetricFamily(
            "graphtok_history_conversations", "Parsed conversations", history.conversations
        )
        stats = self.stats_by_model()
        cached = GaugeMetricFamily("graphtok_cache_bytes", "Size of the cache of ids", labels=["model"])
        for model in stats:
            cached.add_metric([model], history.memo_size)
        yield cached
        engines = GaugeMetricFamily("graphtok_engine", "The best engine in use", labels=["model", "engine"])
        for model, values in stats.items():
            engines.add_metric([model, values.engine], 1)
        yield engines
        for name, (family_type, field, text) in _TOKENIZER_STATS.items():
            family = family_type(f"graphtok_{name}", text, labels=["model"])
            for model, values in stats.items():
                family.add_metric([model], getattr(values, field))
            yield family

    def page(self, dynamo_text: str, stock_text: str) -> bytes:
        """Return the page for /metrics, given those of this process's Dynamo and of the stock frontend."""
        self._stock_text = stock_text
        return self.requests.without_these(dynamo_text).encode() + generate_latest(self._registry)
