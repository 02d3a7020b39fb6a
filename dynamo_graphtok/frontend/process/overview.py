"""The health and the metrics of all the replicas that share a port."""

import asyncio
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, Metric, generate_latest

from ..compat.switches import route
from ..handover.relay import Upstream
from ..metrics.requests import RequestMetrics
from ..metrics.totals import MetricTotals
from ..models.peers import answers
from .shared_port import Lane

_HEALTH_SECONDS = 0.5  # a probe waits for one second
_METRICS_SECONDS = 3


class Overview:
    """Answers a replica that has been asked for the health or the metrics of all."""

    def __init__(
        self, replicas: dict[Lane, Upstream], stock: Upstream, metrics_prefix: str, *, shares_load: bool
    ) -> None:
        self._replicas, self._stock = replicas, stock
        self._health_path, self._metrics_path = route("HEALTH", "/health"), route("METRICS", "/metrics")
        self._totals, self._one_at_a_time = MetricTotals(shares_load=shares_load), asyncio.Lock()
        self._stock_requests, self._stock_text = RequestMetrics(metrics_prefix), ""
        self._stock_registry, self._own = CollectorRegistry(auto_describe=False), CollectorRegistry()
        self._stock_registry.register(self)
        self._counts = Gauge("graphtok_replicas", "Replicas behind the port", ["state"], registry=self._own)
        self._ends = 0

    def ended(self, source: Upstream) -> None:
        self._totals.retire(source)
        self._ends += 1

    def collect(self) -> Iterator[Metric]:
        return self._stock_requests.families(self._stock_text)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.path == self._health_path:
            # One that is starting again gets no connections, so the frontend is healthy without it.
            ready = [replica for lane, replica in self._replicas.items() if lane.is_ready]
            pages = await answers((each.get(self._health_path) for each in ready), _HEALTH_SECONDS)
            return web.Response(status=max((page[0] for page in pages if page), default=200))
        async with self._one_at_a_time:
            await asyncio.gather(*map(self._scrape, [*self._replicas.values(), self._stock]))
        serving = sum(lane.is_ready for lane in self._replicas)
        self._counts.labels("serving").set(serving)
        self._counts.labels("down").set(len(self._replicas) - serving)
        return web.Response(body=self._totals.page().encode() + generate_latest(self._own))

    async def _scrape(self, source: Upstream) -> None:
        ends = self._ends
        (page,) = await answers([source.get(self._metrics_path)], _METRICS_SECONDS)
        if page and page[0] == 200 and ends == self._ends:  # or else it may be a retired process's
            text = page[1].decode()
            if source is self._stock:  # only its requests count, and written as the replicas write them
                self._stock_text = text
                text = generate_latest(self._stock_registry).decode()
            self._totals.update(source, text)
