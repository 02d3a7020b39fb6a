"""A streaming HTTP client for gevent that costs little beside the server that it tests.

Locust's own clients join the body and wake up for every chunk of the reply. This one sends the body's
pieces as they are, and after the first token lets chunks pile up in the kernel between reads.
"""

import fcntl
import ipaddress
import ssl
import termios
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import gevent
from gevent import socket
from geventhttpclient.response import HTTPParseError, HTTPResponse

from ..workload.apis import APIS, SESSION
from ..workload.traffic import AgentRequest
from .events import ReplyEvents, RequestFailed, excerpt
from .samples import READ_PAUSE
from .target import Target

_READ_BYTES = 1 << 16
_REPLY_TIMEOUTS = 20  # a reply that never ends is cut off after this many timeouts
_MAX_REPLY_BYTES = 64 << 20


class ReplyFacts(NamedTuple):
    """What the server said about a request. Only GraphTok's frontend names an engine or a hand-over."""

    prompt_tokens: int | None = None
    engine: str = ""
    handover: str = ""
    cached_tokens: int | None = None


class _Closed(RequestFailed):
    """The server closed the connection without a byte of reply."""


class _StreamedResponse(HTTPResponse):
    def __init__(self) -> None:
        super().__init__(method="POST")
        self.events = ReplyEvents()
        self.unread = bytearray()  # all of the body, if the status is not 200
        self.size = 0

    def _on_body(self, buf: bytearray) -> None:
        self.unread += buf


class Endpoint:
    """One replica of a target, with as many kept-alive connections as the load needs."""

    def __init__(self, target: Target, replica: int = 0) -> None:
        parts = urlsplit(target.urls[replica])
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = (parts.hostname, parts.port or (443 if self._tls else 80))
        self._timeout, self._quick_acks = target.timeout, target.quick_acks
        self._idle: list[Any] = []
        usual = {"host": parts.netloc, "content-type": "application/json", "accept": "text/event-stream"}
        fields = (header.split(":", 1) for header in target.headers)
        given = {name.lower(): value.strip() for name, value in fields}
        self._heads = {}
        for name, api in APIS.items():
            path = parts.path.removesuffix(APIS["chat"].path) + api.path
            where = parts._replace(scheme="", netloc="", path=path).geturl()
            lines = [f"{field}: {value}" for field, value in (usual | api.headers | given).items()]
            self._heads[name] = "\r\n".join([f"POST {where} HTTP/1.1", *lines, "content-length: "]).encode()

    def send(self, request: AgentRequest, on_token: Callable[[], None]) -> ReplyFacts:
        """Send a request and read all of its reply, calling `on_token` at the first token.

        This uses up `request.pieces`. Raises `RequestFailed` for anything but a whole reply.
        """
        head = self._heads[request.api].replace(SESSION.encode(), request.session)
        pieces = request.pieces
        pieces[0] = head + b"%d\r\n\r\n" % sum(map(len, pieces)) + pieces[0]
        try:
            if self._idle:
                try:
                    return self._exchange(self._idle.pop(), pieces, on_token)
                except _Closed:
                    pass  # servers drop idle connections, which is no fault
            return self._exchange(self._connect(), pieces, on_token)
        except TimeoutError:
            raise RequestFailed(f"timeout: no token for {self._timeout:g} s") from None
        except OSError as error:
            raise RequestFailed(f"connection: {error.strerror or error}") from None
        except HTTPParseError as error:
            raise RequestFailed(f"broken HTTP reply: {error}") from None

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connect(self) -> Any:
        try:
            is_ipv6 = ipaddress.ip_address(self._address[0] or "").version == 6
        except ValueError:
            connection = socket.create_connection(self._address, self._timeout)
        else:  # `create_connection` would look even an address up, on another thread
            connection = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
            connection.settimeout(self._timeout)
            connection.connect(self._address)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            return self._tls.wrap_socket(connection, server_hostname=self._address[0])
        return connection

    def _exchange(self, connection: Any, pieces: list[Any], on_token: Callable[[], None]) -> ReplyFacts:
        response = _StreamedResponse()
        try:
            with gevent.Timeout(self._timeout, TimeoutError):  # keep-alive comments do not extend it
                try:
                    for piece in filter(None, pieces):
                        connection.sendall(piece)
                except ConnectionError:
                    pass  # a server may refuse a body and hang up before its end: read why
                if self._quick_acks:  # sending can turn them off again
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                _read_to_first_token(connection, response)
            on_token()
            pieces.clear()  # thousands of replies may be streaming, so free their requests' bodies
            deadline = time.monotonic() + _REPLY_TIMEOUTS * self._timeout
            while not response.message_complete:
                if time.monotonic() > deadline:
                    raise RequestFailed("timeout: the reply did not end")
                gevent.sleep(READ_PAUSE)
                _receive(connection, response)
                while not response.message_complete and _has_data(connection):
                    _receive(connection, response)
        except BaseException:
            connection.close()
            raise
        if response.should_close():
            connection.close()
        else:
            self._idle.append(connection)
        response.events.finish()
        engine, handover = (str(response.get(f"x-graphtok-{name}", "")) for name in ("engine", "handover"))
        return ReplyFacts(response.events.prompt_tokens, engine, handover, response.events.cached_tokens)


def _has_data(connection: Any) -> bool:
    """Check for unread bytes. One read may leave some: under TLS it returns a single record."""
    return fcntl.ioctl(connection.fileno(), termios.FIONREAD, bytes(4)) != bytes(4)


def _receive(connection: Any, response: _StreamedResponse) -> None:
    try:
        data = connection.recv(_READ_BYTES)
    except ConnectionError:
        data = b""
    if not data and not response.message_begun:
        raise _Closed("connection: closed with no reply")
    try:
        response.feed(data)
    except HTTPParseError:
        if data:
            raise
    if not data and not response.message_complete:
        raise RequestFailed("connection: closed in the middle of the reply")
    response.size += len(data)
    if response.size > _MAX_REPLY_BYTES:
        raise RequestFailed("the reply is over 64 MiB")
    if response.status_code == 200:
        response.events.feed(response.unread)
        response.unread.clear()


def _read_to_first_token(connection: Any, response: _StreamedResponse) -> None:
    while not response.message_complete or response.status_code < 200:
        _receive(connection, response)
        if response.events.has_token:
            return
    if response.status_code != 200:
        raise RequestFailed(f"HTTP {response.status_code}: {excerpt(response.unread)}")
    response.events.finish()
