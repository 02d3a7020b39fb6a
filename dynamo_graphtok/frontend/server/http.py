"""One replica's public HTTP server: its routes, its health, and its draining.

The four APIs are served here. Dynamo's own server runs in this process, on loopback, for what only reads
its state, such as the list of models. All other work goes to the stock frontend.
"""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web

from dynamo_graphtok.chat.outcomes import Refusal

from ..apis.base import Api
from ..apis.chat import CHAT, LENIENT_CHAT
from ..apis.completions import COMPLETIONS, LENIENT_COMPLETIONS
from ..apis.messages import COUNT_TOKENS, MESSAGES
from ..apis.responses import INPUT_TOKENS, RESPONSES
from ..compat.failures import KINDS, OVERLOADED
from ..compat.switches import Switches, route
from ..handover.relay import LOOPBACK, Upstream, relay
from ..handover.stock import StockFrontend
from ..metrics.replica import Metrics
from ..models.peers import BUSY_THRESHOLD_PATH, Peers
from ..models.registry import LoadTokenizer, ModelRegistry
from ..options import FrontendOptions
from ..prompt.history import History
from ..stored.responses import StoredResponses
from . import counting
from .admission import Place, Queue
from .connection import Connection, upgrade
from .drain import SHUTTING_DOWN, Drain
from .gate import Gate
from .http2 import Http2Clients
from .path import RequestPath, Transfer

logger = logging.getLogger(__name__)

STOCK_METRICS_PATH = "/metrics/stock"

Handler = Callable[[web.BaseRequest, Api], Awaitable[web.StreamResponse]]


def _routes(path: RequestPath) -> dict[str, tuple[Api, Handler]]:
    responses, messages = route("RESPONSES", "/v1/responses"), route("ANTHROPIC", "/v1/messages")
    is_lenient = path.switches.ignore_unknown_fields
    chat, completions = (LENIENT_CHAT, LENIENT_COMPLETIONS) if is_lenient else (CHAT, COMPLETIONS)
    count_input = functools.partial(counting.count_tokens, path, {"object": "response.input_tokens"})
    routes: dict[str, tuple[Api, Handler]] = {
        route("CHAT", "/v1/chat/completions"): (chat, path.generate),
        route("CMP", "/v1/completions"): (completions, path.generate),
        responses: (RESPONSES, path.generate),
        f"{responses}/input_tokens": (INPUT_TOKENS, count_input),
        "/tokenize": (counting.TOKENIZE, functools.partial(counting.tokenize, path)),
        "/detokenize": (counting.TOKENIZE, functools.partial(counting.detokenize, path)),
    }
    if path.switches.anthropic_api:
        routes[messages] = MESSAGES, path.generate
        routes[f"{messages}/count_tokens"] = COUNT_TOKENS, functools.partial(counting.count_tokens, path, {})
    return routes


