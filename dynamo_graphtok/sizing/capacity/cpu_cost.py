"""`graphtok cpu-cost`: measure each frontend's CPU a request at saturation, over a list of cases.

All frontends stay up on the same cores and take turns, so a case takes seconds and drift cancels.
"""

import argparse
import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.local import ClusterError

from .. import results
from ..errors import SizingError
from ..options import RIVAL
from ..results import FrontendSettings
from ..workload import streams
from . import tuning
from .cases import CostCase
from .cost_table import CostCell, CostResults, CostRow, table
from .testbed import LoadedFrontend, Scenario, Testbed

FAILED = 1
_LIVE_PER_REPLICA = 32  # few enough for any cache, so that every step is a next turn
_SETTLE_SECONDS = 0.7  # of unmeasured load, in which heaps grow and graphs are captured
_OUT_OF_THE_RUNNING = 1.1  # a stock setting that costs this much more than another is not measured again
_LIGHT_LOAD, _LIGHT_RATE_LIMIT, _LIGHT_REQUESTS, _LIGHT_REPLY_TOKENS = 0.1, 15, 11, 8

_Contender = tuple[str, FrontendSettings]


class CostTest:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._started = time.monotonic()
        self._flags, self._testbed = flags, Testbed(flags)
        self._testbed.idle_gpu = None  # polling nvidia-smi would disturb probes this short
        if not flags.frontends:
            self._testbed.frontends = [self._testbed.frontends[0].replace(RIVAL, "graphtok-cpu"), RIVAL]
        caches = [{"cache_mib_per_core": size} for size in (tuning.CACHE_MIB_PER_CORE, 0)]
        cores = self._testbed.frontend_cores
        self._stock = [tuning.stock_settings(cores, each) for each in flags.stock_settings or caches]
        self._cases = [(case, self._scenario(case)) for listed in flags.cases for case in listed]
        self._running: dict[_Contender, tuple[contextlib.ExitStack, LoadedFrontend]] = {}

    def run(self) -> int:
        flags, testbed = self._flags, self._testbed
        flags.out.mkdir(parents=True, exist_ok=True)
        stored = CostResults(
            environment=testbed.environment,
            frontend_cores=testbed.frontend_cores,
            kv_cache_tokens=flags.kv_events or 0,
            shared_indexer=flags.shared_indexer,
            tool_calls=bool(flags.tool_calls),
        )
        try:
            for case, scenario in self._cases:
                stored.rows.append(row := self._measure(case, scenario))
                results.write(flags.out / "cpu-cost.json", stored)
                (flags.out / "cpu-cost.md").write_text(
                    table(stored.rows, stored.frontend_cores), encoding="utf-8"
                )
                self._say(table([row], stored.frontend_cores, header=False).rstrip())
        finally:
            self._keep_running([])
            print(table(stored.rows, stored.frontend_cores), end="")
        return FAILED if any(cell.error for row in stored.rows for cell in row.cells) else 0

    def _scenario(self, case: CostCase) -> Scenario:
        flags = self._flags
        if case.text == "real" and not flags.transcripts:
            raise InputError(f"the case {case.name} needs --transcripts")
        replicas = case.replicas or flags.replicas or self._testbed.frontend_cores
        live = case.live * replicas if case.live else flags.conversations or _LIVE_PER_REPLICA * replicas
        traffic = replace(
            streams.from_flags(flags, case.context, case.api),
            conversations=live,
            cold_share=(flags.cold_share or 0.0) if case.cold is None else case.cold,
            affinity=case.affinity or flags.affinity,
            transcripts=None if case.text == "synthetic" else flags.transcripts,
        )
        return Scenario(traffic, case.workers, flags.token_ms if case.token_ms is None else case.token_ms)

    def _contenders(self, case: CostCase, scenario: Scenario) -> Iterator[_Contender]:
        for frontend in self._testbed.frontends:
            if frontend == RIVAL:
                yield from ((frontend, settings) for settings in dict.fromkeys(self._stock))
            elif frontend == "stock":
                yield frontend, FrontendSettings(1)
            else:
                replicas = case.replicas or self._flags.replicas
                yield frontend, self._testbed.graphtok_settings(replicas, scenario.traffic.affinity)

    def _keep_running(self, wanted: list[_Contender]) -> None:
        """Stop the frontends that are not wanted, and start those that are missing."""
        for contender in self._running.keys() - wanted:
            self._running.pop(contender)[0].close()
        for contender in wanted:
            if contender not in self._running:
                stack = contextlib.ExitStack()
                self._running[contender] = (stack, stack.enter_context(self._testbed.start(*contender)))

    def _measure(self, case: CostCase, scenario: Scenario) -> CostRow:
        flags, traffic = self._flags, scenario.traffic
        contenders = list(self._contenders(case, scenario))
        self._keep_running(contenders)
        row = CostRow(
            case=case.name,
            traffic=results.without_folders(traffic),
            stream_interval=case.workers.interval,
            obeys_interval=case.workers.obeys,
            token_ms=scenario.token_ms,
            visits=case.visits,
            cells=[CostCell(*contender) for contender in contenders],
        )

        def warm_up(cell: CostCell, frontend: LoadedFrontend) -> None:
            cell.warm_up = frontend.make_live(traffic.conversations or 0, case.visits)
            if cell.warm_up or not frontend.runner.latest:
                with frontend.short_replies(_LIGHT_REPLY_TOKENS):
                    frontend.probe(_SETTLE_SECONDS, traffic.cold_share, queues=False)

        def probe(cell: CostCell, frontend: LoadedFrontend) -> None:
            cell.probes.append(frontend.probe(flags.probe, traffic.cold_share, queues=False))

        self._each(row.cells, lambda _, frontend: frontend.set_up(scenario))
        self._each(row.cells, lambda _, frontend: frontend.wait_ready())
        self._each(row.cells, warm_up)
        cells = row.cells
        for _ in range(flags.rounds):
            self._each(cells, probe)
            limit = _OUT_OF_THE_RUNNING * (row.rival.cpu_ms or 0 if row.rival else 0)
            cells = [
                cell for cell in reversed(cells) if cell.frontend != RIVAL or (cell.cpu_ms or 0) <= limit
            ]
        if flags.latency:
            self._each(row.shown, functools.partial(self._time_first_tokens, traffic.seed))
        return row

    def _time_first_tokens(self, seed: int, cell: CostCell, frontend: LoadedFrontend) -> None:
        rate = min(_LIGHT_LOAD * cell.probes[-1].rate, _LIGHT_RATE_LIMIT)
        with frontend.short_replies(_LIGHT_REPLY_TOKENS):
            cell.light_load, _ = frontend.runner.trial("even", rate, _LIGHT_REQUESTS / rate, seed)

    def _each(self, cells: list[CostCell], action: Callable[[CostCell, LoadedFrontend], None]) -> None:
        """Do a step with each frontend in turn. One that fails sits out the rest of the case."""
        for cell in cells:
            try:
                if not cell.error:
                    action(cell, self._running[cell.frontend, cell.settings][1])
            except (SizingError, ClusterError) as error:
                cell.error = str(error)
                self._say(f"{cell.frontend} failed: {error}")
                self._running.pop((cell.frontend, cell.settings))[0].close()

    def _say(self, message: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s]\n{message}", file=sys.stderr, flush=True)


def main(flags: argparse.Namespace) -> int:
    return CostTest(flags).run()
