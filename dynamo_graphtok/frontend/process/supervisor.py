"""Run the replicas, the processes that serve them all, and the port that the replicas share."""

import asyncio
import contextlib
import json
import logging
import signal
import socket
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web

from ..compat.switches import Switches
from ..discovery.hub import DiscoveryHub, EntryView, Readiness
from ..discovery.link import DiscoveryLink, open_backend
from ..handover.relay import LOOPBACK, Upstream, reserve_port
from ..models.peers import THRESHOLDS_SET, catch_up
from ..models.rerouting import INDEX_IS_STUCK
from ..prompt.history_memory import history_memory
from ..stored.ring import ring_memory
from .budget import ReplicaPlan
from .children import CANNOT_START, Child, supervised
from .gpu import GpuChild
from .index_keeper import IndexKeeper
from .launch import Commands, Role, start_verifier
from .member import ROUTER_SETTINGS
from .overview import Overview
from .routing import replica_view
from .shared_port import SharedPort, listening_socket

logger = logging.getLogger(__name__)


class Supervisor:
    """Runs a replica for each plan: all on the public port if `shares_port`, else on consecutive ones."""

    def __init__(
        self, commands: Commands, plans: Sequence[ReplicaPlan], *, shares_port: bool, no_gpu: str
    ) -> None:
        """`no_gpu` says why there is to be no GPU process, or is empty."""
        self._no_gpu = no_gpu
        self._commands, self._plans, self._shares_port = commands, plans, shares_port
        self._switches = Switches.read(commands.config)
        self._routing = commands.routing
        self._hub = DiscoveryHub()
        self._statuses: asyncio.Queue[int] = asyncio.Queue()

    async def run(self) -> int:
        """Supervise until a signal, or until a child cannot start. Returns the exit status."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._statuses.put_nowait, 0)
        async with contextlib.AsyncExitStack() as stack:
            if not await self._open_hub(stack):
                return await self._statuses.get()
            port = SharedPort(len(self._plans))
            await self._start(port, stack)
            if self._shares_port:
                stack.callback(asyncio.create_task(self._open(port)).cancel)
            status = await self._statuses.get()
            port.is_stopping = True
        return status

    async def _open_hub(self, stack: contextlib.AsyncExitStack) -> bool:
        """Wait until the hub has read the deployment's discovery. Returns False if the frontend is to end."""
        try:
            backend = open_backend(self._commands.config.discovery_backend)
        except OSError as error:
            logger.error("%s", error)
            self._fail()
            return False
        await self._hub.listen()
        link = DiscoveryLink(self._hub, backend, self._routing.comes_in, self._routing.goes_out)
        await stack.enter_async_context(link)

        def follow_workers() -> None:
            self._routing.follows_workers = True
            link.refresh()

        asyncio.get_running_loop().add_signal_handler(THRESHOLDS_SET, follow_workers)
        while not link.has_listed and self._statuses.empty():
            await asyncio.sleep(0.02)
        return self._statuses.empty()

    async def _start(self, port: SharedPort, stack: contextlib.AsyncExitStack) -> None:
        """Start the children. `stack` stops the replicas first, so that the rest serve them as they drain."""
        stock, *replicas = upstreams = [
            Upstream(stack.enter_context(reserve_port()).getsockname()[1])
            for _ in range(1 + len(self._plans))
        ]
        for each in upstreams:
            stack.push_async_callback(each.aclose)
        overview = Overview(
            dict(zip(port.lanes, replicas, strict=True)),
            stock,
            self._switches.metrics_prefix,
            shares_load=self._routing.shares_load,
        )
        own_port = None
        if self._shares_port:
            server = web.Server(overview.handle, access_log=None)
            listener = await asyncio.get_running_loop().create_server(server, LOOPBACK, 0)
            own_port = listener.sockets[0].getsockname()[1]

        start_stock = partial(self._commands.start_stock, stock.port, self._plans[0].stock_cache_bytes)
        helpers = [self._in_pod(start_stock, lambda entry: entry)]
        helpers[0].on_end.append(partial(overview.ended, stock))
        helpers[0].on_restart = partial(catch_up, stock, replicas)
        keeper = IndexKeeper(uses_events=self._commands.config.use_kv_events, has_models=self._hub.has_models)
        asyncio.get_running_loop().add_signal_handler(INDEX_IS_STUCK, keeper.restart_if_stuck)
        if self._routing.has_indexer:
            keeper.child = self._in_pod(
                self._commands.start_indexer, self._routing.indexer_view, keeper.rebuilt
            )
            helpers.append(keeper.child)
        near, far = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        verifier = near.fileno()
        if self._plans[0].options.verify_share:
            helpers.append(start_verifier(far.fileno()))
        gpu: int | str = self._no_gpu
        if not gpu:
            helpers.append(gpu_process := GpuChild(self._plans[0].options))
            gpu = gpu_process.channel.fileno()
        await stack.enter_async_context(supervised(helpers, self._fail))

        store = ring_memory(self._plans[0].options.store_bytes or 0)
        history = history_memory(*self._plans[0].history_sizes[0], len(self._plans))
        children, ports = [], [each.port for each in replicas]
        for index, (plan, lane) in enumerate(zip(self._plans, port.lanes, strict=True)):
            role = Role(
                stock.port,
                index,
                ports,
                own_port,
                lane.descriptors if own_port else None,
                verifier,
                store,
                gpu,
                history,
                plan.history_sizes,
            )
            child = self._in_pod(partial(self._commands.start_replica, plan, role), replica_view)
            child.on_end += [partial(port.ended, lane), partial(overview.ended, replicas[index])]
            children.append(child)
        await stack.enter_async_context(supervised(children, self._fail))

    def _in_pod(
        self, start: Callable[[dict[str, str]], Child], view: EntryView, ready: Readiness | None = None
    ) -> Child:
        """Start a Dynamo process that gets its discovery from the hub."""
        variables, withdraw = self._hub.admit(view, ready)
        child = start(variables | {ROUTER_SETTINGS: json.dumps(self._routing.router_settings())})
        child.on_end.append(withdraw)
        return child

    def _fail(self) -> None:
        self._statuses.put_nowait(CANNOT_START)

    async def _open(self, port: SharedPort) -> None:
        await port.all_ready.wait()  # or else the first would get every long-lived connection
        host, number = self._commands.config.http_host, self._commands.config.http_port
        try:
            port.serve(listening_socket(host, number, self._switches.listen_backlog))
        except OSError as error:
            logger.error("Cannot serve on %s port %d: %s", host, number, error)
            self._fail()
        else:
            logger.info("Serving on %s port %d with %d replicas", host, number, len(port.lanes))
