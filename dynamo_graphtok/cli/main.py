"""Parse the `graphtok` command line, run a subcommand, and turn its errors into one line."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from dynamo_graphtok.errors import DeviceError, InputError, TokenizerFileError
from dynamo_graphtok.local import ClusterError
from dynamo_graphtok.sizing.errors import SizingError

# Each names a module of this package with `SUMMARY`, `add_arguments(parser)` and `run(args) -> status`.
# Those modules import anything heavy or optional inside `run`.
_COMMANDS = (
    "check",
    "encode",
    "verify",
    "bench",
    "compare",
    "load",
    "capacity",
    "cpu_cost",
    "report",
)
BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
_EXTRAS = {
    "psutil": "load",
    "locust": "load",
    "gevent": "load",
    "dynamo": "dynamo",
    "zmq": "dynamo",
    "pyarrow": "arrow",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="graphtok", description="An exact GPU tokenizer for LLM serving.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__package__}.{name}")
        description = f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}."
        command = commands.add_parser(name.replace("_", "-"), help=module.SUMMARY, description=description)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run `graphtok` with `argv`, or with the process's arguments, and return its exit status."""
    args = _parser().parse_args(argv)
    # SIGTERM unwinds like Ctrl-C, so that child processes are stopped and partial results are kept.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return args.run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return PIPE_CLOSED
    except KeyboardInterrupt:
        status, problem = INTERRUPTED, "stopped"
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        status, problem = BAD_INPUT, f"{error}: install dynamo-graphtok[{extra}]"
    except (ClusterError, DeviceError, InputError, SizingError, TokenizerFileError, OSError) as error:
        status, problem = BAD_INPUT, str(error)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"graphtok {args.command}: {problem}", file=sys.stderr)
    return status
