"""The `--graphtok-*` flags. Every other flag is Dynamo's, and reaches Dynamo's own parser untouched."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from dynamo_graphtok.inputs import values

from .compat.switches import is_true


def _flag(default: Any, parse: Callable[[str], Any], text: str, **more: Any) -> Any:
    return field(default=default, metadata={"type": parse, "help": text, "more": more})


SANITIZED = {"untrusted": None, "all": True, "off": False}  # as a request's `sanitize_control_tokens`


def _sanitized(text: str) -> str:
    if text not in SANITIZED:
        raise argparse.ArgumentTypeError(f"give one of {', '.join(SANITIZED)}")
    return text


def _store_url(text: str) -> str:
    if text and not re.match(
        r"(valkeys?|rediss?|unix)://.", text
    ):  # it may hold a password, so is not quoted
        raise argparse.ArgumentTypeError("give a URL such as valkey://HOST:6379 or redis://HOST:6379")
    return text


@dataclass(frozen=True)
class FrontendOptions:
    """The flags' values. One that is None is chosen to suit the machine."""

    device: str = _flag(
        "auto", values.device, "auto, cpu, cuda or cuda:N; auto takes only a GPU that nothing else uses"
    )
    replicas: int | None = _flag(
        None, values.count_between(1, 256), "processes, on consecutive ports from --http-port"
    )
    max_replicas: int = _flag(
        8, values.count_between(1, 256), "most processes behind --http-port, without --graphtok-replicas"
    )
    cache_bytes: int | None = _flag(
        None, values.size, "what each replica adds to their cache of ids, for the CPU engine; 0 turns it off"
    )
    history_bytes: int | None = _flag(
        None, values.size, "what each replica adds to their cache of conversations; 0 turns it off"
    )
    gpu_memory_bytes: int = _flag(512 << 20, values.size, "GPU memory cap for each tokenizer")
    gpu_min_bytes: int | None = _flag(None, values.size, "shorter texts are encoded on the CPU")
    max_queue: int = _flag(
        1_000_000, values.count_between(1, 1_000_000), "requests that may wait for their ids; more get a 529"
    )
    queue_bytes: int | None = _flag(None, values.size, "memory for requests that wait for their ids")
    store_bytes: int | None = _flag(
        None, values.size, "memory for stored responses, which the replicas share; 0 stores none"
    )
    store_seconds: int = _flag(
        86_400, values.count_between(1, 10**9), "how long a stored response is kept after its last use"
    )
    store_url: str = _flag(
        "", _store_url, "a Valkey or Redis server for stored responses, in place of memory"
    )
    verify_share: float = _flag(
        0.05, values.share, "share of one core for the shadow verifier; 0 turns it off"
    )
    drain_seconds: float = _flag(
        60, values.number_between(0, 86_400), "longest wait after SIGTERM for the replies under way"
    )
    stall_seconds: float = _flag(
        30,
        values.number_between(1, 86_400),
        "longest wait for a client that stops in the middle of a request",
    )
    merge_ms: float = _flag(
        100,
        values.number_between(0, 10_000),
        "longest wait for tokens after the first, so that they share a chunk",
    )
    sanitize_control_tokens: str = _flag(
        "untrusted",
        _sanitized,
        "where control tokens are text: untrusted (users' messages and tools' results), all or off",
    )
    allow_untested_dynamo: bool = _flag(
        False, is_true, "start on a minor release of Dynamo that has not been tested", nargs="?", const=True
    )


def option_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m dynamo_graphtok.frontend",
        description="Takes every flag and variable of `python -m dynamo.frontend`, and these.",
        add_help=False,
        allow_abbrev=False,
    )
    for option in fields(FrontendOptions):
        variable = f"GRAPHTOK_{option.name.upper()}"
        default = "chosen to suit the machine" if option.default is None else "%(default)s"
        default = "none" if option.default == "" else default
        parser.add_argument(
            "--graphtok-" + option.name.replace("_", "-"),
            dest=option.name,
            type=option.metadata["type"],
            default=os.environ.get(variable, option.default),
            help=f"{option.metadata['help']} (default: {default}; env var: {variable})",
            **option.metadata["more"],
        )
    return parser


def split_arguments(arguments: Sequence[str]) -> tuple[FrontendOptions, list[str]]:
    """Our options, and the arguments that are left for Dynamo."""
    ours, rest = option_parser().parse_known_args(arguments)
    return FrontendOptions(**vars(ours)), rest
