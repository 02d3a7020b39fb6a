"""Give a type to an argument that the model wrote as bare text, from the tool's JSON schema."""

import contextlib
import re
from collections.abc import Iterator, Set
from typing import Any
from urllib.parse import unquote

from .literals import Malformed, exact_number, from_json, from_python, parse_python, to_json

_NUMBER = re.compile(r"([-+]?)(?=\.?[0-9])0*+([0-9]*+)(?:\.([0-9]*+))?([eE][-+]?[0-9]+)?")
_MAX_DIGITS = 4000  # Python refuses to convert many more
# A schema is read for each argument, while other replies wait. No real one comes near these.
_MOST_PARTS, _MOST_TYPES, _LONGEST_REFERENCE = 2000, 16, 500
_TYPES_BY_PREFIX = {  # tools written for Python and other languages name types loosely
    "integer": ("int", "uint", "long", "short", "unsigned"),
    "number": ("num", "float", "double"),
    "boolean": ("bool", "binary"),
    "object": ("object", "dict"),
    "array": ("arr", "list"),
    "null": ("null",),
}
TYPES_OF_VALUES = {bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
TYPES_OF_VALUES |= {str: "string", type(None): "null"}


class Schema:
    """A value's schema, with its references followed and its `anyOf`, `oneOf` and `allOf` taken apart."""

    def __init__(self, root: Any, nodes: list[Any] | None = None) -> None:
        self._root = root
        self._parts = list(self._expand([root] if nodes is None else nodes))

    def keys(self) -> set[str]:
        """Return the properties that an object declares."""
        return {key for part in self._parts for key in _mapping(part.get("properties"))}

    def member(self, key: str) -> "Schema":
        declared = [
            properties[key] for part in self._parts if key in (properties := _mapping(part.get("properties")))
        ]
        return Schema(self._root, declared or [part.get("additionalProperties") for part in self._parts])

    def item(self) -> "Schema":
        return Schema(self._root, [part.get("items") for part in self._parts])

    def types(self) -> set[str]:
        """Return the JSON types that the schema names. The set is empty if it names none."""
        types: set[str] = set()
        for part in self._parts:
            named = part.get("type")
            values = [part["const"]] if "const" in part else part.get("enum")
            if named := [
                name.lower()
                for name in (named[:_MOST_TYPES] if isinstance(named, list) else [named])
                if isinstance(name, str)
            ]:
                types.update(map(_standard_type, named))
            elif isinstance(values, list):
                types.update(TYPES_OF_VALUES.get(kind, "string") for kind in {*map(type, values)})
            elif "properties" in part or "items" in part:
                types.add("object" if "properties" in part else "array")
            if part.get("nullable") is True:
                types.add("null")
        return types

    def _expand(self, nodes: list[Any]) -> Iterator[dict[str, Any]]:
        seen = set()  # references may form a cycle
        for _ in range(_MOST_PARTS):
            if not nodes:
                return
            if not isinstance(node := nodes.pop(), dict) or id(node) in seen:
                continue
            seen.add(id(node))
            yield node
            if isinstance(reference := node.get("$ref"), str) and len(reference) <= _LONGEST_REFERENCE:
                nodes.append(self._resolve(reference))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(options := node.get(keyword), list):
                    nodes += options[:_MOST_PARTS]

    def _resolve(self, reference: str) -> Any:
        """Follow a JSON pointer inside the tool's own schema. Nothing is fetched."""
        start, *steps = unquote(reference).split("/")
        node = self._root if start == "#" else None
        for step in steps:
            if isinstance(node, list):
                node = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
            else:
                node = _mapping(node).get(step.replace("~1", "/").replace("~0", "~"))
        return node


def typed(text: str, types: Set[str]) -> Any:
    """Convert text to one of these types. What fits none of them stays the string that it is.

    Where a string is allowed too, only the exact JSON of another allowed type is converted.
    """
    if "string" in types:
        if len(types) > 1:
            with contextlib.suppress(Malformed):
                value = from_json(text)
                kind = TYPES_OF_VALUES.get(type(value))
                fits = kind in types or (kind == "integer" and "number" in types)
                if fits and kind != "string" and (kind in ("object", "array") or to_json(value) == text):
                    return value
        return text
    word = text.strip()
    if word.lower() == "null" or (word == "None" and "null" in types):
        return None
    if "boolean" in types and word.lower() in ("true", "false"):
        return word.lower() == "true"
    number = None if types.isdisjoint(("integer", "number")) else _number(word)
    if isinstance(number, int) or (number is not None and "number" in types):
        return number
    if not types.isdisjoint(("object", "array")):
        with contextlib.suppress(Malformed):
            return from_json(word)
        with contextlib.suppress(Malformed):
            return from_python(parse_python(word))  # models also write Python
    return text


def _number(word: str) -> Any:
    if len(word) > _MAX_DIGITS or not (match := _NUMBER.fullmatch(word)):
        return None
    sign, whole, fraction, exponent = match.groups("")
    digits = sign.strip("+") + (whole or "0")
    if not (fraction or exponent):
        return int(digits)
    number = exact_number(f"{digits}.{fraction or 0}{exponent}")
    return (
        int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 2**53 else number
    )


def _standard_type(name: str) -> str:
    return next((kind for kind, prefixes in _TYPES_BY_PREFIX.items() if name.startswith(prefixes)), "string")


def _mapping(node: Any) -> dict[str, Any]:
    return node if isinstance(node, dict) else {}
