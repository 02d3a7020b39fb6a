"""The discovery service that the pod's processes use, in place of the deployment's.

Dynamo shows a KV indexer and a router's load reports to the whole deployment. Each pod would then query
every other pod's indexer, and fail with it, and without KV events a second pod could not start at all.
The hub keeps such entries inside the pod. It also removes a process's entries the moment that it ends,
and goes on answering while the deployment's discovery is out of reach.

It speaks the small part of the Kubernetes API that Dynamo uses, which is the simplest of Dynamo's protocols.
Each entry appears as a ready pod with a record of its own.
"""

import asyncio
import contextlib
import hashlib
import itertools
import os
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from dynamo_graphtok.tokenizer.memory import memory_file

from ..handover.relay import LOOPBACK
from .entries import ENTRIES_PATH, Entries, Entry, EntryKey, from_record, record

_KEPT_CHANGES = 10_000  # a watch that is further behind lists the entries again

EntryView = Callable[[Entry], Entry | None]  # gives an entry as one process is to see it, if at all
Readiness = Callable[[], Awaitable[None]]  # returns when others may see a process's first entries


class _Change(NamedTuple):
    version: int
    kind: str  # ADDED, MODIFIED or DELETED
    key: EntryKey
    entry: Entry


def _through(view: EntryView, changes: Iterable[_Change]) -> list[_Change]:
    return [change._replace(entry=entry) for change in changes if (entry := view(change.entry))]


def _as_object(change: _Change, resource: str) -> dict[str, Any]:
    name = hashlib.sha256(repr(change.key).encode()).hexdigest()[:32]
    made: dict[str, Any]
    if resource == "pods":
        container = {"name": "main", "ready": True, "image": "", "imageID": "", "restartCount": 0}
        made = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {},
            "status": {"containerStatuses": [container]},
        }
    else:
        made = record(name, name, name, {change.key: change.entry})
    versions = {"resourceVersion": str(change.version), "generation": change.version}
    return made | {"metadata": {**made["metadata"], "name": name, "uid": name, **versions}}


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(value), content_type="application/json")


