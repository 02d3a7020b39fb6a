"""The filters, tests, methods and functions that templates may call. Others cause a hand-over."""

import re
import time
from collections.abc import Callable
from typing import Any

import msgspec

from ..compiler import call_lookup
from ..ranges.body import resolved
from ..resume.conversation import Messages
from ..tools import ToolList
from . import text_filters
from .layouts.filters import FILTERS as LAYOUT_FILTERS
from .operators import (
    UNDEFINED,
    Lazy,
    Namespace,
    contains,
    elements,
    equal,
    integer,
    is_list,
    item,
    kind,
    length,
    named,
    ordered,
    printed,
    rejected,
    text,
    unsupported,
)

_MAX_RANGE = 100_000  # the engine's own limit
# Unlike `json`, it refuses lone surrogates. Unlike Dynamo's parser, it keeps every number's value.
parse_json = msgspec.json.Decoder().decode


def _default(value: Any, other: Any = "", if_false: Any = False) -> Any:
    return other if value is UNDEFINED or (if_false and not value) else value


def _items(value: Any) -> Lazy:
    if not isinstance(value, dict):
        rejected(f"it needs an object and got {kind(value)}")
    return Lazy(map(list, _plain_dict(value).items()))


def _plain_dict(value: Any) -> dict[Any, Any]:
    return value if type(value) is dict else unsupported(f"the entries of {kind(value)}")


def _end(index: int) -> Callable[[Any], Any]:
    return lambda value: (
        item(value, index) if is_list(value) or type(value) is str else unsupported(kind(value))
    )


def _path(value: Any, path: str | None) -> Any:
    for part in path.split(".") if path else ():
        value = item(value, int(part) if part.isdigit() else part)
    return value


def _selector(keep: bool, by_attribute: bool) -> Callable[..., list[Any]]:
    def select(value: Any, *arguments: Any) -> list[Any]:
        path, arguments = (arguments[0], arguments[1:]) if by_attribute else (None, arguments)
        test = named(TESTS, arguments[0]) if arguments else bool
        return [element for element in elements(value) if test(_path(element, path), *arguments[1:]) == keep]

    return select


def _map(value: Any, *arguments: Any, attribute: str | None = None) -> list[Any]:
    if attribute is not None:
        return [_path(element, attribute) for element in elements(value)]
    return [named(FILTERS, arguments[0])(element, *arguments[1:]) for element in elements(value)]


def _sort_key(value: Any, attribute: str | None, case_sensitive: bool) -> Any:
    key = ordered(_path(value, attribute))
    return text_filters.sortable(key).lower() if type(key) is str and not case_sensitive else key


def _sort(
    value: Any, *, attribute: Any = None, case_sensitive: Any = False, reverse: Any = False
) -> list[Any]:
    return sorted(
        elements(value), key=lambda each: _sort_key(each, attribute, case_sensitive), reverse=reverse
    )


def _unique(value: Any, *, attribute: Any = None, case_sensitive: Any = False) -> list[Any]:
    first: dict[Any, Any] = {}
    for each in elements(value):
        first.setdefault(_sort_key(each, attribute, case_sensitive), each)
    return list(first.values())


def _number(convert: Callable[[Any], Any], spelling: str) -> Callable[[Any], Any]:
    def number(value: Any) -> Any:
        if value is None or value is UNDEFINED:
            return convert(0)
        if isinstance(value, int | float) or (type(value) is str and re.fullmatch(spelling, resolved(value))):
            return convert(resolved(value))
        unsupported(f"{kind(value)} as a number")

    return number


def _from_json(value: Any) -> Any:
    return parse_json(resolved(value)) if type(value) is str else value


FILTERS: dict[str, Callable[..., Any]] = {
    **LAYOUT_FILTERS,
    call_lookup.FILTER: call_lookup.calling,
    "capitalize": lambda value: text_filters.sortable(value).capitalize(),
    "count": length,
    "d": _default,
    "default": _default,
    "dictsort": lambda value: sorted(_items(value), key=lambda pair: text_filters.sortable(pair[0]).lower()),
    "first": _end(0),
    "float": _number(float, r"-?[0-9]+(\.[0-9]+)?"),
    "format": text_filters.printf,
    "from_json": _from_json,
    "fromjson": _from_json,
    "int": _number(int, r"-?[0-9]{1,18}"),
    "items": _items,
    "join": lambda value, between="": between.join(map(text, elements(value))),
    "last": _end(-1),
    "length": length,
    "list": lambda value: list(elements(value)),
    "lower": lambda value: text_filters.cased(value).lower(),
    "map": _map,
    "reject": _selector(keep=False, by_attribute=False),
    "rejectattr": _selector(keep=False, by_attribute=True),
    "replace": lambda value, old, new: text_filters.replace_text(text(value), old, new),
    "reverse": lambda value: resolved(value)[::-1] if type(value) is str else Lazy(value[::-1]),
    "safe": text,
    "select": _selector(keep=True, by_attribute=False),
    "selectattr": _selector(keep=True, by_attribute=True),
    "sort": _sort,
    "string": printed,
    "tojson": text_filters.tojson,
    "trim": text_filters.trim,
    "unique": _unique,
    "upper": lambda value: text_filters.cased(value).upper(),
}


