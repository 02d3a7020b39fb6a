"""The messages as a template sees them: loaded only when it reads them, with a note of how far it read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

Message = dict[str, Any]
# What Dynamo shows a template in place of media. Only these very objects are rendered: any other part that is
# not text raises `HandOver`, since its caller may expect the media's own tokens.
IMAGE, VIDEO, AUDIO = MEDIA = {"type": "image"}, {"type": "video"}, {"type": "audio"}
MEDIA_IDS = frozenset(map(id, MEDIA))


class Conversation:
    """The messages of one rendering. The first `shared` are those of the earlier turn.

    Args:
        load: Returns the messages from one position to another.
        skipped: How many leading messages to load only on demand.
        rest: The messages after those.
        key: What tells a list that the template derived from the request's messages.
    """

    __slots__ = ("_load", "_skipped", "calls", "key", "loaded", "reach", "shared")

    def __init__(
        self,
        load: Callable[[int, int], list[Message]],
        skipped: int,
        rest: list[Message],
        shared: int,
        key: Hashable = None,
    ) -> None:
        self._load, self._skipped, self.shared, self.key = load, skipped, shared, key
        self.loaded: list[Any] = [None] * skipped + rest
        self.reach = -1  # the furthest position read; the length if the template asked where it ends
        self.calls: dict[str, dict[str, Message]] | None = None  # an index, once `call_lookup` needs it

    def between(self, start: int, stop: int) -> list[Message]:
        """Return some messages, and load those that are missing."""
        loaded, low, high = self.loaded, start, min(stop, self._skipped)
        while low < high and loaded[high - 1] is not None:
            high -= 1
        while low < high and loaded[low] is not None:
            low += 1
        if low < high:
            loaded[low:high] = self._load(low, high)
        return loaded[start:stop]


class Messages(Sequence[Any]):
    """A conversation, or a slice of it. Every read moves the conversation's `reach`."""

    __slots__ = ("conversation", "first", "sliced", "stop")

    def __init__(self, conversation: Conversation, first: int = 0, stop: int | None = None) -> None:
        self.conversation, self.first, self.sliced = conversation, first, stop is not None
        self.stop = len(conversation.loaded) if stop is None else stop

    def note(self, position: int) -> None:
        """Record that the prompt depends on the message at `position`, or on there being none."""
        if position > self.conversation.reach:
            self.conversation.reach = position

    def get(self, index: int, missing: Any = None) -> Any:
        """Return a message, or `missing` if there is none at `index`."""
        conversation, position = self.conversation, self.first + index
        if index < 0 or position >= self.stop:
            self.note(self.stop)
            position = self.stop + index
            if not self.first <= position < self.stop:
                return missing
        elif position > conversation.reach:
            conversation.reach = position
        return conversation.loaded[position] or conversation.between(position, position + 1)[0]

    def positions(self, start: int) -> Iterator[int]:
        """Yield `range(start, len(self))`, and ask for the length only by reaching it."""
        for index in range(start, self.stop - self.first):
            self.note(self.first + index)
            yield index
        self.note(self.stop)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is not slice:
            if (message := self.get(key)) is None:
                raise IndexError(key)
            return message
        if key.step not in (None, 1):
            return list(self)[key]
        start, stop, _ = key.indices(self.stop - self.first)
        for given, clamped in ((key.start, start), (key.stop, stop)):
            if given is not None and given != clamped:  # it counts from the end, or lies beyond it
                self.note(self.stop)
        return Messages(self.conversation, self.first + start, self.first + max(start, stop))

    def __iter__(self) -> Iterator[Message]:
        position, block = self.first, 2
        while position < self.stop:
            for message in self.conversation.between(position, min(position + block, self.stop)):
                self.note(position)
                position += 1
                yield message
            block *= 4
        self.note(self.stop)

    def __len__(self) -> int:
        self.note(self.stop)
        return self.stop - self.first

    def __bool__(self) -> bool:
        self.note(self.first)
        return self.stop > self.first

    def __eq__(self, other: object) -> bool:
        return list(self) == other

    def __add__(self, other: Any) -> Any:
        return list(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + list(self)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> Any:
        raise TypeError("a checkpoint cannot hold the conversation")
