"""Replicas that share one GPU process, which drives the emulator."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dynamo_graphtok.frontend.options import FrontendOptions
from dynamo_graphtok.frontend.process import gpu
from dynamo_graphtok.frontend.process.children import supervised
from dynamo_graphtok.local import Cluster, Frontend, Model, free_ports
from tests.chat.rendering.cases import says
from tests.support.families import expected, folder
from tests.support.pair import CHAT, ask, metric
from tests.support.tokenizers import prose

MODULE = "tests.support.emulated_gpu"
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
ROOT = Path(__file__).parents[3]


class Pod:
    def __init__(self, cluster):
        self.cluster, self.folder, self.ports = cluster, cluster.folder, free_ports(2)
        uncovered = cluster.folder / "lowercase"
        uncovered.mkdir()
        (uncovered / "tokenizer_config.json").write_text("{}")
        file = json.loads((folder("gpt2") / "tokenizer.json").read_bytes())
        (uncovered / "tokenizer.json").write_text(json.dumps(file | {"normalizer": {"type": "Lowercase"}}))
        models = {"gpt2": folder("gpt2"), "lowercase": uncovered}
        self.worker = cluster.scripted_worker(
            *(Model(name, path, chat_template=TEMPLATE) for name, path in models.items()), record=True
        )
        flags = ["--http-port", str(self.ports[0]), "--graphtok-replicas", "2", "--graphtok-device", "cuda"]
        flags += ["--graphtok-verify-share", "0", "--graphtok-cache-bytes", "0"]
        env = {"GPU_FOLDER": str(self.folder), "PYTHONPATH": f"{ROOT}:{cluster.env.get('PYTHONPATH', '')}"}
        self.frontend = Frontend(cluster.start("frontend", ["-m", MODULE, *flags], env=env), self.ports)
        cluster.wait_until(lambda: self.frontend.serves(models), 300)

    def engine(self, port, seed=0):
        """Send a prompt, check the ids that the worker got, and return the engine that made them."""
        text = prose(seed, 1000)
        self.worker.forget()
        answer = ask(port, CHAT, {"model": "gpt2", "messages": [says("user", text)]})
        assert answer.status == 200
        assert self.worker.requests()[0]["token_ids"] == expected("gpt2", text)
        return answer.headers["x-graphtok-engine"]

    def wait_for_gpu(self):
        for port in self.ports:
            self.cluster.wait_until(
                lambda port=port: metric(port, "graphtok_engine", model="gpt2", engine="gpu"), 300
            )
            assert self.engine(port, port) == "gpu"

    def total(self, name):
        return sum(metric(port, name, model="gpt2") for port in self.ports)


@pytest.fixture(scope="module")
def pod():
    with Cluster() as cluster:
        pod = Pod(cluster)
        pod.wait_for_gpu()
        yield pod


def test_one_process_has_cuda_and_its_memory_is_counted_once(pod):
    def has_cuda(process):
        return any("cuda/bindings" in each.path for each in process.memory_maps())

    (owner,) = pod.frontend.children(MODULE)
    assert has_cuda(owner)
    assert [has_cuda(each) for each in (owner.parent(), *pod.frontend.children())] == [False] * 3
    assert pod.total("graphtok_gpu_memory_bytes") == metric(pod.ports[0], "graphtok_gpu_memory_bytes") > 0


def test_under_cuda_a_model_that_is_not_covered_is_served_beside_the_others(pod):
    answer = ask(pod.ports[0], CHAT, {"model": "lowercase", "messages": [says("user", "Hello")]})
    assert (answer.status, answer.headers["x-graphtok-engine"]) == (200, "reference")
    assert "cannot use cuda: the kernels do not cover" in pod.frontend.process.log()


@pytest.mark.parametrize("fault", ["error", "kill"])
def test_a_fault_loses_no_request_and_the_gpu_comes_back(pod, fault):
    before = pod.total("graphtok_gpu_failures_total")
    (pod.folder / "held").unlink(missing_ok=True)
    (pod.folder / "hold").touch()
    with ThreadPoolExecutor(1) as client:
        engine = client.submit(pod.engine, pod.ports[0])
        pod.cluster.wait_until((pod.folder / "held").exists)
        if fault == "kill":
            pod.frontend.children(MODULE)[0].kill()
        else:
            (pod.folder / "error").write_text("ECC error")
        assert engine.result() == "cpu"
    assert pod.engine(pod.ports[1]) == "cpu"
    (pod.folder / "error").unlink(missing_ok=True)
    (pod.folder / "hold").unlink()
    pod.wait_for_gpu()
    assert pod.total("graphtok_gpu_failures_total") == before + 2  # one in each replica


def test_a_replica_that_dies_leaves_nothing_in_the_gpu_process(pod):
    (owner,) = pod.frontend.children(MODULE)

    def holdings():
        return owner.num_fds(), sum(
            "graphtok-arena" in each.path for each in owner.memory_maps(grouped=False)
        )

    before = holdings()
    (pod.folder / "held").unlink(missing_ok=True)
    (pod.folder / "hold").touch()
    with ThreadPoolExecutor(1) as client:
        lost = client.submit(pod.engine, pod.ports[1])
        pod.cluster.wait_until((pod.folder / "held").exists)
        next(each for each in pod.frontend.children() if str(pod.ports[1]) in each.cmdline()[-3:]).kill()
        assert isinstance(lost.exception(), ConnectionError)
    (pod.folder / "hold").unlink()
    assert pod.engine(pod.ports[0], 1) == "gpu"
    pod.cluster.wait_until(lambda: pod.frontend.serves(["gpt2"]), 300)
    pod.wait_for_gpu()
    pod.cluster.wait_until(lambda: holdings() == before)


@pytest.fixture
def emulated(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "GPU_MODULE", MODULE)
    monkeypatch.setenv("GPU_FOLDER", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def test_a_gpu_process_that_hangs_is_replaced_however_often(emulated, monkeypatch):
    monkeypatch.setattr(gpu, "SILENT_SECONDS", 1)
    monkeypatch.setattr("dynamo_graphtok.frontend.process.children._FIRST_PAUSE_SECONDS", 0)

    async def scenario():
        child, ends = gpu.GpuChild(FrontendOptions()), asyncio.Queue()
        child.on_end.append(lambda: ends.put_nowait(child._process.returncode))
        async with supervised([child], pytest.fail), asyncio.timeout(120):
            for _ in range(4):
                while child._process.returncode:
                    await asyncio.sleep(0.01)
                child._process.send_signal(signal.SIGSTOP)
                assert await ends.get() == -signal.SIGKILL

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("device", "files", "problem"),
    [
        ("auto", {}, ""),
        ("auto", {"used": "600"}, "other processes hold 600 MiB of GPU 0"),
        ("auto", {"old": ""}, "the NVIDIA driver is older than 580"),
        ("cuda", {"used": "79000"}, ""),
    ],
)
def test_what_keeps_a_frontend_off_the_gpu(emulated, tmp_path, nvidia_smi, device, files, problem):
    nvidia_smi("")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = gpu.gpu_problem(device)
    assert (found.startswith(problem), bool(found)) == (True, bool(problem))
