"""The filters that only the layouts in this folder use."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ...ranges.body import resolved
from .piecewise import is_word, ordinary

_STRINGS_AND_SYNTAX = re.compile(r'"(?:[^"\\]++|\\.)*+"|e(?=[0-9])|[,:]')


def _places(calls: Any, first_wins: bool = False) -> dict[str, int]:
    """Map the id of each call to its place among them."""
    pairs = [(call["id"], place) for place, call in enumerate(calls or ()) if call.get("id")]
    return dict(reversed(pairs) if first_wins else pairs)


def _in_order(results: Iterable[Any], places: dict[str, int]) -> list[Any]:
    """Sort results by the places of their calls. One that names no call counts as the first's."""
    return sorted(results, key=lambda result: places.get(result.get("tool_call_id"), 0))


def _serde_json(value: Any, spaced: bool = False) -> str:
    """Write JSON with Rust's spelling of floats: compact and with sorted keys, or `spaced` and as it is."""
    written = msgspec.json.encode(resolved(value), order=None if spaced else "sorted").decode()
    changes = {"e": "e+", ",": ", ", ":": ": "} if spaced else {"e": "e+"}
    return _STRINGS_AND_SYNTAX.sub(lambda found: changes.get(found[0], found[0]), written)


FILTERS: dict[str, Callable[..., Any]] = {
    "graphtok_json": _serde_json,
    "graphtok_in_order": _in_order,
    "graphtok_is_word": is_word,
    "graphtok_ordinary": ordinary,
    "graphtok_places": _places,
}
