"""Flags that several subcommands have."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dynamo_graphtok.inputs.values import count, device, non_negative, positive, url
from dynamo_graphtok.sizing import options


def add_model(parser: argparse.ArgumentParser, several: bool) -> None:
    """Add `--model` and `--device`, which choose a tokenizer."""
    text = "a model on the Hugging Face hub, a folder, or a tokenizer.json"
    action, repeat = ("append", "; repeat it for several") if several else ("store", "")
    parser.add_argument("--model", required=True, action=action, help=text + repeat)
    parser.add_argument("--device", type=device, default="auto", help="auto (default), cpu, cuda or cuda:N")


def add_measurement(parser: argparse.ArgumentParser, url_required: bool) -> None:
    """Add the flags of a load test: the server, the target, the length of a trial and the traffic."""
    add = parser.add_argument
    add("--url", type=url, action="append", required=url_required, help="repeat for replicas")
    add("--out", type=Path, required=True, metavar="DIR", help="where the results go")
    add("--p99", type=positive, default=2.0, metavar="SECONDS", help="target time to first token (2)")
    add("--duration", type=positive, default=60.0, metavar="S", help="length of a trial (60)")
    add("--name", help="what reports call the server at --url")
    options.add_arrivals(add_generator(parser))


def add_generator(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    """Add the flags of the load generator and its traffic, and return their group's `add_argument`."""
    add = parser.add_argument_group("traffic").add_argument
    options.add_traffic(add)
    add("--warm-up", type=non_negative, default=180, metavar="S", help="limit on opening conversations (180)")
    add("--processes", type=count, metavar="N", help="Locust processes (default: from the load or the cores)")
    return add


def add_local_dynamo(parser: argparse.ArgumentParser, title: str, frontends: str) -> Callable[..., Any]:
    """Add the flags of a comparison on local Dynamo, and return their group's `add_argument`."""
    add = parser.add_argument_group(title).add_argument
    add("--frontends", choices=options.FRONTENDS, nargs="+", help=f"what to compare (default: {frontends})")
    add("--chat-template", type=Path, metavar="FILE", help="in place of the tokenizer's own")
    add("--start-timeout", type=positive, default=300.0, metavar="S", help="for a frontend to start (300)")
    add("--token-ms", type=non_negative, default=5.0, help="the workers' time per output token (5)")
    add(
        "--frontend-cores",
        type=count,
        metavar="N",
        help="the cores that the frontend has (half of a local host's)",
    )
    add("--generator-cores", type=count, metavar="N", help="default: an eighth; workers get the rest")
    add("--workers", type=count, metavar="N", help="worker processes (default: one for each of their cores)")
    add("--replicas", type=count, metavar="N", help="GraphTok processes, each on a port of its own")
    add(
        "--kv-events",
        type=count,
        nargs="?",
        const=options.FITTED,
        metavar="TOKENS",
        help="workers publish the events of a KV cache of this size each, or of one that fits the traffic",
    )
    add("--no-kv-events", dest="kv_events", action="store_const", const=0, help="workers publish none")
    add(
        "--tool-calls", action=argparse.BooleanOptionalAction, help="replies end in a call, for a tool parser"
    )
    add(
        "--shared-indexer", action="store_true", help="routers ask one KV indexer, and keep none of their own"
    )
    add(
        "--graphtok-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="passed to GraphTok's frontend: --graphtok-flag=--NAME=VALUE",
    )
    return add
