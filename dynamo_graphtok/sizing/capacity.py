"""`graphtok capacity`: for each frontend and context, the highest rate that holds the target."""

import argparse
import contextlib
import dataclasses
import math
import re
import sys
import time
from collections.abc import Iterator

from ..errors import TokenizerFileError
from ..local import ClusterError, Model
from . import files, results, samples, search, servers, workload
from .errors import SizingError
from .figures import MEDIAN_OUTPUT_TOKENS
from .generator import Generator
from .options import MAX_CONTEXT
from .plan import Plan, Scenario
from .results import Record
from .rig import Rig, summary_line
from .servers import Server, StockSettings
from .traffic import Traffic
from .usage import read_gpu
from .wording import context_name, scenario_name

FAILED, UNFINISHED = 1, 4
_FIRST_TRIAL = 0.9  # of the saturated rate: a queue needs some slack
_STEP_OVERHEAD_SECONDS = 5


class _OutOfTime(Exception):
    pass


class _Session:
    """One start of one frontend, with the generator that loads it."""

    def __init__(self, plan: Plan, server: Server, rig: Rig, processes: int) -> None:
        self.rig = rig
        self._plan, self._server = plan, server
        self._parallel = max(plan.frontend_cores or 8, processes)
        self._open: Traffic | None = None
        self._warm_up: Record = {}

    def set_up(self, scenario: Scenario) -> Record:
        """Make the scenario's conversations live, and return the figures of opening them."""
        flags, traffic = self._plan.flags, scenario.traffic
        if scenario.stream_interval:
            self._server.play(
                traffic.tokenizer, scenario.reply_tokens, scenario.stream_interval, flags.token_ms / 1e3
            )
            self.rig.lead_in = (traffic.output_tokens or MEDIAN_OUTPUT_TOKENS) * flags.token_ms / 1e3
        if traffic != self._open:
            self.rig.generator.open(traffic, self._server.urls, flags.header, flags.timeout)
            self._server.wait_ready()
            self._warm_up = _usable(self.rig.warm_up(flags.warm_up, 3 * self._parallel))
            self._open = traffic
        return self._warm_up

    def probe(self) -> Record:
        # About a second's work queued keeps every replica busy, and drains quickly.
        waiting = min(max(round(self._warm_up["rate"]), 2 * self._parallel), 12 * self._parallel)
        return _usable(self.rig.probe(self._plan.flags.probe, waiting))


def _usable(step: Record) -> Record:
    if step["errors"] > step["requests"] / 2:
        raise SizingError(f"most requests fail: {next(iter(step['error_messages']))}")
    return step


