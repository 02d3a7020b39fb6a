"""A whole frontend on the emulated GPU, with two workers, and a way to kill each kind of process."""

import json
import signal
from pathlib import Path

import psutil

from dynamo_graphtok.local import Frontend, Model, Script, free_ports
from tests.frontend.soak.conversations import FAMILY, REPLIES, TEMPLATE
from tests.frontend.soak.traffic import HUGE
from tests.support.families import folder
from tests.support.pair import metric

MODULES = {
    "verifier": "dynamo_graphtok.frontend.process.verifier",
    "GPU process": "tests.support.emulated_gpu",
    "KV indexer": "dynamo_graphtok.frontend.process.indexer",
    "stock frontend": "dynamo_graphtok.frontend.process.member",
    "replica": "dynamo_graphtok.frontend",
}
KINDS = ["worker", *MODULES]
HISTORY_BYTES = 256 << 10
PATIENCE_SECONDS = 300
_FLAGS = [
    *("--router-mode=kv", "--enable-anthropic-api", "--graphtok-max-replicas=2"),
    # The stores are small, so that they fill early and then evict.
    *(f"--graphtok-history-bytes={HISTORY_BYTES}", "--graphtok-cache-bytes=1M", "--graphtok-store-bytes=4M"),
    # The emulator is slow, so it gets only the longest prompts.
    *("--graphtok-device=cuda", "--graphtok-gpu-min-bytes=7000"),
    "--graphtok-stall-seconds=3",
    "--graphtok-merge-ms=5",  # the replies are quick, and a long call must still come in pieces
]
_ROOT = Path(__file__).parents[3]


class Pod:
    def __init__(self, cluster):
        self._cluster = cluster
        self._model = Model("m", folder(FAMILY), chat_template=TEMPLATE, tool_call_parser="hermes")
        (self.port,) = free_ports()
        env = {
            "GPU_FOLDER": str(cluster.folder),
            "PYTHONPATH": f"{_ROOT}:{cluster.env.get('PYTHONPATH', '')}",
        }
        arguments = ["-m", MODULES["GPU process"], "--http-port", str(self.port), *_FLAGS]
        self.frontend = Frontend(cluster.start("frontend", arguments, env=env), [self.port])
        self.workers, self._victim = [], None
        for reply in REPLIES:
            self._start_worker(reply)
        self.until(lambda: self.frontend.serves(["m"]))
        self.until(self._is_whole)

    def until(self, condition):
        self._cluster.wait_until(condition, PATIENCE_SECONDS)

    def metric(self, name, **labels):
        return metric(self.port, name, **labels)

    def kill(self, kind):
        """Of the replicas the youngest is killed, so the other one lives through the whole run."""
        if kind == "worker":
            self.workers[-1].process.stop(signal.SIGKILL)
        else:
            self._victim = max(self.frontend.children(MODULES[kind]), key=psutil.Process.create_time)
            self._victim.kill()

    def recover(self):
        """Replace a worker that was killed, and wait until the frontend has all of its processes again."""
        if self.workers[-1].process.stopped:
            # The end of its lease would do this, but only after many seconds.
            for entry in self._entries():
                if entry.name.endswith(self._last_worker_id):
                    entry.unlink(missing_ok=True)
            self._start_worker(REPLIES[-1])
        self.until(lambda: not (self._victim and self._victim.is_running()) and self._is_whole())

    def usage(self):
        """Map each of the frontend's processes to its private MiB and its descriptors."""
        processes = {("supervisor", self.frontend.process.pid): psutil.Process(self.frontend.process.pid)}
        for kind, module in MODULES.items():
            processes |= {(kind, each.pid): each for each in self.frontend.children(module)}
        return {
            name: ((each.memory_info().rss - each.memory_info().shared) >> 20, each.num_fds())
            for name, each in processes.items()
        }

    def _entries(self, kind="*"):
        return set((self._cluster.folder / "discovery/v1").glob(f"{kind}/[!.]*"))

    def _start_worker(self, reply):
        cards = self._entries("mdc")
        script = Script(reply.ids, tokens_per_chunk=len(reply.ids) // 8, chunk_delay=0.005)
        worker = self._cluster.scripted_worker(
            self._model, script=script, record=True, kv_cache_tokens=50_000
        )
        worker.play(Script(range(1000, 4000), tokens_per_chunk=100), seed=HUGE)
        self.workers.append(worker)
        self.until(lambda: self._entries("mdc") - cards)
        (card,) = self._entries("mdc") - cards
        self._last_worker_id = f"{json.loads(card.read_bytes())['instance_id']:x}"

    def _is_whole(self):
        return (
            all(self.frontend.children(module) for module in MODULES.values())
            and self.metric("graphtok_replicas", state="serving") == 2
            and self.metric("graphtok_engine", engine="gpu") == 2
        )
