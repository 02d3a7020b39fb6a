"""Lay the report out: the answer, then other traffic and fleets, then the evidence, folded away."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from . import answer, cautions, evidence
from .document import Block, Bullets, Fold, Heading, Paragraph, Table
from .findings import Finding, ScenarioFindings
from .fleet import PEER_SHARE, Assumptions, Order, break_even_fleet, compare, deployment_limit, order
from .formats import UNKNOWN, counted, held, lead, money, number, percent

_RATES_PER_GPU = (0.5, 1.5, 4.0, 9.25)
_COLD_SHARES = (0.0, 0.05, 0.2, 1.0)
_ORDER_COLUMNS = ["Deployments", "Replicas or pods", "Cores", "Memory GiB", "GPU share", "Cost an hour"]
_BILLING = {
    "share": "what they cost the engines whose GPUs they share",
    "slice": "the slice of a GPU that they use, by time or memory",
    "whole": "whole GPUs",
}


def build(scenarios: Sequence[ScenarioFindings], assumptions: Assumptions) -> list[Block]:
    doubts = [*cautions.on_prices(assumptions), *cautions.collect(scenarios[:1])]
    others = [doubt for doubt in cautions.collect(scenarios[1:], name_traffic=True) if doubt not in doubts]
    if len({scenario.findings[0].cores for scenario in scenarios}) > 1:
        doubts.append("The kinds of traffic were measured on different numbers of cores: see the method.")
    warnings: list[Block] = [Heading("Before you rely on it"), Bullets(doubts)] if doubts else []
    return [
        *answer.build(scenarios[0], assumptions),
        *warnings,
        *_traffic(scenarios, assumptions),
        *_fleets(scenarios[0], assumptions),
        Heading("Details"),
        Fold("Cautions about the other kinds of traffic", [Bullets(others)] if others else []),
        Fold("Trials: P99 against load", list(evidence.trials(scenarios))),
        Fold("CPU a request, and what binds", list(evidence.costs(scenarios))),
        Fold("With another rate a GPU, or more cold requests", list(_sensitivity(scenarios[0], assumptions))),
        Fold("Every frontend at every fleet size", list(_all_orders(scenarios, assumptions))),
        Fold("Method", list(evidence.method(scenarios))),
    ]


def _traffic(scenarios: Sequence[ScenarioFindings], assumptions: Assumptions) -> Iterator[Block]:
    frontends = {finding.frontend: finding.name for scenario in scenarios for finding in scenario.findings}
    if len(scenarios) == len(frontends) == 1:
        return

    rows = []
    for scenario in scenarios:
        fleet = compare(scenario, assumptions.gpus, assumptions)
        buy = " or ".join(each.finding.name for each in [fleet.cheapest, *fleet.ties] if each) or UNKNOWN
        rates = [held(scenario.find(frontend)) for frontend in frontends]
        rows.append([scenario.name, *rates, lead(scenario, scenario.challenger), buy])
    yield Heading("Requests a second, by kind of traffic", basis="measured")
    columns = ["Best against stock", f"Cheapest for {counted(assumptions.gpus, 'GPU')}"]
    yield Table(["Traffic", *frontends.values(), *columns], rows)
    yield Paragraph("Every ratio here is against stock Dynamo with fastokens, and higher is better.", "note")


def _order_cells(each: Order, currency: str) -> list[str]:
    figures = (each.deployments, each.replicas, each.cores, each.memory_gib, each.gpus)
    return [*map(number, figures), money(each.cost, currency)]


def _fleets(scenario: ScenarioFindings, assumptions: Assumptions) -> Iterator[Block]:
    fleets = [each for gpus in assumptions.fleets if (each := compare(scenario, gpus, assumptions)).orders]
    if not fleets:
        return
    prices, currency = assumptions.prices, assumptions.currency
    yield Heading("What to run, by size of fleet", basis="extrapolated")
    rows = [
        [number(each.gpus), best.finding.name + " (a tie)" * bool(each.ties), *_order_cells(best, currency)]
        for each in fleets
        for best in each.orders[:1]
    ]
    yield Table(["Fleet GPUs", "Cheapest", *_ORDER_COLUMNS], rows)
    chosen = compare(scenario, assumptions.gpus, assumptions).orders[0].finding
    yield from map(
        Paragraph, filter(None, [_split(chosen, assumptions), _gpu_verdict(scenario, assumptions)])
    )
    yield Paragraph(
        f"At {scenario.name}. Each is of the measured size, with {assumptions.headroom:.0%} headroom "
        "and a spare in each deployment. Memory includes an index of "
        f"{number(assumptions.kv_tokens_per_gpu)} cached tokens a GPU. An hour costs "
        f"{money(prices.core, currency)} a core, {money(prices.memory, currency)} a GiB and "
        f"{money(prices.gpu, currency)} a GPU, and frontends pay for {_BILLING[assumptions.gpu_billing]}.",
        "note",
    )


def _split(finding: Finding, assumptions: Assumptions) -> str | None:
    if (limit := deployment_limit(finding)) == math.inf:
        return None
    gpus = limit / (1 + assumptions.headroom) / assumptions.rate_per_gpu
    return (
        f"Split a deployment of {finding.name} at about {counted(max(1, round(gpus)), 'GPU')}. Each "
        f"{finding.unit} spends {number(finding.bystander_ms('peer'))} ms on every request that the others "
        f"serve, and beyond that size this takes over {percent(PEER_SHARE)} of its CPU. Give each deployment "
        "its own workers and conversations."
    )


def _gpu_verdict(scenario: ScenarioFindings, assumptions: Assumptions) -> str | None:
    fleet = compare(scenario, assumptions.gpus, assumptions)
    price, cpu = fleet.break_even_gpu_price, fleet.best(uses_gpu=False)
    if price is None or not cpu:
        return None
    if price <= 0:
        return f"For {counted(fleet.gpus, 'GPU')}, even a free GPU would not beat {cpu.finding.name}."
    text = (
        f"For {counted(fleet.gpus, 'GPU')}, the GPU frontend breaks even with {cpu.finding.name} at "
        f"{money(price, assumptions.currency)} a GPU hour."
    )
    if smallest := break_even_fleet(scenario, assumptions):
        return f"{text} At the given price it is the cheapest from {counted(smallest, 'GPU')} up."
    return text


def _all_orders(scenarios: Sequence[ScenarioFindings], assumptions: Assumptions) -> Iterator[Block]:
    rows = [
        [
            scenario.name,
            number(gpus),
            each.finding.name,
            *_order_cells(each, assumptions.currency),
            f"{number(each.gbit_in)} / {number(each.gbit_out)}",
        ]
        for scenario in scenarios
        for gpus in assumptions.fleets
        for each in compare(scenario, gpus, assumptions).orders
    ]
    if rows:
        yield Paragraph("Extrapolated. Network is requests in and packed ids out, and has no price.", "note")
        yield Table(["Traffic", "Fleet GPUs", "Frontend", *_ORDER_COLUMNS, "Gbit/s in / out"], rows)


def _sensitivity(scenario: ScenarioFindings, assumptions: Assumptions) -> Iterator[Block]:
    if not (holding := [finding for finding in scenario.findings if finding.rate]):
        return
    yield Paragraph(
        f"Extrapolated: replicas or pods, and hourly cost for {counted(assumptions.gpus, 'GPU')}, at "
        f"{scenario.name}. 9.25 is all of BurstGPT's busiest hour, mostly short requests; on long agent "
        "steps a GPU may take only 0.5 to 1.5.",
        "note",
    )
    rows = []
    for per_gpu in sorted({*_RATES_PER_GPU, assumptions.rate_per_gpu}):
        changed = dataclasses.replace(assumptions, rate_per_gpu=per_gpu)
        orders = filter(None, (order(finding, assumptions.gpus, changed) for finding in holding))
        rows.append(
            [f"{per_gpu:g}", *(f"{number(o.replicas)} · {money(o.cost, changed.currency)}" for o in orders)]
        )
    yield Table(["Req/s a GPU", *(finding.name for finding in holding)], rows)

    with_next_turns = (each for each in holding if each.method.traffic.cold_share < 1)
    if costed := [each for each in with_next_turns if each.cold_cpu_ms and each.cpu_ms]:
        yield Paragraph(
            "Extrapolated: req/s on the measured cores, from the CPU that a cold step and a next turn cost. "
            "Above 1%, cold steps also set the P99.",
            "note",
        )
        shares = sorted({*_COLD_SHARES, costed[0].method.traffic.cold_share})
        rows = [
            [f"{share * 100:g}%", *(number(_rate_at(each, share)) for each in costed)] for share in shares
        ]
        yield Table(["Cold share", *(finding.name for finding in costed)], rows)


def _rate_at(finding: Finding, cold_share: float) -> float:
    warm = finding.cpu_ms or 0
    extra = max(0, (finding.cold_cpu_ms or 0) - warm)
    return (
        (finding.rate or 0) * (warm + finding.method.traffic.cold_share * extra) / (warm + cold_share * extra)
    )
