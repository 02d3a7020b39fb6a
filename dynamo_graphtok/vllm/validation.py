"""Validate a chat completion with vLLM's own model, but only the messages that no earlier turn had."""

import contextlib
import itertools
from collections import OrderedDict
from typing import Any

import msgspec
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from .chat import NumberedMessages, unroll

_ENTRY_BYTES = 400  # the objects and the slot around one message

# One pass over the body, which leaves the items of its lists as JSON.
_fields = msgspec.json.Decoder(dict[str, list[msgspec.Raw] | dict | str | float | int | bool | None]).decode
_pack, _unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode

_Key = tuple[str | None, bytes]  # the request's `cache_salt`, and a message's JSON
_Known = tuple[int, bytes]  # a number that no other message has had, and the validated message, packed


class ChatValidator:
    """Remembers what validation made of each message, in at most `capacity` bytes.

    Messages are kept packed, and every request unpacks its own, because vLLM changes them in place.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._valid: OrderedDict[_Key, _Known] = OrderedDict()  # the least recently used is first
        self._numbers = itertools.count()

    def parse(self, body: bytes) -> Any:
        """Return the validated request. A faulty or unusual one stays plain JSON, for vLLM to judge."""
        with contextlib.suppress(Exception):
            if request := self._validated(body):
                return request
        return msgspec.json.decode(body)

    def _validated(self, body: bytes) -> Any:
        fields: dict[str, Any] = _fields(body)
        if not isinstance(texts := fields.pop("messages"), list):
            return None
        for name, value in fields.items():
            if isinstance(value, list):
                fields[name] = list(map(msgspec.json.decode, value))
        if "prompt_token_ids" in (fields.get("kv_transfer_params") or ()):
            return None  # whether those are used depends on all the messages
        salt, valid = fields.get("cache_salt"), self._valid
        keys = [(salt, bytes(text)) for text in texts]
        messages = NumberedMessages([None] * len(keys))
        messages.numbers, new = {}, []
        for place, key in enumerate(keys):
            if known := valid.get(key):
                valid.move_to_end(key)
                messages[place] = message = _unpack(known[1])
                messages.numbers[id(message)] = known[0], message
            else:
                new.append(place)
        fields["messages"] = [msgspec.json.decode(texts[place]) for place in new]
        request = ChatCompletionRequest.model_validate(fields, from_attributes=True)
        unroll(request.messages)
        for place, message in zip(new, request.messages, strict=True):
            messages[place] = message
            if known := valid.get(keys[place]) or self._remember(keys[place], message):
                messages.numbers[id(message)] = known[0], message
        request.messages = messages
        return request

    def _remember(self, key: _Key, message: Any) -> _Known | None:
        try:
            packed = _pack(message)
        except (TypeError, OverflowError):  # a pydantic model, or an integer past 64 bits
            return None
        if _unpack(packed) != message:
            return None
        known = self._valid[key] = next(self._numbers), packed
        self._room -= _size(key, known)
        while self._room < 0:
            self._room += _size(*self._valid.popitem(last=False))
        return known


def _size(key: _Key, known: _Known) -> int:
    return len(key[0] or "") + len(key[1]) + len(known[1]) + _ENTRY_BYTES
