"""`graphtok capacity`: find the highest rate that holds a P99 target."""

import argparse

from dynamo_graphtok.inputs.values import count, json_object, positive, whole
from dynamo_graphtok.sizing import options

from .shared_flags import add_local_dynamo, add_measurement

SUMMARY = "find the highest rate that holds a P99 target"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_measurement(parser, url_required=False)
    add = parser.add_argument_group("search").add_argument
    add(
        "--context-tokens",
        type=options.context,
        nargs="+",
        default=[121_000],
        metavar="N",
        help="one search for each length, or tracelab (121k)",
    )
    add("--api", type=options.api, nargs="+", default=["chat"], help=f"each of {options.API_HELP} (chat)")
    add("--precision", type=positive, default=0.05, help="gap left between a pass and a failure (0.05)")
    add("--start-rate", type=positive, metavar="R", help="the first trial's rate (default: from the probe)")
    add("--max-rate", type=positive, metavar="R", help="the highest trial; skips the saturation probes")
    add("--min-requests", type=count, default=400, metavar="N", help="slow trials last for this many (400)")
    add("--server-pid", type=count, action="append", metavar="PID", help="measure the CPU behind --url")
    add("--max-trials", type=whole, default=10, metavar="N", help="per search; 0 only probes (10)")
    add("--probe", type=positive, default=10.0, metavar="S", help="length of a saturation probe (10)")
    add("--probes", type=count, default=3, metavar="N", help="their number, which gives the noise (3)")
    add("--time-limit", type=positive, metavar="S", help="start no step that would end later than this")

    add = add_local_dynamo(
        parser,
        "local Dynamo, started when there is no --url, by default with --kv-events and --tool-calls",
        "all that can run here",
    )
    parser.set_defaults(affinity=None)
    add(
        "--stream-interval",
        type=options.worker_mode,
        nargs="+",
        default=[options.VLLM_WORKERS],
        metavar="N",
        help="workers fixed at N tokens a chunk, or vllm: one token unless a request asks for more (vllm)",
    )
    add(
        "--no-peer",
        dest="peer",
        action="store_false",
        help="start no idle frontend, which sizes large fleets",
    )
    add(
        "--stock-settings",
        type=json_object,
        default={},
        metavar="JSON",
        help='what not to tune: {"processes": 2, "cache_mib_per_core": 0, "keep_heap": true}',
    )


def run(args: argparse.Namespace) -> int:
    from dynamo_graphtok.sizing.capacity.command import main

    return main(args)
