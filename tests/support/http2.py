"""A blocking client for HTTP/2 without TLS, with many streams on one connection."""

import json
import socket
import time
from types import SimpleNamespace

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection


class Http2Client:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=100)
        self._h2 = H2Connection(H2Configuration(header_encoding="utf-8"))
        self._h2.initiate_connection()
        self._answers = {}
        self.pause_seconds = 0  # before each read

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, path, body=None, ends=True):
        """Send a request, or as much of it as the server takes, and return its stream."""
        stream, data = self._h2.get_next_available_stream_id(), json.dumps(body).encode() if body else b""
        answer = self._answers[stream] = SimpleNamespace(body=b"", has_ended=False, was_reset=False)
        headers = {":method": "POST" if body else "GET", ":scheme": "http", ":authority": "h", ":path": path}
        self._h2.send_headers(stream, [*headers.items(), ("content-type", "application/json")], not data)
        while data and not answer.has_ended:
            if room := min(self._h2.local_flow_control_window(stream), self._h2.max_outbound_frame_size):
                self._h2.send_data(stream, data[:room], end_stream=ends and len(data) <= room)
                data = data[room:]
            else:
                self._receive()
        self._flush()
        return stream

    def answer(self, stream):
        """Wait for a response's `status`, `headers` and `body`."""
        while not self._answers[stream].has_ended:
            self._receive()
        return self._answers[stream]

    def allow(self, stream, size):
        """Let the server send this much more without waiting."""
        for window in (None, stream):
            self._h2.increment_flow_control_window(size, window)
        self._flush()

    def cancel(self, stream):
        self._h2.reset_stream(stream)
        self._flush()

    def _flush(self):
        self.socket.sendall(self._h2.data_to_send())

    def _receive(self):
        self._flush()
        time.sleep(self.pause_seconds)
        data = self.socket.recv(1 << 16)
        assert data, "the server closed the connection"
        for event in self._h2.receive_data(data):
            answer = self._answers.get(getattr(event, "stream_id", 0))
            if isinstance(event, events.ResponseReceived):
                answer.headers = dict(event.headers)
                answer.status = int(answer.headers[":status"])
            elif isinstance(event, events.DataReceived):
                answer.body += event.data
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, events.StreamEnded | events.StreamReset):
                answer.was_reset |= isinstance(event, events.StreamReset) and not answer.has_ended
                answer.has_ended = True
