"""Start Dynamo's workers and frontends on loopback, with file discovery in place of etcd and NATS."""

import contextlib
import dataclasses
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .models import Model, Script
from .processes import HOST, ClusterError, Process, free_ports

NAMESPACE = "local"  # the namespace "dynamo" would discover every other one
_LOAD_FAILURE = re.compile(r'Model materialization failed.*?group=\["(.*?)",.*attempt=3 .*error=(.*)')
_CHECKS_OF_A_SHARED_PORT = 100
_HOST_VARIABLES = (
    "DYN_HTTP_HOST",
    "DYN_TCP_RPC_HOST",
    "DYN_TCP_RESPONSE_STREAM_HOST",
    "DYN_EVENT_PLANE_HOST",
    "DYN_SYSTEM_HOST",
)


@dataclasses.dataclass(frozen=True)
class Frontend:
    process: Process
    ports: list[int]  # one for each replica, unless they share a port
    checks: int = 1  # new connections to a shared port reach its replicas at random

    @property
    def urls(self) -> list[str]:
        return [f"http://{HOST}:{port}" for port in self.ports]

    @property
    def url(self) -> str:
        return self.urls[0]

    def children(self, module: str = "dynamo_graphtok.frontend") -> list[Any]:
        """List the supervisor's children that run `module`, which by default are the replicas."""
        import psutil  # an extra, which the commands that import this module may not need

        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                while not (arguments := child.cmdline()):  # empty during an exec
                    time.sleep(0.001)
                if module in arguments:
                    found.append(child)
        return found

    def serves(self, names: Collection[str]) -> bool:
        """Whether every replica lists all of these models."""
        try:
            return all(_listed_models(port).issuperset(names) for port in self.ports * self.checks)
        except (OSError, http.client.HTTPException):
            return False

    def check_loading(self, names: Collection[str]) -> None:
        """Raise if the log shows that one of these models failed to load. Dynamo would retry it for ever."""
        for name, cause in _LOAD_FAILURE.findall(self.process.log()):
            if name in names:
                raise ClusterError(f"{self.process.name} cannot load the model {name}: {cause}")


@dataclasses.dataclass(frozen=True)
class ScriptedWorker:
    process: Process
    folder: Path

    def play(self, script: Script, *, seed: int | None = None) -> None:
        """Answer later requests with `script`: those that carry this `seed`, or else all the others."""
        _write_script(self.folder, script, seed)

    def requests(self) -> list[dict[str, Any]]:
        """List the recorded requests, oldest first, with `token_ids` as a list, its `id`, and `packed`."""
        return self._records("requests")

    def cancellations(self) -> list[dict[str, Any]]:
        """List the `id`, `seed` and `tokens_sent` of each reply that was stopped before its end."""
        return self._records("cancellations")

    def forget(self) -> None:
        """Discard the recorded requests and cancellations."""
        for path in self.folder.glob("*.jsonl"):
            path.unlink()

    def _records(self, kind: str) -> list[dict[str, Any]]:
        path = self.folder / f"{kind}.jsonl"
        lines = path.read_bytes().split(b"\n") if path.exists() else []
        return [json.loads(line) for line in lines[:-1]]  # the last is empty, or still being written