def _same_constant(value: Any, other: Any) -> bool:
    return value is other if other is None or type(other) is bool else unsupported("the identity of objects")


TESTS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(["==", "eq", "equalto"], equal),
    **dict.fromkeys(["!=", "ne"], lambda left, right: not equal(left, right)),
    "boolean": lambda value: type(value) is bool,
    "defined": lambda value: value is not UNDEFINED,
    "even": lambda value: integer(value) % 2 == 0,
    "false": lambda value: value is False,
    "float": lambda value: type(value) is float,
    "in": contains,
    "integer": lambda value: type(value) is int,
    "iterable": lambda value: not isinstance(value, int | float),
    "mapping": lambda value: isinstance(value, dict),
    "none": lambda value: value is None,
    "number": lambda value: type(value) in (int, float),
    "odd": lambda value: integer(value) % 2 == 1,
    "sameas": _same_constant,
    "sequence": lambda value: (
        type(value) in (list, ToolList) or (type(value) is Messages and not value.sliced)
    ),
    "string": lambda value: type(value) is str,
    "true": lambda value: value is True,
    "undefined": lambda value: value is UNDEFINED,
}


def _affixes(given: Any) -> Any:
    return tuple(resolved(given)) if isinstance(given, list) else resolved(given)


STRING_METHODS: dict[str, Callable[..., Any]] = {
    "capitalize": FILTERS["capitalize"],
    "endswith": lambda value, ends: resolved(value).endswith(_affixes(ends)),
    "format": text_filters.format_method,
    "join": lambda between, value: FILTERS["join"](value, between),
    "lower": FILTERS["lower"],
    "lstrip": text_filters.one_side(str.lstrip, left=True),
    "replace": text_filters.replace_text,
    "rstrip": text_filters.one_side(str.rstrip, left=False),
    "split": text_filters.split_text,
    "splitlines": lambda value, *keep: resolved(value).splitlines(*keep),
    "startswith": lambda value, starts: resolved(value).startswith(_affixes(starts)),
    "strip": text_filters.trim,
    "upper": FILTERS["upper"],
}
_DICT_METHODS: dict[str, Callable[..., Any]] = {
    "get": lambda value, key, other=None: value.get(resolved(key), other),
    "keys": lambda value: Lazy(value),
    "values": lambda value: Lazy(value.values()),
}


def method(value: Any, name: str, *arguments: Any) -> Any:
    """Evaluate `value.name(*arguments)`."""
    if name == "items":  # Dynamo rewrites this call as the filter
        return _items(value, *arguments)
    if type(value) is str:
        return named(STRING_METHODS, name)(value, *arguments)
    if not isinstance(value, dict) and (name in STRING_METHODS or name in _DICT_METHODS):
        rejected(f"it calls {name}() on {kind(value)}")
    if name in _plain_dict(value):
        unsupported("a method that a key hides")
    return named(_DICT_METHODS, name)(value, *arguments)


def numbers(*bounds: Any) -> range:
    """Evaluate `range(*bounds)` for a loop, which may stop early."""
    found = range(*map(integer, bounds))
    return found if len(found) <= _MAX_RANGE else unsupported("a very long range")


def _dict(base: Any = UNDEFINED, /, **entries: Any) -> dict[str, Any]:
    return entries if base is UNDEFINED else {**_plain_dict(base), **entries}


def _strftime_now(layout: str) -> str:
    if not re.fullmatch(r"(?:[^%]|%[aAbBdHmMSyY])*", layout := resolved(layout)):
        unsupported("an uncommon date format")
    return time.strftime(layout)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "dict": _dict,
    "namespace": Namespace,
    "raise_exception": lambda message: rejected(text(message)),
    "range": lambda *bounds: Lazy(numbers(*bounds)),
    "strftime_now": _strftime_now,
}
