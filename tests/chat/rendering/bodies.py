"""Requests as the frontend passes them: JSON whose messages are parsed on demand, with placeholders."""

import json
import re
from collections.abc import Sequence

import msgspec

from dynamo_graphtok.chat.rendering import Body

_TEXTS = ("content", "reasoning_content", "text", "arguments")


def _like_go(text):
    return re.sub("[<>&/ \u2028]", lambda found: f"\\u{ord(found[0]):04X}", text)


SPELLINGS = {
    "utf-8": lambda value: json.dumps(value, ensure_ascii=False),
    "ascii": json.dumps,
    "slashes": lambda value: json.dumps(value, ensure_ascii=False).replace("/", "\\/"),
    "escaped markup": lambda value: _like_go(json.dumps(value, ensure_ascii=False, separators=(",", ":"))),
}


class Request(Sequence):
    """The messages, after `padding` bytes of other fields. `parsed` counts those that were read."""

    def __init__(self, messages, spelling="utf-8", padding=0):
        data = b" " * padding + SPELLINGS[spelling](messages).encode()
        self.body = Body(data, padding)
        self._raws = msgspec.json.decode(data, type=list[msgspec.Raw])
        self.parsed = 0

    def __len__(self):
        return len(self._raws)

    def __getitem__(self, part):
        self.parsed += len(self._raws[part])
        return [self._parse(raw) for raw in self._raws[part]]

    def _parse(self, raw, key=None):
        first = memoryview(raw)[:1]
        if first == b"{":
            fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
            return {name: self._parse(value, name) for name, value in fields.items()}
        if first == b"[":
            return [self._parse(value, key) for value in msgspec.json.decode(raw, type=list[msgspec.Raw])]
        return self.body.text(raw) if key in _TEXTS and first == b'"' else msgspec.json.decode(raw)


def common(before, after):
    """How many leading messages are equal."""
    return [*(old == new for old, new in zip(before, after, strict=False)), False].index(False)
