"""Serve HTTP/2 without TLS (h2c), by sending each stream to the same port again as an HTTP/1.1 request.

So these clients get the same routes, limits and draining as any other, and the streams of one connection
are spread over the replicas that share the port.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes
from multidict import CIMultiDict
from yarl import URL

from ..handover.relay import end_to_end, proxy_session

_STREAM_WINDOW_BYTES = 1 << 20
_CONNECTION_WINDOW_BYTES = 16 << 20  # bounds the bodies that one connection has waiting here
_LINGER_SECONDS = 5
_SETTINGS = {
    SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
    SettingCodes.MAX_FRAME_SIZE: _STREAM_WINDOW_BYTES,
    SettingCodes.MAX_CONCURRENT_STREAMS: 1024,
}


class _Http2State(H2Connection):
    """h2's state of a connection, less its habit of ending every stream at a client's graceful GOAWAY.

    That frame only forbids the server to open streams, which this one never does.
    """

    def _receive_goaway_frame(self, frame: Any) -> Any:
        return ([], []) if frame.error_code == ErrorCodes.NO_ERROR else super()._receive_goaway_frame(frame)


class Http2Clients:
    """What one replica's HTTP/2 connections share.

    Attributes:
        streams: The number that are under way.
    """

    def __init__(self) -> None:
        self.streams = 0
        self.session = proxy_session(aiohttp.TCPConnector(limit=0))


@dataclass
class _Stream:
    number: int
    body: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)  # DataReceived events, and then None
    task: asyncio.Task[None] = field(init=False)


class Http2Bridge:
    """One client's connection. Give it what the client sends, from the preface on.

    A stream is reset if its client makes no room for its reply in `stall_seconds`.

    Attributes:
        writable: The caller clears it while the transport's buffer is full.
    """

    def __init__(self, transport: asyncio.Transport, clients: Http2Clients, stall_seconds: float) -> None:
        self._transport, self._clients, self._stall_seconds = transport, clients, stall_seconds
        self._last_traffic = 0.0
        self._has_finished = False
        self._host, self._port = transport.get_extra_info("sockname")[:2]
        self._streams: dict[int, _Stream] = {}
        self._window_grew, self.writable = asyncio.Event(), asyncio.Event()
        self.writable.set()
        self._h2 = _Http2State(H2Configuration(client_side=False))
        self._h2.initiate_connection()
        self._h2.update_settings(_SETTINGS)  # type: ignore[arg-type]
        self._h2.increment_flow_control_window(_CONNECTION_WINDOW_BYTES)

    @property
    def awaits_headers(self) -> bool:
        """Whether the client has no stream open, and has sent only part of a frame or of some headers."""
        frames = self._h2.incoming_buffer
        return not self._streams and bool(frames._data or frames._headers_buffer)

    def receive(self, data: bytes) -> None:
        self._last_traffic = time.monotonic()
        if self._has_finished:
            return
        try:
            for event in self._h2.receive_data(data):
                self._handle(event)
        except ProtocolError:
            self._flush()  # h2 has written why
            self._transport.close()
        self._flush()

    async def finish(self, closed: asyncio.Event) -> None:
        """Say goodbye once no stream is open, and wait until the client has closed or fallen silent.

        A client that still reads a reply acknowledges it, and would fail if the socket were gone.
        """
        while self._streams:
            await asyncio.wait([stream.task for stream in self._streams.values()])
        self._has_finished = True
        self._h2.close_connection()
        self._flush()
        while not closed.is_set() and (left := self._last_traffic + _LINGER_SECONDS - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(closed.wait(), left)

    def close(self) -> None:
        """Cancel the requests of a client that has left."""
        for stream in self._streams.values():
            stream.task.cancel()

    def _handle(self, event: Any) -> None:
        stream = self._streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.RequestReceived():
                stream = self._streams[event.stream_id] = _Stream(event.stream_id)
                stream.task = asyncio.create_task(self._answer(stream, event.headers, not event.stream_ended))
                stream.task.add_done_callback(functools.partial(self._end, stream))
                self._clients.streams += 1
            case events.DataReceived() if not stream:
                self._acknowledge(event)
            case events.DataReceived() if stream:
                stream.body.put_nowait(event)
            case events.StreamEnded() if stream:
                stream.body.put_nowait(None)
            case events.StreamReset() if stream:
                stream.task.cancel()
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                self._window_grew.set()
            case events.ConnectionTerminated():
                self._transport.close()

    async def _answer(self, stream: _Stream, fields: list[tuple[bytes, bytes]], has_body: bool) -> None:
        given = CIMultiDict(
            (name.decode("latin-1"), value.decode(errors="replace")) for name, value in fields
        )
        pseudo = {name: given.pop(name) for name in [*given] if name.startswith(":")}
        if ":authority" in pseudo:
            given["host"] = pseudo[":authority"]
        # Only the path and the query are the client's.
        origin = URL.build(scheme="http", host=self._host, port=self._port)
        url = URL(f"{origin}/{pseudo.get(':path', '').removeprefix('/')}", encoded=True)
        if given.get("expect", "").lower() == "100-continue":
            self._h2.send_headers(stream.number, [(":status", "100")])
            self._flush()
        async with self._clients.session.request(
            pseudo[":method"],
            url,
            headers=end_to_end(given),
            data=self._body(stream) if has_body else None,
            allow_redirects=False,
        ) as response:
            kept = [(name.lower(), value) for name, value in end_to_end(response.headers).items()]
            self._h2.send_headers(stream.number, [(":status", str(response.status)), *kept])
            self._flush()
            async for data in response.content.iter_any():
                await self._send(stream, data)
        self._h2.end_stream(stream.number)

    async def _body(self, stream: _Stream) -> AsyncIterator[bytes]:
        while event := await stream.body.get():
            self._acknowledge(event)
            self._flush()
            yield event.data

    async def _send(self, stream: _Stream, data: bytes) -> None:
        while data:
            await self.writable.wait()
            room = min(self._h2.local_flow_control_window(stream.number), self._h2.max_outbound_frame_size)
            if room > 0:
                self._h2.send_data(stream.number, data[:room])
                self._flush()
                data = data[room:]
            else:
                await asyncio.wait_for(self._wait_for_room(stream), self._stall_seconds)

    async def _wait_for_room(self, stream: _Stream) -> None:
        while self._h2.local_flow_control_window(stream.number) <= 0:
            self._window_grew.clear()
            await self._window_grew.wait()

    def _end(self, stream: _Stream, task: asyncio.Task[None]) -> None:
        """Reset a stream that is still open: its reply was cut short, or it came before the whole body."""
        self._clients.streams -= 1
        self._last_traffic = time.monotonic()
        del self._streams[stream.number]
        has_failed = task.cancelled() or task.exception()
        with contextlib.suppress(ProtocolError):  # it has closed
            self._h2.reset_stream(
                stream.number, ErrorCodes.INTERNAL_ERROR if has_failed else ErrorCodes.NO_ERROR
            )
        while not stream.body.empty() and (event := stream.body.get_nowait()):
            self._acknowledge(event)
        self._flush()

    def _acknowledge(self, event: Any) -> None:
        self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)

    def _flush(self) -> None:
        if (data := self._h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)
