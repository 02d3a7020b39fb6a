"""Start a frontend under test on local Dynamo, on the same cores and with the same workers as its rivals."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.frontend.options import FrontendOptions
from dynamo_graphtok.local import Cluster, Frontend, Model, Script, ScriptedWorker

from ..errors import SizingError
from ..loadgen.pool import KEEP_HEAP
from ..options import WorkerMode
from ..results import FrontendSettings
from ..workload.corpus import load_tokenizer

_SENTENCE = "The test fails because the parser drops the last line, so I will read that function first. "
_CALL = {"name": "read", "arguments": {"path": "src/parser.py", "reason": _SENTENCE * 4}}
TOOL_PARSER = "hermes"  # as in the examples; its markers can be written in any vocabulary
_FIRST_CACHE_TOKENS = 64_000_000  # of a worker whose cache is fitted


@dataclass(frozen=True)
class Cores:
    frontend: list[int]
    workers: list[int]
    generator: list[int]

    @classmethod
    def split(cls, cpus: list[int], frontend: int | None, generator: int | None) -> "Cores":
        """Give half to the frontend, an eighth to Locust and the rest to workers. The last two may share."""
        frontend = frontend or max(1, len(cpus) // 2)
        if frontend > max(1, len(cpus) - 1):
            raise InputError(f"--frontend-cores must leave one of the {len(cpus)} cores for the workers")
        rest = cpus[frontend:] or cpus
        generator = generator or max(1, len(cpus) // 8)
        if len(rest) <= generator:
            return cls(cpus[:frontend], rest, rest)
        return cls(cpus[:frontend], rest[:-generator], rest[-generator:])


@dataclass
class ServerUnderTest:
    """A frontend's URLs, and its processes by role. One that the user gave by its URLs has no cluster."""

    urls: list[str]
    roles: dict[str, list[int]] = field(default_factory=dict)
    cluster: Cluster | None = None
    workers: list[ScriptedWorker] = field(default_factory=list)

    def check(self) -> None:
        """Raise if a process has died."""
        for process in self.cluster.processes if self.cluster else []:
            if (status := process.popen.poll()) is not None:
                raise SizingError(f"{process.name} ended with status {status}\n{process.log_tail()}")

    def play(self, script: Script, kv_cache_tokens: int) -> None:
        """Have the workers answer with `script`. Their caches grow to hold `kv_cache_tokens` between them."""
        for worker in self.workers:
            own = kv_cache_tokens // len(self.workers)
            worker.play(replace(script, kv_cache_tokens=own if own > _FIRST_CACHE_TOKENS else None))


