"""Give all of a pod's processes one record under Dynamo's Kubernetes discovery.

Dynamo keeps one `DynamoWorkerMetadata` for each pod, reads only those that are named after a ready pod, and
takes a process's identity from that name. So several processes would overwrite each other's record, and
take each other's load reports for their own. Here each gets a name of its own, and reaches the API server
through the supervisor. That passes reads on, and writes the union of their records under the pod's name.
"""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import ssl
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from ..handover.relay import LOOPBACK, proxy_session, relay

logger = logging.getLogger(__name__)

_RECORDS = "dynamoworkermetadatas"
_WRITE_SECONDS = 30


class PodRecord:
    """The API server, as the pod's processes see it. Make one with `shared_record`."""

    def __init__(self, settings: Any, session: aiohttp.ClientSession) -> None:
        self._settings, self._session = settings, session  # the former is a kubernetes.client.Configuration
        self.port = 0
        self._suffixes: dict[str, str] = {}  # of each process's name, by its Authorization header
        self._parts: dict[str, dict[str, dict[str, Any]]] = {}  # what each has registered, by that suffix
        self._last: tuple[URL, dict[str, Any]] | None = None  # the address and the record last written
        self._one_at_a_time = asyncio.Lock()
        self._rewrites: set[asyncio.Task[None]] = set()
        self._by_container = os.environ.get("DYN_KUBE_DISCOVERY_MODE") == "container"

    def variables(self, suffix: str) -> dict[str, str]:
        """Return the variables for a process whose name is the pod's, or its container's, plus `suffix`."""
        token = secrets.token_hex(16)
        self._suffixes[f"Bearer {token}"] = suffix
        config = {
            "current-context": "pod",
            "contexts": [{"name": "pod", "context": {"cluster": "supervisor", "user": "process"}}],
            "clusters": [{"name": "supervisor", "cluster": {"server": f"http://{LOOPBACK}:{self.port}"}}],
            "users": [{"name": "process", "user": {"token": token}}],
        }
        file = os.memfd_create("kubeconfig")  # the container may have no writable folder
        os.write(file, json.dumps(config).encode())
        name = "CONTAINER_NAME" if self._by_container else "POD_NAME"
        named = {name: os.environ[name] + suffix} if name in os.environ else {}
        return {"KUBECONFIG": f"/proc/{os.getpid()}/fd/{file}", **named}

    def withdraw(self, suffix: str) -> None:
        """Remove what a process that has ended had registered."""

        async def rewrite() -> None:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # the next write leaves it out too
                await self._write()

        if self._parts.pop(suffix, None):
            self._rewrites.add(task := asyncio.create_task(rewrite()))
            task.add_done_callback(self._rewrites.discard)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (suffix := self._suffixes.get(request.headers.get("authorization", ""))) is None:
            return web.Response(status=401)
        url = URL(self._settings.host.rstrip("/") + request.rel_url.raw_path_qs, encoded=True)
        try:
            if request.method == "GET":
                headers = self._headers(accept=request.headers.get("accept", "application/json"))
                return await relay(request, await self._session.get(url, headers=headers), {})
            if request.method not in ("PATCH", "DELETE") or url.parent.name != _RECORDS:
                return web.Response(status=405)
            if request.method == "DELETE":  # as a process starts: it clears what an earlier one has left
                async with self._one_at_a_time:
                    if self._last is None:
                        return await relay(
                            request, await self._session.delete(url, headers=self._headers()), {}
                        )
                self.withdraw(suffix)
                return web.json_response({"kind": "Status", "status": "Success"})
            record = json.loads(await request.content.read())
            self._parts[suffix] = record["spec"]["data"]
            self._last = self._as_the_pods(url, record, suffix)
            return await asyncio.shield(self._write())
        except (aiohttp.ClientError, TimeoutError) as error:
            logger.warning("The Kubernetes API server cannot be reached: %r", error)
            return web.Response(status=503)

    def _as_the_pods(self, url: URL, record: dict[str, Any], suffix: str) -> tuple[URL, dict[str, Any]]:
        metadata = record["metadata"]
        (owner,) = metadata["ownerReferences"]
        name = owner["name"] = owner["name"].removesuffix(suffix)
        if self._by_container and (container := os.environ["CONTAINER_NAME"]) != "main":
            name += f"-{container}"
        metadata["name"] = name
        metadata.pop("resourceVersion", None)  # the writes are in order already
        return url.with_name(name, keep_query=True), record

    async def _write(self) -> web.Response:
        async with self._one_at_a_time, asyncio.timeout(_WRITE_SECONDS):
            assert self._last
            url, record = self._last
            union: dict[str, dict[str, Any]] = {kind: {} for kind in record["spec"]["data"]}
            for part in self._parts.values():
                for kind, entries in part.items():
                    union.setdefault(kind, {}).update(entries)
            body = json.dumps(record | {"spec": record["spec"] | {"data": union}})
            headers = self._headers(**{"content-type": "application/apply-patch+yaml"})
            async with self._session.patch(url, data=body, headers=headers) as response:
                return web.Response(
                    status=response.status, body=await response.read(), content_type="application/json"
                )

    def _headers(self, **headers: str) -> dict[str, str]:
        """Add the pod's credentials, which the client library renews."""
        return headers | {each["key"]: each["value"] for each in self._settings.auth_settings().values()}


@contextlib.asynccontextmanager
async def shared_record() -> AsyncIterator[PodRecord]:
    """Serve the pod's processes on loopback. Raises `ConnectionError` if no cluster is configured."""
    from kubernetes.client import Configuration  # which is slow to import
    from kubernetes.config import ConfigException, load_config

    settings = Configuration()
    try:
        load_config(client_configuration=settings)
    except ConfigException as error:
        raise ConnectionError(f"Kubernetes discovery finds no cluster: {error}") from None
    tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which many clusters' authorities would fail
    if not settings.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if settings.cert_file:
        tls.load_cert_chain(settings.cert_file, settings.key_file)
    async with proxy_session(aiohttp.TCPConnector(limit=0, ssl=tls)) as session:
        record = PodRecord(settings, session)
        server = web.Server(record.handle, handler_cancellation=True, access_log=None)
        listener = await asyncio.get_running_loop().create_server(server, LOOPBACK, 0)
        record.port = listener.sockets[0].getsockname()[1]
        yield record
