"""Kubernetes discovery on a real API server. Load reports go from process to process, as by default."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml

from dynamo_graphtok.local import Cluster, Model, Script, free_ports
from tests.chat.rendering.cases import says
from tests.discovery.outage import assert_quiet_during_outage, status
from tests.discovery.servers import PODS, Kubernetes
from tests.examples.test_examples import DEPLOYMENTS
from tests.support.families import folder
from tests.support.pair import BY_STOCK, CHAT, QUIET, ask, begin, metric

SLOW = 7  # the seed of a reply that takes its time
BUSY = {"model": "m", "messages": [says("user", "busy " * 5000)], "stream": True, "seed": SLOW}
FLAGS = ["--router-mode", "kv", "--no-router-kv-events", "--graphtok-verify-share", "0"]


@pytest.fixture(scope="module")
def rig():
    with Cluster(QUIET) as cluster:
        del cluster.env["DYN_ZMQ_BROKER_URL"]
        api, model = Kubernetes(cluster), Model("m", folder("smollm2"))

        def add_worker(name, model=model, **pod):
            worker = cluster.scripted_worker(model, record=True, env=api.add_pod(name, **pod))
            worker.play(Script(range(1000, 2000), tokens_per_chunk=1, chunk_delay=0.5), seed=SLOW)
            return worker

        worker = add_worker("worker")
        proxy = {"HTTPS_PROXY": f"http://127.0.0.1:{free_ports()[0]}"}  # meant for downloads of models
        limit = ["--active-prefill-tokens-threshold", "1000000"]  # for which the replicas share their load
        private = cluster.frontend(replicas=2, flags=[*FLAGS, *limit], env=api.add_pod("private") | proxy)
        public = cluster.frontend(
            flags=[*FLAGS, "--router-replica-sync"], env=api.add_pod("public", "container")
        )
        cluster.wait_until(lambda: private.serves(["m"]) and public.serves(["m"]), 300)
        yield SimpleNamespace(**locals(), until=cluster.wait_until)


def load(port):
    return metric(port, "dynamo_frontend_worker_active_decode_blocks")


def sees(rig, watchers, port):
    """Tell which ports' routers see a request that is under way on another. The first must."""
    rig.until(lambda: not any(map(load, watchers)))
    with contextlib.closing(begin(port, CHAT, BUSY)) as connection:
        assert connection.getresponse().readline()
        any(load(watchers[0]) > 50 for _ in range(20))
        return [load(each) > 50 for each in watchers]


def load_reporters(rig, record):
    channels = rig.api.records()[record]["spec"]["data"]["event_channels"]
    return {path for path in channels or () if "active_sequences" in path}


def test_pods_serve_side_by_side_and_register_no_indexer(rig):
    assert (status(rig.private), status(rig.public)) == (200, 200)
    records = rig.api.records()
    assert sorted(records) == ["private", "public", "worker"]
    assert [records[name]["spec"]["data"]["endpoints"] for name in ("private", "public")] == [{}, {}]
    (owner,) = records["public"]["metadata"]["ownerReferences"]
    assert owner["uid"] == rig.api.call("GET", f"{PODS}/public")["metadata"]["uid"]


def test_load_reports_leave_a_pod_only_with_replica_sync(rig):
    (first, second), (other,) = rig.private.ports, rig.public.ports
    rig.until(lambda: sees(rig, [second], first) == [True])  # reports are lost until it has subscribed
    rig.until(lambda: sees(rig, [first], other) == [True])
    assert sees(rig, [second, other], first) == [True, False]
    assert not load_reporters(rig, "private")


def test_a_process_that_ends_is_taken_out_of_the_record(rig):
    rig.until(lambda: len(load_reporters(rig, "public")) == 2)
    before = load_reporters(rig, "public")
    rig.public.children("dynamo_graphtok.frontend.process.member")[0].kill()
    rig.until(lambda: len(load_reporters(rig, "public") & before) == 1)


def test_a_worker_is_swapped_with_no_failed_request(rig):
    old, new = rig.worker, rig.add_worker("successor")
    rig.until(lambda: all(knows(each, 2) for each in pods(rig)))

    def has_moved():
        old.forget()
        assert {status(each) for each in pods(rig) for _ in range(5)} == {200}
        return not old.requests() and all(knows(each, 1) for each in pods(rig))

    with ThreadPoolExecutor(8) as clients:  # so that some are on their way to the worker as it leaves
        under_way = [
            clients.submit(status, each, **way)
            for _ in range(100)
            for each in pods(rig)
            for way in ({}, BY_STOCK)
        ]
        under_way[20].result()
        rig.api.set_ready("worker", False)
    assert {each.result() for each in under_way} == {200}
    rig.until(has_moved)
    old.process.stop()
    assert new.requests() and has_moved()
    rig.worker = new


def pods(rig):
    return rig.private, rig.public


def knows(frontend, workers):
    return ask(frontend.ports[-1], "/health").text.count('"endpoint":"generate"') == workers


def test_an_outage_costs_nothing_and_later_workers_are_found(rig):
    assert_quiet_during_outage(rig.api, rig.private)
    rig.add_worker("late", Model("late", folder("smollm2")))
    rig.until(lambda: [status(each, "late") for each in pods(rig)] == [200, 200], 200)


def test_container_mode_finds_a_worker_beside_a_pods_main_container(rig):
    rig.add_worker("shared", Model("side", folder("smollm2")), mode="container", container="side")
    rig.until(lambda: status(rig.public, "side") == 200, 200)


def test_a_pod_that_is_no_longer_ready_drains(rig):
    rig.worker.forget()
    with contextlib.closing(begin(rig.private.ports[0], CHAT, BUSY | {"max_tokens": 8})) as connection:
        rig.until(rig.worker.requests)
        rig.api.set_ready("private", False)
        assert status(rig.private) == 200  # as during the preStop pause
        rig.private.process.stopped = True
        rig.private.process.popen.send_signal(signal.SIGTERM)
        assert b'"finish_reason":"length"' in connection.getresponse().read()
    assert rig.private.process.popen.wait(120) == 0
    assert status(rig.public) == 200
    assert "Traceback" not in rig.private.process.log() + rig.public.process.log()


@pytest.mark.parametrize("path", DEPLOYMENTS, ids=lambda path: path.stem)
def test_the_examples_pod_templates_pass_a_strict_dry_run(rig, path):
    def dry_run(template):
        pod = template | {"metadata": template.get("metadata", {}) | {"name": "any"}}
        return rig.api.call("POST", f"{PODS}?dryRun=All&fieldValidation=Strict", pod)

    templates = [each["podTemplate"] for each in yaml.safe_load(path.read_bytes())["spec"]["components"]]
    assert all(map(dry_run, templates))
    templates[0]["spec"]["containers"][0]["readinessProbe"]["timeoutSecond"] = 1
    with pytest.raises(OSError, match="timeoutSecond"):
        dry_run(templates[0])
