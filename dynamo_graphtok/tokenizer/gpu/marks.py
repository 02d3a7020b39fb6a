"""Encode spans that have marks (`tokenizer/marks.py`) in one replay on the GPU.

The kernels take every mark for the separator of a batch, so they encode each piece on its own and leave an id
in the mark's place. That is right except for a marked token, and sometimes for a piece's first ids. The host
replaces those, for which it reads only the text from each mark to the next safe cut.

    text      a  [    <eos>  ]    c  d
    kernels   a  SEP  eos    SEP  _c d      this tokenizer puts a space before every text
    patched   a       < eos >     c  d
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dynamo_graphtok.errors import Declined

from ..marks import CLOSING, MARK, OPENING, Encode, encode_later_piece
from ..model import TokenizerModel
from ..spans import END, LITERAL_END, Spans
from ..text import ID_BYTES
from .plan import declaration

_WINDOWS = (32, 256, 4096)  # how far after a mark a cut is looked for, in bytes


class Patch(NamedTuple):
    """The right ids for the start of the piece after a mark."""

    replaces: int  # this many of the kernels' ids
    ids: bytes


class MarkPatcher:
    """Works out the patches for one tokenizer, and remembers those for the texts that it saw last."""

    def __init__(self, model: TokenizerModel, encode: Encode) -> None:
        assert model.spec and model.cuts
        self._as_text, self._cuts, self._prefixes = model.spellings.as_text, model.cuts, model.spec.prefix
        self._encode, self._separator_id = encode, declaration()["constants"]["SEPARATOR_ID"]
        self._remembered = functools.lru_cache(1 << 14)(self._patch)

    def patched(self, ids: bytes, spans: Spans) -> bytes:
        """Correct the kernels' little-endian ids. Raises `Declined` if no cut follows soon after a mark."""
        places = np.flatnonzero(np.frombuffer(ids, "<u4") == self._separator_id).data
        view, start, result = memoryview(ids), 0, bytearray()
        for place, (index, position, window) in zip(places, _marks(spans), strict=True):
            patch = window and self._remembered(window, False)
            replaces, right = patch or self._patch_at(spans, index, position)
            result += view[start : ID_BYTES * place]
            result += right
            start = ID_BYTES * (place + 1 + replaces)
        return b"".join((result, view[start:]))

    def _patch_at(self, spans: Spans, index: int, position: int) -> Patch:
        for size in _WINDOWS:
            window = spans.text_from(index, position, size)
            if patch := (self._remembered if size == _WINDOWS[0] else self._patch)(
                window, len(window) < size
            ):
                return patch
        raise Declined("no_safe_cut")

    def _patch(self, window: bytes, ends_text: bool) -> Patch | None:
        """Return the patch for a text that starts with a mark, or None if it takes more of the text."""
        _, mark, head, *rest = MARK.split(window, 2)
        if mark == OPENING and rest[:1] == [CLOSING] and head in self._as_text:
            return Patch(len(self._encode(head)), self._as_text[head].tobytes())
        if not rest and not ends_text:
            if mark == CLOSING and not self._prefixes and self._cuts.first(b"\n" + head, 0, len(head)) == 1:
                return Patch(0, b"")  # a line end before it would change nothing
            if (cut := self._cuts.first(head, 0, len(head))) is None:
                return None
            head = head[:cut]
        return Patch(len(self._encode(head)), encode_later_piece(self._encode, head).tobytes())


def _marks(spans: Spans) -> Iterator[tuple[int, int, bytes]]:
    """Yield each mark's section and position, and the first window if all of that is literal text."""
    for index, section in enumerate(spans.sections):
        literals, literal_ends, ends = section.literals, section.column(LITERAL_END), section.column(END)
        stop = shift = 0
        at = {mark: literals.find(mark) % (len(literals) + 1) for mark in (OPENING, CLOSING)}
        while (place := min(at.values())) < len(literals):
            mark = literals[place : place + 1]
            at[mark] = literals.find(mark, place + 1) % (len(literals) + 1)
            if place >= stop:
                row = bisect.bisect_right(literal_ends, place)
                stop = literal_ends[row] if row < len(ends) else len(literals)
                shift = ends[row - 1] - literal_ends[row - 1] if row else 0
            end = place + _WINDOWS[0]
            yield index, place + shift, spans.join([literals[place:end]]) if end <= stop else b""
