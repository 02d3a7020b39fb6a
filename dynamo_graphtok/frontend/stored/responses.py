"""Keep responses, and put them back into the requests that refer to them.

A request that refers to the store is rewritten as the one that a client without a store would have sent, and
then takes the usual path. Its input begins with the same bytes as the last turn's, so it resumes from the
history.

The JSON of a response's input is cut into pieces that are stored under their digests. The turns of one
conversation share all pieces but the last, so each adds only what is new:

    a response's id  ->  the keys of its input's pieces, and of its output items
    an item's id     ->  the item's JSON

Every key is a digest under the tenant's own key, so one tenant finds nothing of another's.
"""

import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import msgspec
import orjson
from blake3 import blake3
from msgspec import Raw, Struct

from dynamo_graphtok.chat.outcomes import Refusal

from ..apis.base import UNREADABLE
from ..apis.raw_json import NULL, raw_fields
from ..apis.responses.items import is_reference
from ..apis.responses.request import ResponsesRequest
from ..compat.headers import tenant_scope
from ..options import FrontendOptions
from ..prompt.aside import parsed
from ..prompt.turn import Turn
from .ring import SharedRing

logger = logging.getLogger(__name__)

Keep = Callable[[Any], Awaitable[None]]  # takes the `ResponsesWriter` of a reply that has ended

_PIECE_BYTES = 32 << 10
_KEY_BYTES = 16
_KEYS_AT_ONCE = 64  # other requests get a turn after each such batch
_PAUSE_SECONDS = 5  # without writes after one has failed, so that requests do not each wait for the store
_KEPT_FOR = "A response is kept for a limited time, and only if `store` is not false."


class DigestStore(Protocol):
    """`SharedRing` or `ValkeyStore`. Their methods raise `OSError` when they cannot be used."""

    @property
    def most_bytes(self) -> int: ...

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    async def put(self, values: Mapping[bytes, bytes | memoryview]) -> None: ...

    async def aclose(self) -> None: ...


class _Salted(Struct):
    cache_salt: str | None = None


class _Referrer(_Salted):
    """The fields of a request that say what it refers to, and whose it is."""

    input: str | list[Raw] | None = None
    previous_response_id: str | None = None
    nvext: _Salted | None = None


class _MaybeReference(Struct, gc=False):
    type: str | None = None
    id: Raw = NULL
    role: Any = None


_referrer = msgspec.json.Decoder(_Referrer).decode
_maybe_reference = msgspec.json.Decoder(_MaybeReference).decode
_string = msgspec.json.Decoder(str).decode
_record = msgspec.msgpack.Decoder(tuple[list[bytes], list[bytes]]).decode


class _TenantKeys:
    """Makes the keys of one tenant's values. As in the history, cache salts separate tenants too."""

    def __init__(self, tenants: Sequence[str], request: Any) -> None:
        salts = request.cache_salt, request.nvext and request.nvext.cache_salt
        owner = ascii(tenant_scope(tenants, salts)).encode()
        self._pieces, self._items, self._responses = (
            blake3(kind + owner).digest() for kind in (b"p", b"i", b"r")
        )

    def piece(self, text: memoryview) -> bytes:
        return blake3(text, key=self._pieces).digest(_KEY_BYTES)

    def item(self, name: str) -> bytes:
        return blake3(name.encode(), key=self._items).digest(_KEY_BYTES)

    def response(self, name: str) -> bytes:
        return blake3(name.encode(), key=self._responses).digest(_KEY_BYTES)


def _question(text: str) -> bytes:
    """Return the item that an `input` which is a string stands for."""
    return orjson.dumps({"role": "user", "content": text})


def _references(body: bytes) -> tuple[_Referrer, list[Raw], list[str | None]]:
    """Return a request, its input's items, and for each the id of the item that it stands for, if any."""
    request = _referrer(body)
    given = [Raw(_question(request.input))] if isinstance(request.input, str) else request.input or []
    names = [_string(item.id) if is_reference(item) else None for item in map(_maybe_reference, given)]
    return request, given, names


def _unknown_response(name: str) -> Refusal:
    message = f"Previous response with id '{name}' not found. {_KEPT_FOR}"
    return Refusal(400, message, code="previous_response_not_found", param="previous_response_id")


def _unknown_item(name: str) -> Refusal:
    return Refusal(404, f"Item with id '{name}' not found. {_KEPT_FOR}", param="input")


