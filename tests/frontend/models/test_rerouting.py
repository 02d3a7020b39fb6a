"""Which requests are routed again. `process/test_routing.py` has real outages of the index."""

import asyncio
import signal

from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from dynamo_graphtok.frontend.models.rerouting import PatientStock
from dynamo_graphtok.local import Cluster, Model, Script
from tests.chat.rendering.cases import ASK
from tests.support.families import folder
from tests.support.pair import BY_STOCK, CHAT, QUIET, ask

SAMPLE = 'dynamo_component_router_remote_indexer_query_failures_total{{worker_id="{}"}} {}\n'


def test_a_500_is_sent_again_only_if_a_query_failed_in_whichever_process():
    # Each answer's status, and then the process that runs and its count of failed queries.
    answers = [(500, "a", 0), (500, "a", 1), (200, "a", 1), (500, "b", 1), (200, "b", 1), (500, "b", 1)]
    given = []

    async def reply(_):
        given.append(answers[len(given)])
        return web.Response(status=given[-1][0])

    async def metrics(_):
        return web.Response(text=SAMPLE.format(*given[-1][1:]))

    async def statuses():
        app = web.Application()
        app.add_routes([web.post("/", reply), web.get("/metrics", metrics)])
        async with Server(app, host="127.0.0.1") as server:
            stock = PatientStock(server.port)
            found = [(await stock.post("/", b"", {})).status for _ in range(4)]
            await stock.aclose()
        return found

    assert asyncio.run(statuses()) == [500, 200, 200, 500]
    assert given == answers


def test_a_request_that_meets_a_dead_worker_goes_to_another_and_a_refused_one_does_not():
    """Discovery lists a killed worker for some seconds more, and each router takes the workers in turn."""
    with Cluster(QUIET) as cluster:
        dead, alive = (cluster.scripted_worker(Model("m", folder("smollm2")), record=True) for _ in range(2))
        frontend = cluster.frontend(flags=["--graphtok-verify-share", "0"])
        cluster.wait_ready()
        alive.play(Script([], error="no", error_status=503), seed=503)

        def statuses(**fields):
            bodies = [
                {"model": "m", "messages": [ASK], **fields, **way} for way in ({}, {}, BY_STOCK, BY_STOCK)
            ]
            return [ask(frontend.ports[0], CHAT, body).status for body in bodies]

        def are_both_known():
            dead.forget()
            return statuses() == [200] * 4 and len(dead.requests()) == 2

        cluster.wait_until(are_both_known)
        dead.process.stop(signal.SIGKILL)
        alive.forget()
        assert statuses() == [200] * 4
        assert len(alive.requests()) == 4
        assert frontend.process.log().count("migration retries exhausted") >= 2
        alive.forget()
        assert statuses(seed=503) == [503] * 4
        assert len(alive.requests()) == 4
