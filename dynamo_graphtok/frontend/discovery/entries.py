"""What Dynamo keeps in discovery, and what is needed of the place where a deployment keeps it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

# Each kind of entry, by its name in a Kubernetes record, with its folder in etcd or on disk.
BUCKETS = {
    "endpoints": "v1/instances",
    "event_channels": "v1/event_channels",
    "event_sources": "v1/event_sources",
    "model_cards": "v1/mdc",
}
_FIELDS: dict[str, dict[str, type]] = {
    "endpoints": {"type": str, "endpoint": str},
    "event_channels": {"type": str, "topic": str},
    "event_sources": {"type": str},
    "model_cards": {"type": str, "namespace": str, "component": str, "endpoint": str, "card_json": dict},
}
LEASE_SECONDS = 10  # an entry in etcd or on disk expires this long after it was last renewed
ENTRIES_PATH = "/entries"  # where the hub lists the entries of one kind, as they are


class EntryKey(NamedTuple):
    kind: str
    path: str


Entry = dict[str, Any]
Entries = dict[EntryKey, Entry]
RecordData = dict[str, dict[str, Entry]]  # a Kubernetes record's entries, by kind and then by path


def from_record(data: RecordData) -> Entries:
    """The API server stores a kind whose last entry was removed as null."""
    kinds = ((kind, data[kind]) for kind in BUCKETS if isinstance(data.get(kind), dict))
    return {EntryKey(kind, path): entry for kind, entries in kinds for path, entry in entries.items()}


def is_readable(key: EntryKey, entry: Any) -> bool:
    """Tell whether an entry has the fields that are read here. Dynamo would skip one that lacks any."""
    fields = _FIELDS[key.kind].items()
    return isinstance(entry, dict) and all(isinstance(entry.get(name), kind) for name, kind in fields)


def to_record(entries: Entries) -> RecordData:
    return {kind: {key.path: entry for key, entry in entries.items() if key.kind == kind} for kind in BUCKETS}


def record(name: str, pod_name: str, pod_uid: str, entries: Entries) -> dict[str, Any]:
    """Return the Kubernetes object in which a pod registers entries."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod_name, "uid": pod_uid, "controller": True}
    return {
        "apiVersion": "nvidia.com/v1alpha1",
        "kind": "DynamoWorkerMetadata",
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {"data": to_record(entries)},
    }


class DiscoveryBackend(Protocol):
    """etcd, Kubernetes or a folder. The caller logs what a method raises, and calls it again."""

    async def follow(self, on_change: Callable[[Entries], None]) -> None:
        """Report all the entries, and again whenever they have changed, until the connection fails."""

    async def publish(self, entries: Entries) -> None:
        """Make these the pod's entries. It is called again well within `LEASE_SECONDS`, to renew them."""
