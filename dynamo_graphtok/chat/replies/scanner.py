"""A cursor over a reply's text, on which every parser runs.

Parsers are generators, written as if the whole reply were there: `kind = yield from scanner.until(markers)`.
A step that needs more text yields, and the reader resumes it after the next `push`. No step decides before
it has seen enough, so a result never depends on where the text was cut into pieces.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from .markers import Markers

_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]
_BEHIND = 2  # characters that stay visible before the cursor


class Scanner:
    """Holds the text that is not yet read, and a record of what was read since `record`.

    Attributes:
        marker: The text of the marker that was found last.
        ended: Whether the reply has ended.
        at_limit: Whether it was ended from outside, as by `max_tokens`, and not by the model.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._recorded: list[str] = []  # the part of the record that has left `_text`
        self._record_start: int | None = None
        self._flowing: Markers | None = None
        self.marker = ""
        self.ended = False
        self.at_limit = False

    def push(self, text: str) -> None:
        """Append text, and let go of what has been read."""
        at = self._at
        behind = _BEHIND if at > _BEHIND else at
        if self._record_start is not None:
            self._recorded.append(self._text[self._record_start : at])
            self._record_start = behind
        self._text, self._at = self._text[at - behind :] + text, behind

    def until(self, markers: Markers, sink: Callable[[str], object] | None = None) -> Step[str]:
        """Pass text to `sink` up to the next marker, read it, and return its kind; "" if none comes."""
        has_flowed = False
        while True:
            text, at = self._text, self._at
            match = (markers.whole if self.ended else markers.growing).search(text, at)
            self._at = end = match.start() if match else len(text)
            if end > at:
                has_flowed = True
                if sink:
                    sink(text[at:end])
            if match and match.lastindex:
                self._at, self.marker, self._flowing = match.end(), match[0], None
                return markers.kinds[match.lastindex]
            if self.ended:
                self.marker = ""
                return ""
            self._flowing = markers if has_flowed and not match else None
            yield

    def take(self, markers: Markers) -> Step[str]:
        """Read a marker if one is next, and return its kind. Otherwise read nothing, and return ""."""
        while True:
            match = (markers.whole if self.ended else markers.growing).match(self._text, self._at)
            if match and match.lastindex:
                self._at, self.marker = match.end(), match[0]
                return markers.kinds[match.lastindex]
            if self.ended or (not match and self._at < len(self._text)):
                return ""
            yield

    def is_exhausted(self) -> bool:
        """Tell whether the reply has ended, and all of it is read."""
        return self.ended and self._at == len(self._text)

    def is_uneventful(self, text: str) -> bool:
        """Tell whether this text would only flow on to where the text before it went."""
        return self._flowing is not None and not self._flowing.growing.search(text)

    def before_marker(self) -> str:
        """Return the two characters that precede the marker that was just read."""
        start = self._at - len(self.marker)
        return self._text[max(start - _BEHIND, 0) : start]

    def unread(self, text: str) -> None:
        """Move back over `text`, which was read last. While recording, it must be part of the last marker."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def record(self, marker: str = "") -> None:
        """Begin to keep what is read, starting with the marker that was just read, if it is given."""
        self._record_start = self._at - len(marker)

    def recorded(self) -> str:
        """Stop recording, and return the record."""
        start = self._at if self._record_start is None else self._record_start
        text = "".join(self._recorded) + self._text[start : self._at]
        self._recorded, self._record_start = [], None
        return text
