"""Derive the command lines and environments of the supervisor's children from the user's."""

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from ..compat.switches import Switches
from ..handover.relay import LOOPBACK
from .budget import ReplicaPlan
from .children import Child, OptionalChild
from .routing import PodRouting

REPLICA_MODULE = "dynamo_graphtok.frontend"
_ROLE = "_GRAPHTOK_ROLE"
# Flags that belong to the public port or to the whole command, with their variables.
_PUBLIC = {
    "--tls-cert-path": "DYN_TLS_CERT_PATH",
    "--tls-key-path": "DYN_TLS_KEY_PATH",
    "--tls-client-ca-cert-path": "DYN_TLS_CLIENT_CA_CERT_PATH",
    "--dump-config-to": "DYN_DUMP_CONFIG_TO",
}
_FIXED_PORTS = ("DYN_TCP_RPC_PORT", "DYN_TCP_RESPONSE_STREAM_PORT", "DYN_ENABLE_RL")  # one process's only
_PLANNED = (
    "replicas",
    "verify_share",
    "queue_bytes",
    "history_bytes",
    "cache_bytes",
    "store_bytes",
)


@dataclass(frozen=True)
class Role:
    """A replica's place among the frontend's processes. All ports are on loopback."""

    stock_port: int
    index: int
    private_ports: Sequence[int]  # of every replica
    supervisor_port: int | None  # if they share the public port
    lane: tuple[int, int] | None  # the descriptors through which its connections then come
    verifier: int  # the descriptor of the channel to the replicas' verifier
    store: int  # the descriptor of the memory for stored responses
    gpu: int | str  # the descriptor of the channel to the GPU process, or why there is none
    history: Sequence[int]  # the descriptors of the memory for conversations
    history_sizes: Sequence[tuple[int, int]]  # as in its plan

    @classmethod
    def inherited(cls) -> Self | None:
        """Return the role that a supervisor gave this process, if one started it."""
        return cls(**json.loads(os.environ[_ROLE])) if _ROLE in os.environ else None


@dataclass(frozen=True)
class Commands:
    config: Any  # Dynamo's FrontendConfig
    arguments: list[str]  # as given
    dynamo_arguments: list[str]

    @property
    def routing(self) -> PodRouting:
        return PodRouting.read(self.config, self.dynamo_arguments)

    def on_loopback(self, port: int) -> list[str]:
        """Return Dynamo's arguments for a server on loopback."""
        parser = argparse.ArgumentParser(add_help=False)
        for flag in _PUBLIC:
            parser.add_argument(flag)
        kept = parser.parse_known_args(self.dynamo_arguments)[1]
        return [*kept, "--http-host", LOOPBACK, "--http-port", str(port)]

    def start_stock(self, port: int, cache_bytes: int, identity: dict[str, str]) -> Child:
        command = [f"{__package__}.member", *self.on_loopback(port)]
        # Its own tokenizer is slow, and only this cache of prefixes keeps a conversation's next turn cheap.
        env = {"DYN_TOKENIZER_CACHE_BYTES": str(cache_bytes)}
        # Its own streams get comments while they are silent. By default it sends none.
        env["DYN_HTTP_SSE_KEEP_ALIVE_INTERVAL_MS"] = str(round(Switches.keep_alive_seconds * 1000))
        # Otherwise glibc gives each request's large buffers back to the kernel, and faults them in again.
        env |= {"MALLOC_MMAP_THRESHOLD_": str(8 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
        # It takes our ids in `nvext`, so the replicas keep that from clients if the operator wants it off.
        env |= _without(*_PUBLIC.values(), *_FIXED_PORTS, "DYN_DISABLE_FRONTEND_NVEXT")
        return Child("The stock frontend", command, env | identity)

    def start_indexer(self, identity: dict[str, str]) -> Child:
        command = [f"{__package__}.indexer", *self.on_loopback(self.config.http_port)]  # it serves no HTTP
        fixed = set(_FIXED_PORTS) - ({"DYN_TCP_RPC_PORT"} if self.config.serve_indexer else set())
        env = {"DYN_RUNTIME_NUM_WORKER_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
        env["DYN_LOG"] = "warn"  # or it would log two lines for each query
        return Child("The KV indexer", command, env | _without(*_PUBLIC.values(), *fixed) | identity)

    def start_replica(self, plan: ReplicaPlan, role: Role, identity: dict[str, str]) -> Child:
        port = self.config.http_port + (0 if role.lane else role.index)
        command = [REPLICA_MODULE, *self.arguments]
        command += [f"--graphtok-{name.replace('_', '-')}={getattr(plan.options, name)}" for name in _PLANNED]
        command += ["--http-port", str(port)]
        # The caches grow into fresh memory, and huge pages spare them most of the faults.
        env = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **_thread_variables(plan)}
        env |= _without(*(_FIXED_PORTS if role.index else ())) | {_ROLE: json.dumps(asdict(role))}
        name = f"Replica {role.index} on port {port}"
        descriptors = [*(role.lane or ()), role.verifier, role.store, *role.history]
        descriptors += [role.gpu] if isinstance(role.gpu, int) else []
        return Child(name, command, env | identity, plan.cores, descriptors)


def start_verifier(channel: int) -> Child:
    # One heap: each replica's samples come on a thread of their own, which would keep what it has freed.
    env = os.environ | {
        "TOKENIZERS_PARALLELISM": "false",
        "MALLOC_ARENA_MAX": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    return OptionalChild(
        "The verifier", [f"{__package__}.verifier", str(channel)], env, descriptors=[channel]
    )


def _thread_variables(plan: ReplicaPlan) -> dict[str, str]:
    """Size a replica's pools. Each library would start a thread for every core of the host."""
    return {
        "DYN_RUNTIME_NUM_WORKER_THREADS": str(min(plan.threads, 2)),  # more would only queue for the GIL
        "DYN_RUNTIME_MAX_BLOCKING_THREADS": str(max(plan.threads, 2)),
        "FASTOKENS_BPE_THREADS": "1",  # each has a table of up to 32 MiB
        "RAYON_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",  # the reference is given one text at a time
        "OPENBLAS_NUM_THREADS": "1",
    }


def hide_public_variables() -> None:
    for variable in _PUBLIC.values():
        os.environ.pop(variable, None)


def _without(*variables: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in variables}
