"""Work out what each stored run says about its frontend. Every figure here is measured."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dynamo_graphtok.tokenizer.gpu.shared.messages import MOST_ROUNDS

from ..capacity import search
from ..loadgen.samples import allowed_misses
from ..options import FITTED, RIVAL
from ..results import (
    INVALID,
    CapacityRun,
    StepUsage,
    TuningProbe,
)
from ..wording import frontend_name

FRONTEND_CPU, WORKERS, GENERATOR = "frontend CPU", "the workers", "the load generator"
_DISTURBED = 0.2  # of the machine's cores
_SLOWED = 1.15
_WIDE_GAP = 1.25
_FULL = 0.8  # of a group's cores, over a trial that has lulls
_LEAST_NOISE, _ASSUMED_NOISE = 0.02, 0.05
# What an engine on an H100 loses each time that its GPU turns to another process and back.
_TURN_SECONDS = 0.35e-3


class Finding:
    """One frontend's capacity at one kind of traffic. `tuning` holds the probes that chose its settings."""

    def __init__(self, run: CapacityRun, tuning: Sequence[TuningProbe] = ()) -> None:
        self.run, self.method, self.frontend = run, run.method, run.frontend
        self.name = frontend_name(run.frontend)
        self.passed, self.failed = search.bracket(run.trials)
        self.rate, self.saturated = search.capacity(run), search.saturated_rate(run)
        self.cores = run.method.frontend_cores
        # What a fleet has many of, and how many of those were measured.
        self.unit, self.units = ("pod", 1) if run.settings.is_pod else ("replica", run.settings.processes)
        usage = self.passed.usage if self.passed else StepUsage()
        self.memory_gib = usage.frontend.memory_mib / 1024 if usage.frontend else None
        self.gpu = usage.gpu
        self._tuning = [entry.saturation for entry in tuning]
        # The step that shows the limit: the lowest failure, or the last probe if no trial fell short of it.
        is_probed_limit = self.is_at_saturation or (run.probes and not run.trials)
        self._limit = self.failed or (run.probes[-1] if is_probed_limit else None)
        self.binds = self._binds()

    @property
    def uses_gpu(self) -> bool:
        return self.frontend == "graphtok-gpu"

    @property
    def gpu_share(self) -> float:
        """The share of one GPU by time or by memory, whichever is more, or all of it if unmeasured."""
        if not self.gpu:
            return float(self.uses_gpu)
        return max(self.gpu.busy, self.gpu.memory_mib / self.gpu.total_mib)

    @property
    def engine_share(self) -> float:
        """The share of its GPU that an engine loses to the frontend, which is more than the frontend uses."""
        if not (self.gpu and self.rate):
            return self.gpu_share
        if self.run.settings.is_pod:
            return max(self.gpu_share, self.gpu.busy + min(self.rate, MOST_ROUNDS) * _TURN_SECONDS)
        return max(self.gpu_share, self.rate * _TURN_SECONDS)

    @property
    def indexed_tokens(self) -> float:
        """The tokens that each KV index held at the highest pass, if the workers' caches were fitted."""
        if not (step := self.passed) or self.method.kv_cache_tokens != FITTED or self.method.shared_indexer:
            return 0
        cached = (step.prompt_tokens_mean or 0) * (step.cached_share or 0)
        return ((step.conversations or 0) - (step.unopened or 0)) * cached

    @property
    def is_at_saturation(self) -> bool:
        return bool(self.rate and self.saturated and self.rate >= 0.95 * self.saturated)

    @property
    def is_lower_bound(self) -> bool:
        return not self._limit or self.binds in (WORKERS, GENERATOR)

    @property
    def noise(self) -> float:
        """Half the relative range of the repeated probes. Without repeats, 5% is assumed."""
        if len(rates := [probe.rate for probe in self.run.probes]) < 2:
            return _ASSUMED_NOISE
        return min(0.9, max(_LEAST_NOISE, (max(rates) - min(rates)) / 2 / statistics.median(rates)))

    @property
    def ceiling(self) -> float:
        """The lowest rate that is known to be too high, or else the capacity."""
        known = filter(None, (self.failed.rate if self.failed else None, self.saturated))
        return min(known, default=self.rate or 0)

    @property
    def is_coarse(self) -> bool:
        """Whether the search ended with its pass far below its failure."""
        return bool(self.rate and self.failed and self.ceiling > _WIDE_GAP * self.rate)

    @property
    def may_hold_more(self) -> bool:
        return self.is_lower_bound or self.is_coarse

    @property
    def rate_range(self) -> tuple[float, float]:
        """Where the capacity lies: from the pass to the failure or saturation, widened by the noise."""
        return (self.rate or 0) * (1 - self.noise), max(self.ceiling, self.better_rate or 0) * (
            1 + self.noise
        )

    @property
    def cpu_ms(self) -> float | None:
        """The CPU time of a next turn: the median of the probes, or that of tuning if it was less."""
        own = [probe.cpu_ms for probe in self.run.probes if probe.cpu_ms]
        tuned = [probe.cpu_ms for probe in self._tuning if probe.cpu_ms]
        return min([statistics.median(own), *tuned]) if own else None

    @property
    def cold_cpu_ms(self) -> float | None:
        cold = search.cold_probe(self.run) if self.run.probes else None
        return cold.cpu_ms if cold else None

    def bystander_ms(self, role: str) -> float | None:
        """Return the CPU time that the "peer" or the "indexer" spent on each request that others served."""
        steps = self.run.probes or self.run.trials
        costs = [use.cpu_ms_per_request for step in steps if (use := getattr(step.usage, role))]
        return statistics.median(costs) if costs else None

    @property
    def better_rate(self) -> float | None:
        """The saturated rate while it was being tuned, if the search then saw it much slower."""
        own = max((probe.rate for probe in self.run.probes), default=None)
        best = max((probe.rate for probe in self._tuning), default=0)
        return best if own and best > _SLOWED * own else None

    def busy(self, role: str) -> float | None:
        """Return the share of the role's cores in use at the limit, or else at the highest pass."""
        step = self._limit or self.passed
        cores = getattr(self.method, "worker_cores" if role == "workers" else f"{role}_cores")
        if not (step and cores and getattr(step.usage, role)):
            return None
        roles = ["workers", "peer", "indexer"] if role == "workers" else [role]
        if role != "frontend" and self.method.workers_share_generator_cores:
            roles = ["workers", "peer", "indexer", "generator"]
        return sum(use.cores_busy for each in roles if (use := getattr(step.usage, each))) / cores

    @property
    def disturbed(self) -> bool:
        """Whether other programs took a good part of a local test's machine."""
        others = self._limit.usage.other_programs if self._limit and not self.method.urls else None
        return others is not None and others.cores_busy > _DISTURBED * self.run.environment.cores

    def _binds(self) -> str:
        if not (limit := self._limit):
            return "not reached"
        loads = {
            FRONTEND_CPU: self.busy("frontend"),
            WORKERS: self.busy("workers"),
            GENERATOR: self.busy("generator"),
            "the GPU": limit.usage.gpu.busy if limit.usage.gpu else None,
        }
        fullest = max(loads, key=lambda part: loads[part] or 0)
        is_full = (loads[fullest] or 0) >= _FULL
        if self.failed and self.failed.verdict == INVALID:
            # Overload also slows the generator, which holds the backlog.
            own_wait = self.failed.ttft_p99_s - self.failed.send_delay_p99_s
            return fullest if is_full and own_wait > self.method.target_p99_s else GENERATOR
        if is_full:
            return fullest
        if self.disturbed:
            return "other programs"
        if limit.errors > allowed_misses(limit.requests):
            return "failed requests"
        return "the server" if loads[FRONTEND_CPU] is None else "slow requests, with cores to spare"


