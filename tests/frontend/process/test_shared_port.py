"""The default: several replicas behind one port."""

import collections
import contextlib
import http.client
import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dynamo_graphtok.local import Cluster, Model, Script
from tests.chat.rendering.cases import ASK
from tests.support.families import folder
from tests.support.pair import BY_STOCK, CHAT, QUIET, ask, begin, metric

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
SLOW = 7  # the seed of a reply that takes its time
THRESHOLD = {"model": "m", "active_prefill_tokens_threshold": 1_000_000}


def chat(model="m", **fields):
    return {"model": model, "messages": [ASK], **fields}


@pytest.fixture(scope="module")
def rig():
    with Cluster(QUIET) as cluster:
        worker = cluster.scripted_worker(Model("m", folder("smollm2")), record=True)
        worker.play(Script(range(1000, 1400), tokens_per_chunk=1, chunk_delay=0.5), seed=SLOW)
        flags = ["--router-mode", "kv", "--graphtok-max-replicas", "2"]
        frontend = cluster.frontend(replicas=None, flags=flags)
        cluster.wait_ready()
        yield SimpleNamespace(
            cluster=cluster,
            until=cluster.wait_until,
            worker=worker,
            process=frontend.process,
            children=frontend.children,
            port=frontend.ports[0],
        )


def owners(rig, connections):
    """Count the connections by the process that holds their other end."""
    ports = {each.sock.getsockname()[1] for each in connections if each.sock}
    return collections.Counter(
        replica.pid
        for replica in rig.children()
        for held in replica.net_connections()
        if held.laddr.port == rig.port and held.raddr and held.raddr.port in ports
    )


@contextlib.contextmanager
def connected(rig, count):
    """Keep-alive connections that were all opened before any is used."""
    connections = [http.client.HTTPConnection("127.0.0.1", rig.port, timeout=100) for _ in range(count)]
    with contextlib.ExitStack() as stack:
        for each in connections:
            stack.enter_context(contextlib.closing(each)).connect()
        yield connections


def on_each(connections, path, body=None):
    answers = []
    for each in connections:
        data = json.dumps(body) if body else None
        each.request("POST" if body else "GET", path, data, {"content-type": "application/json"})
        response = each.getresponse()
        answers.append((response.status, response.read()))
    return answers


def statuses(*arguments):
    return {status for status, _ in on_each(*arguments)}


@pytest.mark.parametrize("count", [4, 100])
def test_connections_are_spread_evenly(rig, count):
    with connected(rig, count) as connections:
        assert statuses(connections, CHAT, chat()) == {200}
        fewest, most = sorted(owners(rig, connections).values())
    assert (fewest + most, most - fewest <= 2) == (
        count,
        True,
    )  # an earlier one may not have been seen to close


def test_metrics_count_every_replica_and_each_hand_over_once(rig):
    names = ("dynamo_frontend_requests_total", "graphtok_requests_total", "graphtok_handovers_total")
    before = [metric(rig.port, name) for name in names]
    with connected(rig, 4) as connections:
        assert statuses(connections, CHAT, chat()) == statuses(connections, CHAT, chat(**BY_STOCK)) == {200}
    rig.until(
        lambda: [metric(rig.port, name) - old for name, old in zip(names, before, strict=True)] == [8, 8, 4]
    )
    assert metric(rig.port, "graphtok_replicas", state="serving") == 2
    assert metric(rig.port, "dynamo_frontend_model_ready") == 1
    families = list(text_string_to_metric_families(ask(rig.port, "/metrics").text))
    series = [(each.name, *sorted(each.labels.items())) for family in families for each in family.samples]
    assert len(series) == len(set(series))


