"""Agents that send mixed requests and check each reply, beside clients that stall."""

import asyncio
import collections
import contextlib
import json
import random
import socket
from typing import NamedTuple

import aiohttp

from dynamo_graphtok.local.processes import HOST
from tests.frontend.soak import dialects
from tests.frontend.soak.conversations import (
    FAMILY,
    REPLIES,
    Conversation,
    Exchange,
    Reply,
    begun,
    rewritten,
    some_text,
)
from tests.frontend.soak.dialects import COMPLETIONS
from tests.support.families import expected, reference
from tests.support.pair import ANTHROPIC, BY_STOCK, CHAT, RESPONSES
from tests.support.raw import post_head

AGENTS = 8
HUGE = 7  # the seed of a reply that overflows the sockets' buffers
HUNG_SECONDS = 200
_PATHS = [CHAT, RESPONSES, ANTHROPIC, COMPLETIONS, CHAT, RESPONSES, ANTHROPIC, CHAT]
_MANNERS = {"reads": 74, "reads slowly": 6, "leaves": 8, "vanishes": 6, "is malformed": 6}
_RIGHT_OUTCOMES = {
    "reads": {"whole"},
    "reads slowly": {"whole"},
    "leaves": {"left"},
    "vanishes": {"left", "whole"},
    "is malformed": {400},
    "stalls in its upload": {408},
    "stops reading": {"disconnected"},
}
_ERRORS = {"error event", 500, 502, 503}
_LONGEST_CONVERSATION = 12
_FIRST_NUMBER = 10_000


class Request(NamedTuple):
    path: str
    body: dict
    conversation: Conversation

    @property
    def is_by_stock(self):
        return "nvext" in self.body

    def ids(self):
        """A completion's prompt is taken as it is, so a forged token counts there."""
        conversation = self.conversation
        return expected(FAMILY, conversation.text()) if self.path == COMPLETIONS else conversation.ids()


