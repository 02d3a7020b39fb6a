"""The machine on which frontends are compared, and each frontend with the generator that loads it."""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.inputs.files import read_lines
from dynamo_graphtok.local import Model
from dynamo_graphtok.machine import gpu_name, gpu_use

from .. import host
from ..errors import SizingError
from ..loadgen.pool import LocustPool, raise_file_limit
from ..loadgen.target import Target
from ..loadgen.trials import TrialRunner
from ..options import FITTED, FRONTENDS, MAX_CONTEXT, TRACELAB, WorkerMode
from ..results import FrontendSettings, Probe
from ..workload.distributions import LONGEST_OUTPUT_TOKENS, MEAN_OUTPUT_TOKENS, MEDIAN_OUTPUT_TOKENS
from ..workload.streams import typical_tokens
from ..workload.traffic import Traffic
from .servers import TOOL_PARSER, Cores, LocalDeployment, ServerUnderTest, reply_script

_LOCAL_ONLY = (
    "frontends",
    "workers",
    "replicas",
    "graphtok_flag",
    "stock_settings",
    "generator_cores",
    "chat_template",
    "kv_events",
    "tool_calls",
    "shared_indexer",
)
_URL_PARALLELISM = 8  # assumed of a server whose cores are unknown
_QUEUE_SECONDS, _PILOT_SECONDS = 0.3, 1
_CACHE_SLACK = 1.5  # for turns that were rewound, and for workers that get more than their share


@dataclass(frozen=True)
class Scenario:
    """What is sent, and how the workers answer. The last two are unknown for a server given by its URL."""

    traffic: Traffic
    workers: WorkerMode | None = None
    token_ms: float = 0.0

    @property
    def context(self) -> int | str:
        return Path(self.traffic.requests).name if self.traffic.requests else self.traffic.context_tokens


class Testbed:
    """Checks the flags of a comparison, divides the cores, and starts frontends on them."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        gpu = None if flags.url else gpu_name()
        self.idle_gpu = gpu_use() if gpu else None
        self.environment = host.environment(gpu)
        self.local: LocalDeployment | None = None
        if flags.url:
            if given := [name for name in _LOCAL_ONLY if getattr(flags, name)]:
                raise InputError(f"--{given[0].replace('_', '-')} is for local Dynamo: leave out it or --url")
            self.frontends = [flags.name or "server"]
            self.frontend_cores = flags.frontend_cores
            self.locust_processes = flags.processes or min(8, max(1, len(host.usable_cpus()) // 2))
            return
        if not (flags.tokenizer or flags.model):
            raise InputError("give --tokenizer for local Dynamo, or --url and --model to test a server")
        if flags.shared_indexer and not flags.kv_events:
            raise InputError("--shared-indexer needs --kv-events")
        flags.tokenizer, flags.model = flags.tokenizer or flags.model, flags.model or "sizing"
        runnable = [name for name in FRONTENDS if gpu or name != "graphtok-gpu"]
        self.frontends = list(dict.fromkeys(flags.frontends or runnable))
        cores = Cores.split(host.usable_cpus(), flags.frontend_cores, flags.generator_cores)
        self.frontend_cores = len(cores.frontend)
        self.locust_processes = flags.processes or len(cores.generator)
        template = "".join(read_lines(flags.chat_template)) if flags.chat_template else None
        card = {"stream_interval": 1}  # as dynamo.vllm publishes by default
        model = Model(
            flags.model,
            flags.tokenizer,
            2 * MAX_CONTEXT,
            TOOL_PARSER if flags.tool_calls else None,
            chat_template=template,
            runtime_data=card,
        )
        workers = flags.workers or len(cores.workers)
        self.local = LocalDeployment(
            model, cores, workers, flags.kv_events or 0, flags.shared_indexer, flags.peer
        )

    def graphtok_settings(self, replicas: int | None, affinity: str) -> FrontendSettings:
        """Run a replica a core, each on its port. With no affinity, leave them to the frontend's one port."""
        return FrontendSettings(
            replicas or self.frontend_cores,
            tuple(self.flags.graphtok_flag),
            one_port=affinity == "none" and not replicas,
            is_pod=True,
        )

    @contextlib.contextmanager
    def start(self, frontend: str, settings: FrontendSettings) -> Iterator["LoadedFrontend"]:
        """Start a frontend and its generator. Call `wait_ready` on the result before measuring."""
        flags = self.flags
        raise_file_limit()
        with contextlib.ExitStack() as stack:
            if self.local:
                server = stack.enter_context(self.local.start(frontend, settings))
            else:
                server = ServerUnderTest(
                    flags.url, {"frontend": flags.server_pid} if flags.server_pid else {}
                )
            pool = LocustPool(self.locust_processes, self.local.cores.generator if self.local else None)
            gpu = self.idle_gpu if frontend == "graphtok-gpu" else None
            runner = TrialRunner(
                stack.enter_context(pool),
                flags.p99,
                flags.timeout,
                server.roles,
                gpu,
                check_server=server.check,
            )
            parallel = max(self.frontend_cores or _URL_PARALLELISM, settings.processes)
            remembers = settings.cache_mib_per_core != 0 or bool(flags.kv_events)
            yield LoadedFrontend(flags, server, runner, parallel, remembers)


