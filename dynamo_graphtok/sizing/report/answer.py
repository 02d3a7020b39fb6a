"""The report's first screen: what to run, what it costs, how it compares, and how sure that is."""

from collections.abc import Iterator

from ..options import RIVAL
from ..wording import api_name, context_name
from . import charts
from .document import Block, Facts, Paragraph
from .findings import Finding, ScenarioFindings
from .fleet import Assumptions, FleetComparison, Order, compare
from .formats import counted, money, number, percent, seconds, times

_HOURS_A_MONTH = 730


def headline(scenario: ScenarioFindings, assumptions: Assumptions) -> str:
    """Say in a sentence or two what to run for the fleet, and what that costs."""
    fleet = compare(scenario, assumptions.gpus, assumptions)
    if not fleet.orders:
        target = seconds(scenario.target)
        if not scenario.has_trials:
            return f"At {scenario.name}, no trial has run yet, so the rate for a P99 of {target} is unknown."
        return f"At {scenario.name}, no trial has kept the P99 time to first token within {target}."
    best = fleet.orders[0]
    many = counted(best.replicas, best.finding.unit)
    text = f"For {counted(fleet.gpus, 'GPU')}, run {many} of {best.finding.name}"
    if best.cost is not None:
        text += f", at {money(best.cost, assumptions.currency)} an hour"
    if ties := [each.finding.name for each in fleet.ties]:
        return f"{text}. It is a tie with {' and '.join(ties)}: the costs differ by less than the noise."
    is_stock = best.finding.frontend in (RIVAL, "stock")
    return f"{text}." + " Stock Dynamo is the better buy." * (is_stock and scenario.challenger is not None)


def build(scenario: ScenarioFindings, assumptions: Assumptions) -> Iterator[Block]:
    yield Paragraph(headline(scenario, assumptions), "lead")
    fleet = compare(scenario, assumptions.gpus, assumptions)
    facts = {"Traffic": _traffic(scenario, assumptions)}
    if fleet.orders:
        best = fleet.orders[0]
        facts |= {
            "What to run": _resources(best),
            "Cost": _cost(fleet, assumptions),
            "Against stock": _comparison(scenario, best.finding),
            "How sure": _confidence(best.finding),
        }
    yield Facts(
        {name: text for name, text in facts.items() if text}, charts.capacities(scenario, fleet, assumptions)
    )


def _traffic(scenario: ScenarioFindings, assumptions: Assumptions) -> str:
    traffic, context = scenario.run.method.traffic, scenario.run.context
    what = (
        f"the requests of {context}"
        if traffic.requests
        else f"agent conversations of {context_name(context)}"
    )
    return (
        f"{number(assumptions.gpus * assumptions.rate_per_gpu)} requests a second "
        f"({assumptions.rate_per_gpu:g} a GPU) through {api_name(traffic)}: {what}, with 99% of first "
        f"tokens within {seconds(scenario.target)}."
    )


def _resources(best: Order) -> str:
    parts = [counted(best.cores, "core")] if best.cores else []
    parts += [f"{number(best.memory_gib)} GiB of memory"] if best.memory_gib else []
    parts += (
        [f"{number(best.gpus)} of a GPU" if best.gpus < 1 else counted(best.gpus, "GPU")] if best.gpus else []
    )
    where = "a spare"
    if best.deployments > 1:
        where = f"a spare in each of {number(best.deployments)} separate Dynamo deployments"
    needs = f" In all: {', '.join(parts)}." if parts else ""
    return f"{counted(best.replicas, best.finding.unit)}, counting headroom for bursts and {where}.{needs}"


def _cost(fleet: FleetComparison, assumptions: Assumptions) -> str:
    if not (best := fleet.cheapest):
        return "Unknown, as the server's cores are: give --frontend-cores to graphtok capacity."

    def monthly(hourly: float | None) -> str:
        return money((hourly or 0) * _HOURS_A_MONTH, assumptions.currency)

    def bill(order: Order) -> str:
        return monthly(order.cost) + " or less" * order.finding.may_hold_more

    text = f"{bill(best)} a month" + ", at placeholder prices" * bool(assumptions.placeholder_prices) + "."
    stock, runner_up = fleet.find(RIVAL), next(iter(fleet.orders[1:]), None)
    other = stock if stock and stock is not best else runner_up
    if not (other and other.cost):
        return text
    gpu = other.gpus * assumptions.prices.gpu
    reason = f", of which {monthly(gpu)} is for its share of GPUs" if gpu else ""
    return f"{text} {other.finding.name} would cost {bill(other)}{reason}."


def _comparison(scenario: ScenarioFindings, chosen: Finding) -> str:
    ours = scenario.challenger if chosen.frontend in (RIVAL, "stock") else chosen
    if not ours or not (leads := scenario.lead_range(ours)):
        return ""
    if scenario.is_tie(ours):
        return (
            f"A tie: {ours.name} and stock Dynamo with fastokens hold the same rate a core, within the noise."
        )
    text = f"{times(scenario.lead(ours))} the requests a core of stock Dynamo with fastokens"
    if bound := scenario.lead_bound(ours):
        return f"{ours.name} holds {bound} {text}; a limit was not reached."
    return f"{ours.name} holds {text} (likely {times(leads[0])} to {times(leads[1])})."


def _confidence(finding: Finding) -> str:
    cores = f" on {counted(finding.cores, 'core')}" if finding.cores else ""
    low, high = map(number, finding.rate_range)
    if finding.is_lower_bound:
        measured = f"{finding.name} holds at least {number(finding.rate)} req/s{cores}, short of its limit."
    else:
        repeats = len(finding.run.probes)
        noise = (
            f"{repeats} probes agreed within"
            if repeats > 1
            else "the noise was not measured, and is taken as"
        )
        measured = f"{finding.name} holds {number(finding.rate)} req/s{cores} (likely {low} to {high}); "
        measured += f"{noise} {percent(finding.noise)}."
    return f"{measured} The fleet is extrapolated from that one host."
