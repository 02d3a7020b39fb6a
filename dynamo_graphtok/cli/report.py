"""`graphtok report`: turn capacity results into a sizing report."""

import argparse
from pathlib import Path

from dynamo_graphtok.inputs.values import count, non_negative, positive, whole
from dynamo_graphtok.sizing import options

SUMMARY = "turn capacity results into a sizing report"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, nargs="+", help="folders or files that `capacity` or `load` wrote")
    add("--out", type=Path, metavar="DIR", help="for report.html, .md and .json (default: the first folder)")
    add("--title", default="Frontend sizing")
    add("--rate-per-gpu", type=positive, default=options.RATE_PER_GPU, help="requests a second (9.25)")
    add("--gpus", type=count, metavar="N", help="your fleet, which the first screen answers for (1000)")
    add("--fleets", type=count, nargs="+", metavar="GPUS", help="other sizes to list (1 to 10,000)")
    add("--kv-tokens-per-gpu", type=whole, default=1_000_000, metavar="N", help="that routers index (1M)")
    add("--headroom", type=non_negative, default=0.17, help="capacity kept above the mean load (0.17)")
    add("--core-price", type=non_negative, metavar="PRICE", help="per core and hour")
    add("--memory-price", type=non_negative, metavar="PRICE", help="per GiB and hour")
    add("--gpu-price", type=non_negative, metavar="PRICE", help="per GPU and hour")
    add("--currency", default="$")
    add(
        "--gpu-billing",
        choices=("share", "slice", "whole"),
        default="share",
        help="frontends share the engines' GPUs, have slices such as MIG's, or have whole GPUs (share)",
    )


def run(args: argparse.Namespace) -> int:
    from dynamo_graphtok.sizing.report import main

    return main(args)
