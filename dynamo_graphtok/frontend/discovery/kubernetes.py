"""Dynamo's `kubernetes` discovery: each pod has a record of its entries, which counts while it is ready."""

import asyncio
import os
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_config

from .entries import Entries, from_record, record

_RECORDS = "apis/nvidia.com/v1alpha1/namespaces/{}/dynamoworkermetadatas"
_PODS = "api/v1/namespaces/{}/pods"
_SLICES = "apis/discovery.k8s.io/v1/namespaces/{}/endpointslices"
_DISCOVERED = {"labelSelector": "nvidia.com/dynamo-discovery-enabled=true"}
_WATCH_SECONDS = 290
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=_WATCH_SECONDS + 10)
_WRITE_TIMEOUT = aiohttp.ClientTimeout(30)
_LONGEST_LINE = 8 << 20  # etcd limits an object to 1.5 MiB

Objects = dict[str, Any]  # what is kept of each object of one kind, by its name
Owner = tuple[str, str]  # a record's name, and its pod's uid


def _about_pod(name: str) -> str | None:
    """Read one of the pod's own fields as Dynamo does, from a mounted file or else from a variable."""
    file = Path("/etc/podinfo", name.lower())
    return (file.read_text().strip() if file.exists() else None) or os.environ.get(name)


def _record_name(pod: str, container: str) -> str:
    return pod if container == "main" else f"{pod}-{container}"


def _ready_containers(pod: Any) -> Iterator[Owner]:
    for status in pod.get("status", {}).get("containerStatuses") or ():
        if status["ready"]:
            yield _record_name(pod["metadata"]["name"], status["name"]), pod["metadata"]["uid"]


def _ready_pods(endpoint_slice: Any) -> Iterator[Owner]:
    for endpoint in endpoint_slice.get("endpoints") or ():
        if endpoint.get("conditions", {}).get("ready") and (pod := endpoint.get("targetRef")):
            yield pod.get("name"), pod.get("uid")


def _registered(stored: Any) -> tuple[str | None, Entries] | None:
    """Return the uid of a record's pod and its entries, or None while it has no data."""
    owners = stored["metadata"].get("ownerReferences", ())
    uid = next((owner["uid"] for owner in owners if owner["kind"] == "Pod"), None)
    data = (stored.get("spec") or {}).get("data")
    return (uid, from_record(data)) if isinstance(data, dict) else None


class KubernetesDiscovery:
    """Raises `ConnectionError` if no cluster is configured, or this pod is not named."""

    def __init__(self) -> None:
        self._settings = settings = Configuration()
        try:
            load_config(client_configuration=settings)
        except ConfigException as error:
            raise ConnectionError(f"Kubernetes discovery finds no cluster: {error}") from None
        self._tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which many clusters' authorities would fail
        if not settings.verify_ssl:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        if settings.cert_file:
            self._tls.load_cert_chain(settings.cert_file, settings.key_file)

        self._by_container = os.environ.get("DYN_KUBE_DISCOVERY_MODE") == "container"
        pod, uid = _about_pod("POD_NAME"), _about_pod("POD_UID")
        container = os.environ.get("CONTAINER_NAME") if self._by_container else "main"
        if not (pod and uid and container):
            raise ConnectionError(
                "Kubernetes discovery needs POD_NAME and POD_UID, and CONTAINER_NAME in container mode"
            )
        self._identity = _record_name(pod, container), pod, uid
        self._namespace = _about_pod("POD_NAMESPACE") or "default"
        self._published: Entries | None = None  # an earlier container may have left some

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            self._settings.host.rstrip("/") + "/",
            connector=aiohttp.TCPConnector(ssl=self._tls),
            timeout=_TIMEOUT,
            raise_for_status=True,
        )

    def _credentials(self) -> dict[str, str]:
        """Return the pod's credentials as headers. The client library renews them."""
        return {each["key"]: each["value"] for each in self._settings.auth_settings().values()}

    async def follow(self, on_change: Callable[[Entries], None]) -> None:
        path, find_ready = (_PODS, _ready_containers) if self._by_container else (_SLICES, _ready_pods)
        kinds: dict[str, Objects] = {}

        def report() -> None:
            if len(kinds) == 2:
                ready, entries = set().union(*kinds[path].values()), {}
                for name, (uid, own) in kinds[_RECORDS].items():
                    if (name, uid) in ready:
                        entries.update(own)
                on_change(entries)

        async def mirror(path: str, query: dict[str, str], read: Callable[[Any], Any]) -> None:
            def note(objects: Objects, stored: Any) -> None:
                if (kept := read(stored)) is not None:
                    objects[stored["metadata"]["name"]] = kept

            url = path.format(self._namespace)
            async with session.get(url, params=query, headers=self._credentials()) as response:
                listing = orjson.loads(await response.read())
            objects, version = kinds.setdefault(path, {}), listing["metadata"]["resourceVersion"]
            for stored in listing.pop("items"):
                note(objects, stored)
            report()
            watch = query | {
                "watch": "true",
                "allowWatchBookmarks": "true",
                "timeoutSeconds": str(_WATCH_SECONDS),
            }
            while True:
                resumed = watch | {"resourceVersion": version}
                async with session.get(url, params=resumed, headers=self._credentials()) as response:
                    while line := await response.content.readline(max_line_length=_LONGEST_LINE):
                        change, stored = (event := orjson.loads(line))["type"], event["object"]
                        if change == "ERROR":
                            raise ConnectionError(stored.get("message"))
                        version = stored["metadata"]["resourceVersion"]
                        if change == "DELETED":
                            objects.pop(stored["metadata"]["name"], None)
                        elif change != "BOOKMARK":
                            note(objects, stored)
                        report()
                await asyncio.sleep(0.1)  # a server that is shutting down ends each watch at once

        async with self._session() as session, asyncio.TaskGroup() as group:
            group.create_task(mirror(_RECORDS, {}, _registered))
            group.create_task(mirror(path, _DISCOVERED, lambda stored: set(find_ready(stored))))

    async def publish(self, entries: Entries) -> None:
        if entries == self._published:
            return
        self._published = None
        async with self._session() as session:
            await session.patch(
                f"{_RECORDS.format(self._namespace)}/{self._identity[0]}",
                params={"force": "true", "fieldManager": "dynamo-worker"},
                data=orjson.dumps(record(*self._identity, entries)),
                headers=self._credentials() | {"content-type": "application/apply-patch+yaml"},
                timeout=_WRITE_TIMEOUT,
            )
        self._published = entries
