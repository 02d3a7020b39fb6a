"""Describe a prompt by where its text lies in a JSON request, so that the host need not build it.

A prompt is mostly the contents of the request's messages, with a template's markup between them:

    body      {"messages":[{"role":"user","content":"Hi\\nthere"}]}
    literals  <user></user>                         ^^^^^^^^^
    table     6 literal bytes, then this range of the body; the rest of the literals follows
    text      <user>Hi
              there</user>

The GPU gathers the pieces and undoes JSON's escapes itself. `Spans.text` does the same on the CPU.
"""

from __future__ import annotations

import bisect
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import orjson

from dynamo_graphtok.errors import InputError

from .marks import CLOSING, OPENING, has_marks

# A row of a section's table stands for some literal bytes and the range of the body that follows them:
#   literal_end  where those bytes end in `Section.literals`
#   start        where the range starts, counted from `Spans.origin`; plus VERBATIM if its escapes stay
#   end          the section's size up to the end of the range
#   reach        the furthest end of this range and of all earlier ones, counted from `Spans.origin`
ROW = struct.Struct("4I")
LITERAL_END, START, END, REACH = range(4)
VERBATIM = 1 << 31
# A match ends between two characters and outside any escape: six bytes after the last backslash, or before
# a backslash that starts an escape other than the second half of a surrogate pair.
_BOUNDARY = re.compile(rb"[^\\]{6}(?=[^\x80-\xbf])|[^\\](?=\\(?:[^u]|u[^dD]|u[dD][^c-fC-F]))")
_CHARACTER_START = re.compile(rb"[^\x80-\xbf]|\Z")
_FIRST_ROW = (0, 0, 0, 0)
_OBJECT_BYTES = 200  # a section's tuple, its numbers and the headers of its two strings


class Section(NamedTuple):
    """A part of a prompt: literal text, with ranges of a body inside it. It holds none of the body.

    It is immutable, so turns and conversations can share one. Sizes and positions count a range's bytes as
    the body has them, before escapes are undone.
    """

    literals: bytes
    table: bytes
    size: int
    reach: int  # the bytes of the body, from the origin on, that it needs

    @classmethod
    def of(cls, text: bytes) -> Section:
        """Make a section of literal UTF-8 alone, such as rendered tools. The text is not copied."""
        return cls(text, b"", len(text), 0)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return len(self.literals) + len(self.table) + _OBJECT_BYTES

    def column(self, field: int) -> memoryview:
        """One field of every row."""
        return memoryview(self.table).cast("I")[field::4]

    def row_before(self, index: int) -> tuple[int, ...]:
        """The row before row `index`, which is all zero for the first."""
        return ROW.unpack_from(self.table, (index - 1) * ROW.size) if index else _FIRST_ROW

    def boundary(self, body: memoryview, position: int) -> int:
        """Return a position, at or soon after `position`, that is inside no character and no escape."""
        if not 0 < position < self.size:
            return min(max(position, 0), self.size)
        index = bisect.bisect_right(self.column(END), position)
        literal_at, _, start, _ = self.row_before(index)
        literal_end = len(self.literals)
        if index * ROW.size < len(self.table):
            literal_end, source, end, _ = self.row_before(index + 1)
            if position >= (middle := start + literal_end - literal_at):
                shift = source % VERBATIM - middle
                match = _BOUNDARY.search(body, position + shift, end + shift)
                return match.end() - shift if match else end
        match = _CHARACTER_START.search(self.literals, literal_at + position - start, literal_end)
        return start + (match.start() if match else literal_end) - literal_at

    def parts(self, body: memoryview, start: int, end: int) -> list[bytes]:
        """Return the text between two boundaries, in parts. `body` begins at the origin."""
        index = bisect.bisect_right(self.column(END), start)
        literal_at, _, position, _ = self.row_before(index)
        literals, parts = self.literals, []
        for literal_end, source, row_end, _ in ROW.iter_unpack(memoryview(self.table)[index * ROW.size :]):
            middle = position + literal_end - literal_at
            if end <= middle:
                break
            if start < middle:
                parts.append(literals[literal_at + max(start - position, 0) : literal_end])
            shift = source % VERBATIM - middle
            inside = body[shift + max(start, middle) : shift + min(end, row_end)]
            text = _parsed(inside)
            parts.append(text.encode() if source < VERBATIM else bytes(inside))
            literal_at, position = literal_end, row_end
        if end > position:
            parts.append(literals[literal_at + max(start - position, 0) : literal_at + end - position])
        return parts


def _parsed(inside: memoryview) -> str:
    try:
        return orjson.loads(b"".join((b'"', inside, b'"')))
    except orjson.JSONDecodeError as error:
        raise InputError(f"a string of the request is not valid JSON: {error.msg}") from None