class LoadedFrontend:
    """One running frontend and its generator. Conversations last while the traffic stays the same."""

    def __init__(
        self,
        flags: argparse.Namespace,
        server: ServerUnderTest,
        runner: TrialRunner,
        parallel: int,
        remembers: bool,
    ) -> None:
        """It works on `parallel` requests at once, and needs no warm-up if it `remembers` nothing."""
        self.runner, self.server = runner, server
        self._flags, self._parallel, self._remembers = flags, parallel, remembers
        self._scenario: Scenario | None = None
        self._rate = 0.0
        self._kv_cache_tokens = 0  # of all workers, if their caches are fitted

    def wait_ready(self) -> None:
        if self.server.cluster:
            self.server.cluster.wait_ready(self._flags.start_timeout)

    def set_up(self, scenario: Scenario) -> None:
        """Switch to a scenario. Other traffic than before starts new conversations."""
        traffic, flags = scenario.traffic, self._flags
        if not self._scenario or traffic != self._scenario.traffic:
            target = Target(self.server.urls, flags.header, flags.timeout, quick_acks=not flags.url)
            self.runner.generator.open(traffic, target)
            self._rate = 0.0
        self._scenario = scenario
        self.runner.even_replies = bool(scenario.workers) and isinstance(scenario.context, int)
        self._play(None)

    @contextlib.contextmanager
    def short_replies(self, tokens: int) -> Iterator[None]:
        """Have local workers cut their replies short, which saves time where only prompts matter."""
        self._play(tokens)
        try:
            yield
        finally:
            self._play(None)

    def _play(self, tokens: int | None) -> None:
        if (scenario := self._scenario) and scenario.workers:
            tokens = tokens or scenario.traffic.output_tokens
            longest = MEDIAN_OUTPUT_TOKENS if isinstance(scenario.context, int) else LONGEST_OUTPUT_TOKENS
            script = reply_script(
                scenario.traffic.tokenizer,
                tokens or longest,
                scenario.workers,
                scenario.token_ms,
                calls_tool=bool(self._flags.tool_calls),
            )
            self.server.play(script, self._kv_cache_tokens)
            usual = MEAN_OUTPUT_TOKENS if scenario.context == TRACELAB else MEDIAN_OUTPUT_TOKENS
            self.runner.lead_in = (tokens or usual) * scenario.token_ms / 1000

    def opening_seconds(self, scenario: Scenario, conversations: int, cold_rate: float) -> float:
        """Estimate how long `make_live` would take, at `cold_rate` new prompts a second."""
        is_open = self._scenario and self._scenario.traffic == scenario.traffic
        missing = max(0, conversations - (self.runner.conversations or 0 if is_open else 0))
        return min(missing / cold_rate, self._flags.warm_up) if self._remembers and cold_rate else 0

    def make_live(self, conversations: int, visits: int = 1) -> Probe | None:
        """Set how many conversations are live, and send each new one `visits` times.

        Returns the figures of the first visits, or None if there was nothing to send.
        """
        runner, limit = self.runner, self._flags.warm_up
        runner.set_live(conversations)
        if not self._remembers or (self._scenario and self._scenario.traffic.cold_share == 1):
            runner.unopened = 0
        elif self._scenario and self._flags.kv_events == FITTED:
            needed = _CACHE_SLACK * conversations * typical_tokens(self._scenario.traffic.context_tokens)
            self._kv_cache_tokens = max(self._kv_cache_tokens, round(needed))
            self._play(None)
        if not (runner.unopened and limit):
            return None
        with self.short_replies(1):
            opened = _usable(runner.warm_up(limit, self._waiting))
            for _ in range(visits - 1):
                runner.warm_up(limit, self._waiting, again=True)
        self._rate = self._rate or opened.rate
        return opened

    def probe(self, seconds: float, cold_share: float = 0.0, *, queues: bool = True) -> Probe:
        """Saturate the frontend for `seconds`, after one reply's length of unmeasured load.

        If it `queues`, requests wait as they do in a trial at the limit, where a server may work differently.
        """
        if queues and not self._rate:
            with self.short_replies(1):
                self.probe(min(seconds, _PILOT_SECONDS), cold_share, queues=False)
        waiting = max(self._waiting, round(self._rate * _QUEUE_SECONDS * queues))
        probe = _usable(self.runner.probe(seconds, waiting, cold_share))
        self._rate = probe.rate
        return probe

    @property
    def _waiting(self) -> int:
        """So many requests keep every replica busy, and drain quickly."""
        return min(max(round(self._rate), 3 * self._parallel), 12 * self._parallel)


def _usable(step: Probe) -> Probe:
    if step.errors > step.requests / 2:
        raise SizingError(f"most requests fail: {next(iter(step.error_messages))}")
    return step