def reply_script(
    tokenizer: str, tokens: int, mode: WorkerMode, token_ms: float, *, calls_tool: bool
) -> Script:
    """Write a reply of up to `tokens` tokens, one every `token_ms`. A call is half of a median reply."""
    encode = load_tokenizer(tokenizer).encode
    sentence = encode(_SENTENCE).tolist()
    return Script(
        (sentence * (tokens // len(sentence) + 1))[:tokens],
        mode.interval,
        chunk_delay=mode.interval * token_ms / 1000,
        obeys_interval=mode.obeys,
        ending=encode(f"\n<tool_call>\n{json.dumps(_CALL)}\n</tool_call>").tolist() if calls_tool else (),
    )


@dataclass(frozen=True)
class LocalDeployment:
    """Everything around the frontend, which is the same for all that are compared."""

    model: Model
    cores: Cores
    workers: int
    kv_cache_tokens: int | str = 0  # each worker's, or `FITTED`; with 0 they publish no KV events
    shared_indexer: bool = False
    with_peer: bool = (
        False  # add a frontend that gets no requests, to measure what following the others costs
    )

    @contextlib.contextmanager
    def start(self, frontend: str, settings: FrontendSettings) -> Iterator[ServerUnderTest]:
        """Start the processes without waiting for them, so that the caller can do other work meanwhile."""
        # Stock with its defaults sends ids as a list. Every other frontend packs them.
        packed = {} if frontend == "stock" else {"DYN_TOKEN_IDS_AS_BYTES": "1"}
        with Cluster({"DYN_LOG": "warn", **packed}, broker_cpus=self.cores.workers) as cluster:
            router = ["--router-mode", "kv", *["--use-remote-indexer"] * self.shared_indexer]
            flags = [*router, "--enable-anthropic-api"]
            started = self._start_frontend(cluster, frontend, settings, flags)
            cache = _FIRST_CACHE_TOKENS if isinstance(self.kv_cache_tokens, str) else self.kv_cache_tokens
            # One core each keeps a worker's runtime to one thread, which costs the least.
            workers = [
                cluster.scripted_worker(self.model, kv_cache_tokens=cache, cpus=cpus, env=KEEP_HEAP)
                for cpus in _shares(self.cores.workers, self.workers)
            ]
            roles = {
                "frontend": [each.process.pid for each in started],
                "workers": [cluster.broker_pid, *(worker.process.pid for worker in workers)],
            }
            if self.with_peer:
                roles["peer"] = [self._start_peer(cluster, settings, router).process.pid]
            if self.shared_indexer:
                serving = ["--router-mode", "kv", "--serve-indexer"]
                roles["indexer"] = [
                    cluster.frontend(stock=True, flags=serving, cpus=self.cores.workers).process.pid
                ]
            urls = [f"{url}/v1/chat/completions" for each in started for url in each.urls]
            yield ServerUnderTest(urls, roles, cluster, workers)

    def _start_peer(self, cluster: Cluster, settings: FrontendSettings, router: list[str]) -> Frontend:
        """Start another pod, or one stock process. By default neither hears of other frontends' load."""
        if not settings.is_pod:
            return cluster.frontend(stock=True, flags=router, cpus=self.cores.workers)
        flags = [*router, *(settings.flags or ()), "--graphtok-device", "cpu", "--graphtok-verify-share", "0"]
        replicas = (
            min(settings.processes, FrontendOptions.max_replicas) if settings.one_port else settings.processes
        )
        return cluster.frontend(replicas=replicas, flags=flags, cpus=self.cores.workers)

    def _start_frontend(
        self, cluster: Cluster, frontend: str, settings: FrontendSettings, flags: list[str]
    ) -> list[Frontend]:
        cpus = self.cores.frontend
        if frontend == "stock":
            return [cluster.frontend(stock=True, flags=flags, cpus=cpus)]
        if frontend == "stock-fastokens":
            flags = [*flags, "--tokenizer", "fastokens", "--no-tokenizer-fallback"]
            cache_bytes = ((settings.cache_mib_per_core or 0) << 20) * len(cpus) // settings.processes
            env = (
                {"DYN_TOKENIZER_CACHE_BYTES": str(cache_bytes)}
                if cache_bytes
                else {"DYN_TOKENIZER_CACHE": "0"}
            )
            env |= KEEP_HEAP if settings.keep_heap else {}
            # Each has cores of its own, as in a pod, and so sizes its thread pools to them.
            shares = _shares(cpus, settings.processes)
            return [cluster.frontend(stock=True, flags=flags, env=env, cpus=share) for share in shares]
        device = "cuda" if frontend == "graphtok-gpu" else "cpu"
        flags = [*flags, "--graphtok-device", device, *(settings.flags or ())]
        replicas = None if settings.one_port else settings.processes
        return [cluster.frontend(replicas=replicas, flags=flags, cpus=cpus)]


def _shares(cpus: Sequence[int], count: int) -> list[Sequence[int]]:
    """Cut `cpus` into `count` equal runs, or give all of them to everyone if they do not divide."""
    if len(cpus) % count:
        return [cpus] * count
    size = len(cpus) // count
    return [cpus[index * size : (index + 1) * size] for index in range(count)]
