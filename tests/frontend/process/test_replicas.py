"""Several replicas in front of Dynamo's mocker, with prefill and decode on separate workers."""

import contextlib
import json
import re
import signal

import psutil
import pytest

from dynamo_graphtok.local import Cluster, Model
from tests.chat.rendering.cases import says
from tests.support.families import folder
from tests.support.pair import BY_STOCK, CHAT, ask, begin, metric

PROCESS = "dynamo_graphtok.frontend.process"


def chat(port, text="Hello.", **fields):
    return ask(port, CHAT, {"model": "m", "messages": [says("user", text)], "max_tokens": 5, **fields})


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        model = Model("m", folder("smollm2"))
        cluster.prefill = cluster.mocker(model, mode="prefill", flags=["--num-workers", "3"])
        cluster.mocker(model, mode="decode")
        cluster.ours = cluster.frontend(replicas=2, flags=["--router-mode", "kv", "--router-replica-sync"])
        cluster.wait_ready()
        cluster.wait_until(lambda: all(chat(port).status == 200 for port in cluster.ours.ports))
        yield cluster


def test_prefill_and_decode_are_disaggregated(cluster):
    for port in cluster.ours.ports:
        before = cluster.prefill.log().count("request received")
        answer = chat(port, "word " * 500)
        assert (answer.status, answer.handover) == (200, None)
        assert json.loads(answer.text)["usage"]["completion_tokens"] == 5
        cluster.wait_until(lambda before=before: cluster.prefill.log().count("request received") > before)


def test_each_next_turn_goes_to_the_prefill_worker_that_has_its_cache(cluster):
    def prefill_worker(port, text):
        answer = chat(port, text, nvext={"extra_fields": ["worker_id"]})
        return json.loads(answer.text)["nvext"]["worker_id"]["prefill_worker_id"]

    def served_by(port, text):
        assert chat(port, text).status == 200
        return int(re.findall(r"Selected worker.*?worker_id=(\d+).*prefill", cluster.ours.process.log())[-1])

    texts = [f"{number} words " * 500 for number in range(6)]
    chosen = [prefill_worker(cluster.ours.ports[0], text) for text in texts]
    for port in cluster.ours.ports:
        assert [served_by(port, text + "more") for text in texts] == chosen


@pytest.mark.parametrize("fields", [{}, BY_STOCK], ids=["served", "handed over"])
def test_a_replica_sees_the_load_that_another_process_has_routed(cluster, fields):
    first, second = cluster.ours.ports
    body = {"model": "m", "messages": [says("user", "busy " * 5000)], "stream": True, **fields}
    cluster.wait_until(lambda: metric(second, "dynamo_frontend_worker_active_decode_blocks") == 0)
    with contextlib.closing(begin(first, CHAT, {**body, "max_tokens": 50_000, "ignore_eos": True})):
        cluster.wait_until(lambda: metric(second, "dynamo_frontend_worker_active_decode_blocks") > 50)


def test_one_verifier_checks_every_replica(cluster):
    for port in cluster.ours.ports:
        before = metric(port, "graphtok_verified_total")
        cluster.wait_until(
            lambda p=port, before=before: chat(p) and metric(p, "graphtok_verified_total") > before
        )
        assert metric(port, "graphtok_mismatches_total") == 0


def test_crashes_of_the_verifier_never_end_the_frontend(cluster):
    for crashes in range(1, 5):
        cluster.wait_until(lambda: cluster.ours.children(f"{PROCESS}.verifier"))
        cluster.ours.children(f"{PROCESS}.verifier")[0].kill()
        cluster.wait_until(lambda n=crashes: cluster.ours.process.log().count("The verifier ended") == n)
        assert chat(cluster.ours.ports[0]).status == 200


def test_children_that_die_are_started_again(cluster):
    first, second = cluster.ours.ports
    (replica,) = (each for each in cluster.ours.children() if str(second) in each.cmdline()[-1:])
    for process in [replica, *cluster.ours.children(f"{PROCESS}.member")]:
        process.kill()
    cluster.wait_until(lambda: "The stock frontend ended" in cluster.ours.process.log())
    assert chat(first).status == 200
    relayed = chat(first, nvext={"extra_fields": ["worker_id"]})  # waits for the new stock frontend
    workers = json.loads(relayed.text)["nvext"]["worker_id"]
    assert workers["prefill_worker_id"] != workers["decode_worker_id"]
    cluster.wait_ready()
    cluster.wait_until(lambda: chat(second).status == 200)


def test_no_child_outlives_a_killed_supervisor(cluster):
    cluster.wait_until(lambda: cluster.ours.children(f"{PROCESS}.verifier"))
    children = psutil.Process(cluster.ours.process.pid).children(recursive=True)
    assert len(children) == 5  # two replicas, the stock frontend, the indexer and the verifier
    cluster.ours.process.stop(signal.SIGKILL)
    cluster.wait_until(
        lambda: all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children)
    )
