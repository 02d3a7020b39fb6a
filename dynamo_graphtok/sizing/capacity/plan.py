"""List what a capacity test will measure, and check it before anything starts."""

import argparse
from typing import Any

from msgspec.structs import asdict

from .. import results
from ..options import FITTED
from ..results import CapacityRun, FrontendSettings, RunMethod
from ..workload import arrivals, streams
from .testbed import Scenario, Testbed
from .tuning import stock_settings

_LONGEST_TRIAL = 10  # times --duration, when a slow trial is extended to --min-requests


class CapacityPlan:
    """The scenarios of a test, grouped by context, and the record that each search starts from."""

    def __init__(self, flags: argparse.Namespace) -> None:
        flags.affinity = flags.affinity or ("sticky" if flags.url else "none")
        if not flags.url:  # as the examples deploy it
            flags.kv_events = FITTED if flags.kv_events is None else flags.kv_events
            flags.tool_calls = not flags.no_tools if flags.tool_calls is None else flags.tool_calls
        self.flags, self.testbed = flags, Testbed(flags)
        self.pattern = arrivals.pattern(flags.arrivals, flags.trace_start)
        self.lowest_rate = flags.min_requests / (_LONGEST_TRIAL * flags.duration)
        stock_settings(self.testbed.frontend_cores or 1, flags.stock_settings)  # refuse bad ones now
        context, *other_contexts = dict.fromkeys(flags.context_tokens[: 1 if flags.requests else None])
        api, *other_apis = dict.fromkeys(flags.api)
        mode, *other_modes = dict.fromkeys([None] if flags.url else flags.stream_interval)

        def scenario(context: int | str = context, api: str = api, mode: Any = mode) -> Scenario:
            return Scenario(streams.from_flags(flags, context, api), mode, flags.token_ms)

        variants = [
            *(scenario(mode=each) for each in other_modes),
            *(scenario(api=each) for each in other_apis),
        ]
        self.by_context = [[scenario(), *variants], *([scenario(each)] for each in other_contexts)]

    def method(self, scenario: Scenario) -> RunMethod:
        flags, local = self.flags, self.testbed.local
        method = RunMethod(
            target_p99_s=flags.p99,
            duration_s=flags.duration,
            arrivals=arrivals.describe(self.pattern, flags.duration),
            traffic=results.without_folders(scenario.traffic),
            urls=flags.url,
            frontend_cores=self.testbed.frontend_cores,
            locust_processes=self.testbed.locust_processes,
        )
        if local:
            method.worker_cores, method.generator_cores = len(local.cores.workers), len(local.cores.generator)
            method.workers_share_generator_cores = local.cores.workers == local.cores.generator
            method.chat_template = flags.chat_template and flags.chat_template.name
            method.workers, method.token_ms = local.workers, scenario.token_ms
            method.kv_cache_tokens, method.shared_indexer = local.kv_cache_tokens, local.shared_indexer
            method.tool_calls = bool(local.model.tool_call_parser)
        return method

    def new_run(self, frontend: str, scenario: Scenario) -> CapacityRun:
        """Make an empty run. Stock with fastokens has its untuned settings in it."""
        flags = self.flags
        if flags.url:
            settings = FrontendSettings(len(flags.url))
        elif frontend == "stock":
            settings = FrontendSettings(1)
        elif frontend == "stock-fastokens":
            settings = stock_settings(self.testbed.frontend_cores, flags.stock_settings)
        else:
            settings = self.testbed.graphtok_settings(flags.replicas, flags.affinity)
        return CapacityRun(
            frontend=frontend,
            context=scenario.context,
            stream_interval=scenario.workers.interval if scenario.workers else None,
            obeys_interval=bool(scenario.workers and scenario.workers.obeys),
            settings=settings,
            method=self.method(scenario),
            environment=self.testbed.environment,
        )

    def fixed_values(self, run: CapacityRun) -> dict[str, Any]:
        """Return the values of a run that the flags fix. A stored run resumes only if they match."""
        values = asdict(run.method) | asdict(run.method.traffic) | asdict(run.settings)
        del values["traffic"]
        if run.frontend == "stock-fastokens" and not self.flags.url:
            for tuned in {"processes", "cache_mib_per_core", "keep_heap"} - self.flags.stock_settings.keys():
                del values[tuned]
        return values
