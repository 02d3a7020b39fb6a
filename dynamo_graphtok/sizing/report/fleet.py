"""Scale one host's measurements up to a fleet and its bill. Every figure here is extrapolated.

Here a replica is a whole pod of GraphTok's, or one process of stock's. Replicas do not simply add up: each
one indexes the KV cache of every worker in its Dynamo deployment. So a large fleet is split into several.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from .findings import Finding, ScenarioFindings

PEER_SHARE = 0.25  # a deployment is split before following the others takes more of a replica's CPU
INDEX_BYTES_PER_TOKEN = 1.1  # Dynamo 1.6.1's KV index, in blocks of 64 tokens; see docs/sizing.md
_BYTES_PER_ID = 4


@dataclass(frozen=True)
class Prices:
    """Hourly prices. The defaults are round placeholders, and the report says so when it uses one."""

    core: float = 0.04
    memory: float = 0.005  # a GiB
    gpu: float = 3.0


@dataclass(frozen=True)
class Assumptions:
    gpus: int  # the fleet that the first screen answers for
    rate_per_gpu: float
    kv_tokens_per_gpu: int
    headroom: float
    fleets: list[int]
    prices: Prices
    placeholder_prices: list[str]
    currency: str
    gpu_billing: str  # "share", "slice" or "whole"


@dataclass(frozen=True)
class Order:
    """What to buy of one frontend, over all deployments. None is what was not measured."""

    finding: Finding
    deployments: int
    replicas: int
    cores: float | None
    memory_gib: float | None
    gpus: float
    gbit_in: float
    gbit_out: float | None
    cost: float | None

    def record(self) -> dict[str, Any]:
        figures = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return {"frontend": self.finding.frontend, **figures}

    def costs_about(self, other: "Order") -> bool:
        """Whether the two costs differ by less than the uncertainty of the capacities behind them."""
        ours, theirs = (
            [(each.cost or 0) * (each.finding.rate or 0) / rate for rate in reversed(each.finding.rate_range)]
            for each in (self, other)
        )
        return ours[0] <= theirs[1] and theirs[0] <= ours[1]


def _peer_load(finding: Finding) -> float:
    """Return the share of a replica that each request a second elsewhere in its deployment takes."""
    if not (finding.cores and finding.rate and (peer_ms := finding.bystander_ms("peer"))):
        return 0.0
    # Following a request cannot cost more than serving it, whatever a noisy measurement says.
    return min(peer_ms / 1000 / (finding.cores / finding.units), 0.5 / finding.rate)


def deployment_limit(finding: Finding) -> float:
    """Return the rate above which one deployment should become several, or the measured one if higher."""
    peer_load = _peer_load(finding)
    return max(PEER_SHARE / peer_load, finding.rate or 0) if peer_load else math.inf


def _replica_rate(finding: Finding, deployment_rate: float) -> float:
    """Return what one replica holds in a deployment of that rate, once it has followed all the others.

    At the measured rate this is the measured share. It is never more, so small fleets gain nothing.
    """
    measured, peer_load = finding.rate or 0, _peer_load(finding)
    left = (1 - peer_load * max(deployment_rate, measured)) / (1 - peer_load * measured)
    return measured / finding.units * left


def order(finding: Finding, gpus: int, assumptions: Assumptions) -> Order | None:
    """Size a fleet's frontend: replicas of the measured size, and a spare in each deployment.

    A lone replica shrinks to the cores that it needs. Returns None if no trial passed.
    """
    if not (finding.passed and finding.rate):
        return None
    demand = gpus * assumptions.rate_per_gpu
    peak = demand * (1 + assumptions.headroom)
    deployments = max(1, math.ceil(peak / deployment_limit(finding)))
    needed = peak / deployments / _replica_rate(finding, peak / deployments)
    replicas = deployments * (math.ceil(needed - 1e-9) + 1)
    scale = replicas / finding.units
    indexes = deployments if finding.method.shared_indexer else replicas
    # The fleet's index takes the place of the one that was measured.
    indexed = indexes * (gpus / deployments * assumptions.kv_tokens_per_gpu - finding.indexed_tokens)
    memory = finding.memory_gib and finding.memory_gib * scale + indexed * INDEX_BYTES_PER_TOKEN / 2**30
    share = scale * (finding.engine_share if assumptions.gpu_billing == "share" else finding.gpu_share)
    share = math.ceil(share) if assumptions.gpu_billing == "whole" else share
    cores = cost = None
    if finding.cores:
        size, prices = finding.cores / finding.units, assumptions.prices
        cores = replicas * min(size, math.ceil(needed * size))
        cores += deployments * math.ceil(peak / deployments * (finding.bystander_ms("indexer") or 0) / 1000)
        cost = cores * prices.core + (memory or 0) * prices.memory + share * prices.gpu
    tokens = finding.passed.prompt_tokens_mean
    gbit_in = demand * finding.passed.request_bytes_mean * 8e-9
    gbit_out = tokens and demand * tokens * _BYTES_PER_ID * 8e-9
    return Order(finding, deployments, replicas, cores, memory, share, gbit_in, gbit_out, cost)


@dataclass(frozen=True)
class FleetComparison:
    """Every frontend's order for one size of fleet."""

    gpus: int
    orders: list[Order]  # cheapest first, then those with no price
    gpu_price: float

    @property
    def cheapest(self) -> Order | None:
        return self.orders[0] if self.orders and self.orders[0].cost is not None else None

    @property
    def ties(self) -> list[Order]:
        """The other orders that cost about as much as the cheapest."""
        return [
            each for each in self.orders[1:] if each.cost is not None and each.costs_about(self.orders[0])
        ]

    def find(self, frontend: str) -> Order | None:
        return next((each for each in self.orders if each.finding.frontend == frontend), None)

    def best(self, uses_gpu: bool) -> Order | None:
        priced = (each for each in self.orders if each.cost is not None)
        return next((each for each in priced if each.finding.uses_gpu == uses_gpu), None)

    @property
    def break_even_gpu_price(self) -> float | None:
        """Below this price the GPU frontend beats the best CPU one. Under 0, not even a free GPU does."""
        gpu, cpu = self.best(uses_gpu=True), self.best(uses_gpu=False)
        if not (gpu and cpu and gpu.gpus):
            return None
        return self.gpu_price + ((cpu.cost or 0) - (gpu.cost or 0)) / gpu.gpus

    def record(self) -> dict[str, Any]:
        return {
            "gpus": self.gpus,
            "cheapest": self.cheapest.finding.frontend if self.cheapest else None,
            "ties": [each.finding.frontend for each in self.ties],
            "break_even_gpu_price": self.break_even_gpu_price,
            "orders": [each.record() for each in self.orders],
        }


def compare(scenario: ScenarioFindings, gpus: int, assumptions: Assumptions) -> FleetComparison:
    orders = [each for finding in scenario.findings if (each := order(finding, gpus, assumptions))]
    orders.sort(key=lambda each: math.inf if each.cost is None else each.cost)
    return FleetComparison(gpus, orders, assumptions.prices.gpu)


def break_even_fleet(scenario: ScenarioFindings, assumptions: Assumptions) -> int | None:
    """Find the size from which the GPU frontend stays the cheapest up to the largest fleet, to within 1%."""
    found, gpus = None, assumptions.fleets[-1]
    while gpus and (cheapest := compare(scenario, gpus, assumptions).cheapest) and cheapest.finding.uses_gpu:
        found, gpus = gpus, gpus - 1 - gpus // 100
    return found
