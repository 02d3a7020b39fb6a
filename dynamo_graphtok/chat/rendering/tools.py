"""A request's tools, parsed once and rendered once, however many turns and conversations offer them."""

import hashlib
import itertools
import os
import sys
from collections.abc import Hashable, Iterable
from typing import Any

from dynamo_graphtok.tokenizer.spans import Section

from .ranges.body import MARK, SharedText, literal

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_SHORTEST_SHARED = 512  # shorter text is cheaper to copy than to give a section of its own
_MOST_RESULTS = 32
_DIGEST_BYTES = 16


class ToolList(list[Any]):
    """The value of `tools` in a template. `digest` identifies it, so that it is never compared."""

    __slots__ = ("digest",)
    digest: bytes

    def __reduce__(self) -> Any:
        raise TypeError("a checkpoint cannot hold the tools")


class Tools:
    """Tool definitions in the format of chat completions, and what templates have made of them.

    Keep one for as long as requests offer the same tools, and do not change the definitions.

    Args:
        definitions: The tools.
        verbatim: Show them to templates as they are, as transformers does, and not as Dynamo completes them.
        digest: Identifies the definitions, so that a rendering can be resumed with another process's `Tools`.

    Example:
        >>> Tools([{"type": "function", "function": {"name": "now"}}]).shown
        [{'type': 'function', 'function': {'name': 'now', 'description': ''}}]
    """

    def __init__(
        self, definitions: list[dict[str, Any]], *, verbatim: bool = False, digest: bytes = b""
    ) -> None:
        self.definitions = definitions
        self.shown = ToolList(definitions if verbatim else map(_completed, definitions))
        self.shown.digest = digest or os.urandom(_DIGEST_BYTES)
        self.results: dict[Hashable, Any] = {}  # of the statements that read tools and no message
        self.texts: dict[int, SharedText] = {}
        self._nbytes: int | None = None

    def __bool__(self) -> bool:
        return bool(self.definitions)

    @property
    def nbytes(self) -> int:
        """The memory that it holds. It grows as templates render the tools, a bounded number of times."""
        if self._nbytes is None:
            self._nbytes = _memory([self.definitions, self.shown, self.results, self.texts])
        return self._nbytes

    @property
    def is_full(self) -> bool:
        return len(self.results) >= _MOST_RESULTS

    def remember(self, key: Hashable, result: Any) -> None:
        self.results[key] = result
        self._nbytes = None

    def share(self, value: Any) -> Any:
        """Return a placeholder if `value` is long text, which plans then hold by reference."""
        if type(value) is not str or len(value) < _SHORTEST_SHARED or MARK in value:
            return value
        section = Section.of(literal(value))
        # The number comes from the text, so that it means the same in every process.
        number = ~int.from_bytes(hashlib.sha256(section.literals).digest()[:_DIGEST_BYTES])
        self.texts.setdefault(number, SharedText(value, section))
        return f"{MARK}{number}{MARK}"


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool as Dynamo shows it: its keys in a fixed order, then those that templates expect."""
    given = tool["function"]
    function = {key: given[key] for key in _FUNCTION_KEYS if given.get(key) is not None}
    function.setdefault("description", "")
    if isinstance(parameters := function.get("parameters"), dict):
        function["parameters"] = parameters = {**parameters}
        parameters.setdefault("type", "object")
        parameters.setdefault("properties", {})
    return {"type": tool["type"], "function": function}


def _memory(roots: Iterable[Any]) -> int:
    seen, pending = {}, list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, dict):
                pending += itertools.chain.from_iterable(value.copy().items())  # a thread may add to it
            elif isinstance(value, list | tuple):
                pending += value
            elif isinstance(value, Tools):
                pending.append(vars(value))
    return sum(map(sys.getsizeof, seen.values()))