class Cluster:
    """A Dynamo deployment on loopback. In a `with` block, start its processes and call `wait_ready`.

    Leaving the block kills every process and deletes `folder`, and so does the death of this process.
    `env` goes to every child. Dynamo's variables are not inherited: they could name a real deployment.

    Example:
        >>> with Cluster() as cluster:
        ...     cluster.scripted_worker(Model("demo", "Qwen/Qwen3-8B"))
        ...     frontend = cluster.frontend()
        ...     cluster.wait_ready()
    """

    def __init__(self, env: Mapping[str, str] | None = None, broker_cpus: Collection[int] = ()) -> None:
        self._extra_env, self._broker_cpus = dict(env or {}), broker_cpus
        self.processes: list[Process] = []
        self._frontends: list[Frontend] = []
        self._workers: list[tuple[Process, list[str]]] = []
        self._model_folders: dict[str, Path] = {}

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="graphtok-"))
        # Abstract sockets, because a path under a deep TMPDIR would pass the limit of 107 bytes.
        xsub, xpub = (f"ipc://@{self.folder.name}-{end}" for end in ("xsub", "xpub"))
        self.env = {
            **{name: value for name, value in os.environ.items() if not _is_dynamo_variable(name)},
            **dict.fromkeys(_HOST_VARIABLES, HOST),
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(self.folder / "discovery"),
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "zmq",
            "DYN_NAMESPACE": NAMESPACE,
            "DYN_SELF_HOST_METADATA": "0",
            "DYN_ZMQ_BROKER_URL": f"xsub={xsub} , xpub={xpub}",
            "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
            "PYTHONUNBUFFERED": "1",
            **self._extra_env,
        }
        reaper = Path(__file__).with_name("reaper.py")  # run by path, which skips the package's imports
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper, self.folder, xsub, xpub], stdin=subprocess.PIPE, process_group=0
        )
        self.broker_pid = self._reaper.pid
        if self._broker_cpus:
            os.sched_setaffinity(self.broker_pid, self._broker_cpus)
        return self

    def __exit__(self, *_: object) -> None:
        self._reaper.communicate()
        for process in self.processes:
            process.popen.kill()
            process.popen.wait()

    def model_folder(self, model: Model) -> Path:
        if model.name not in self._model_folders:
            folder = self.folder / "models" / str(len(self._model_folders))
            model.write_folder(folder)
            self._model_folders[model.name] = folder
        return self._model_folders[model.name]

    def start(
        self,
        name: str,
        arguments: Sequence[str],
        *,
        serves: Collection[str] = (),
        env: Mapping[str, str] | None = None,
        cpus: Collection[int] | None = None,
    ) -> Process:
        """Run Python with `arguments` in the cluster. `wait_ready` waits for the models that it `serves`."""
        log_path = self.folder / f"{name}-{len(self.processes)}.log"
        env = {**self.env, **(env or {})}
        process = Process(arguments, log_path=log_path, env=env, group=self._reaper.pid, cpus=cpus)
        self.processes.append(process)
        if serves:
            self._workers.append((process, list(serves)))
        return process

    def mocker(
        self, model: Model, *, mode: str = "agg", flags: Sequence[str] = (), **options: Any
    ) -> Process:
        """Start Dynamo's simulated engine, with KV events. `mode` is "agg", "prefill" or "decode"."""
        folder = self.model_folder(model)
        component = f"{'prefill' if mode == 'prefill' else 'backend'}{folder.name}"
        arguments = ["-m", "dynamo.mocker", "--model-path", str(folder), "--model-name", model.name]
        arguments += ["--endpoint", f"dyn://{NAMESPACE}.{component}.generate", "--disaggregation-mode", mode]
        # Given a size, the mocker does not import transformers to work one out.
        arguments += ["--discovery-backend", "file", "--kv-bytes-per-token", "1024", *flags]
        return self.start(f"mocker-{mode}", arguments, serves=[model.name], **options)

    def scripted_worker(
        self,
        *models: Model,
        script: Script | None = None,
        record: bool = False,
        kv_cache_tokens: int = 0,
        **options: Any,
    ) -> ScriptedWorker:
        """Start one worker that serves all of `models`, and plays `script` until told otherwise.

        With `kv_cache_tokens`, it publishes the KV events of a prefix cache of that size.
        """
        folder = Path(tempfile.mkdtemp(prefix="worker-", dir=self.folder))
        cards = [
            {
                "name": model.name,
                "folder": str(self.model_folder(model)),
                "endpoint": f"{NAMESPACE}.backend{self.model_folder(model).name}.generate",
                "context_length": model.context_length,
                "tool_call_parser": model.tool_call_parser,
                "reasoning_parser": model.reasoning_parser,
                "runtime_data": dict(model.runtime_data),
                "structural_tag": model.structural_tag,
            }
            for model in models
        ]
        settings = {"cards": cards, "record": record, "kv_cache_tokens": kv_cache_tokens}
        (folder / "worker.json").write_text(json.dumps(settings))
        _write_script(folder, script or Script(), None)
        arguments = ["-m", "dynamo_graphtok.local.scripted_worker", str(folder)]
        process = self.start("worker", arguments, serves=[model.name for model in models], **options)
        return ScriptedWorker(process, folder)

    def frontend(
        self, *, stock: bool = False, replicas: int | None = 1, flags: Sequence[str] = (), **options: Any
    ) -> Frontend:
        """Start this project's frontend, or Dynamo's own with `stock`.

        Ours runs `replicas` on consecutive ports. With None it chooses their number, behind one port.
        """
        ports = free_ports(replicas or 1)
        arguments = ["-m", "dynamo.frontend" if stock else "dynamo_graphtok.frontend"]
        arguments += ["--http-port", str(ports[0]), *flags]
        if replicas and not stock:
            arguments[2:2] = ["--graphtok-replicas", str(replicas)]
        process = self.start("stock" if stock else "frontend", arguments, **options)
        frontend = Frontend(process, ports, 1 if replicas else _CHECKS_OF_A_SHARED_PORT)
        self._frontends.append(frontend)
        return frontend

    def wait_ready(self, timeout: float = 300) -> None:
        """Wait until every worker has registered, and every frontend lists every model."""
        served = [name for process, names in self._workers if not process.stopped for name in names]
        frontends = [frontend for frontend in self._frontends if not frontend.process.stopped]

        def is_ready() -> bool:
            for frontend in frontends:
                if not frontend.serves(served):
                    frontend.check_loading(served)
                    return False
            return self._card_count() >= len(served)

        self.wait_until(is_ready, timeout)

    def wait_until(self, condition: Callable[[], object], timeout: float = 60) -> None:
        """Poll `condition`. Fails at once if a process ends that was not asked to."""
        deadline = time.monotonic() + timeout
        while not condition():
            for process in self.processes:
                if not process.stopped and (status := process.popen.poll()) is not None:
                    raise ClusterError(f"{process.name} ended with status {status}\n{process.log_tail()}")
            if time.monotonic() > deadline:
                raise ClusterError(f"still waiting after {timeout:g} s\n{self.log_tails()}")
            time.sleep(0.05)

    def log_tails(self) -> str:
        return "\n".join(process.log_tail() for process in self.processes)

    def _card_count(self) -> int:
        return sum(1 for _ in (self.folder / "discovery/v1/mdc").glob("[!.]*"))


def _is_dynamo_variable(name: str) -> bool:
    return name.startswith(("DYN_", "NATS_", "ETCD_"))


def _listed_models(port: int) -> set[str]:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", "/v1/models")
        response = connection.getresponse()
        return {model["id"] for model in json.load(response)["data"]} if response.status == 200 else set()


def _write_script(folder: Path, script: Script, seed: int | None) -> None:
    staged = folder / f"staged-{seed}"
    staged.write_text(json.dumps({**vars(script), "ids": [int(token) for token in script.ids]}))
    staged.replace(folder / ("script.json" if seed is None else f"script-{seed}.json"))
