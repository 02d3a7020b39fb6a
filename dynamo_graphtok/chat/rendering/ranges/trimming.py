"""Strip, split, replace and quote text that has placeholders, so that the result still points into the body.

Where that is not simple, the result is plain text, which is as right and only costs more.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from dynamo_graphtok.tokenizer.spans import VERBATIM

from ...outcomes import Refusal
from .body import (
    CURRENT,
    END_MASK,
    ESCAPED_RANGES,
    LONGEST_ESCAPE,
    MARK,
    SHORTEST_RANGE,
    START_SHIFT,
    Body,
    bounds,
    resolved,
)

_MOST_CUTS = 64  # text that needs more cuts than this becomes a literal
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_BACKSLASH = ord("\\")
# The escapes that `tojson` may spell otherwise, and the escaped backslash, which can make text look like one.
_UNUSUAL_ESCAPE = re.compile(rb"\\(?:\\|(/|u[dD][89abAB]..\\u....|u....))")
_MAYBE_UNUSUAL = re.compile(rb"\\[u/]")


@functools.lru_cache(256)
def json_spellings(character: str) -> tuple[bytes, ...]:
    """Return a character's spellings in JSON."""
    escape = "\\u" + character.encode("utf-16-be").hex("u", 2).replace("u", "\\u")
    cases = [each + each.upper() if each in "abcdef" else each for each in escape]
    found = ["".join(each).encode() for each in itertools.product(*cases)]
    if character in _SHORT_ESCAPES:
        found.append(b"\\" + _SHORT_ESCAPES[character].encode())
    if character >= " " and character not in '"\\':
        found.append(character.encode())
    return tuple(found)


def _any_of(spellings: list[bytes] | tuple[bytes, ...]) -> bytes:
    return b"(?:" + b"|".join(map(re.escape, spellings)) + b")"


class _Edges(NamedTuple):
    """Finds some characters at the ends of a range. The sets rule most ranges out at a glance."""

    first_bytes: frozenset[int]
    last_bytes: frozenset[int]
    leading: re.Pattern[bytes]
    last: re.Pattern[bytes]


@functools.lru_cache(32)
def _edges(characters: str) -> _Edges:
    spellings = [spelling for character in set(characters) for spelling in json_spellings(character)]
    return _Edges(
        frozenset(spelling[0] for spelling in spellings),
        frozenset(spelling[-1] for spelling in spellings),
        re.compile(_any_of(spellings) + b"*+"),
        re.compile(_any_of(spellings) + rb"\Z"),
    )


def stripped(value: str, characters: str | None, left: bool, right: bool) -> str:
    """Do `str.strip`, or one side of it, on text that has placeholders."""
    body = CURRENT.get()
    if characters is not None:
        characters = resolved(characters)
    if body and MARK in value and (characters is None or characters.isspace()):
        edges = _edges(characters or _WHITE_SPACE)
        cut = value.lstrip(characters) if left else value
        parts = (cut.rstrip(characters) if right else cut).split(MARK)
        at_start, at_end = left and not parts[0], right and not parts[-1]
        if len(parts) == 3:
            if middle := _trimmed(body, parts[1], edges, at_start, at_end):
                return parts[0] + middle + parts[2]
        else:
            first = _trimmed(body, parts[1], edges, at_start, False)
            last = _trimmed(body, parts[-2], edges, False, at_end)
            if first and last:
                return "".join((parts[0], first, MARK.join(parts[2:-2]), last, parts[-1]))
    whole = text = resolved(value)
    text = text.lstrip(characters) if left else text
    text = text.rstrip(characters) if right else text
    return value if len(text) == len(whole) else text


def _trimmed(body: Body, digits: str, edges: _Edges, left: bool, right: bool) -> str:
    """Trim a placeholder's range. Return nothing if nothing remains, or if its bytes are ambiguous."""
    view, number = body.view, int(digits)
    if number not in ESCAPED_RANGES:
        return "" if left or right else f"{MARK}{digits}{MARK}"
    start, end = number >> START_SHIFT, number & END_MASK
    left, right = left and view[start] in edges.first_bytes, right and view[end - 1] in edges.last_bytes
    if not left and not right:
        return f"{MARK}{digits}{MARK}"
    if left:
        start = edges.leading.match(view, start, end).end()  # type: ignore[union-attr]
    limit = end - _MOST_CUTS
    while right and (found := edges.last.search(view, max(start, end - LONGEST_ESCAPE), end)):
        end = found.start()
        if end < limit or view[end - 1] == _BACKSLASH:  # the match may begin inside an escape
            return ""
        right = view[end - 1] in edges.last_bytes
    return body.range(start, end)


def around(value: str, needle: str, operation: Callable[[str], Any]) -> Any:
    """Apply a `str.split` or `str.replace` of `needle` to text that has placeholders, keeping its ranges.

    The ranges are cut wherever their bytes look like the needle, so that the operation sees it. A cut may be
    wrong, for instance inside an escape, so the outcome is checked against that of the real text.
    """
    body, text = CURRENT.get(), resolved(value)
    if not body or not needle.strip("-0123456789") or len(needle) > SHORTEST_RANGE:
        return operation(text)
    count = text.count(needle)
    if not count:
        return operation(value)
    expected = operation(text)
    if count > _MOST_CUTS:
        return expected
    try:
        if value.count(needle) < count:
            parts = value.split(MARK)
            parts[1::2] = [_exposed(body, int(digits), needle) for digits in parts[1::2]]
            value = "".join(parts)
        outcome = operation(value)
        return outcome if body.resolve(outcome) == expected else expected
    except Refusal:
        return expected


@functools.lru_cache(32)
def _pattern(needle: str) -> re.Pattern[bytes]:
    return re.compile(b"".join(_any_of(json_spellings(character)) for character in needle))


def _exposed(body: Body, number: int, needle: str) -> str:
    if number not in ESCAPED_RANGES:
        return body.resolve(f"{MARK}{number}{MARK}")
    (start, end), pieces = bounds(number), []
    for found in _pattern(needle).finditer(body.view, start, end):
        pieces.append(body.range(start, found.start()))
        start = found.end()
    return needle.join([*pieces, body.range(start, end)])


def escaped(digits: str) -> str:
    """Return what JSON has between its quotes for a placeholder's text. Mostly, the body has that."""
    body, number = CURRENT.get(), int(digits)
    if body and number in ESCAPED_RANGES:
        start, end = bounds(number)
        if not _MAYBE_UNUSUAL.search(body.view, start, end):
            return body.range(start + VERBATIM, end)
        pieces: list[str] = []
        for found in _UNUSUAL_ESCAPE.finditer(body.view, start, end):
            if found.lastindex:
                pieces += (body.range(start + VERBATIM, found.start()), _escaped(body.range(*found.span())))
                start = found.end()
                if len(pieces) > _MOST_CUTS:
                    break
        else:
            return "".join([*pieces, body.range(start + VERBATIM, end)])
    return _escaped(resolved(f"{MARK}{digits}{MARK}"))


def _escaped(text: str) -> str:
    return json.encoder.encode_basestring(text)[1:-1]
