"""Turn what a template writes into a plan of the prompt: sections of literal text and ranges of the body."""

import bisect
from array import array
from collections.abc import Sequence

from dynamo_graphtok.tokenizer.spans import END, ROW, VERBATIM, Section

from ...outcomes import Refusal
from ..dynamo.operators import joined
from .body import END_MASK, MARK, START_SHIFT, Body, literal

Position = tuple[int, int]  # a section's number, and a size within it

_BOOKMARK = f"{MARK}0{MARK}"  # a placeholder for an empty range


class PlanWriter:
    """Collects a template's output. The template appends to `pending`, which is converted in batches.

    A prompt has thousands of pieces, so this fills the sections' tables itself, in one tight loop.
    """

    __slots__ = ("_body", "_literals", "_marks", "_reach", "_sizes", "_table", "pending", "sections")

    def __init__(self, body: Body | None) -> None:
        self._body = body
        self.pending: list[str] = []
        self.sections: list[Section] = []
        self._marks: list[int] = []
        # The open section: its parts, the bytes of its literals and of its ranges, and their furthest end.
        self._literals: list[bytes | memoryview] = []
        self._table: list[bytes | memoryview | array[int]] = []
        self._sizes, self._reach = (0, 0), 0

    def bookmark(self) -> None:
        """Have the next `flush` report the place after all that was written so far."""
        self._marks.append(len(self.pending))
        self.pending.append("" if self._body is None else _BOOKMARK)

    def flush(self) -> list[Position]:
        """Convert what is pending, and return the bookmarks' places."""
        try:
            positions = self._convert_literals() if self._body is None else self._convert(self._body)
        except UnicodeEncodeError:
            raise Refusal(400, "The prompt has a lone surrogate, which is not valid text.") from None
        self.pending.clear()
        self._marks.clear()
        return positions

    def end_section(self) -> int:
        """Start a new section, and return its number."""
        if self.pending:
            self.flush()
        self._close(sum(self._sizes), self._reach)
        self._sizes, self._reach = (0, 0), 0
        return len(self.sections)

    def copy(self, sections: Sequence[Section], size: int) -> None:
        """At a section's start, take over an earlier plan's sections, and `size` bytes of the last one."""
        self.sections += sections[:-1]
        last = sections[-1]
        rows = bisect.bisect_right(last.column(END), size)
        literal_end, _, end, self._reach = last.row_before(rows)
        ranges = end - literal_end
        self._sizes = size - ranges, ranges
        self._literals = [memoryview(last.literals)[: size - ranges]]
        self._table = [memoryview(last.table)[: rows * ROW.size]]

    def _close(self, size: int, reach: int) -> None:
        self.sections.append(Section(b"".join(self._literals), b"".join(self._table), size, reach))
        self._literals, self._table = [], []

    def _convert_literals(self) -> list[Position]:
        """Without a body there are no placeholders, and their surrogates must fail like any other."""
        size, start, positions = self._sizes[0], 0, []
        for stop in (*self._marks, len(self.pending)):
            self._literals.append(text := literal(joined(self.pending[start:stop])))
            size, start = size + len(text), stop
            positions.append((len(self.sections), size))
        self._sizes = size, 0
        return positions[:-1]

    def _convert(self, body: Body) -> list[Position]:
        parts = joined(self.pending).split(MARK)
        try:
            literals = list(map(str.encode, parts[::2]))
        except UnicodeEncodeError:
            literals = list(map(literal, parts[::2]))
        (literal_end, ranges), reach = self._sizes, self._reach
        positions: list[Position] = []
        rows: list[int] = []
        taken = 0
        for index, number in enumerate(map(int, parts[1::2])):
            literal_end += len(literals[index])
            if number > 0:
                start, end = number >> START_SHIFT, number & END_MASK
                ranges += end - start if start < VERBATIM else end - start + VERBATIM
                if end > reach:
                    reach = end
                rows += (literal_end, start, literal_end + ranges, reach)
            elif number == 0:
                positions.append((len(self.sections), literal_end + ranges))
            else:
                self._literals += literals[taken : index + 1]
                self._table.append(array("I", rows))
                self._close(literal_end + ranges, reach)
                self.sections.append(body.shared[number].section)
                literal_end, ranges, reach, rows, taken = 0, 0, 0, [], index + 1
        self._literals += literals[taken:]
        if rows:
            self._table.append(array("I", rows))
        self._sizes, self._reach = (literal_end + len(literals[-1]), ranges), reach
        return positions
