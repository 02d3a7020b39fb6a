"""A WebSocket's pipe on the frontend's event loop, with a stand-in for Dynamo that talks without pause."""

import asyncio
import contextlib
import socket

import pytest
import uvloop
from aiohttp import web

from dynamo_graphtok.frontend.handover.relay import LOOPBACK
from dynamo_graphtok.frontend.server.connection import Connection, upgrade
from tests.support.raw import WEBSOCKET_OPENING


@contextlib.asynccontextmanager
async def piped(idle_seconds=3600):
    """The client's socket and Dynamo's, once the opening has gone through. The loop must report no error."""
    loop, errors = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: errors.append(context))
    with socket.create_server((LOOPBACK, 0)) as listener:
        listener.setblocking(False)
        port = listener.getsockname()[1]
        server = web.Server(lambda request: upgrade(request, port), handler_cancellation=True)

        def connect():
            connection = Connection(server, http2=None, stall_seconds=idle_seconds)
            connection._keepalive_timeout = idle_seconds
            assert connection.keepalive_timeout == idle_seconds
            return connection

        async with await loop.create_server(connect, LOOPBACK, 0) as gateway, asyncio.timeout(60):
            with socket.create_connection(gateway.sockets[0].getsockname()) as client:
                client.sendall(WEBSOCKET_OPENING)
                with (await loop.sock_accept(listener))[0] as dynamo:
                    for end in (client, dynamo):
                        end.setblocking(False)
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    assert await loop.sock_recv(dynamo, 4096) == WEBSOCKET_OPENING
                    yield client, dynamo
    assert not errors


async def talk_until_cut_off(end):
    """A byte in every turn of the loop, so that one arrives in whichever turn the other side closes."""
    with pytest.raises(ConnectionError):
        while True:
            end.send(b".")
            await asyncio.sleep(0)


@pytest.mark.parametrize("leaver", ["client", "dynamo"])
def test_one_side_leaves_while_the_other_talks(leaver):
    async def run():
        async with piped() as (client, dynamo):
            leaves, talks = (client, dynamo) if leaver == "client" else (dynamo, client)
            leaves.shutdown(socket.SHUT_WR)
            await talk_until_cut_off(talks)

    uvloop.run(run())


def test_a_pipe_outlives_the_limit_on_idle_connections():
    async def run():
        async with piped(idle_seconds=0.5) as (client, dynamo):
            await asyncio.sleep(0.7)
            dynamo.send(b"still here")
            assert await asyncio.get_running_loop().sock_recv(client, 4096) == b"still here"

    uvloop.run(run())
