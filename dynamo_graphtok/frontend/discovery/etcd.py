"""Dynamo's `etcd` discovery, set up by the same variables as Dynamo's own client.

It uses aetcd's gRPC stubs, since that library's client has no TLS and takes only one endpoint.
"""

import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Callable

import grpc
import orjson
from aetcd import rpc
from yarl import URL

from .entries import BUCKETS, LEASE_SECONDS, Entries, EntryKey

_KINDS = {bucket.encode(): kind for kind, bucket in BUCKETS.items()}
_EVERYTHING = {"key": b"v1/", "range_end": b"v10"}  # "0" comes after "/"
_TLS = ("ETCD_AUTH_CA", "ETCD_AUTH_CLIENT_KEY", "ETCD_AUTH_CLIENT_CERT")  # each holds PEM, not a path
_CALL_SECONDS = 10
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 15_000),  # finds a server that has vanished without closing the connection
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the last one's back-off
)

Metadata = tuple[tuple[str, str], ...]


def _note(entries: Entries, stored: rpc.KeyValue) -> None:
    """Apply a stored value, which is empty for a key that was deleted."""
    *bucket, path = stored.key.split(b"/", 2)
    if kind := _KINDS.get(b"/".join(bucket)):
        key = EntryKey(kind, path.decode(errors="replace"))
        try:
            entries[key] = orjson.loads(stored.value)
        except orjson.JSONDecodeError:
            entries.pop(key, None)


def _stored_key(key: EntryKey) -> bytes:
    return f"{BUCKETS[key.kind]}/{key.path}".encode()


class EtcdDiscovery:
    def __init__(self) -> None:
        listed = os.environ.get("ETCD_ENDPOINTS") or "http://localhost:2379"
        addresses = [each.strip() for each in listed.split(",")]
        self._endpoints = itertools.cycle(URL(each if "://" in each else f"//{each}") for each in addresses)
        self._endpoint = next(self._endpoints)
        self._lease = 0
        self._published: Entries = {}

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[tuple[rpc.Channel, Metadata]]:
        """Connect and log in. After a failure, the next call tries the next endpoint."""
        url, pems = self._endpoint, [os.environb.get(name.encode()) for name in _TLS]
        target = f"{url.host_subcomponent}:{url.port or 2379}"
        if url.scheme == "https" or (not url.scheme and all(pems)):
            channel = rpc.secure_channel(target, grpc.ssl_channel_credentials(*pems), _CHANNEL_OPTIONS)
        else:
            channel = rpc.insecure_channel(target, _CHANNEL_OPTIONS)
        try:
            metadata: Metadata = (("hasleader", "true"),)  # a member that is cut off then ends our watch
            if user := os.environ.get("ETCD_AUTH_USERNAME"):
                login = rpc.AuthenticateRequest(name=user, password=os.environ.get("ETCD_AUTH_PASSWORD"))
                granted = await rpc.AuthStub(channel).Authenticate(login, timeout=_CALL_SECONDS)
                metadata += (("token", granted.token),)
            yield channel, metadata
        except rpc.AioRpcError as error:
            if url is self._endpoint:
                self._endpoint = next(self._endpoints)
            raise ConnectionError(f"etcd at {target}: {error.details()}") from None
        finally:
            await channel.close()

    async def follow(self, on_change: Callable[[Entries], None]) -> None:
        async with self._connect() as (channel, metadata):
            listing = await rpc.KVStub(channel).Range(
                rpc.RangeRequest(**_EVERYTHING), metadata=metadata, timeout=_CALL_SECONDS
            )
            entries: Entries = {}
            for stored in listing.kvs:
                _note(entries, stored)
            on_change(dict(entries))
            start = rpc.WatchCreateRequest(**_EVERYTHING, start_revision=listing.header.revision + 1)
            watch = rpc.WatchStub(channel).Watch([rpc.WatchRequest(create_request=start)], metadata=metadata)
            async for response in watch:
                if response.canceled:
                    raise ConnectionError(f"etcd has ended the watch: {response.cancel_reason}")
                for event in response.events:
                    _note(entries, event.kv)
                on_change(dict(entries))

    async def publish(self, entries: Entries) -> None:
        if not entries and not self._published:
            return
        async with self._connect() as (channel, metadata):
            store, leases = rpc.KVStub(channel), rpc.LeaseStub(channel)
            call = {"metadata": metadata, "timeout": _CALL_SECONDS}
            renewal = leases.LeaseKeepAlive([rpc.LeaseKeepAliveRequest(ID=self._lease)], **call)
            if (await anext(aiter(renewal))).TTL <= 0:  # it has expired, and the entries with it
                self._lease = (await leases.LeaseGrant(rpc.LeaseGrantRequest(TTL=LEASE_SECONDS), **call)).ID
                self._published = {}
            for key in self._published.keys() - entries.keys():
                await store.DeleteRange(rpc.DeleteRangeRequest(key=_stored_key(key)), **call)
                del self._published[key]
            for key, entry in entries.items():
                if self._published.get(key) != entry:
                    put = rpc.PutRequest(key=_stored_key(key), value=orjson.dumps(entry), lease=self._lease)
                    await store.Put(put, **call)
                    self._published[key] = entry