class Server:
    """Serves one replica's port.

    Args:
        dynamo: Dynamo's server in this process, whose hook must be `models.factory`.
        peers: The frontend's other processes.
        store: The descriptor of the pod's memory for stored responses.
        on_fatal: Called when the frontend cannot go on.
    """

    def __init__(
        self,
        options: FrontendOptions,
        switches: Switches,
        dynamo: Upstream,
        peers: Peers,
        load_tokenizer: LoadTokenizer,
        history: History,
        store: int,
        on_fatal: Callable[[], None],
    ) -> None:
        self._switches, self._dynamo, self._peers, self._stock = switches, dynamo, peers, peers.stock
        queue = Queue(
            options.max_queue, options.queue_bytes or 0, switches.body_limit_mb, options.stall_seconds
        )
        self._metrics = Metrics(queue, history, switches.metrics_prefix)
        self.models = ModelRegistry(options, switches, dynamo, peers, self._metrics, load_tokenizer, on_fatal)
        handovers = StockFrontend(peers.stock, self.models.listing, options.merge_ms / 1000)
        stored = StoredResponses(options, store)
        self._path = RequestPath(
            queue, Gate(), history, stored, self.models, handovers, self._metrics, switches
        )
        self._routes = _routes(self._path)
        self._health_path, self._metrics_path = route("HEALTH", "/health"), route("METRICS", "/metrics")
        self._server = web.Server(self._handle, handler_cancellation=True)
        self._http2 = Http2Clients()
        self.drain = Drain(self._server, self._http2)
        self._to_shed = 0
        self._listeners: list[asyncio.Server] = []

    async def listen(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._listeners.append(
            await asyncio.get_running_loop().create_server(
                self._connect, sock=listener, ssl=tls, backlog=self._switches.listen_backlog
            )
        )

    async def adopt(self, tls: ssl.SSLContext | None, client: socket.socket) -> None:
        """Serve a connection that the supervisor has accepted, and return when it has closed."""
        with contextlib.suppress(OSError):  # the client has left, or its handshake has failed
            connection = self._connect()  # under TLS, uvloop returns its own protocol in place of this
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client, ssl=tls)
            await connection.closed.wait()

    def shed(self, connections: int) -> None:
        """Have this many connections end after their next response, so that their clients connect anew."""
        self._to_shed = connections

    async def listen_to_peers(self, port: int) -> None:
        """Serve this replica's own health, metrics, models and thresholds on a loopback port."""
        server = web.Server(self._answer_peer, access_log=None)
        self._listeners.append(await asyncio.get_running_loop().create_server(server, LOOPBACK, port))

    def _connect(self) -> Connection:
        return Connection(self._server, self._http2, self._path.queue.stall_seconds)

    async def aclose(self) -> None:
        await self._http2.session.close()
        await self._path.stored.aclose()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        is_work = request.method == "POST"
        api, handler = self._routes.get(request.path, (CHAT, None)) if is_work else (CHAT, None)
        if self._to_shed and not request._message.should_close:
            self._to_shed -= 1
            request._message = request._message._replace(should_close=True)
        if is_work:
            self.drain.work.add(asyncio.current_task())
        try:
            if self.drain.has_begun and (is_work or request.path == self._health_path):
                raise Refusal(503, SHUTTING_DOWN)
            return await (handler(request, api) if handler else self._pass_on(request))
        except Refusal as refusal:
            return self._refuse(refusal, api)
        except web.RequestPayloadError:
            return self._refuse(Refusal(400, "The request's body could not be read."), api)
        except (aiohttp.ClientError, ConnectionError):
            return self._refuse(Refusal(503, KINDS[503].message), api)
        except Exception:
            if request.writer.output_size:  # the response has begun, so only closing it can tell the client
                raise
            logger.exception("A request to %s failed", api.name)
            return self._refuse(Refusal(500, KINDS[500].message), api)
        finally:
            self.drain.work.discard(asyncio.current_task())

    async def _pass_on(self, request: web.BaseRequest) -> web.StreamResponse:
        supervisor = self._peers.supervisor
        if request.path == self._health_path and (
            self.models.warming or (supervisor and (await supervisor.get(self._health_path))[0] != 200)
        ):
            raise Refusal(503, "The tokenizer is warming up.")
        if request.path == self._metrics_path:
            page = (await supervisor.get(self._metrics_path))[1] if supervisor else await self._metrics_page()
            return web.Response(body=page, content_type="text/plain")
        if request.path == STOCK_METRICS_PATH:
            return web.Response(
                body=(await self._stock.get(self._metrics_path))[1], content_type="text/plain"
            )
        if request.method == "GET" and request.headers.get("upgrade", "").lower() == "websocket":
            self._path.counted("route")
            return await upgrade(request, self._stock.port)
        with Place(self._path.queue) as place:
            other = Transfer("route", await place.read(request) if request.body_exists else b"")
            if request.method == "POST" and request.path != BUSY_THRESHOLD_PATH:
                return await self._path.hand_over(request, other, place)
            upstream = await self._dynamo.send(request, other.body)
            if request.method == "POST" and upstream.ok:
                await asyncio.shield(self._peers.set_thresholds(other.body))
        return await relay(request, upstream, {})

    async def _answer_peer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == self._health_path:
            return web.Response(status=503 if self.models.warming else 200)
        with contextlib.suppress(aiohttp.ClientError):
            if request.path == self._metrics_path:
                return web.Response(body=await self._metrics_page())
            if request.method == "GET" or request.path == BUSY_THRESHOLD_PATH:
                return await relay(request, await self._dynamo.send(request, await request.read()), {})
        return web.Response(status=503)

    async def _metrics_page(self) -> bytes:
        _, dynamo_page = await self._dynamo.get(self._metrics_path)
        stock_page = b""
        if self._peers.counts_stock:
            with contextlib.suppress(aiohttp.ClientError):  # it is starting again, from zero
                _, stock_page = await self._stock.get(self._metrics_path)
        return self._metrics.page(dynamo_page.decode(), stock_page.decode())

    def _refuse(self, refusal: Refusal, api: Api) -> web.Response:
        status = self._switches.overload_status if refusal.status == OVERLOADED else refusal.status
        self._metrics.refusals.labels(status).inc()
        error = api.error(refusal)
        if "code" in error:
            error["code"] = status
        headers = {"retry-after": "1"} if refusal.status in (429, OVERLOADED) else None
        return web.json_response(error, status=status, headers=headers)
