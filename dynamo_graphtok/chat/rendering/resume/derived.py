"""Resume templates that first build a list of messages of their own, as Mistral's do.

A list that a loop only appends to is output, like the prompt. So a checkpoint needs only its length, and the
finished list is a conversation whose first messages are those of the last turn. The loops over it can then
resume too. Of the old messages only the first and the last few are kept; if the template reads another, the
turn is rendered from the start.
"""

import pickle
from collections.abc import Hashable, Mapping
from typing import Any

from ..dynamo.operators import Namespace
from .conversation import Conversation, Message, Messages

_KEPT = 12


class Forgotten(Exception):
    """The template read an old message of a derived list, which was not kept."""


class DerivedList:
    """The list in a namespace's field, while a loop appends to it."""

    def __init__(self, space: Namespace, name: str) -> None:
        self._space, self._name = space, name
        self._skipped, self._kept = 0, dict[int, bytes]()
        self._new: list[Any] = []

    def resume(self, length: int, kept: Mapping[int, bytes]) -> None:
        """Start as the last turn's first `length` elements."""
        self._space[self._name] = []
        self._skipped = length
        self._kept = {place: element for place, element in kept.items() if place < length}

    def length(self) -> int:
        """Return the length so far. This empties the field, so that appending does not copy a long list."""
        if type(added := self._space[self._name]) is not list or added:
            self._new += added
            self._space[self._name] = []
        return self._skipped + len(self._new)

    def finish(self, key: Hashable) -> dict[int, bytes]:
        """Put the whole list into the field, and return the elements to keep for the next turn."""
        length, skipped = self.length(), self._skipped
        if not all(type(element) is dict and element for element in self._new):
            raise Forgotten  # they are no messages
        conversation = Conversation(self._load, skipped, self._new, skipped, key)
        self._space[self._name] = Messages(conversation, 0, length)
        kept = {}
        for place in {0, *range(max(length - _KEPT, 0), length)} if length else ():
            if place >= skipped:
                try:
                    kept[place] = pickle.dumps(self._new[place - skipped])
                except (TypeError, AttributeError, pickle.PicklingError):
                    raise Forgotten from None
            elif place in self._kept:
                kept[place] = self._kept[place]
        return kept

    def _load(self, start: int, stop: int) -> list[Message]:
        if not all(place in self._kept for place in range(start, stop)):
            raise Forgotten
        return [pickle.loads(self._kept[place]) for place in range(start, stop)]
