"""List what a reader must know before trusting the answer."""

import math
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from ..wording import handover_warning
from ..workload.distributions import STEP_SECONDS
from .findings import GENERATOR, WORKERS, Finding, ScenarioFindings
from .fleet import Assumptions

_SHORT_TRIAL_SECONDS = 60
_LEAST_CACHED = 0.8  # agents' prompts are about 96% cached
_UNSTEADY = 0.1  # of noise, which is half the probes' range


def _has_too_few_conversations(finding: Finding) -> bool:
    live = finding.passed and (finding.passed.conversations or finding.method.traffic.conversations)
    return bool(live and finding.rate and live < 0.5 * finding.rate * STEP_SECONDS)


def _misses_the_cache(finding: Finding) -> bool:
    share = finding.passed.cached_share if finding.passed and finding.method.kv_cache_tokens else None
    return share is not None and share < _LEAST_CACHED * (1 - finding.method.traffic.cold_share)


def _has_unopened_conversations(finding: Finding) -> bool:
    trial, warm_up, traffic = finding.passed, finding.run.warm_up, finding.method.traffic
    if not trial or traffic.as_recorded or traffic.cold_share == 1:
        return False
    if trial.unopened is not None:
        return trial.unopened > 0
    return (warm_up.requests - warm_up.errors if warm_up else 0) < (traffic.conversations or 0)  # format 1


_DOUBTS: dict[str, Callable[[Finding], object]] = {
    "Over 1% of the requests were handed over to stock Dynamo": lambda f: (
        f.passed and handover_warning(f.passed)
    ),
    "The workers or the load generator gave out first, so the frontend may hold more": (
        lambda f: f.binds in (WORKERS, GENERATOR)
    ),
    "Other programs were using the machine, so measure again when it is idle": lambda f: f.disturbed,
    "Repeated probes differed by over 20%, so measure again on a machine whose speed is steady": (
        lambda f: f.noise > _UNSTEADY
    ),
    "Far fewer conversations were live than agents keep at that rate, which flatters caches": (
        _has_too_few_conversations
    ),
    "The workers had far fewer tokens cached than with agents, which adds KV events": _misses_the_cache,
    "A trial passed above saturation, which cannot last, so the saturated rate counts": (
        lambda f: f.passed and f.passed.rate > 1.01 * (f.saturated or math.inf)
    ),
    "Stock was slower in its search than in tuning, so ratios are against its saturated rate in tuning": (
        lambda f: f.better_rate
    ),
    "Probed but not searched, so it is missing from the costs": lambda f: not f.run.trials,
    "No rate failed, so the frontend may hold more": lambda f: f.passed and f.binds == "not reached",
    "The search ended with over 25% between the pass and the failure": lambda f: f.is_coarse,
    "Some conversations were not opened in the warm-up, which adds cold steps": _has_unopened_conversations,
    "Memory was not measured, and is left out of the cost": lambda f: f.rate and f.cores and not f.memory_gib,
    "The CPU that a replica spends on following its peers was not measured, so large fleets need more": (
        lambda f: f.rate and f.bystander_ms("peer") is None
    ),
    "The workers published no KV events, so the CPU that every replica spends on them is left out": (
        lambda f: f.rate and not f.method.urls and not f.method.kv_cache_tokens
    ),
}


def on_prices(assumptions: Assumptions) -> Iterator[str]:
    if flags := ", ".join(f"--{name}-price" for name in assumptions.placeholder_prices):
        yield f"Costs use placeholder prices. Give your own with {flags}."


def collect(scenarios: Sequence[ScenarioFindings], name_traffic: bool = False) -> Iterator[str]:
    pairs = [(scenario, finding) for scenario in scenarios for finding in scenario.findings]
    if any(not finding.method.urls for _, finding in pairs):
        yield "Workers were scripted, with no prefill time: these are the limits of the frontend alone."
    shortest = min((trial.duration_s for _, f in pairs for trial in f.run.trials), default=math.inf)
    if shortest < _SHORT_TRIAL_SECONDS:
        yield f"Trials of {shortest:.3g} s miss the bursts that last minutes, so keep the headroom."
    for doubt, applies in _DOUBTS.items():
        names = [f.name + f" at {scenario.name}" * name_traffic for scenario, f in pairs if applies(f)]
        if names:
            yield f"{doubt}." if len(names) == len(pairs) else f"{doubt}: {'; '.join(names)}."
    if any(each.find("graphtok-gpu") and not each.find("graphtok-cpu") for each in scenarios):
        yield "GraphTok on the CPU was not measured. It needs no GPU, so it may be the cheapest."
    for scenario in scenarios:
        setups = [
            (f.cores, f.run.environment.cpu, replace(f.method.traffic, model=""), f.method.kv_cache_tokens)
            for f in scenario.findings
        ]
        if any(setup != setups[0] for setup in setups):
            yield f"At {scenario.name}, the frontends did not all have the same cores and traffic."
