"""The filters and methods that write or cut text, with the meaning that they have in Dynamo."""

import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from ..ranges.body import MARK, TOKEN_MARKS, resolved
from ..ranges.trimming import around, escaped, stripped
from ..resume.conversation import Messages
from .operators import UNDEFINED, kind, text, unsupported

_NEWLY_CASED = "\u019b\u0264\ua7d3\ua7d5"  # they got capitals after Unicode 15
_BEYOND_ASCII = re.compile(f"[^\0-~{''.join(TOKEN_MARKS)}]+")  # an escaped mark would protect nothing


def _plain(value: Any) -> Any:
    """Convert what `json` does not know."""
    if type(value) is Messages:
        return list(value)
    return None if value is UNDEFINED else unsupported(f"the JSON of {kind(value)}")


_one_line_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode


def tojson(
    value: Any, ensure_ascii: Any = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
) -> str:
    """Serialize as transformers does. Dynamo obeys only `indent`."""
    if ensure_ascii or indent is not None or separators or sort_keys:
        written = json.dumps(
            resolved(value),
            ensure_ascii=False,
            indent=indent,
            separators=separators or None,
            sort_keys=bool(sort_keys),
            allow_nan=False,
            default=lambda other: resolved(_plain(other)),
        )
        return (
            _BEYOND_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], written) if ensure_ascii else written
        )
    written = _one_line_json(value)
    # Placeholders come through unharmed, and stand inside JSON strings.
    if MARK in written:
        parts = written.split(MARK)
        parts[1::2] = map(escaped, parts[1::2])
        return "".join(parts)
    return written


def sortable(value: Any) -> str:
    """Return text to sort or capitalize. Rust and Python do that differently to letters beyond ASCII."""
    spelled = resolved(text(value))
    if spelled.isascii() or all(c.isascii() or (c.isprintable() and c.lower() == c.upper()) for c in spelled):
        return spelled
    unsupported("the case of non-ASCII text")


def cased(value: Any) -> str:
    """Return text to put in upper or lower case, unless it depends on the version of Unicode."""
    spelled = resolved(text(value))
    if spelled.isascii() or not any(
        c in _NEWLY_CASED or unicodedata.category(c) == "Cn" for c in set(spelled)
    ):
        return spelled
    unsupported("the case of a rare character")


def printf(layout: Any, *arguments: Any) -> str:
    """Fill in the `%s` and `%d` of a printf layout, or a fixed number of decimals."""
    layout = resolved(layout)
    conversions = [found for found in re.findall(r"%(%|s|0?\d{0,2}d|\.\d\d?f|)", layout) if found != "%"]
    accepted = {"s": (str, int), "d": (int,), "f": (int, float), "": ()}
    if not all(type(a) in accepted[found[-1:]] for found, a in zip(conversions, arguments, strict=True)):
        unsupported("an uncommon format")
    return layout % arguments


def format_method(layout: str, *arguments: Any) -> str:
    """Fill in the plain `{}` of `str.format`."""
    layout = resolved(layout)
    if not re.fullmatch(r"(?:[^{}]|\{\d*\})*", layout) or any(type(a) not in (str, int) for a in arguments):
        unsupported("an uncommon format")
    return layout.format(*arguments)


def trim(value: Any, characters: Any = None) -> str:
    if type(value) is not str:
        value = text(value)
    if MARK in value or (characters and MARK in characters):
        return stripped(value, characters, True, True)
    return value.strip(characters)


def one_side(native: Callable[[str, Any], str], left: bool) -> Callable[..., str]:
    def strip(value: str, characters: Any = None) -> str:
        if MARK in value or (characters and MARK in characters):
            return stripped(value, characters, left, not left)
        return native(value, characters)

    return strip


def split_text(value: str, separator: Any = None, limit: Any = -1) -> list[str]:
    separator = resolved(separator)
    if MARK in value and separator:
        return around(value, separator, lambda whole: whole.split(separator, limit))
    return resolved(value).split(separator, limit)


def replace_text(value: str, old: Any, new: Any, limit: Any = -1) -> str:
    old = resolved(old)
    if MARK in value:
        return around(value, old, lambda whole: whole.replace(old, resolved(new), limit))
    return value.replace(old, new, limit)
