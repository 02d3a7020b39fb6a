"""Reduce the values that a part of a template reads to a fingerprint, which a later turn can compare."""

import hashlib
from collections.abc import Sequence
from types import FunctionType
from typing import Any, Literal

import jinja2

from ..dynamo.operators import UNDEFINED, Lazy, Namespace
from ..ranges.body import MARK, RANGE, resolved
from ..tools import ToolList
from .conversation import Messages

# Each value that is read, with the fields that are read of it, or None if it is used as a whole.
Inputs = Sequence[tuple[Any, Sequence[str] | None]]
# The fields of namespaces that are set: the namespace, the field, and how the field is used.
Cells = Sequence[tuple[Any, str, Literal["read", "written", "appended"]]]

FAILED = object()  # the value of an expression that was evaluated ahead of time, and raised
_SCALARS = frozenset({type(None), bool, int, float})
_LONGEST_KEPT = 200


class Opaque(Exception):
    """A value cannot be compared with an earlier turn's."""


def flattened(inputs: Inputs) -> list[Any]:
    """Return the values, with each namespace replaced by the fields that are read."""
    values = []
    for value, fields in inputs:
        if type(value) is Namespace and fields is not None:
            values += [value.get(name, UNDEFINED) for name in fields]
        else:
            values.append(value)
    return values


def fingerprint(values: Sequence[Any]) -> bytes:
    """Return something that is equal only if no template can tell the values apart. Raises `Opaque`.

    Unlike `==`, it distinguishes 1, 1.0 and true, and orders of keys. The conversation and its slices count
    only by where they start: the caller must see to their messages.
    """
    written = repr(
        [
            ("messages", v.conversation.key, v.first, v.sliced) if type(v) is Messages else _described(v)
            for v in values
        ]
    )
    return written.encode() if len(written) <= _LONGEST_KEPT else _digest(written)


def _described(value: Any) -> Any:
    """Return a value whose `repr` says all about `value`."""
    kind = type(value)
    if kind is str:
        if MARK in value and RANGE.search(value):  # the earlier turn used both the place and the text
            return value, _digest(resolved(value))
        return value if len(value) <= _LONGEST_KEPT else _digest(value)
    if kind in _SCALARS:
        return value
    if value is UNDEFINED or kind is jinja2.Undefined:
        return ()
    if kind is ToolList:
        return "tools", value.digest
    if kind is FunctionType or kind is type:
        return "function", value.__qualname__  # the variables that a macro reads are among the inputs
    if kind is dict:
        return [(_described(key), _described(inner)) for key, inner in value.items()]
    if kind is list or kind is Lazy or kind is tuple:
        return kind.__name__, [*map(_described, value)]
    raise Opaque


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