def test_either_replica_continues_a_conversation_and_a_completions_prompt(rig):
    lines, held = [f"Line {number} of a file.\n" for number in range(3000)], "graphtok_history_conversations"
    before = metric(rig.port, held)
    with connected(rig, 4) as connections:
        assert statuses(connections, "/v1/models") == {200}
        assert len(owners(rig, connections)) == 2
        for step, connection in enumerate(connections):
            messages = [{"role": "user", "content": line} for line in lines[: 600 + 2 * step]]
            completion = {"model": "m", "max_tokens": 1, "prompt": "".join(lines[: 2000 + 100 * step])}
            for path, body in ((CHAT, chat() | {"messages": messages}), ("/v1/completions", completion)):
                answers = []
                for tenant in ("a", f"b{step}"):
                    headers = {"content-type": "application/json", "x-tenant-id": tenant}
                    connection.request("POST", path, json.dumps(body), headers)
                    (response := connection.getresponse()).read()
                    answers.append([response.headers[f"x-graphtok-{name}"] for name in ("engine", "tokens")])
                assert [engine == "repair" for engine, _ in answers] == [step > 0, False]
                assert answers[0][1] == answers[1][1]
    assert metric(rig.port, held) == before + 2 * (1 + 4)


def test_a_workers_load_is_that_of_all_replicas(rig):
    def load():
        return metric(rig.port, "dynamo_frontend_worker_active_decode_blocks")

    rig.until(lambda: load() == 0)
    with connected(rig, 4) as connections:
        for number, each in enumerate(connections):
            messages = [{"role": "user", "content": f"{number}" + " a" * 640}]  # ten blocks
            body = json.dumps(chat(seed=SLOW, stream=True, messages=messages))
            each.request("POST", CHAT, body, {"content-type": "application/json"})
        rig.until(lambda: load() >= 40)


def test_a_threshold_is_set_on_every_replica(rig):
    assert ask(rig.port, "/busy_threshold", THRESHOLD).status == 200
    with connected(rig, 4) as connections:
        assert all(b"1000000" in page for _, page in on_each(connections, "/busy_threshold"))


def test_a_model_that_one_replica_lists_is_served_by_all(rig):
    rig.cluster.scripted_worker(Model("late", folder("smollm2")))
    rig.until(lambda: "late" in ask(rig.port, "/v1/models").text, 200)
    with connected(rig, 4) as connections:
        assert statuses(connections, CHAT, chat("late")) == {200}


def test_a_replica_that_dies_costs_no_new_request_and_gets_its_share_back(rig):
    served = metric(rig.port, "graphtok_requests_total")
    rig.children()[0].kill()
    with connected(rig, 6) as connections:  # before the supervisor knows
        assert statuses(connections, CHAT, chat()) == statuses(connections, "/health") == {200}
        assert metric(rig.port, "graphtok_requests_total") == served + 6

        def is_back():
            assert ask(rig.port, CHAT, chat()).status == 200
            return metric(rig.port, "graphtok_replicas", state="down") == 0

        rig.until(is_back, 300)
        rig.until(lambda: statuses(connections, CHAT, chat()) == {200} and len(owners(rig, connections)) == 2)
        assert all(b"1000000" in page for _, page in on_each(connections, "/busy_threshold"))


def test_sigterm_drains_every_replica(rig):
    processes = psutil.Process(rig.process.pid).children(recursive=True)
    rig.worker.forget()
    replies = [begin(rig.port, CHAT, chat(seed=SLOW, max_tokens=10, stream=True)) for _ in range(4)]
    rig.until(lambda: len(rig.worker.requests()) == 4)
    assert len(owners(rig, replies)) == 2
    rig.process.stopped = True
    rig.process.popen.send_signal(signal.SIGTERM)
    rig.until(lambda: [ask(rig.port, "/health").status for _ in range(4)] == [503] * 4)
    assert (ask(rig.port, "/live").status, ask(rig.port, CHAT, chat()).status) == (200, 503)
    for connection in replies:
        with contextlib.closing(connection):
            assert b'"finish_reason":"length"' in connection.getresponse().read()
    assert rig.process.popen.wait(120) == 0
    assert not psutil.wait_procs(processes, timeout=30)[1]
    assert "Traceback" not in rig.process.log()
