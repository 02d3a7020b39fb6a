"""One start of one frontend, with the generator that loads it."""

import contextlib
from collections.abc import Iterator

from ..local import Model
from . import files, servers
from .errors import SizingError
from .figures import MEDIAN_OUTPUT_TOKENS
from .generator import Generator, raise_file_limit
from .options import MAX_CONTEXT
from .plan import Plan, Scenario
from .results import Record
from .rig import Rig
from .traffic import Traffic


class Session:
    def __init__(self, plan: Plan, server: servers.Server, rig: Rig, processes: int) -> None:
        self.rig = rig
        self._flags, self._server = plan.flags, server
        self._parallel = max(plan.frontend_cores or 8, processes)
        self._open: Traffic | None = None
        self._warm_up: Record = {}

    def set_up(self, scenario: Scenario) -> Record:
        """Make the scenario's conversations live, and return the figures of opening them."""
        flags, traffic = self._flags, scenario.traffic
        if scenario.stream_interval:
            token_seconds = flags.token_ms / 1000
            self._server.play(
                traffic.tokenizer, scenario.reply_tokens, scenario.stream_interval, token_seconds
            )
            self.rig.lead_in = (traffic.output_tokens or MEDIAN_OUTPUT_TOKENS) * token_seconds
            self.rig.even_replies = isinstance(scenario.context, int)
        if traffic != self._open:
            self.rig.generator.open(traffic, self._server.urls, flags.header, flags.timeout)
            if self._open is None:
                self._server.wait_ready(flags.start_timeout)
            self._warm_up = _usable(self.rig.warm_up(flags.warm_up, 3 * self._parallel))
            self._open = traffic
        return self._warm_up

    def probe(self) -> Record:
        # About a second's work in the queue keeps every replica busy, and drains quickly.
        waiting = min(max(round(self._warm_up["rate"]), 3 * self._parallel), 12 * self._parallel)
        return _usable(self.rig.probe(self._flags.probe, waiting))


def _usable(step: Record) -> Record:
    if step["errors"] > step["requests"] / 2:
        raise SizingError(f"most requests fail: {next(iter(step['error_messages']))}")
    return step


@contextlib.contextmanager
def start(plan: Plan, frontend: str, settings: Record) -> Iterator[Session]:
    flags, cores = plan.flags, plan.cores
    raise_file_limit()
    with contextlib.ExitStack() as stack:
        server = servers.Server(flags.url, {"frontend": flags.server_pid} if flags.server_pid else {})
        if cores:
            template = "".join(files.lines(flags.chat_template)) if flags.chat_template else None
            model = Model(flags.model, flags.tokenizer, 2 * MAX_CONTEXT, chat_template=template)
            server = stack.enter_context(servers.local(frontend, settings, model, cores, plan.workers))
        generator = stack.enter_context(Generator(plan.locust_processes, cores.generator if cores else None))
        gpu = plan.idle_gpu if frontend == "graphtok-gpu" else None
        rig = Rig(generator, flags.p99, flags.timeout, server.roles, gpu, check_server=server.check)
        yield Session(plan, server, rig, settings["processes"])