class DiscoveryHub:
    """Serves the deployment's entries, and those that the pod's processes register.

    Attributes:
        on_registered: Called with all of the processes' entries, whenever they have changed.
    """

    def __init__(self) -> None:
        self.on_registered: Callable[[Entries], None] = lambda _: None
        self._outside: Entries = {}
        self._views: dict[str, EntryView] = {}  # by each process's token
        self._registered: dict[str, Entries] = {}  # by the same token
        self._readiness: dict[str, Readiness | None] = {}
        self._held: dict[str, asyncio.Task[None]] = {}
        self._latest: dict[EntryKey, _Change] = {}
        self._changes: deque[_Change] = deque(maxlen=_KEPT_CHANGES)
        self._version, self._changed = 1, asyncio.Event()

    async def listen(self) -> None:
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._listener = await asyncio.get_running_loop().create_server(server, LOOPBACK, 0)

    def admit(self, view: EntryView, ready: Readiness | None) -> tuple[dict[str, str], Callable[[], None]]:
        """Return the variables that bring a process here, and what to call each time that it has ended."""
        token, port = secrets.token_hex(16), self._listener.sockets[0].getsockname()[1]
        self._views[token], self._readiness[token] = view, ready
        config = {
            "current-context": "pod",
            "contexts": [{"name": "pod", "context": {"cluster": "supervisor", "user": "process"}}],
            "clusters": [{"name": "supervisor", "cluster": {"server": f"http://{LOOPBACK}:{port}"}}],
            "users": [{"name": "process", "user": {"token": token}}],
        }
        file = memory_file("kubeconfig")  # the container may have no writable folder
        os.write(file, orjson.dumps(config))
        variables = {name: os.environ.get(name, "graphtok") for name in ("POD_NAME", "POD_UID")} | {
            "KUBECONFIG": f"/proc/{os.getpid()}/fd/{file}",
            "DYN_KUBE_DISCOVERY_MODE": "container",
            "CONTAINER_NAME": f"graphtok-{secrets.token_hex(8)}",  # Dynamo hashes it into the process's id
        }
        return variables, lambda: self._take(token, {})

    def show(self, outside: Entries) -> None:
        """Replace the entries from outside the pod."""
        self._outside = outside
        self._compare()

    @property
    def has_models(self) -> bool:
        return any(key.kind == "model_cards" for key in self._outside)

    def _take(self, token: str, entries: Entries) -> None:
        if held := self._held.pop(token, None):
            held.cancel()
        if entries and not self._registered.get(token) and (ready := self._readiness[token]):
            self._held[token] = asyncio.create_task(self._register_when(ready, token, entries))
        else:
            self._register(token, entries)

    async def _register_when(self, ready: Readiness, token: str, entries: Entries) -> None:
        await ready()
        self._register(token, entries)

    def _register(self, token: str, entries: Entries) -> None:
        self._registered[token] = entries
        self.on_registered(self._own())
        self._compare()

    def _own(self) -> Entries:
        return {key: entry for entries in self._registered.values() for key, entry in entries.items()}

    def _compare(self) -> None:
        entries, before = self._outside | self._own(), self._version
        for key in self._latest.keys() - entries.keys():
            self._note("DELETED", key, self._latest.pop(key).entry)
        # Sorted by kind, so that a worker's card comes after the endpoint that it describes.
        for key in sorted(key for key in entries if self._differs(key, entries[key])):
            self._latest[key] = self._note("MODIFIED" if key in self._latest else "ADDED", key, entries[key])
        if self._version != before:
            self._changed.set()
            self._changed = asyncio.Event()

    def _differs(self, key: EntryKey, entry: Entry) -> bool:
        known = self._latest.get(key)
        return known is None or (known.entry is not entry and known.entry != entry)

    def _note(self, kind: str, key: EntryKey, entry: Entry) -> _Change:
        self._version += 1
        self._changes.append(change := _Change(self._version, kind, key, entry))
        return change

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if (view := self._views.get(token)) is None:
            return web.Response(status=401)
        if request.method == "PATCH":
            own = orjson.loads(await request.content.read())
            self._take(token, from_record(own["spec"]["data"]))
            return _json(own)
        if request.method == "DELETE":  # as a process starts, to clear what an earlier one has left
            return _json({"kind": "Status", "status": "Success"})
        if "watch" in request.query:
            return await self._watch(request, view)
        if request.query.get("after") == str(self._version):
            await self._changed.wait()
        seen = _through(view, self._latest.values())
        if request.path == ENTRIES_PATH:
            kind = request.query["kind"]
            return _json([self._version, [change.entry for change in seen if change.key.kind == kind]])
        items = [_as_object(change, request.url.name) for change in seen]
        return _json({"metadata": {"resourceVersion": str(self._version)}, "items": items})

    async def _watch(self, request: web.BaseRequest, view: EntryView) -> web.StreamResponse:
        response, sent = web.StreamResponse(), int(request.query["resourceVersion"])

        async def send(events: list[tuple[str, object]]) -> None:
            lines = (orjson.dumps({"type": kind, "object": made}) + b"\n" for kind, made in events)
            await response.write(b"".join(lines))

        with contextlib.suppress(ConnectionError, TimeoutError):
            await response.prepare(request)
            async with asyncio.timeout(int(request.query["timeoutSeconds"])):
                while (behind := self._version - sent) <= len(self._changes):
                    changed, sent = self._changed, self._version
                    new = reversed([*itertools.islice(reversed(self._changes), behind)])
                    await send([(c.kind, _as_object(c, request.url.name)) for c in _through(view, new)])
                    await changed.wait()
            await send([("ERROR", {"status": "Failure", "reason": "Expired", "code": 410})])
        return response
