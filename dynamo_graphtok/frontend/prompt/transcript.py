"""A request's messages, each parsed from the body only when something reads it."""

import bisect
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from ..apis.base import Message
from ..apis.documents import leave_out_media
from .aside import before_parsing
from .excerpt import Excerpt

Convert = Callable[..., Iterator[tuple[int, list[Message]]]]  # `ApiRequest.groups`, for one request


class Outline(NamedTuple):
    """Where a conversation's messages lie in a body, counted from the start of its first element.

    A group is a run of the list's elements that converts to messages by itself. In chat completions each
    element is one group and one message.
    """

    starts: "array[int]"  # of each element
    ends: "array[int]"
    first_elements: "array[int]"  # of each group, and then the number of elements
    first_messages: "array[int]"  # of each group, and then the number of messages
    added_tools: list[tuple[int, bytes]]  # the JSON of the tools that elements define, after their group
    left_out_files: list[tuple[int, str]]  # the types of the files that no worker can read, likewise
    first_media: list[int]  # the first message that has media, if any does

    def groups_before(self, position: int) -> int:
        """Count the groups before the last one that starts by `position`."""
        last_element = bisect.bisect_right(self.starts, position) - 1
        return bisect.bisect_right(self.first_elements, last_element) - 1

    def group_start(self, group: int) -> int:
        return self.starts[self.first_elements[group]]

    def cut(self, groups: int) -> "Outline":
        """Return a copy that has only the first `groups`."""
        elements = self.first_elements[groups]
        return Outline(
            self.starts[:elements],
            self.ends[:elements],
            self.first_elements[: groups + 1],
            self.first_messages[: groups + 1],
            [pair for pair in self.added_tools if pair[0] < groups],
            [pair for pair in self.left_out_files if pair[0] < groups],
            [index for index in self.first_media if index < self.first_messages[groups]],
        )


NO_OUTLINE = Outline(array("I"), array("I"), array("I", [0]), array("I", [0]), [], [], [])


def _first_with_media(messages: list[Message], start: int) -> list[int]:
    contents = [*map(dict.get, messages[start:], repeat("content"))]
    for index, parts in enumerate(contents, start) if list in map(type, contents) else ():
        if type(parts) is list and any(part["type"] != "text" for part in parts):
            return [index]
    return []


class Transcript(Sequence[Message]):
    """The messages of an earlier turn's `outline`, which this extends, and then those of `excerpt`.

    `source` is the body from its first element on. The new elements are parsed and checked at once.
    Without `reads_media`, images, audio and video become notes.

    Attributes:
        shared: How many messages came from the earlier turn.
    """

    def __init__(
        self, excerpt: Excerpt, source: memoryview, convert: Convert, outline: Outline, reads_media: bool
    ) -> None:
        self._reads_media = reads_media
        self._source, self._convert = source, convert
        self.outline = starts, ends, first_elements, first_messages, added_tools, left_out, first_media = (
            outline
        )
        self.shared, opening = first_messages[-1], len(first_messages) == 1
        starts.fromlist(excerpt.starts)
        ends.fromlist(excerpt.ends)
        elements = [*map(source.__getitem__, map(slice, excerpt.starts, excerpt.ends))]
        messages: list[Any] = [None] * self.shared
        added, files = excerpt.request.added_tools, excerpt.request.left_out_files
        added[:], files[:] = [tools for _, tools in added_tools], [kind for _, kind in left_out]
        # Appending to an array costs several times as much as to a list.
        element_ends, message_ends, element_count = list[int](), list[int](), first_elements[-1]
        try:
            for taken, converted in convert(elements, opening=opening):
                if added or files:
                    group = len(first_messages) + len(message_ends) - 1
                    added_tools += [(group, tools) for tools in added[len(added_tools) :]]
                    left_out += [(group, kind) for kind in files[len(left_out) :]]
                element_count += taken
                messages += converted
                element_ends.append(element_count)
                message_ends.append(len(messages))
        finally:  # an error is told by the last element that was read
            first_elements.fromlist(element_ends)
        first_messages.fromlist(message_ends)
        self._messages = messages
        if not first_media:
            first_media += _first_with_media(messages, self.shared)
        if first_media and not reads_media:
            for group in range(self._group_of(first_media.pop()), len(first_messages) - 1):
                leave_out_media(messages[first_messages[group] : first_messages[group + 1]], files)
                left_out += [(group, kind) for kind in files[len(left_out) :]]

    @property
    def has_media(self) -> bool:
        return bool(self.outline.first_media)

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, index: Any) -> Any:
        wanted = range(len(self._messages))[index]
        if isinstance(wanted, int):
            self._parse(wanted, wanted + 1)
        elif wanted:
            self._parse(min(wanted[0], wanted[-1]), max(wanted[0], wanted[-1]) + 1)
        return self._messages[index]

    def elements(self) -> list[memoryview]:
        """Return the JSON of all the list's elements."""
        return self._elements(0, len(self.outline.first_messages) - 1)

    def _group_of(self, message: int) -> int:
        return bisect.bisect_right(self.outline.first_messages, message) - 1

    def _elements(self, first_group: int, end_group: int) -> list[memoryview]:
        starts, ends, first_elements, *_ = self.outline
        indexes = range(first_elements[first_group], first_elements[end_group])
        return [self._source[starts[index] : ends[index]] for index in indexes]

    def _parse(self, start: int, end: int) -> None:
        """Parse those of the earlier turn's messages, from `start` to `end`, that have not been."""
        end = min(end, self.shared)
        if start >= end or None not in self._messages[start:end]:
            return
        group = self._group_of(start)
        place = self.outline.first_messages[group]
        (starts, ends, first_elements, *_), end_group = self.outline, self._group_of(end - 1) + 1
        before_parsing(self._source[starts[first_elements[group]] : ends[first_elements[end_group] - 1]])
        elements = self._elements(group, end_group)
        for _, converted in self._convert(elements, opening=not group):
            if not self._reads_media:
                leave_out_media(converted, [])
            self._messages[place : place + len(converted)] = converted
            place += len(converted)