@dataclass(frozen=True)
class ScenarioFindings:
    """The findings of all frontends at one kind of traffic."""

    name: str
    findings: list[Finding]

    @property
    def run(self) -> CapacityRun:
        """Any of the runs, for what they have in common."""
        return self.findings[0].run

    @property
    def target(self) -> float:
        return self.run.method.target_p99_s

    @property
    def has_trials(self) -> bool:
        return any(finding.run.trials for finding in self.findings)

    @property
    def challenger(self) -> Finding | None:
        """The frontend with the highest rate a core, of those that are not stock Dynamo."""
        holding = [each for each in self.findings if each.rate and each.frontend not in (RIVAL, "stock")]
        return max(holding, key=lambda each: (each.rate or 0) / (each.cores or 1), default=None)

    def find(self, frontend: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.frontend == frontend), None)

    def lead(self, finding: Finding) -> float | None:
        """Return the rate a core over that of stock with fastokens at its best."""
        rival = self.find(RIVAL)
        if not (rival and rival.rate and rival.cores and finding.rate and finding.cores):
            return None
        best = max(rival.ceiling if rival.is_coarse else rival.rate, rival.better_rate or 0)
        return 1.0 if finding is rival else finding.rate / finding.cores / (best / rival.cores)

    def lead_range(self, finding: Finding) -> tuple[float, float] | None:
        """Return the least and the most that the lead may be, given the ranges of both capacities."""
        rival = self.find(RIVAL)
        if not rival or rival is finding or self.lead(finding) is None:
            return None
        ours, theirs = ([rate / (each.cores or 1) for rate in each.rate_range] for each in (finding, rival))
        return ours[0] / theirs[1], ours[1] / theirs[0]

    def lead_bound(self, finding: Finding) -> str:
        """Return the words that qualify a lead when either frontend's own limit was not found."""
        rival = self.find(RIVAL)
        may_be_more = finding.may_hold_more or (rival and rival.is_coarse)
        if rival and rival.is_lower_bound:
            return "roughly" if may_be_more else "at most"
        return "at least" if may_be_more else ""

    def is_tie(self, finding: Finding) -> bool:
        """Whether the difference from stock with fastokens is within the noise."""
        leads = self.lead_range(finding)
        return leads is not None and leads[0] <= 1 <= leads[1]

    def record(self, finding: Finding, rate_per_gpu: float) -> dict[str, Any]:
        """Describe one finding for report.json."""
        return {
            "frontend": finding.frontend,
            "capacity_rps": finding.rate,
            "capacity_range_rps": finding.rate_range if finding.rate else None,
            "highest_pass_rps": finding.passed.rate if finding.passed else None,
            "lowest_failure_rps": finding.failed.rate if finding.failed else None,
            "saturated_rps": finding.saturated,
            "is_lower_bound": finding.is_lower_bound,
            "against_stock": self.lead(finding),
            "ties_with_stock": self.is_tie(finding),
            "gpus_fed": finding.rate and finding.rate / rate_per_gpu,
            "cpu_ms_per_next_turn": finding.cpu_ms,
            "cpu_ms_per_cold_step": finding.cold_cpu_ms,
            "cpu_ms_per_peer_request": finding.bystander_ms("peer"),
            "memory_gib": finding.memory_gib,
            "gpu_share": finding.gpu_share,
            "engine_share": finding.engine_share,
            "binds": finding.binds,
            "run": finding.run,
        }
