"""Encode a conversation's next turn from the ids of its last one, with none of the earlier text.

While spans are encoded on the CPU, the text is split at safe cuts, and the number of ids before each cut
is noted in a bookmark. The next turn compares the two plans, not the texts. It keeps the ids between
bookmarks that lie in unchanged parts, and assembles and encodes only the rest.

    last turn   system | user 1 | reply 1 | user 2 | generation prompt
    this turn   system | user 1 | reply 1 | user 2 | reply 2 | user 3 | generation prompt
                `------------ ids kept -----------'`-------------- encoded -------------'
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from ..cuts import Cuts
from ..spans import END, LITERAL_END, REACH, ROW, START, VERBATIM, Section, Spans
from ..text import ID_BYTES, Ids
from .overlap import common_start

_SPACING = 16_000  # between bookmarks, and just under what the CPU engine encodes in one piece
_EDGE = 256  # how far inside a section its outer bookmarks lie, and how far back a cut is looked for
_SMALLEST_SECTION = 4 * _EDGE  # a smaller one is encoded as fast as it is looked up
_RECENT = 6  # a section's last bookmarks are all kept, and the earlier ones thinned


class Bookmark(NamedTuple):
    """A safe cut shortly before a position in a section. That section alone decides it."""

    position: int
    tokens: int  # the text's ids before the cut
    rest: bytes  # the text from the cut to `position`


_position = attrgetter("position")


class Memo(NamedTuple):
    """What the CPU engine needs in order to encode a conversation's next turn. It holds none of the body."""

    ids: bytes  # other bytes may follow them
    sections: tuple[Section, ...]
    bookmarks: list[list[Bookmark]]  # of each section
    drop_nul: bool
    cuts: Cuts  # tells which tokenizer it is from
    kept_bytes: int = 0  # at the start of `ids`, which are those of the memo that this one was made from


def _unchanged(old: Section, new: Section, known: int) -> int:
    """Return a position up to which two sections give the same text, if their bodies share `known` bytes."""
    if old is new and old.reach <= known:
        return old.size
    literals = common_start(old.literals, new.literals)
    rows = min(
        common_start(old.table, new.table) // ROW.size,
        bisect.bisect_right(old.column(REACH), known),
        bisect.bisect_right(old.column(LITERAL_END), literals),
    )
    following = [each.row_before(rows + 1) for each in (old, new) if rows * ROW.size < len(each.table)]
    # The literals that follow those rows agree up to either's next range.
    literals = min([literals, *(row[LITERAL_END] for row in following)])
    last = old.row_before(rows)
    position = last[END] + literals - last[LITERAL_END]
    if len(following) == 2 and following[0][:END] == following[1][:END] == (literals, following[0][START]):
        shared = max(known - following[0][START] % VERBATIM, 0)  # of a string that has grown, or was edited
        return min(position + shared, *(row[END] for row in following))
    return position


class SpanRepair:
    """One encode of spans on the CPU. Creating it is quick; `run` does the work."""

    def __init__(self, spans: Spans, cuts: Cuts, earlier: Memo | None, known: int) -> None:
        self._spans, self._cuts = spans, cuts
        self._old_ids = memoryview(b"")
        self._valid: list[list[Bookmark]] = [[] for _ in spans.sections]
        self._resume = -1  # the section with the last bookmark before which nothing has changed
        if earlier is not None and earlier.cuts is cuts and earlier.drop_nul == spans.drop_nul:
            self._old_ids = memoryview(earlier.ids)
            intact = True
            for index, (old, new) in enumerate(zip(earlier.sections, spans.sections, strict=False)):
                end, marks = _unchanged(old, new, known), earlier.bookmarks[index]
                self._valid[index] = marks[: bisect.bisect_right(marks, end, key=_position)]
                if intact and self._valid[index]:
                    self._resume = index
                intact = intact and end == old.size == new.size
        self.kept = 0  # positions whose text is neither assembled nor encoded
        for index, (section, marks) in enumerate(zip(spans.sections, self._valid, strict=True)):
            if index < self._resume:
                self.kept += section.size
            elif marks:
                self.kept += marks[-1].position - (marks[0].position if index > self._resume else 0)

    def run(self, encode: Callable[[bytes], Ids]) -> Memo:
        """Encode what has changed. Returns the memo for the next turn, which has the ids."""
        spans, resume = self._spans, self._resume
        builder = _Builder(spans, self._cuts, encode)
        bookmarks = self._valid[: max(resume, 0)]
        for index in range(len(bookmarks), len(spans.sections)):
            section, marks = spans.sections[index], self._valid[index]
            if index == resume:
                builder.keep(self._old_ids, 0, marks[-1])
            elif marks:
                builder.advance_to(section, marks[0])
                shift = builder.tokens - marks[0].tokens
                builder.keep(self._old_ids, marks[0].tokens, marks[-1])
                marks = [Bookmark(position, tokens + shift, rest) for position, tokens, rest in marks]
            added = builder.finish_section(section, marks[-1].position if marks else 0)
            bookmarks.append(_thinned(marks + added, len(marks)))
        kept = ID_BYTES * self._valid[resume][-1].tokens if resume >= 0 else 0
        return Memo(builder.finish(), tuple(spans.sections), bookmarks, spans.drop_nul, self._cuts, kept)


