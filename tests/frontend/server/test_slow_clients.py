"""Clients that stall or read slowly, against the frontend's connections, queue and drain."""

import asyncio
import http.client
import select
import socket
import struct
import subprocess
import time
from types import SimpleNamespace

import pytest
import uvloop
from aiohttp import web

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.frontend.handover.relay import LOOPBACK
from dynamo_graphtok.frontend.server import admission
from dynamo_graphtok.frontend.server.admission import Place, Queue
from dynamo_graphtok.frontend.server.connection import Connection
from dynamo_graphtok.frontend.server.drain import Drain
from dynamo_graphtok.frontend.server.http2 import Http2Clients
from tests.support.http2 import Http2Client
from tests.support.raw import HTTP2_OPENING, post_head

REPLY = bytes(range(256)) * 32_000
RESET = struct.pack("ii", 1, 0)  # as SO_LINGER, discards what is unsent on closing
QUEUE_BYTES = 1 << 20
SOON, NEVER = 0.2, 600  # limits on a stall


def against_a_server(client, stall_seconds):
    """Run `client(rig)` in a thread. The path /long gives `REPLY`, and any other the length of the body."""
    queue = Queue(100, QUEUE_BYTES, 8, stall_seconds)

    async def handle(request):
        try:
            with Place(queue) as place:
                body = await place.read(request)
        except Refusal as refusal:
            return web.Response(status=refusal.status)
        return web.Response(body=REPLY if request.path == "/long" else b"%d" % len(body))

    async def run():
        loop, errors = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda _, context: errors.append(context))
        server, http2 = web.Server(handle, handler_cancellation=True), Http2Clients()
        listener = await loop.create_server(lambda: Connection(server, http2, stall_seconds), LOOPBACK, 0)

        async def drain_and_end():
            """End as the process would: what the kernel has not delivered may be lost with the pod."""
            await Drain(server, http2).run(60)
            for each in server.connections:
                each._wire.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET)
                each._wire.abort()

        rig = SimpleNamespace(
            port=listener.sockets[0].getsockname()[1], queue=queue, server=server, http2=http2
        )
        rig.drain = lambda: asyncio.run_coroutine_threadsafe(drain_and_end(), loop)
        async with http2.session:
            await asyncio.to_thread(client, rig)
        listener.close()
        assert not errors

    uvloop.run(run())


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(rig, sent):
    connection = socket.create_connection((LOOPBACK, rig.port), timeout=60)
    connection.sendall(sent)
    return connection


def upload(rig, sent, length, path="/"):
    return connect(rig, post_head(path, f"content-length: {length}") + bytes(sent))


def status(connection):
    return int(connection.recv(4096).split()[1])


@pytest.mark.parametrize("trickles", [False, True])
def test_an_upload_that_stops_or_trickles_gets_a_408_and_gives_its_room_back(trickles):
    def client(rig):
        with upload(rig, 500_000, 900_000) as connection:
            while trickles and not select.select([connection], [], [], SOON / 10)[0]:
                connection.sendall(b"x")
            assert (status(connection), rig.queue.nbytes) == (408, 0)

    against_a_server(client, SOON)


def test_a_steady_upload_may_take_longer_than_a_stall():
    def client(rig):
        with upload(rig, 0, 600_000) as connection:
            for _ in range(60):
                time.sleep(0.05)
                connection.sendall(bytes(10_000))
            assert status(connection) == 200

    against_a_server(client, 2)


def test_a_stalled_upload_makes_room_in_a_full_queue(monkeypatch):
    monkeypatch.setattr(admission, "_YIELDS_AFTER_SECONDS", SOON)

    def client(rig):
        with upload(rig, 2 * QUEUE_BYTES, 3 * QUEUE_BYTES) as stalled:
            until(lambda: rig.queue.nbytes > 2 * QUEUE_BYTES)
            time.sleep(2 * SOON)
            with upload(rig, 10, 10) as prompt:
                assert (status(prompt), status(stalled), rig.queue.nbytes) == (200, 529, 0)

    against_a_server(client, NEVER)


def test_an_http2_upload_that_stops_gets_a_408():
    def client(rig):
        with Http2Client(rig.port) as http2:
            assert (http2.answer(http2.send("/", {"a": 1}, ends=False)).status, rig.queue.nbytes) == (408, 0)

    against_a_server(client, SOON)


@pytest.mark.parametrize(
    "sent", [post_head("/")[:-4], HTTP2_OPENING + b"\0\0\x20\1\4\0\0\0\1half"], ids=["1", "2"]
)
def test_headers_that_stop_end_their_connection_and_an_idle_one_stays(sent):
    def client(rig):
        with upload(rig, 1, 1) as idle:
            assert status(idle) == 200
            with connect(rig, sent) as stalled:
                stalled.makefile("rb").read()
            idle.sendall(post_head("/", "content-length: 0"))
            assert status(idle) == 200

    against_a_server(client, SOON)


def test_a_client_that_stops_reading_is_cut_off():
    def client(rig):
        with upload(rig, 0, 0, "/long") as connection:
            assert status(connection) == 200
            until(lambda: not rig.server.connections)

    against_a_server(client, SOON)


def test_an_http2_stream_that_is_not_read_is_reset_alone():
    def client(rig):
        with Http2Client(rig.port) as http2:
            stream = http2.send("/long")
            until(lambda: rig.http2.streams)
            until(lambda: not rig.http2.streams)
            assert http2.answer(stream).was_reset
            assert http2.answer(http2.send("/")).body == b"0"

    against_a_server(client, SOON)


@pytest.mark.parametrize("keeps_alive", ["keep-alive", "close"])
def test_the_drain_waits_for_a_slow_reader(keeps_alive):
    def client(rig):
        with connect(
            rig, post_head("/long", "content-length: 0", f"connection: {keeps_alive}")
        ) as connection:
            response = http.client.HTTPResponse(connection)
            response.begin()
            drained, body = rig.drain(), b""
            while piece := response.read(1 << 18):
                body += piece
                time.sleep(0.03)
            assert body == REPLY
            drained.result(30)

    against_a_server(client, NEVER)


def test_the_drain_waits_for_a_slow_http2_reader():
    def client(rig):
        with Http2Client(rig.port) as http2:
            stream = http2.send("/long")
            http2.allow(stream, len(REPLY))
            until(lambda: rig.http2.streams)
            drained = rig.drain()
            http2.pause_seconds = 0.01
            assert http2.answer(stream).body == REPLY
        drained.result(30)

    against_a_server(client, NEVER)


def test_a_graceful_goaway_from_node_leaves_its_streams_alive():
    script = """
        const session = require("http2").connect(`http://127.0.0.1:${process.argv[1]}`);
        let length = 0;
        session.request({":path": "/long"}).on("response", () => session.close())
            .on("data", (data) => (length += data.length)).on("end", () => console.log(length));
    """

    def client(rig):
        assert int(subprocess.check_output(["node", "-e", script, str(rig.port)], timeout=60)) == len(REPLY)
        until(lambda: not rig.http2.streams)

    against_a_server(client, NEVER)
