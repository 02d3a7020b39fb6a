"""The request headers with which a client steers Dynamo's router, or passes values on to the worker."""

import re
import urllib.parse
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from multidict import CIMultiDictProxy

from dynamo_graphtok.chat.outcomes import Refusal

TENANT = "x-tenant-id"
TRACE_HEADERS = ("traceparent", "tracestate", "x-request-id", "x-dynamo-request-id")

_U32, _I32, _U64 = range(1 << 32), range(-(1 << 31), 1 << 31), range(1 << 64)
# A routing hint, the values that it takes, and its headers in Dynamo's order of preference.
_HINTS = (
    ("backend_instance_id", _U64, ("x-dynamo-worker-instance-id", "x-worker-instance-id")),
    ("decode_worker_id", _U64, ("x-dynamo-worker-instance-id", "x-worker-instance-id")),
    ("prefill_worker_id", _U64, ("x-dynamo-prefill-instance-id", "x-prefill-instance-id")),
    ("dp_rank", _U32, ("x-dynamo-dp-rank", "x-dp-rank", "x-data-parallel-rank")),
    ("prefill_dp_rank", _U32[:-1], ("x-dynamo-prefill-dp-rank", "x-prefill-dp-rank")),
    ("priority", _I32, ("x-dynamo-request-priority",)),
    ("strict_priority", _U32, ("x-dynamo-request-strict-priority",)),
)
HINT_HEADERS = tuple({header for _, _, headers in _HINTS for header in headers})
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_MAX_METADATA_ENTRIES, _MAX_METADATA_BYTES = 64, 64 << 10


def routing_hints(headers: CIMultiDictProxy[str]) -> dict[str, Any]:
    """Return the hints that override those of `nvext`. As in Dynamo, a malformed one is ignored."""
    hints: dict[str, Any] = {}
    if any(map(headers.__contains__, HINT_HEADERS)):
        for hint, valid, names in _HINTS:
            text = next((headers[name] for name in names if name in headers), "")
            if _INTEGER.fullmatch(text) and int(text) in valid:
                hints[hint] = int(text)
    return hints


def salt(headers: CIMultiDictProxy[str], nvext_salt: str | None, cache_salt: str | None) -> str | None:
    """Return the one of a request's salts that separates its KV cache from other tenants'."""
    tenant = headers.get(TENANT, "")
    if not tenant.isascii():  # Dynamo would ignore it, and the tenant would share the cache of all such
        tenant = urllib.parse.quote(tenant, errors="surrogateescape")
    return tenant or nvext_salt or cache_salt or None


def request_id(headers: CIMultiDictProxy[str]) -> str | None:
    """Return the id that the client chose, if it is a UUID."""
    if (given := headers.get("x-dynamo-request-id")) is None:
        return None
    try:
        uuid.UUID(given)
    except ValueError:
        return None
    return given


def metadata(headers: CIMultiDictProxy[str], prefix: str) -> dict[str, str]:
    """Return the values of the headers that begin with `prefix`, less credentials."""
    found: dict[str, str] = {}
    for name, value in headers.items():
        if (name := name.lower()).startswith(prefix) and value.isascii():
            key = name.removeprefix(prefix)
            if key != "authorization" and not value.lower().startswith("bearer "):
                found.setdefault(key, value)
    size = sum(len(key) + len(value) for key, value in found.items())
    if len(found) > _MAX_METADATA_ENTRIES or size > _MAX_METADATA_BYTES:
        limits = f"{_MAX_METADATA_ENTRIES} values or {_MAX_METADATA_BYTES} bytes"
        raise Refusal(400, f"The headers that begin with {prefix} have more than {limits}.")
    return found


def tenant_scope(tenants: Sequence[str], salts: Iterable[str | None]) -> tuple[object, ...]:
    """Requests share nothing unless all of their salts are the same, whichever one Dynamo obeys."""
    return *tenants, sorted(filter(None, salts))
