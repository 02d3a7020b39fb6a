"""The scrape configuration, alerts and dashboard, in a real Prometheus that scrapes a running frontend."""

import contextlib
import json
import os
import re
import shutil
import socket
import urllib.parse
from pathlib import Path

import psutil
import pytest
import yaml

from dynamo_graphtok.local import Cluster, Model, Script, free_ports
from tests.chat.rendering.cases import says
from tests.support.families import folder
from tests.support.pair import BY_STOCK, CHAT, QUIET, ask, metric
from tests.support.raw import post_head

MONITORING = Path(__file__).parents[2] / "examples/monitoring"
ALERTS = {
    rule["alert"]: rule
    for rule in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
}

pytestmark = [
    pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed"),
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores"),
]


def start_prometheus(cluster, frontend_port):
    """Run the examples, with every interval and wait shortened. Returns a client of its API."""
    for name in ("prometheus.yml", "alerts.yml"):
        text = (MONITORING / name).read_text().replace(":8000", f":{frontend_port}").replace(": 15s", ": 1s")
        (cluster.folder / name).write_text(re.sub(r"for: \w+", "for: 0s", text))
    (port,) = free_ports()
    command = ["prometheus", f"--config.file={cluster.folder}/prometheus.yml"]
    command += [f"--storage.tsdb.path={cluster.folder}/data", f"--web.listen-address=127.0.0.1:{port}"]
    cluster.start("prometheus", ["-c", f"import os; os.execvp('prometheus', {command})"])

    def query(expression):
        with contextlib.suppress(ConnectionError):
            answer = ask(port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
            if answer.status != 503:  # it is starting
                assert answer.status == 200, (expression, answer.text)
                return [
                    each for each in json.loads(answer.text)["data"]["result"] if each["value"][1] != "NaN"
                ]
        return []

    return query


def test_every_panel_has_data_and_alerts_fire_for_their_causes():
    with Cluster(QUIET) as cluster:
        worker = cluster.scripted_worker(Model("m", folder("smollm2")))
        worker.play(Script([], error="broken", error_status=500), seed=500)
        flags = ["--graphtok-max-replicas", "2", "--graphtok-queue-bytes", "20000"]
        frontend = cluster.frontend(replicas=None, flags=flags)
        (port,) = frontend.ports
        query = start_prometheus(cluster, port)
        cluster.wait_ready()

        def firing():
            return {each["metric"]["alertname"] for each in query('ALERTS{alertstate="firing"}')}

        def send(**fields):
            return ask(port, CHAT, {"model": "m", "messages": [says("user", "word " * 99)], **fields}).status

        cluster.wait_until(lambda: send() == 200 and query("rate(graphtok_requests_total[1m]) > 0"))
        cluster.wait_until(lambda: not firing())

        def make_trouble():
            assert {send(**BY_STOCK) for _ in range(5)} == {200}  # to outweigh the refusals below
            assert send(seed=500) == 500
            with contextlib.ExitStack() as stack:  # senders that stall, and so fill both queues
                for _ in range(4):
                    stalled = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                    stalled.sendall(post_head(CHAT, "content-length: 9"))
                cluster.wait_until(lambda: send() == 529)
            cluster.wait_until(lambda: metric(port, "graphtok_queue_bytes") == 0)
            return firing() == {"GraphtokManyHandOvers", "GraphtokRequestsFailing", "GraphtokQueueFull"}

        cluster.wait_until(make_trouble)
        for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                expression = target["expr"].replace("$job", "graphtok").replace("$__rate_interval", "5m")
                assert query(expression), expression
        for name in ("GraphtokWrongIds", "GraphtokGpuFailed"):  # which only a faulty GPU could set off
            assert query(ALERTS[name]["expr"].replace("> 0", "== 0"))

        replica = psutil.Process(frontend.process.pid).children()[-1]
        replica.terminate()
        cluster.wait_until(lambda: "GraphtokReplicaDown" in firing())
        frontend.process.stop()
        cluster.wait_until(lambda: "GraphtokFrontendDown" in firing())
