"""One replica: Dynamo's own entry point, run with our hook, and with our server on the public port.

Running that entry point, and not a copy of it, is what gives each of Dynamo's flags its meaning.
"""

import asyncio
import contextlib
import ctypes
import functools
import gc
import logging
import os
import ssl
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dynamo.frontend import main as dynamo_main

from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.model import TokenizerModel
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.verifier.shadow import StartChild

from ..compat.card import Card
from ..compat.switches import Switches
from ..handover.relay import Upstream, reserve_port
from ..models.peers import Peers, catch_up
from ..models.rerouting import PatientRouter, PatientStock
from ..options import FrontendOptions
from ..prompt.history import History
from ..server.http import Server
from .children import CANNOT_START, is_restarted
from .gpu import GpuAccess
from .launch import Commands, Role, hide_public_variables
from .member import join_pod
from .shared_port import Intake, listening_socket
from .verifier import shared_verifier

logger = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 0.5  # for Dynamo to announce the models that exist, before a readiness check can pass
# For a model that takes only completions, this Dynamo loads a tokenizer that it never uses.
_SMALLEST_TOKENIZER = ("--tokenizer", "fastokens", "--tokenizer-fallback")
_ENCODING_THREADS = 2  # each has a table of up to 32 MiB in fastokens; with one, a long text blocks others
# glibc's options: the variable by which a user sets each, its number for `mallopt`, and our value.
_HEAP_OPTIONS = (
    ("MALLOC_MMAP_THRESHOLD_", -3, 32 << 20),  # mapping each long prompt afresh costs more than copying it
    ("MALLOC_TRIM_THRESHOLD_", -1, 256 << 20),
    ("MALLOC_ARENA_MAX", -8, 1),  # each further arena would keep up to 64 MiB that no trim can give back
)


class Replica:
    def __init__(self, commands: Commands, options: FrontendOptions) -> None:
        self._commands, self._options = commands, options
        self._switches = Switches.read(commands.config)
        self._status = 0
        self._ending = asyncio.Event()
        self._intake: Intake | None = None

    async def run(self, role: Role) -> int:
        """Serve until a signal or a fatal error, and return the exit status."""
        _tune_memory()
        _tune_scheduling()
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_ENCODING_THREADS))
        gpu = GpuAccess(role.gpu, reports_memory=not role.index)
        verifier, loaded = shared_verifier(role.verifier), weakref.WeakSet[Tokenizer]()
        history = History(*role.history_sizes[0], role.history, len(role.private_ports))

        def load_tokenizer(card: Card) -> Tokenizer:
            loaded.add(tokenizer := _load_tokenizer(self._options, gpu, verifier, card))
            history.shrink(*role.history_sizes[: len([*loaded])][-1])
            return tokenizer

        async with contextlib.AsyncExitStack() as stack:

            def client(port: int, kind: type[Upstream] = Upstream) -> Upstream:
                stack.push_async_callback((upstream := kind(port)).aclose)
                return upstream

            self._dynamo = client(stack.enter_context(reserve_port()).getsockname()[1])
            self._peers = Peers(
                client(role.stock_port, PatientStock),
                [client(port) for index, port in enumerate(role.private_ports) if index != role.index],
                client(role.supervisor_port) if role.supervisor_port else None,
                counts_stock=not role.index and not role.supervisor_port,
            )
            server = Server(
                self._options,
                self._switches,
                self._dynamo,
                self._peers,
                load_tokenizer,
                history,
                role.store,
                self._fail,
            )
            stack.push_async_callback(server.aclose)
            await self._serve(server, role)
        return self._status

    def _fail(self) -> None:
        self._status = CANNOT_START
        self._ending.set()

    async def _serve(self, server: Server, role: Role) -> None:
        runtimes: list[Any] = []
        make_engine = dynamo_main.make_engine

        def note_runtime(runtime: Any, arguments: Any) -> Any:
            runtimes.append(runtime)
            return make_engine(runtime, arguments)

        async def on_signal(_runtime: Any) -> None:
            self._ending.set()

        async def factory(instance: Any, card: Any, router: Any) -> Any:
            return await server.models.factory(instance, card, PatientRouter(router))

        with_hook = functools.partial(dynamo_main.EntrypointArgs, chat_engine_factory=factory)
        vars(dynamo_main).update(
            make_engine=note_runtime, graceful_shutdown=on_signal, EntrypointArgs=with_hook
        )
        sys.argv[1:] = [*self._commands.on_loopback(self._dynamo.port), *_SMALLEST_TOKENIZER]
        hide_public_variables()
        join_pod()
        running = asyncio.create_task(dynamo_main.async_main())
        running.add_done_callback(lambda _: self._ending.set())
        opening = asyncio.create_task(self._open(server, role))
        await self._ending.wait()
        opening.cancel()
        if self._intake:
            self._intake.withdraw()
        await server.drain.run(self._options.drain_seconds)
        if self._intake:
            self._intake.close()
        for runtime in runtimes:
            runtime.shutdown()
        await running

    async def _open(self, server: Server, role: Role) -> None:
        await self._dynamo.wait_until_listening()
        await asyncio.gather(self._peers.stock.wait_until_listening(), asyncio.sleep(_DISCOVERY_SECONDS))
        if is_restarted():
            await catch_up(self._dynamo, self._peers.routers)
        config, backlog = self._commands.config, self._switches.listen_backlog
        try:
            tls = _tls(config)
            await server.listen_to_peers(role.private_ports[role.index])
            if role.lane:
                self._intake = Intake(role.lane, functools.partial(server.adopt, tls), server.shed)
                self._intake.open()
                return
            await server.listen(listening_socket(config.http_host, config.http_port, backlog), tls)
        except OSError as error:
            logger.error("Cannot serve on %s port %d: %s", config.http_host, config.http_port, error)
            self._fail()
        else:
            logger.info("Serving on %s port %d", config.http_host, config.http_port)


def _load_tokenizer(given: FrontendOptions, gpu: GpuAccess, verifier: StartChild, card: Card) -> Tokenizer:
    options = Options(
        given.device,
        given.gpu_min_bytes,
        cache_bytes=0,  # the history keeps the ids
        verify_share=given.verify_share,
    )
    return gpu.tokenizer(TokenizerModel.load(card.tokenizer_folder), options, verifier)


def _tls(config: Any) -> ssl.SSLContext | None:
    if not config.tls_cert_path:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(config.tls_cert_path, config.tls_key_path)
    if config.tls_client_ca_cert_path:
        context.load_verify_locations(config.tls_client_ca_cert_path)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _tune_memory() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for variable, option, value in _HEAP_OPTIONS:
            if variable not in os.environ:
                mallopt(option, value)
    gc.freeze()  # the modules need no collecting
    gc.set_threshold(10_000, 10, 100)


def _tune_scheduling() -> None:
    """A woken thread should not preempt the one that holds the GIL, only to wait for it."""
    with contextlib.suppress(OSError):  # some sandboxes forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
