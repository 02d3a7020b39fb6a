"""Mark the control tokens in a request's messages (`control_tokens.py`), at little cost if there are none."""

import enum
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ..control_tokens import PRIVATE_MARKS, TokenMarker
from ..ranges.body import END_MASK, ESCAPED_RANGES, MARK, START_SHIFT, TOKEN_MARKS, Body
from ..ranges.search import EscapedSearch
from ..resume.conversation import MEDIA_IDS, Message
from ..tools import Tools

# The roles whose text comes from outside: from a person, or from a file or page that an agent has read.
_UNTRUSTED = frozenset({"user", "tool"})


class Marked(enum.IntEnum):
    """Which control tokens of a request are marked as text."""

    OFF = 0
    NONE_FOUND = 1  # those of users and tools would be, but they have none
    UNTRUSTED = 2  # those of users and tools
    ALL = 3
    BY_TEMPLATE = 4


def _texts(values: Iterable[Any], found: list[str]) -> list[str]:
    """Add every string in `values`, however deep, to `found`."""
    for value in values:
        if type(value) is str:
            found.append(value)
        elif type(value) is dict:
            _texts(value.values(), found)
        elif type(value) is list:
            _texts(value, found)
    return found


class Sanitizer:
    """Finds and marks one model's control tokens. A text that has one stops being a range of the body."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._marker = TokenMarker(tokens, TOKEN_MARKS)
        self._breaker = TokenMarker(tokens, ("\N{ZERO WIDTH SPACE}", ""), 1)
        self._search = EscapedSearch([*tokens, *PRIVATE_MARKS])
        self._edges = {"", *"".join(tokens), *PRIVATE_MARKS}  # what a token beside a range may end with

    def finds_any(self, messages: Sequence[Message], body: Body | None) -> bool:
        """Whether `marked` would change a message of a user or a tool."""
        if not self._marker.tokens:
            return False
        values = [value for each in messages if each["role"] in _UNTRUSTED for value in each.values()]
        try:
            text = "\0".join(["", *values, ""])
        except TypeError:
            text = "\0".join(["", *_texts(values, []), ""])
        if body is None or MARK not in text:
            return self._marker.changes(text)
        parts = text.split(MARK)
        literals, numbers = parts[::2], list(map(int, parts[1::2]))
        edges = {literal[-1:] for literal in literals[:-1]}.union([literal[:1] for literal in literals[1:]])
        if max(numbers) not in ESCAPED_RANGES or not self._edges.isdisjoint(edges):
            return self._marker.changes(body.resolve(text))
        start, end = min(numbers) >> START_SHIFT, max([number & END_MASK for number in numbers])
        if places := self._search.places(body.view, start, end):
            literals += [
                body.resolve(f"{MARK}{number}{MARK}")
                for number in numbers
                if bisect_left(places, number >> START_SHIFT) < bisect_left(places, number & END_MASK)
            ]
        return self._marker.changes("\0".join(literals))

    def marked(self, value: Any, body: Body | None) -> Any:
        """Return `value` with its control tokens marked. Texts that have none keep their placeholders."""
        if type(value) is str:
            text = body.resolve(value) if body else value
            return self._marker.marked(text) if self._marker.changes(text) else value
        if type(value) is dict and id(value) not in MEDIA_IDS:
            return {key: self.marked(inner, body) for key, inner in value.items()}
        return [self.marked(inner, body) for inner in value] if type(value) is list else value

    def marked_if_untrusted(self, message: Message, body: Body | None) -> Message:
        return self.marked(message, body) if message["role"] in _UNTRUSTED else message

    def broken(self, messages: Sequence[Message], marked: Marked) -> Sequence[Message]:
        """Put an invisible space into the tokens that were `marked`, for a tokenizer that knows no marks."""
        if marked <= Marked.NONE_FOUND:
            return messages
        return [
            self._breaker.marked(each) if marked is Marked.ALL or each["role"] in _UNTRUSTED else each
            for each in messages
        ]

    def marked_tools(self, tools: Tools) -> Tools:
        """Return `tools` with their control tokens marked: the same object for as long as they are kept."""
        if self not in tools.results:
            definitions = self.marked(tools.definitions, None)
            tools.remember(self, None if definitions == tools.definitions else Tools(definitions))
        return tools.results[self] or tools


class ChangedMessages(Sequence[Message]):
    """Messages that are changed as they are read, which is by slices."""

    def __init__(self, messages: Sequence[Message], change: Callable[[Message], Message]) -> None:
        self._messages, self._change = messages, change

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, index: Any) -> Any:
        return list(map(self._change, self._messages[index]))
