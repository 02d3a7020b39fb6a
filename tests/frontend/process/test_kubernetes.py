"""Kubernetes discovery, against a mock API server. Load reports go straight from process to process."""

import contextlib
import signal

import psutil
import pytest

from dynamo_graphtok.local import Cluster, Model, Script, free_ports
from tests.chat.rendering.cases import says
from tests.support.families import folder
from tests.support.kubernetes import RECORDS, ApiServer
from tests.support.pair import BY_STOCK, CHAT, QUIET, begin, metric

BUSY = {"model": "m", "messages": [says("user", "busy " * 5000)], "stream": True}


@pytest.mark.parametrize(("mode", "replicas"), [("pod", 2), ("container", 1)])
def test_a_pods_processes_share_its_record_and_see_each_others_load(mode, replicas):
    with Cluster(QUIET) as cluster, ApiServer(cluster.folder) as api:
        del cluster.env["DYN_ZMQ_BROKER_URL"]
        script = Script(range(1000, 2000), tokens_per_chunk=1, chunk_delay=1)
        cluster.scripted_worker(Model("m", folder("smollm2")), script=script, env=api.pod("worker", mode))
        flags = ["--router-mode", "kv", "--router-replica-sync", "--graphtok-verify-share", "0"]
        proxy = {"HTTPS_PROXY": f"http://127.0.0.1:{free_ports()[0]}"}  # meant for downloads of models
        frontend = cluster.frontend(replicas=replicas, flags=flags, env=api.pod("frontend", mode) | proxy)
        cluster.wait_until(lambda: frontend.serves(["m"]), 300)

        def publishers():
            return set(api.objects[RECORDS]["frontend"]["spec"]["data"]["event_channels"])

        def load():
            return metric(frontend.ports[0], "dynamo_frontend_worker_active_decode_blocks")

        cluster.wait_until(lambda: len(publishers()) == replicas + 1)
        assert sorted(api.objects[RECORDS]) == ["frontend", "worker"]
        (owner,) = api.objects[RECORDS]["frontend"]["metadata"]["ownerReferences"]
        assert (owner["name"], owner["uid"]) == ("frontend", "uid-of-frontend")

        def is_seen(port, fields):  # reports are lost until the first replica has subscribed to them
            cluster.wait_until(lambda: load() == 0)
            with contextlib.closing(begin(port, CHAT, BUSY | fields)) as connection:
                assert connection.getresponse().readline()
                return any(load() > 50 for _ in range(20))

        cluster.wait_until(lambda: is_seen(frontend.ports[-1], {}))
        cluster.wait_until(lambda: is_seen(frontend.ports[0], BY_STOCK))  # a hand-over

        before = publishers()
        children = psutil.Process(frontend.process.pid).children()
        next(each for each in children if "member" in each.cmdline()[2]).send_signal(signal.SIGKILL)
        cluster.wait_until(lambda: len(publishers() & before) == replicas)
        assert "Traceback" not in frontend.process.log()
