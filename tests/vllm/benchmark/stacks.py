"""Start the frontends that are compared, before one vLLM engine."""

import time
from typing import NamedTuple

import psutil

from dynamo_graphtok.local.cluster import ScriptedWorker
from dynamo_graphtok.local.processes import HOST, free_ports

from ..servers import ENGINE_FLAGS, OFFLINE, START_SECONDS, TOOL_FLAGS, dynamo_worker, is_healthy, start
from . import shared_engine


class Contender(NamedTuple):
    port: int
    process: psutil.Process

    def cpu_seconds(self):
        """Read the CPU clocks of the process and its children. /proc counts only in steps of 10 ms."""
        pids = [self.process.pid, *(child.pid for child in self.process.children(recursive=True))]
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # Linux's id for that clock


class Stack(NamedTuple):
    contenders: dict[str, Contender]  # this project's is the first
    load_port: int  # another frontend, for background work
    scripted: ScriptedWorker | None  # None on a GPU


def vllm_stack(cluster, model, is_scripted, flags):
    """The plug-in beside vLLM's own three frontends."""
    *ports, unused = free_ports(len(shared_engine.SERVERS) + 1)
    arguments = ["-P", shared_engine.__file__, str(ports[0]), str(cluster.model_folder(model))]
    arguments += ["--served-model-name", model.name, "--host", HOST, "--port", str(unused), *TOOL_FLAGS]
    arguments += ["--enable-prompt-tokens-details", *flags]
    process, scripted = _start_engine(cluster, arguments, is_scripted, {"VLLM_USE_RUST_FRONTEND": "0"})
    cluster.wait_until(lambda: all(map(is_healthy, ports)), START_SECONDS)
    children = psutil.Process(process.pid).children()
    listeners = {each.laddr.port: child for child in children for each in child.net_connections("tcp")}
    servers = {
        name: Contender(port, listeners[port])
        for name, port in zip(shared_engine.SERVERS, ports, strict=True)
    }
    load_port = servers.pop(shared_engine.LOAD).port
    return Stack({shared_engine.PLUGIN: servers[shared_engine.PLUGIN], **servers}, load_port, scripted)


def dynamo_stack(cluster, model, is_scripted, flags):
    """This project's frontend beside stock Dynamo's, with KV routing and events."""
    arguments = [*dynamo_worker(cluster, model), *flags]
    _, scripted = _start_engine(cluster, arguments, is_scripted, {}, serves=[model.name])
    cluster.wait_ready(START_SECONDS)  # so that the engine sizes its memory before a frontend opens the GPU
    router, packed = ["--router-mode", "kv"], {"DYN_TOKEN_IDS_AS_BYTES": "1"}
    fastokens = [*router, "--tokenizer", "fastokens", "--no-tokenizer-fallback"]
    frontends = {
        "This frontend": cluster.frontend(flags=router, env=packed),
        "Stock with fastokens": cluster.frontend(stock=True, flags=fastokens, env=packed),
        "Stock": cluster.frontend(stock=True, flags=router),
    }
    load = cluster.frontend(stock=True, flags=router)
    cluster.wait_ready(START_SECONDS)
    contenders = {
        name: Contender(each.ports[0], psutil.Process(each.process.pid)) for name, each in frontends.items()
    }
    return Stack(contenders, load.ports[0], scripted)


def _start_engine(cluster, arguments, is_scripted, env, **options):
    if is_scripted:
        worker = start(cluster, "vllm", [*arguments, *ENGINE_FLAGS], records=False, env=env, **options)
        return worker.process, worker
    arguments = [*arguments, "--load-format", "dummy"]
    return cluster.start("vllm", arguments, env=OFFLINE | env, **options), None
