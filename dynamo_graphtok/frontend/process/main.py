"""The entry point: checks Dynamo, reads the flags, and runs the supervisor or one of its replicas."""

import importlib.metadata
import inspect
import logging
import sys
from types import ModuleType

from ..options import option_parser, split_arguments

logger = logging.getLogger(__name__)

TESTED_DYNAMO = "1.6.1"
_NEEDED = (
    "parse_args",
    "async_main",
    "make_engine",
    "graceful_shutdown",
    "EntrypointArgs",
    "_raise_fd_limit",
)


def _dynamo(allow_untested: bool) -> ModuleType:
    """Dynamo's frontend module, or an exit that names what is wrong with the installed one."""
    remedy = f"Install ai-dynamo=={TESTED_DYNAMO}."
    try:
        import dynamo.frontend.main as module
    except ImportError as error:
        sys.exit(f"The frontend needs NVIDIA Dynamo, which cannot be imported ({error}). {remedy}")
    try:
        version = importlib.metadata.version("ai-dynamo")
    except importlib.metadata.PackageNotFoundError:
        version = "of unknown version"
    if "chat_engine_factory" not in inspect.getsource(module) or not all(hasattr(module, n) for n in _NEEDED):
        sys.exit(f"Dynamo {version} lacks the chat_engine_factory hook that this frontend needs. {remedy}")
    if version.split(".")[:2] != TESTED_DYNAMO.split(".")[:2] and not allow_untested:
        sys.exit(
            f"Requests are made as Dynamo {TESTED_DYNAMO} makes them, and this is Dynamo {version}. "
            f"{remedy} To run all the same, pass --graphtok-allow-untested-dynamo."
        )
    if version != TESTED_DYNAMO:
        logger.warning("Requests are made as Dynamo %s makes them, and this is %s", TESTED_DYNAMO, version)
    return module


def main() -> None:
    arguments = sys.argv[1:]
    options, sys.argv[1:] = split_arguments(arguments)
    dynamo = _dynamo(options.allow_untested_dynamo)  # before the imports below, which need it

    import uvloop

    from .budget import plan_replicas
    from .children import CANNOT_START
    from .gpu import gpu_problem
    from .launch import Commands, Role
    from .limits import read_limits

    if {"-h", "--help"} & set(arguments):
        option_parser().print_help()
    try:
        config = dynamo.parse_args()[0]
    except ValueError as error:
        option_parser().error(str(error))
    if config.interactive or config.kserve_grpc_server or config.chat_processor != "dynamo":
        logger.warning("These flags leave no place for the preprocessor, so stock Dynamo is running")
        return dynamo.main()
    if config.http_port + (options.replicas or 1) > 1 << 16:
        option_parser().error("--graphtok-replicas takes ports beyond 65535")
    dynamo._raise_fd_limit()
    dynamo.dump_config(config.dump_config_to, config)
    commands = Commands(config, arguments, sys.argv[1:])
    if role := Role.inherited():
        from .replica import Replica

        sys.exit(uvloop.run(Replica(commands, options).run(role)))
    if (no_gpu := gpu_problem(options.device)) and options.device.startswith("cuda"):
        logger.error("Cannot use --graphtok-device %s: %s", options.device, no_gpu)
        sys.exit(CANNOT_START)
    plans = plan_replicas(options, read_limits(), has_gpu=not no_gpu)
    sizes = plans[0].options.history_bytes, plans[0].options.cache_bytes, plans[0].options.queue_bytes
    logger.info(
        "Replicas: %d, each adding %d MiB to the history and %d MiB to its ids, with %d MiB of queue. "
        "They share %d MiB for stored responses",
        len(plans),
        *((size or 0) >> 20 for size in (*sizes, plans[0].options.store_bytes)),
    )
    from .supervisor import Supervisor  # it has no need of a replica's modules, which take memory

    sys.exit(
        uvloop.run(Supervisor(commands, plans, shares_port=options.replicas is None, no_gpu=no_gpu).run())
    )