class Traffic:
    """Every request has a limit of tokens of its own, by which a worker's record is matched to it.

    Attributes:
        outages: The kinds of process that have been killed, in order.
        recoveries: How many of those outages are over.
        seen: Counts of each manner's outcomes, and of the features of requests that got a whole reply.
        unrecorded: The numbers of the requests that got a whole reply, until `check_prompts` has seen them.
    """

    def __init__(self, port):
        self._port, self._rng = port, random.Random(0)
        self._agents = [self._agent(random.Random(number), _PATHS[number]) for number in range(AGENTS)]
        self._prompts, self._stalled = {}, {}
        self.outages, self.recoveries = [], 0
        self.seen, self.unrecorded = collections.Counter(), set()

    async def __aenter__(self):
        self._session = aiohttp.ClientSession(f"http://{HOST}:{self._port}")
        self._slow_session = aiohttp.ClientSession(
            f"http://{HOST}:{self._port}",
            connector=aiohttp.TCPConnector(socket_factory=lambda _: _narrow_socket()),
            read_bufsize=1024,
        )
        return self

    async def __aexit__(self, *_):
        await self._session.close()
        await self._slow_session.close()

    @property
    def sent(self):
        return len(self._prompts)

    async def run(self, count, on_third=None):
        """Send `count` requests. `on_third` is called when a third of them have begun."""
        numbers = iter(range(count))

        async def drive(agent):
            for number in numbers:
                if on_third and number == count // 3:
                    on_third()
                await anext(agent)

        await asyncio.gather(*map(drive, self._agents))

    def stall(self):
        """Start each kind of client that stalls, unless the last one is still there."""
        for manner, client in (
            ("stalls in its upload", self._upload_half),
            ("stops reading", self._read_none),
        ):
            if task := self._stalled.get(manner):
                if not task.done():
                    continue
                task.result()
            conversation = begun(self._rng)
            body = dialects.chat_request(conversation) | {"seed": HUGE, "logprobs": True, "top_logprobs": 20}
            request = self._numbered(CHAT, body | {"stream": True}, conversation)
            self._stalled[manner] = asyncio.create_task(self._judge(manner, request, client(request)))

    async def wait_for_stalled(self):
        await asyncio.gather(*self._stalled.values())

    def check_prompts(self, records):
        for record in records:
            number = record["stop_conditions"]["max_tokens"]
            request, ids = self._prompts[number], record["token_ids"]
            assert ids == request.ids(), (request.path, reference(FAMILY).decode(ids, False))
            self.unrecorded.discard(number)
            self.seen["prompts checked"] += 1

    async def _agent(self, rng, path):
        """Send one request at each step. The conversation grows by each reply that arrives."""
        conversation, previous = begun(rng), None
        while True:
            manner = rng.choices(list(_MANNERS), _MANNERS.values())[0]
            request = self._numbered(path, _body(rng, path, conversation, previous, manner), conversation)
            if received := await self._judge(manner, request, self._send(manner, request)):
                choice, previous = received.choices[0], received.response_id
                exchange = Exchange(choice.reply, some_text(rng), choice.call_id)
                conversation = conversation._replace(exchanges=(*conversation.exchanges, exchange))
                if len(conversation.exchanges) > rng.randint(1, 3) * _LONGEST_CONVERSATION // 3:
                    conversation, previous = begun(rng), None
                elif rng.random() < 0.1:
                    conversation, previous = rewritten(rng, conversation), None
            yield

    def _numbered(self, path, body, conversation):
        number = _FIRST_NUMBER + self.sent
        limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
        request = Request(path, {"model": "m", limit: number, **body}, conversation)
        self._prompts[number] = request._replace(body={})
        return request

    async def _judge(self, manner, request, sending):
        """Check how a request ends, given the outages that it met. Returns its reply, if that is whole."""
        recoveries = self.recoveries
        try:
            outcome, detail = await asyncio.wait_for(sending, HUNG_SECONDS)
        except TimeoutError:
            outcome, detail = "hung", None
        except (aiohttp.ClientError, ConnectionError) as error:
            outcome, detail = "disconnected", error
        outages, allowed = self.outages[recoveries:], set(_RIGHT_OUTCOMES[manner])
        if "replica" in outages:
            allowed.add("disconnected")
        if "worker" in outages or ("stock frontend" in outages and request.is_by_stock):
            allowed |= _ERRORS
        assert outcome in allowed, (manner, outages, request.path, request.is_by_stock, detail)
        self.seen[manner, outcome] += 1
        if outcome != "whole":
            return None
        self._check_reply(request, detail)
        return detail

    def _check_reply(self, request, received):
        path, body, _ = request
        scripts = {Reply(each.raw) if path == COMPLETIONS else each: each for each in REPLIES}
        assert sorted(received.choices) == list(range(body.get("n", 1))), body
        for choice in received.choices.values():
            assert choice.is_finished and choice.reply in scripts, (choice, body)
            assert choice.logprobs == (len(scripts[choice.reply].ids) if "logprobs" in body else 0), body
            self.seen[path] += 1
            self.seen[path, "call in pieces"] += sum(map(bool, choice.arguments)) > 1
        assert received.prompt_tokens == len(request.ids()), body
        self.unrecorded.add(body.get("max_tokens") or body["max_output_tokens"])
        self.seen.update(body.keys() & {"n", "logprobs", "nvext", "previous_response_id"})

    async def _send(self, manner, request):
        data = json.dumps(request.body).encode()[: -2 if manner == "is malformed" else None]
        session = self._slow_session if manner == "reads slowly" else self._session
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(self._rng.uniform(0.001, 0.05) if manner == "vanishes" else None),
                session.post(
                    request.path, data=data, headers={"content-type": "application/json"}
                ) as response,
            ):
                page = bytearray()
                async for piece in response.content.iter_any():
                    page += piece
                    if manner == "leaves" and response.ok:
                        response.close()
                        return "left", None
                    if manner == "reads slowly":
                        await asyncio.sleep(0.005)
                if not response.ok:
                    return response.status, page
                self.seen[response.headers["x-graphtok-engine"]] += 1
                received = dialects.read(request.path, page, request.body["stream"])
                return ("whole", received) if received else ("error event", page[-500:])
        return "left", None

    @contextlib.asynccontextmanager
    async def _posted(self, request, missing_bytes):
        loop, data = asyncio.get_running_loop(), json.dumps(request.body).encode()
        with _narrow_socket() as connection:
            await loop.sock_connect(connection, (HOST, self._port))
            head = post_head(request.path, f"content-length: {len(data)}")
            await loop.sock_sendall(connection, head + data[: len(data) - missing_bytes])
            yield connection

    async def _upload_half(self, request):
        async with self._posted(request, 500) as connection:
            return await _status(connection), None

    async def _read_none(self, request):
        async with self._posted(request, 0) as connection:
            if (status := await _status(connection)) != 200:
                return status, None
            # The server drops the connection silently, which only a probe reveals.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                connection.setsockopt(socket.IPPROTO_TCP, option, 1)
            while not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                await asyncio.sleep(0.1)
            return "disconnected", None


def _body(rng, path, conversation, previous, manner):
    body = {"stream": manner == "leaves" or rng.random() < 0.6}
    if rng.random() < 0.2:
        body |= BY_STOCK
    if path == RESPONSES:
        return body | dialects.responses_request(conversation, rng.choice([previous, previous, None]))
    if rng.random() < 0.1:
        body["cache_salt"] = "salt"
    if path == ANTHROPIC:
        return body | dialects.messages_request(conversation)
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    if rng.random() < 0.2:
        body["n"] = 2
    if rng.random() < 0.2:
        body |= {"logprobs": True, "top_logprobs": 1} if path == CHAT else {"logprobs": 1}
    return body | (dialects.chat_request(conversation) if path == CHAT else {"prompt": conversation.text()})


def _narrow_socket():
    connection = socket.socket()
    connection.setblocking(False)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    return connection


async def _status(connection):
    start = await asyncio.get_running_loop().sock_recv(connection, len("HTTP/1.1 200"))
    return int(start.split()[1]) if start else "disconnected"
