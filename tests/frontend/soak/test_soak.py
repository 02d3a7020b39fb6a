"""Mixed traffic while each kind of process is killed. GRAPHTOK_SOAK_REQUESTS=100000 is the full run.

The first half of the requests meets the kills. The second half is calm, so that a leak has time to show.
"""

import asyncio
import os
import re
from functools import partial

import pytest

from dynamo_graphtok.local import Cluster
from tests.frontend.soak.dialects import COMPLETIONS
from tests.frontend.soak.pod import HISTORY_BYTES, KINDS, Pod
from tests.frontend.soak.traffic import AGENTS, Traffic
from tests.support.pair import ANTHROPIC, CHAT, QUIET, RESPONSES

REQUESTS = int(os.environ.get("GRAPHTOK_SOAK_REQUESTS", "600"))
CYCLES = max(1, REQUESTS // 20_000)  # each kills every kind of process once
CALM_ROUNDS = 4
BATCH = 500  # the workers' records are checked after this many requests
GROWTH_MIB, GROWTH_DESCRIPTORS = 40, 4 * AGENTS
SLIPS = re.compile("Traceback|Unclosed|never retrieved|never awaited")  # in the log
IDLE_GAUGES = (
    "graphtok_queue_depth",
    "graphtok_queue_bytes",
    "dynamo_frontend_inflight_requests",
    "dynamo_frontend_worker_active_decode_blocks",
)
FEATURES = [
    *((path, "call in pieces") for path in (CHAT, RESPONSES, ANTHROPIC)),
    *(COMPLETIONS, "n", "logprobs", "nvext", "previous_response_id", "cpu", "gpu"),
    *(("reads slowly", "whole"), ("leaves", "left"), ("stalls in its upload", 408)),
    ("stops reading", "disconnected"),
]


async def send(pod, traffic, count, on_third=None):
    for sent in range(0, count, BATCH):
        if traffic.sent <= max(REQUESTS - BATCH, 0):  # so that the run need not wait for them at its end
            traffic.stall()
        await traffic.run(min(BATCH, count - sent), None if sent else on_third)
        for worker in pod.workers:
            traffic.check_prompts(worker.requests())
            worker.forget()
        assert not traffic.unrecorded
    print(f"{traffic.sent} requests and {len(traffic.outages)} kills so far")


async def soak(pod):
    def kill(kind):
        traffic.outages.append(kind)
        pod.kill(kind)

    async with Traffic(pod.port) as traffic:
        share = REQUESTS // (2 * CYCLES * (2 * len(KINDS) + 1))
        await send(pod, traffic, share)
        first = pod.usage()
        for kind in KINDS * CYCLES:
            verified = pod.metric("graphtok_verified_total")
            await send(pod, traffic, share, partial(kill, kind))
            await asyncio.to_thread(pod.recover)
            traffic.recoveries += 1
            await send(pod, traffic, share)
        usages = []
        for _ in range(CALM_ROUNDS):
            await send(pod, traffic, REQUESTS // (2 * CALM_ROUNDS))
            usages.append(pod.usage())
        await traffic.wait_for_stalled()
    pod.until(lambda: pod.metric("graphtok_verified_total") > verified)  # it works after the last kill
    return traffic.seen, first, usages


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_mixed_traffic_while_processes_are_killed():
    # A process that prints its first backtrace loads tens of MiB of symbols.
    with Cluster(QUIET | {"RUST_BACKTRACE": "0"}) as cluster:
        pod = Pod(cluster)
        seen, first, usages = asyncio.run(soak(pod))
        print(f"\n{dict(+seen)}\nMiB and descriptors, before the kills and after each calm round:")
        for name in usages[-1]:
            print(name, first.get(name), *(usage.get(name) for usage in usages))

        assert [feature for feature in FEATURES if not seen[feature]] == []
        for gauge in IDLE_GAUGES:
            pod.until(lambda gauge=gauge: pod.metric(gauge) == 0)
        assert pod.metric("graphtok_history_bytes") <= 2 * HISTORY_BYTES
        assert pod.metric("graphtok_mismatches_total") == 0
        assert not [*filter(SLIPS.search, pod.frontend.process.log().splitlines())]
        assert usages[0].keys() == usages[-1].keys()  # no process has ended by itself
        for name, (mebibytes, descriptors) in usages[-1].items():
            assert mebibytes - usages[0][name][0] < GROWTH_MIB, name
            assert descriptors - first.get(name, usages[0][name])[1] < GROWTH_DESCRIPTORS, name
