"""Compare what a worker gets from this frontend with what it gets from stock Dynamo."""

import contextlib
import http.client
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dynamo_graphtok.inputs.requests import ChatBody

from .cluster import Cluster
from .models import Model
from .processes import HOST

CHAT = "/v1/chat/completions"
_EARLIER_TURNS = 2
_SECONDS = 300
_OURS_ALONE = (("sampling_options", "stream_interval"), ("nvext", "token_in"), ("nvext", "extra_fields"))

Headers = Mapping[str, str] | Iterable[tuple[str, str]]


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def handover(self) -> str | None:
        return self.headers["x-graphtok-handover"]


def begin(port: int, path: str, body: Any = None, headers: Headers = ()) -> http.client.HTTPConnection:
    """Send a POST with `body`, as bytes or as a value for JSON, or else a GET. Return the open connection."""
    connection = http.client.HTTPConnection(HOST, port, timeout=_SECONDS)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
    connection.request(
        "GET" if body is None else "POST", path, data, {"content-type": "application/json", **dict(headers)}
    )
    return connection


def ask(port: int, path: str, body: Any = None, headers: Headers = ()) -> Answer:
    """Like `begin`, but wait for the whole answer."""
    with contextlib.closing(begin(port, path, body, headers)) as connection:
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode(errors="replace"))


class FrontendPair:
    """Both frontends before one worker that records what it gets. `flags` are for this project's."""

    def __init__(self, cluster: Cluster, models: Sequence[Model], flags: Sequence[str] = ()) -> None:
        shared = ["--enable-anthropic-api", "--router-mode", "kv", "--no-router-kv-events"]
        self.worker = cluster.scripted_worker(*models, record=True)
        self.stock = cluster.frontend(stock=True, flags=shared).ports[0]
        self.frontend = cluster.frontend(flags=[*shared, *flags])
        self.ours = self.frontend.ports[0]
        cluster.wait_ready()

    def sent(
        self, port: int, path: str, body: Any, headers: Headers = ()
    ) -> tuple[Answer, list[dict[str, Any]]]:
        """Return the answer, and what the worker got, less what tells the two frontends apart by design."""
        self.worker.forget()
        answer = ask(port, path, body, headers)
        return answer, [_comparable(request) for request in self.worker.requests()]

    def compare(self, body: ChatBody) -> tuple[bool, str]:
        """Tell whether the worker gets the same from both, and describe what happened."""
        theirs, expected = self.sent(self.stock, CHAT, body)
        ours, got = self.sent(self.ours, CHAT, body)
        verdict = "as stock"
        if ours.status == 200 and got != expected:
            filled = [{**message, "content": message.get("content") or ""} for message in body["messages"]]
            if filled != body["messages"]:
                theirs, expected = self.sent(self.stock, CHAT, {**body, "messages": filled})
                verdict = 'as stock with "" for null or []'
        if ours.status != theirs.status:
            return False, f"status {ours.status}, and {theirs.status} from stock"
        if got != expected:
            return False, f"differs from stock {_difference(got[0], expected[0]) if got and expected else ''}"
        if ours.status != 200:
            return True, f"refused with {ours.status}, as by stock"
        if ours.handover:
            return True, f"handed over ({ours.handover}), {verdict}"
        tokens, engine, ms = (
            ours.headers[f"x-graphtok-{name}"] for name in ("tokens", "engine", "tokenize-ms")
        )
        return True, f"{tokens:>8} tokens  {engine:<9} {ms:>9} ms  {verdict}"


def _comparable(request: dict[str, Any]) -> dict[str, Any]:
    """Leave out the request's id, our request for larger chunks, and what makes stock only a router."""
    extra = request.get("extra_args") or {}
    request["output_options"].pop("return_tokens_as_token_ids", None)
    for group, name in _OURS_ALONE:
        if name in extra.get(group, ()):
            del extra[group][name]
            if not extra[group]:
                del extra[group]
    return {**request, "id": None, "extra_args": extra}


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    if (ids := ours["token_ids"]) != (expected := theirs["token_ids"]):
        pairs = enumerate(zip(ids, expected, strict=False))
        place = next((index for index, (one, other) in pairs if one != other), min(len(ids), len(expected)))
        return f"from token {place} on ({len(ids)} tokens, and {len(expected)} from stock)"
    return "in " + ", ".join(name for name in ours | theirs if ours.get(name) != theirs.get(name))


def with_earlier_turns(body: ChatBody) -> Iterator[ChatBody]:
    """Yield the requests that an agent sent just before this one, and then this one."""
    messages = body["messages"]
    replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    for end in [*replies[-_EARLIER_TURNS:], None]:
        yield {**body, "messages": messages[:end]}
