"""`graphtok load`: run one trial against running servers, and store its result."""

import argparse
import math
import sys

from msgspec.structs import asdict, replace

from .. import host, results
from ..results import INVALID, PASS, LoadResult
from ..wording import trial_line
from ..workload import arrivals, streams
from . import samples
from .pool import LocustPool, raise_file_limit
from .target import Target
from .trials import TrialRunner

_STATUSES, _MISSED = {PASS: 0, INVALID: 3}, 1
# One Locust process keeps its schedule with room to spare up to these.
_REQUESTS_PER_PROCESS, _TOKENS_PER_PROCESS = 400, 60e6


def main(args: argparse.Namespace) -> int:
    rate = args.rate or args.gpus * args.rate_per_gpu
    traffic = streams.from_flags(args, args.context_tokens, args.api)
    live = streams.live_conversations(traffic, rate)
    pattern = arrivals.pattern(args.arrivals, args.trace_start)
    arrivals.due_times(pattern, rate, args.duration, args.seed)  # refuse a bad schedule before any work
    args.out.mkdir(parents=True, exist_ok=True)
    tokens = streams.typical_tokens(args.context_tokens)
    needed = math.ceil(rate / _REQUESTS_PER_PROCESS + rate * tokens / _TOKENS_PER_PROCESS)
    processes = args.processes or min(needed, len(host.usable_cpus()))

    raise_file_limit()
    with LocustPool(processes) as generator:
        generator.open(traffic, Target(args.url, args.header, args.timeout))
        runner = TrialRunner(generator, args.p99, args.timeout)
        runner.set_live(live)
        warm_up = None
        if args.warm_up and not traffic.as_recorded and traffic.cold_share < 1:
            warm_up = runner.warm_up(args.warm_up, max(16, 2 * len(args.url), round(rate / 4)))
            print(f"opened {warm_up.requests - warm_up.errors} of {live} conversations", file=sys.stderr)
        try:
            trial, measured = runner.trial(pattern, rate, args.duration, args.seed)
        except KeyboardInterrupt:
            samples.write(args.out / "samples-interrupted.csv", runner.latest)
            raise

    trial.samples = "samples.csv"
    samples.write(args.out / trial.samples, measured)
    result = LoadResult(
        **asdict(trial),
        passed=trial.verdict == PASS,
        target_p99_s=args.p99,
        name=args.name,
        urls=args.url,
        arrivals=arrivals.describe(pattern, args.duration),
        traffic=results.without_folders(replace(traffic, conversations=live)),
        warm_up=warm_up,
        locust_processes=processes,
        environment=host.environment(None),
    )
    results.write(args.out / results.LOAD_FILE, result)
    print(trial_line(trial))
    return _STATUSES.get(trial.verdict, _MISSED)