class SectionWriter:
    """Builds a section from left to right.

    Args:
        earlier: A section to continue, such as that of the conversation's last turn.
        size: How much of it to keep: a value that `size` had while it was written. The default is all.

    Example:
        >>> writer = SectionWriter()
        >>> writer.literal(b"<user>")
        >>> writer.string(1, 10)
        >>> Spans(rb'"Hi\\nthere"', [writer.finish()]).text()
        b'<user>Hi\\nthere'
    """

    __slots__ = ("_literals", "_reach", "_strings", "_table")

    def __init__(self, earlier: Section | None = None, size: int | None = None) -> None:
        self._literals, self._table = bytearray(), bytearray()
        self._strings = self._reach = 0  # the bytes of all ranges, and their furthest end
        if earlier is not None:
            size = earlier.size if size is None else size
            rows = bisect.bisect_right(earlier.column(END), size)
            literal_end, _, end, self._reach = earlier.row_before(rows)
            self._strings = end - literal_end
            self._table += memoryview(earlier.table)[: rows * ROW.size]
            self._literals += memoryview(earlier.literals)[: size - self._strings]

    @property
    def size(self) -> int:
        """The position reached, from which a later writer can continue."""
        return len(self._literals) + self._strings

    def literal(self, text: bytes) -> None:
        """Append UTF-8 text as it is."""
        self._literals += text

    def string(self, start: int, end: int, verbatim: bool = False) -> None:
        """Append `body[origin + start : origin + end]`: all or part of the inside of a JSON string.

        The range must begin and end between characters and between escapes, and a surrogate pair is one
        escape. Ranges may come in any order and may repeat. A `verbatim` range is checked like any other,
        but keeps its escapes.
        """
        if end > start:
            self._strings += end - start
            if end > self._reach:
                self._reach = end
            literal_end = len(self._literals)
            source = start + VERBATIM if verbatim else start
            self._table += ROW.pack(literal_end, source, literal_end + self._strings, self._reach)

    def finish(self) -> Section:
        """Return what has been written."""
        return Section(bytes(self._literals), bytes(self._table), self.size, self._reach)


class Spans(NamedTuple):
    """A text, given as a request's body and the sections that draw on it.

    Ranges count from `origin`, so the sections of one turn serve the next, wherever its messages start.
    """

    body: bytes | bytearray | memoryview
    sections: Sequence[Section]
    origin: int = 0
    drop_nul: bool = False  # leave U+0000 out of the text, whether a literal or an escape has it
    marked: bool = False  # the literals may hold the marks of `marks.py`

    @property
    def size(self) -> int:
        """An upper bound on the text's bytes: undoing an escape only shortens it."""
        return sum(section.size for section in self.sections)

    def count_marks(self) -> int:
        """Return the number of marks in the literals."""
        texts = [each.literals for each in self.sections if self.marked and has_marks(each.literals)]
        return sum([text.count(OPENING) + text.count(CLOSING) for text in texts])

    def source(self) -> memoryview:
        """Return the part of the body that the ranges lie in. Raises `ValueError` if it ends too soon."""
        end = self.origin + max([section.reach for section in self.sections], default=0)
        if not 0 <= self.origin <= end <= len(self.body):
            raise ValueError(f"the ranges reach from {self.origin} to {end}, in {len(self.body)} bytes")
        return memoryview(self.body)[self.origin : end]

    def join(self, parts: list[bytes]) -> bytes:
        """Join what `Section.parts` returned."""
        text = b"".join(parts)
        return text.replace(b"\0", b"") if self.drop_nul else text

    def text(self) -> bytes:
        """Assemble the text as UTF-8.

        Raises:
            InputError: A range has an invalid escape, a lone surrogate, a raw control character or quote,
                or invalid UTF-8.
        """
        source = self.source()
        return self.join([part for each in self.sections for part in each.parts(source, 0, each.size)])

    def text_from(self, index: int, position: int, size: int) -> bytes:
        """Assemble `size` bytes from a boundary in section `index` on, or all the rest if that is less."""
        source, text = self.source(), b""
        for section in self.sections[index:]:
            while position < section.size and len(text) < size:
                end = section.boundary(source, position + size)
                text += self.join(section.parts(source, position, end))
                position = end
            position = 0
        return text[:size]

    def tail(self, size: int) -> bytes:
        """Assemble the text's last `size` bytes, or all of a shorter text. It may start in a character."""
        source, text = self.source(), b""
        for section in reversed(self.sections):
            end, step = section.size, size + 16
            while end and len(text) < size:
                start = min(section.boundary(source, end - step), end)
                text = self.join(section.parts(source, start, end)) + text
                end, step = start, 2 * step
        return text[max(len(text) - size, 0) :]
