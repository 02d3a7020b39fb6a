"""Which of stock's 500s are sent again. `process/test_routing.py` has real outages of the index."""

import asyncio

from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from dynamo_graphtok.frontend.models.index_outage import PatientStock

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
