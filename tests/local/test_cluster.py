import json
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import psutil
import pytest

from dynamo_graphtok import TokenizerFileError
from dynamo_graphtok.local import Cluster, ClusterError, Frontend, Model, Script, free_ports
from tests.support.client import ask
from tests.support.families import expected, folder

# Its child has a child in a session of its own, and both ignore SIGTERM.
OWNER = """
import time
from dynamo_graphtok.local import Cluster

CHILD = '''
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    print("up")
time.sleep(600)
'''
with Cluster() as cluster:
    child = cluster.start("child", ["-c", CHILD])
    cluster.wait_until(child.log)
    print(cluster.folder, flush=True)
    time.sleep(600)
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_nothing_outlives_the_owner(how):
    restore_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with subprocess.Popen(
        [sys.executable, "-c", restore_sigint + OWNER], stdout=subprocess.PIPE, text=True
    ) as owner:
        scratch = Path(owner.stdout.readline().strip())
        descendants = psutil.Process(owner.pid).children(recursive=True)
        owner.send_signal(how)
    assert len(descendants) == 3
    deadline = time.monotonic() + 60
    while any(map(is_alive, descendants)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not scratch.exists()


def test_a_process_that_ends_shows_its_log():
    with Cluster() as cluster, pytest.raises(ClusterError, match=r"(?s)status 1.*no such model"):
        cluster.start("worker", ["-c", "raise SystemExit('no such model')"], serves=["m"])
        cluster.wait_ready()


def test_a_model_that_dynamo_cannot_load_is_named():
    with Cluster() as cluster, pytest.raises(ClusterError, match=r"cannot load the model m:.*chat_template"):
        cluster.scripted_worker(Model("m", folder("gpt2")))
        cluster.frontend(stock=True)
        cluster.wait_ready()


def test_children_get_their_cpus_and_no_inherited_dynamo_variable(monkeypatch):
    monkeypatch.setenv("DYN_ROUTER_MODE", "random")
    cpus = os.sched_getaffinity(0)
    code = "import os; print(*os.sched_getaffinity(0), os.getenv('DYN_ROUTER_MODE'), os.getenv('EXTRA'))"
    with Cluster() as cluster:
        child = cluster.start("child", ["-c", code], env={"EXTRA": "yes"}, cpus=[max(cpus)])
        child.popen.wait()
        assert child.log() == f"{max(cpus)} None yes\n"
    assert os.sched_getaffinity(0) == cpus


def test_free_ports_are_consecutive():
    first, *others = free_ports(3)
    assert others == [first + 1, first + 2]


def test_a_model_folder_has_what_dynamo_needs(tmp_path):
    Model("m", folder("qwen3"), context_length=99).write_folder(tmp_path / "m")
    config = json.loads((tmp_path / "m/config.json").read_bytes())
    assert (config["eos_token_id"], config["max_position_embeddings"]) == (151645, 99)
    with pytest.raises(TokenizerFileError, match=r"no tokenizer\.json"):
        Model("m", tmp_path).write_folder(tmp_path / "n")


def test_stock_dynamo_serves_scripts_on_loopback_only():
    with Cluster({"DYN_TOKEN_IDS_AS_BYTES": "1"}) as cluster:
        worker = cluster.scripted_worker(Model("m", folder("smollm2"), chat_template="Hello"), record=True)
        cluster.mocker(Model("mock", folder("smollm2")))
        frontend = cluster.frontend(stock=True, flags=["--router-mode", "kv"])
        cluster.wait_ready()
        worker.play(Script(expected("smollm2", "for anyone")))
        worker.play(Script(expected("smollm2", "for seven")), seed=7)
        for seed, text in [(7, "for seven"), (8, "for anyone"), (None, "for anyone")]:
            body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "seed": seed}
            assert ask(frontend.url, "/v1/chat/completions", body)["choices"][0]["message"]["content"] == text
        assert [(each["token_ids"], each["packed"]) for each in worker.requests()] == [
            (expected("smollm2", "Hello"), True)
        ] * 3
        assert worker.cancellations() == []
        sockets = [
            each for process in cluster.processes for each in psutil.Process(process.pid).net_connections()
        ]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_a_child_is_listed_while_it_replaces_its_program():
    again = 'exec sh -c "$0" "$0" module'
    with subprocess.Popen(["sh", "-c", again, again, "module"]) as child:
        try:
            parent = Frontend(types.SimpleNamespace(pid=os.getpid()), [])
            assert {tuple(each.pid for each in parent.children("module")) for _ in range(300)} == {
                (child.pid,)
            }
        finally:
            child.kill()
