"""Take one frontend's search through its steps, one at a time, so that several searches can alternate."""

import math
import re
from dataclasses import dataclass

from ..loadgen import samples
from ..results import CapacityRun, Probe
from ..wording import handover_warning, scenario_name, trial_line
from ..workload.streams import live_conversations
from . import search
from .plan import CapacityPlan
from .testbed import LoadedFrontend, Scenario

_FIRST_TRIAL = 0.9  # of the saturated rate: a queue needs some slack


@dataclass
class CapacitySearch:
    """A probe of cold steps, `--probes` of next turns, then trials. All of its state is in `run`."""

    plan: CapacityPlan
    scenario: Scenario
    run: CapacityRun

    @property
    def name(self) -> str:
        return f"{self.run.frontend}, {scenario_name(self.run)}"

    @property
    def is_probing(self) -> bool:
        flags = self.plan.flags
        return not (flags.max_rate or self.run.trials) and len(self.run.probes) < flags.probes

    def next_seconds(self) -> float | None:
        """Return how long the next step sends for, or None if the search is over."""
        if self.is_probing:
            return self.plan.flags.probe
        rate = self._next_rate()
        return rate and self._duration(rate)

    def expected_seconds(self, frontend: LoadedFrontend) -> float:
        """Estimate how long the next step takes, with the opening of its conversations."""
        cold_rate = self.run.cold.rate if self.run.cold else 0
        return (self.next_seconds() or 0) + frontend.opening_seconds(self.scenario, self._live(), cold_rate)

    def step(self, frontend: LoadedFrontend) -> str:
        """Do the next step, add it to the run, and return a line about it."""
        run, flags = self.run, self.plan.flags
        frontend.set_up(self.scenario)
        if self.is_probing and not run.cold:
            run.cold = probe_cold_steps(frontend, self.scenario, flags.probe)
            return f"cold steps {probe_line(run.cold)}"
        opened = frontend.make_live(self._live())
        run.warm_up = run.warm_up or opened
        if self.is_probing:
            is_all_new = self.scenario.traffic.cold_share == 1
            probe = frontend.probe(flags.probe, cold_share=float(is_all_new))
            if run.saturation:
                run.repeats.append(probe)
            run.saturation = run.saturation or probe
            return f"{'cold steps' if is_all_new else 'next turns'} {probe_line(probe)}"
        rate = self._next_rate() or 0
        trial, measured = frontend.runner.trial(
            self.plan.pattern, rate, self._duration(rate), flags.seed, True
        )
        stem = re.sub(r"[^\w.]+", "-", f"{self.name} at {rate:g}", flags=re.ASCII)
        trial.samples = f"samples/{stem}.csv"
        samples.write(flags.out / trial.samples, measured)
        run.trials.append(trial)
        return trial_line(trial)

    def _live(self) -> int:
        """Return the conversations of the next trial's rate, or for a probe, of the latest estimate."""
        estimate = search.saturated_rate(self.run) or (self.run.cold.rate if self.run.cold else 0)
        rate = estimate if self.is_probing else self._next_rate()
        return live_conversations(self.scenario.traffic, rate or 0)

    def _duration(self, rate: float) -> float:
        return max(self.plan.flags.duration, self.plan.flags.min_requests / rate)

    def _next_rate(self) -> float | None:
        flags, saturated = self.plan.flags, search.saturated_rate(self.run)
        if len(self.run.trials) >= flags.max_trials:
            return None
        first = flags.start_rate or flags.max_rate or _FIRST_TRIAL * (saturated or 0)
        highest = flags.max_rate or (float(f"{saturated:.4g}") if saturated else math.inf)
        return search.next_rate(self.run.trials, first, flags.precision, self.plan.lowest_rate, highest)


def probe_cold_steps(frontend: LoadedFrontend, scenario: Scenario, seconds: float) -> Probe:
    """Saturate with conversations that the frontend has never seen, for half as long as other probes."""
    frontend.runner.set_live(live_conversations(scenario.traffic, 0))
    return frontend.probe(seconds / 2, cold_share=1)


def probe_line(probe: Probe) -> str:
    groups = {role: getattr(probe.usage, role) for role in ("frontend", "workers", "generator", "peer")}
    costs = ", ".join(
        f"{role} {use.cpu_ms_per_request:.3g} ms a request on {use.cores_busy:.1f} cores"
        for role, use in groups.items()
        if use
    )
    line = f"saturate at {probe.rate:.4g} req/s, {probe.conversations} live, {probe.errors} errors; {costs}"
    return "\n  ".join(filter(None, [line, handover_warning(probe)]))