class StoredResponses:
    """One replica's access to the store. `ring` is the descriptor of the pod's `ring_memory`."""

    def __init__(self, options: FrontendOptions, ring: int) -> None:
        self._store: DigestStore
        if options.store_url:
            from .valkey_store import ValkeyStore  # most pods need not import its library

            self._store = ValkeyStore(options.store_url, options.store_seconds)
        else:
            self._store = SharedRing(ring, options.store_seconds)
        self._is_on = bool(options.store_url or options.store_bytes)
        self._paused_until = 0.0

    async def aclose(self) -> None:
        await self._store.aclose()

    async def begin(self, turn: Turn, tenants: Sequence[str]) -> Keep | None:
        """Store a request's input, and return what stores its output, or None if it is not to be kept.

        This sets the request's `store` to what is so, for the response to echo.
        """
        if not isinstance(request := turn.request, ResponsesRequest):
            return None
        is_wanted, request.store = request.store is not False, False
        if not (is_wanted and self._is_on):
            return None
        text = memoryview(_question(request.input)) if isinstance(request.input, str) else turn.elements_json
        if len(text) > self._store.most_bytes:
            return None
        keys, pieces, batch_bytes = _TenantKeys(tenants, request), list[bytes](), _KEYS_AT_ONCE * _PIECE_BYTES
        for start in range(0, len(text), batch_bytes):
            if start:
                await asyncio.sleep(0)
            batch = text[start : start + batch_bytes]
            cut = [batch[at : at + _PIECE_BYTES] for at in range(0, len(batch), _PIECE_BYTES)]
            pieces += map(keys.piece, cut)
            if not await self._put(dict(zip(pieces[-len(cut) :], cut, strict=True))):
                return None
        request.store = True
        return functools.partial(self._finish, keys, pieces)

    async def _finish(self, keys: _TenantKeys, pieces: list[bytes], writer: Any) -> None:
        items = {keys.item(item["id"]): orjson.dumps(item) for item in writer.output}
        if sum(map(len, items.values())) <= self._store.most_bytes:
            await self._put(items | {keys.response(writer.id): msgspec.msgpack.encode([pieces, [*items]])})

    async def _put(self, values: Mapping[bytes, bytes | memoryview]) -> bool:
        """A reply is worth more than its copy, so a store that fails ends no request."""
        if time.monotonic() < self._paused_until:
            return False
        try:
            await self._store.put(values)
        except OSError as error:
            if time.monotonic() >= self._paused_until:
                logger.warning(
                    "No response is stored for %d s, since the store failed: %r", _PAUSE_SECONDS, error
                )
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return False
        return True

    async def expand(self, body: bytes, tenants: Sequence[str], grow: Callable[[int], None]) -> bytes | None:
        """Return a Responses request with what it refers to in its input, or None if there is nothing.

        `grow` is told of the bytes that the request gains, and may refuse them.

        Raises:
            Refusal: An id is unknown, or the store cannot be read.
        """
        try:
            request, given, names = await parsed(_references, body)
            previous, wanted = request.previous_response_id, [name for name in names if name is not None]
            if previous is None and not wanted:
                return None
            fields = raw_fields(body)
        except UNREADABLE:
            return None
        keys, items = _TenantKeys(tenants, request), list[Any]()
        if previous is not None:
            items += await self._conversation(keys, previous, grow)
            # Dynamo refuses the field, and ignores the one by which the response will echo it.
            fields["graphtok_continues"] = fields["previous_response_id"]
        fields.pop("previous_response_id", None)
        found = await self._get(map(keys.item, wanted), grow)
        if len(found) < len(wanted):
            raise _unknown_item(wanted[len(found)])
        following = iter(found)
        items += [item if name is None else next(following) for item, name in zip(given, names, strict=True)]
        return msgspec.json.encode(fields | {"input": [*map(Raw, items)]})

    async def _conversation(self, keys: _TenantKeys, name: str, grow: Callable[[int], None]) -> list[bytes]:
        """Return the JSON of a response's input items, as one text, and then of each of its output items."""
        for record in await self._get([keys.response(name)], grow):
            pieces, output = _record(record)
            found = await self._get(pieces + output, grow)
            if len(found) == len(pieces) + len(output):
                return [b"".join(found[: len(pieces)]), *found[len(pieces) :]]
        raise _unknown_response(name)

    async def _get(self, keys: Iterable[bytes], grow: Callable[[int], None]) -> list[bytes]:
        """Return the values, up to the first that is missing."""
        found: list[bytes] = []
        remaining = iter(keys)
        while batch := [*itertools.islice(remaining, _KEYS_AT_ONCE)]:
            if found:
                await asyncio.sleep(0)
            try:
                values = await self._store.get(batch)
            except OSError as error:
                logger.warning("The store of responses cannot be read: %r", error)
                raise Refusal(503, "The store of responses cannot be read. Try again shortly.") from None
            present: list[Any] = [*itertools.takewhile(bool, values)]
            grow(sum(map(len, present)))
            found += present
            if len(present) < len(batch):
                break
        return found
