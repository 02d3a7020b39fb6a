"""Decode a body's top level, and find its list's elements, without scanning those that need no scan.

Elements that an earlier turn had are cut from the body first. So are new ones that a quick search for their
first bytes finds. That search is only a guess, but the adapter decodes each piece anyway, and pieces that
are each valid JSON, with commas between them, can only be the list's own elements.
"""

import re
from itertools import compress, repeat
from typing import NamedTuple

import msgspec
import numpy as np

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import Body

from ..apis.base import UNREADABLE, Api, ApiRequest
from ..apis.checks import invalid
from .aside import MOST_OBJECTS

_SEARCH_FROM_BYTES = 128 << 10  # in less, a scan costs no more than the search
_OPEN, _CLOSE, _COMMA, _SPACE, _QUOTE = b'{}, "'
_separator = re.compile(rb"\s*,\s*").match


class Excerpt(NamedTuple):
    """A request with the positions of its new elements, which count from `origin`."""

    request: ApiRequest
    origin: int  # where the list's first element lies in the body
    starts: list[int]
    ends: list[int]
    is_guess: bool = False  # then decoding an element may fail, though the body is valid


def whole(api: Api, body: bytes, opening: int) -> Excerpt:
    """Decode all of a body. `opening` is where the elements of the first list with the right name begin."""
    request = api.decode(body)
    origin = Body.offset(body, request.elements[0]) if request.elements else opening
    if origin != opening:
        try:
            msgspec.json.decode(body[:opening] + b"]}", type=msgspec.Raw)
        except msgspec.DecodeError:  # that list lies inside another field
            pass
        else:
            raise invalid(api.list_name, "is given twice")
    return _with_positions(Excerpt(request, origin, [], []), body, 0)


def after(api: Api, body: bytes, origin: int, position: int, *, may_guess: bool) -> Excerpt | None:
    """Decode a body from the element at `position` on. Return None if that spares nothing or fails."""
    starts, ends = [position], list[int]()
    if may_guess and len(body) - origin - position > _SEARCH_FROM_BYTES:
        starts, ends = _search(api, memoryview(body)[origin:], position)
    if not (cut := starts.pop()):
        return None
    view = memoryview(body)
    shortened = b"".join((view[:origin], view[origin + cut :]))
    try:
        request = api.decode(shortened)
    except UNREADABLE:
        return None
    if not request.elements or Body.offset(shortened, request.elements[0]) != origin:
        return None  # the list at `origin` lies inside another field
    return _with_positions(Excerpt(request, origin, starts, ends, bool(starts)), body, cut)


def _search(api: Api, source: memoryview, position: int) -> tuple[list[int], list[int]]:
    """Guess where the elements from `position` on start, and where all but the last end."""
    text = np.frombuffer(source, np.uint8)
    starts = np.flatnonzero(text[position + 3 : -1] == _OPEN) + (position + 3)
    starts = starts[text[starts + 1] == _QUOTE]
    ends = starts - 1 - (text[starts - 1] == _SPACE)
    follows_object = (text[ends] == _COMMA) & (text[ends - 1] == _CLOSE)
    starts, ends = starts[follows_object].tolist(), ends[follows_object].tolist()
    opens = list(map(api.element_opening.match, repeat(source), starts))
    return [position, *compress(starts, opens)], list(compress(ends, opens))


def _with_positions(excerpt: Excerpt, body: bytes, position: int) -> Excerpt:
    """Add the positions of the elements that were decoded, the first of which is at `position`."""
    if len(excerpt.request.elements) > MOST_OBJECTS:  # only numbers get this far
        raise Refusal(400, "The request's messages must be objects.")
    source = memoryview(body)[excerpt.origin :]
    for size in map(len, excerpt.request.elements):
        excerpt.starts.append(position)
        excerpt.ends.append(position + size)
        if separator := _separator(source, position + size):
            position = separator.end()
    return excerpt
