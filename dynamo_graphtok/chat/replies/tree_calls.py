"""Tool calls whose arguments are nested elements named by their keys, as MiniMax M3 writes them."""

import functools
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from .attempt import Attempt
from .bare_values import BareValue
from .calls import SectionFormat
from .literals import Malformed, to_json
from .markers import Markers
from .output import Call
from .scanner import Step
from .schemas import Schema, typed
from .xml_calls import TAG_NAME

_MAX_DEPTH = 32


def _leaf(text: str, types: Set[str]) -> Any:
    if text.strip() or "string" in types or types.isdisjoint(("array", "object")):
        return typed(text, types)
    return [] if "array" in types else {}


@dataclass(frozen=True, kw_only=True)
class TreeFormat(SectionFormat):
    """A special token, `prefix`, precedes each tag. Elements named `item` make a list."""

    prefix: str
    call_name: str  # the name of a call's element

    def read_call(self, attempt: Attempt, head: tuple[str, ...], in_section: bool) -> Step[Call]:
        attempt.begin(head[0])
        attempt.write("{")
        yield from self._skip_to_tag(attempt)
        schema = Schema(attempt.tools.schemas.get(head[0]))
        return Call(head[0], to_json((yield from self._children(attempt, self.call_name, schema, False, 1))))

    def _element(self, attempt: Attempt, name: str, schema: Schema, depth: int) -> Step[Any]:
        """Read and draft the value whose opening tag was read last."""
        scanner, types = attempt.scanner, schema.types()
        leaf = BareValue(attempt.write, types or {"string"}, convert=_leaf)
        kind = yield from scanner.until(self._tags, leaf.add)
        if kind == "close" and self._name(attempt) == f"/{name}":
            return leaf.close()
        if kind != "open" or leaf.text().strip() or depth >= _MAX_DEPTH:
            scanner.unread(scanner.marker)
            leaf.cut()
            raise Malformed
        is_list = ("array" in types or "object" not in types) and self._name(attempt) == "item"
        attempt.write("[" if is_list else "{")
        value = yield from self._children(attempt, name, schema, is_list, depth)
        attempt.write("]" if is_list else "}")
        return value

    def _children(self, attempt: Attempt, name: str, schema: Schema, is_list: bool, depth: int) -> Step[Any]:
        """Read from the tag that was read last to the one that closes `name`. A repeated key makes a list."""
        members: dict[str, list[Any]] = {}
        while (key := self._name(attempt)) != f"/{name}":
            if key.startswith("/"):
                raise Malformed
            is_item = is_list and key == "item"
            attempt.write("," * bool(members) + ("" if is_item else f"{to_json(key)}:"))
            inner = schema.item() if is_item else schema.member(key)
            value = yield from self._element(attempt, key, inner, depth + 1)
            members.setdefault(key, []).append(value)
            yield from self._skip_to_tag(attempt)
        if is_list and len(members) == 1:
            return members["item"]
        return {key: values[0] if len(values) == 1 else values for key, values in members.items()}

    def _skip_to_tag(self, attempt: Attempt) -> Step[None]:
        between: list[str] = []
        if not (yield from attempt.scanner.until(self._tags, between.append)) or "".join(between).strip():
            raise Malformed  # text beside elements has no place in JSON

    def _name(self, attempt: Attempt) -> str:
        return attempt.scanner.marker[len(self.prefix) + 1 : -1]

    @functools.cached_property
    def _tags(self) -> Markers:
        return Markers(close=(self.prefix, "</", TAG_NAME, ">"), open=(self.prefix, "<", TAG_NAME, ">"))