class CapacityTest:
    """Saves after every step, and does only the steps that the results folder lacks."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self._started = time.monotonic()
        self._flags = flags
        self._idle_gpu = None if flags.url else read_gpu()
        self._plan = Plan(flags, self._idle_gpu)
        self._path = flags.out / results.CAPACITY_FILE
        self._stored: Record = {"format": results.FORMAT, "kind": "capacity", "runs": [], "tuning": []}
        if self._path.exists():
            self._stored = results.read(self._path)
        for frontend in self._plan.frontends:
            for scenario in self._plan.scenarios:
                self._find(frontend, scenario)  # refuses changed settings now, not after an hour

    def run(self) -> int:
        workload.prepare(self._plan.scenarios[0].traffic)  # so does a bad tokenizer or file
        (self._flags.out / "samples").mkdir(parents=True, exist_ok=True)
        status = 0
        for frontend in self._plan.frontends:
            try:
                self._measure(frontend)
            except (SizingError, ClusterError) as error:
                self._say(f"{frontend} failed: {error}")
                status = FAILED
            except _OutOfTime:
                self._say("out of time: run the same command again to go on")
                status = status or UNFINISHED
                break
        for run in self._stored["runs"]:
            passed, failed = search.bracket(run["trials"])
            holds = f"holds {passed['rate']:g} req/s" if passed else "no rate passed"
            fails = f", {failed['rate']:g} fails ({failed['verdict']})" if failed else ""
            print(f"{run['frontend']}, {scenario_name(run)}: {holds if run['trials'] else 'no trial'}{fails}")
            if failed and not passed:
                status = status or FAILED
        return status

    def _measure(self, frontend: str) -> None:
        pending = [each for each in self._plan.scenarios if self._unfinished(self._find(frontend, each))]
        if not pending:
            return
        settings = self._settings(frontend)
        with self._session(frontend, settings) as session:
            for scenario in pending:
                self._need(self._flags.probe)
                run = self._find(frontend, scenario) or self._new_run(frontend, scenario, settings)
                if run["settings"] != settings:
                    raise SizingError(f"it was started with {run['settings']}: use those, or another --out")
                self._search(session, scenario, run)

    def _search(self, session: _Session, scenario: Scenario, run: Record) -> None:
        flags, name = self._flags, f"{run['frontend']}, {scenario_name(run)}"
        warm_up = session.set_up(scenario)
        if run not in self._stored["runs"]:
            opened = f"opened {warm_up['requests']} of {scenario.traffic.conversations} conversations"
            self._say(f"{name}: {opened} at {warm_up['rate']:.4g} req/s")
            run["warm_up"] = warm_up
            if not flags.max_rate:
                run["saturation"] = session.probe()
                self._say(f"{name}: {_saturation_line(run['saturation'])}")
            self._stored["runs"].append(run)
            files.write_json(self._path, self._stored)
        while rate := self._next_rate(run):
            duration = max(flags.duration, flags.min_requests / rate)
            self._need(duration)
            trial, measured = session.rig.trial(self._plan.pattern, rate, duration, flags.seed, give_up=True)
            stem = re.sub(r"[^\w.]+", "-", f"{name} at {rate:g}", flags=re.ASCII)
            trial["samples"] = f"samples/{stem}.csv"
            samples.write(flags.out / trial["samples"], measured)
            run["trials"].append(trial)
            files.write_json(self._path, self._stored)
            self._say(f"{name}: {summary_line(trial)}")

    def _next_rate(self, run: Record) -> float | None:
        flags = self._flags
        if len(run["trials"]) >= flags.max_trials:
            return None
        first = flags.start_rate or flags.max_rate or _FIRST_TRIAL * _saturated_rate(run, run["method"])
        lowest, highest = self._plan.lowest_rate, flags.max_rate or math.inf
        return search.next_rate(run["trials"], first, flags.precision, lowest, highest)

    def _unfinished(self, run: Record | None) -> bool:
        return run is None or self._next_rate(run) is not None

    def _find(self, frontend: str, scenario: Scenario) -> Record | None:
        key = (frontend, scenario.context, scenario.stream_interval)
        for run in self._stored["runs"]:
            if (run["frontend"], run["context"], run["stream_interval"]) == key:
                old, new = ({**m, **m["traffic"]} for m in (run["method"], self._plan.method(scenario)))
                if changed := [name for name in new if name != "traffic" and old.get(name) != new[name]]:
                    was, now = old.get(changed[0]), new[changed[0]]
                    raise SizingError(f"{self._path} has {changed[0]} {was}, not {now}: use another --out")
                return run
        return None

    def _new_run(self, frontend: str, scenario: Scenario, settings: Record) -> Record:
        return {
            "frontend": frontend,
            "context": scenario.context,
            "stream_interval": scenario.stream_interval,
            "settings": settings,
            "method": self._plan.method(scenario),
            "environment": self._plan.environment,
            "warm_up": None,
            "saturation": None,
            "trials": [],
        }

    def _settings(self, frontend: str) -> Record:
        if self._flags.url:
            return {"processes": len(self._flags.url)}
        if frontend == "stock":
            return {"processes": 1}
        if frontend == "stock-fastokens":
            earlier = [run["settings"] for run in self._stored["runs"] if run["frontend"] == frontend]
            if earlier and not self._plan.stock_settings:
                return earlier[0]
            return dataclasses.asdict(self._plan.stock_settings or self._tune())
        processes = self._flags.replicas or self._plan.frontend_cores
        return {"processes": processes, "flags": self._flags.graphtok_flag}

    def _tune(self) -> StockSettings:
        """Change one setting of stock at a time, and keep each change that raises its saturated rate."""
        cores = self._plan.frontend_cores
        best = StockSettings.first(cores)
        for index in range(len(best.variations(cores))):
            best = max([best, best.variations(cores)[index]], key=self._tuned_rate)
        return best

    def _tuned_rate(self, stock: StockSettings) -> float:
        scenario, settings = self._plan.tuning_scenario, dataclasses.asdict(stock)
        key = {"settings": settings, "context": scenario.context, "cores": self._plan.frontend_cores}
        for entry in self._stored["tuning"]:
            if key.items() <= entry.items():
                return entry["rate"]
        with self._session("stock-fastokens", settings) as session:
            steps = {"warm_up": session.set_up(scenario), "saturation": session.probe()}
        rate = _saturated_rate(steps, self._plan.method(scenario))
        self._stored["tuning"].append({**key, "rate": rate, **steps})
        files.write_json(self._path, self._stored)
        self._say(
            f"tuning at {context_name(scenario.context)}, {settings}: {_saturation_line(steps['saturation'])}"
        )
        return rate

    @contextlib.contextmanager
    def _session(self, frontend: str, settings: Record) -> Iterator[_Session]:
        flags, plan = self._flags, self._plan
        self._need(flags.probe + _STEP_OVERHEAD_SECONDS)
        with contextlib.ExitStack() as stack:
            server = Server(flags.url, {"frontend": flags.server_pid} if flags.server_pid else {})
            if plan.cores:
                self._say(f"starting {frontend} {settings} on {plan.frontend_cores} of the cores")
                model = Model(flags.model, flags.tokenizer, context_length=2 * MAX_CONTEXT)
                server = stack.enter_context(
                    servers.local(frontend, settings, model, plan.cores, plan.workers)
                )
            generator = stack.enter_context(
                Generator(plan.locust_processes, plan.cores.generator if plan.cores else None)
            )
            gpu = self._idle_gpu if frontend == "graphtok-gpu" else None
            rig = Rig(generator, flags.p99, flags.timeout, server.roles, gpu, check_server=server.check)
            yield _Session(plan, server, rig, settings["processes"])

    def _need(self, seconds: float) -> None:
        end = time.monotonic() - self._started + seconds + _STEP_OVERHEAD_SECONDS
        if end > (self._flags.time_limit or math.inf):
            raise _OutOfTime

    def _say(self, message: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {message}", file=sys.stderr, flush=True)


def _saturated_rate(steps: Record, method: Record) -> float:
    cold, next_turns = steps["warm_up"]["rate"], (steps["saturation"] or steps["warm_up"])["rate"]
    return search.mixed_rate(cold, next_turns, method["traffic"]["cold_share"])


def _saturation_line(probe: Record) -> str:
    costs = (
        f"{role} {use['cpu_ms_per_request']:.3g} ms a request, {use['cores_busy']:.1f} cores"
        for role, use in probe["usage"].items()
        if role != "gpu"
    )
    return f"saturates at {probe['rate']:.4g} req/s, {probe['errors']} errors; {', '.join(costs)}"


def main(flags: argparse.Namespace) -> int:
    try:
        return CapacityTest(flags).run()
    except TokenizerFileError as error:
        raise SizingError(str(error)) from None
