"""A request that stock routes, when stock ends in the middle of the reply."""

import asyncio

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from dynamo_graphtok.frontend.handover.relay import Upstream, open_stream
from dynamo_graphtok.frontend.handover.stock import StockFrontend
from dynamo_graphtok.frontend.handover.stock_request import StockRequest
from dynamo_graphtok.frontend.handover.stock_route import StockRoute


def test_a_stream_that_breaks_has_no_finish_reason_and_leaves_no_connection():
    async def scenario():
        has_token = asyncio.Event()

        async def handle(request):
            if request.method == "GET":
                return web.json_response({"data": [{"id": "m"}]})
            response = await open_stream(
                request, 200, {}, b'data: {"nvext": {"completion_token_ids": [5]}}\n'
            )
            await has_token.wait()
            request.transport.abort()
            return response

        async with RawTestServer(handle) as server:
            upstream = Upstream(server.port)
            request = StockRequest("nvext", {"model": "m", "nvext": {}})
            route = StockRoute(StockFrontend(upstream, None, 0), request, bytes(4), 0, {}, None)
            chunks = []
            async for item in await route.open():
                chunks.append(item.data())
                has_token.set()
            connection = route._response.connection
            await upstream.aclose()
        assert [chunk["token_ids"] for chunk in chunks] == [[5], []]
        assert (chunks[-1]["finish_reason"], connection) == (None, None)

    asyncio.run(scenario())