def _thinned(marks: list[Bookmark], old: int) -> list[Bookmark]:
    """Drop the bookmarks that have just ceased to be recent, unless they are far from the one before."""
    for index in reversed(range(max(old - _RECENT, 1), len(marks) - _RECENT)):
        if marks[index + 1].position - marks[index - 1].position <= _SPACING:
            del marks[index]
    return marks


class _Builder:
    """Collects a text's ids from left to right, encoding from one safe cut to the next."""

    def __init__(self, spans: Spans, cuts: Cuts, encode: Callable[[bytes], Ids]) -> None:
        self._spans, self._source, self._cuts, self._engine = spans, spans.source(), cuts, encode
        self._ids: list[memoryview] = []
        self._pending: list[bytes] = []  # the text since the last cut
        self.tokens = 0

    def keep(self, old_ids: memoryview, first: int, last: Bookmark) -> None:
        """Take the old ids from index `first` up to a bookmark. No text may be pending."""
        self._ids.append(old_ids[ID_BYTES * first : ID_BYTES * last.tokens])
        self.tokens += last.tokens - first
        self._pending = [last.rest]

    def advance_to(self, section: Section, mark: Bookmark) -> None:
        """Encode up to the cut of a bookmark in the section that begins here."""
        text = self._text(section, 0, mark.position)
        self._encode(text, len(text) - len(mark.rest))

    def finish_section(self, section: Section, start: int) -> list[Bookmark]:
        """Take in the rest of a section, and return its new bookmarks."""
        marks = []
        if section.size < _SMALLEST_SECTION:
            self._pending.append(self._text(section, start, section.size))
            return []
        # A template's closing markup often changes once another message follows, so stop before it as well.
        last_range_end = section.row_before(len(section.table) // ROW.size)[END]
        before_markup = max(last_range_end, section.size - _EDGE)
        while start < section.size:
            goal = start + _SPACING if start else _EDGE
            end = section.boundary(self._source, min(goal, before_markup) if start < before_markup else goal)
            text = self._text(section, start, end)
            if (cut := self._cuts.last(text, max(len(text) - _EDGE, 0), len(text))) is None:
                self._pending.append(text)
            else:
                self._encode(text, cut)
                marks.append(Bookmark(end, self.tokens, text[cut:]))
            start = end
        return marks

    def finish(self) -> bytes:
        self._encode(b"", 0)
        return b"".join(self._ids)

    def _text(self, section: Section, start: int, end: int) -> bytes:
        return self._spans.join(section.parts(self._source, start, end))

    def _encode(self, text: bytes, cut: int) -> None:
        """Encode the pending text and `text` up to `cut`. The rest of it is then pending."""
        data = b"".join([*self._pending, text[:cut]])
        ids = self._cuts.encode_rest(self._engine, data) if self._ids else self._engine(data)
        self._ids.append(ids.data)
        self.tokens += len(ids)
        self._pending = [text[cut:]]
