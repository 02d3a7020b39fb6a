"""Discovery through a folder, with events that go straight from process to process, as by default."""

import contextlib
import json

from dynamo_graphtok.local import Cluster, Model
from tests.chat.rendering.cases import says
from tests.discovery.outage import status
from tests.support.families import folder
from tests.support.pair import BY_STOCK, CHAT, QUIET, ask, begin


def test_workers_memory_is_followed_only_once_a_threshold_needs_it():
    with Cluster(QUIET) as cluster:
        del cluster.env["DYN_ZMQ_BROKER_URL"]
        cluster.mocker(Model("m", folder("smollm2")), flags=["--num-gpu-blocks-override", "1000"])
        frontend = cluster.frontend(replicas=2, flags=["--router-mode", "kv", "--graphtok-verify-share", "0"])
        cluster.wait_ready()
        assert status(frontend, max_tokens=1) == 200
        (channel,) = cluster.folder.glob("discovery/v1/event_channels/*kv%5Fmetrics*")
        port = int(json.loads(channel.read_text())["transport"]["config"]["endpoint"].rpartition(":")[2])

        def followers():
            return [
                any(c.raddr and c.raddr.port == port for c in p.net_connections())
                for p in frontend.children()
            ]

        assert followers() == [False, False]
        threshold = {"model": "m", "active_decode_blocks_threshold": 0.05}
        assert ask(frontend.ports[0], "/busy_threshold", threshold).status == 200
        cluster.wait_until(lambda: followers() == [True, True])
        long = {"model": "m", "messages": [says("user", "busy " * 10_000)], "max_tokens": 50_000}
        with contextlib.closing(begin(frontend.ports[0], CHAT, long | {"stream": True, "ignore_eos": True})):
            for fields in ({}, BY_STOCK):
                cluster.wait_until(lambda fields=fields: status(frontend, max_tokens=1, **fields) == 529)
