"""Lay out the inputs that are not one plain UTF-8 text, for the graph's first stages."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ..marks import CLOSING, OPENING
from ..spans import ROW, Spans

UTF8, SPANS, CHARACTERS, BATCH = FORMS = ("utf8", "spans", "characters", "batch")  # as in graphs/encode.toml


class Packed(NamedTuple):
    """An input, as parts to copy one after another into a slot's pinned memory."""

    form: str
    parts: Sequence[bytes | memoryview]
    capacity: int  # bytes that the slot needs, for the parts and for the text made from them
    units: int = 0  # see kernels/rewrite.cuh
    separators: int = 0  # between the texts of a batch


class Placed(NamedTuple):
    """An input that already lies in memory which the kernels can read. The other fields are `Packed`'s."""

    form: str
    address: int
    size: int
    capacity: int
    units: int = 0
    separators: int = 0
    drops_separators: bool = False  # from the ids


def pack_spans(spans: Spans) -> Packed:
    """Lay out a header, an entry for each section, their tables, their literals, and the body."""
    sections, body = spans.sections, spans.source()
    tables = [section.table for section in sections]
    row = 1 + len(sections)
    offset = row * ROW.size + sum(map(len, tables))
    entries: list[int] = []
    units = 0
    for literals, table, size, _ in sections:
        rows = len(table) // ROW.size
        units += size
        entries += (row, rows, units, offset)
        row += rows
        offset += len(literals)
    header = struct.pack(f"{4 + len(entries)}I", len(sections), offset, spans.drop_nul, 0, *entries)
    texts = [section.literals for section in sections]
    if marks := spans.count_marks():  # the kernels take both kinds for separators, which `CLOSING` is already
        texts = [text.replace(OPENING, CLOSING) for text in texts]
    return Packed(SPANS, [header, *tables, *texts, body], max(offset + len(body), units), units, marks)


# CPython keeps a `str` as a header and then its code points. The header's `state` says how wide they are.
_STATE_OFFSET = object.__basicsize__ + 2 * ctypes.sizeof(ctypes.c_ssize_t)  # after the length and the hash
_KIND_SHIFT, _KIND_MASK, _COMPACT, _ASCII = 2, 7, 1 << 5, 1 << 6
_ASCII_HEADER, _WIDE_HEADER = sys.getsizeof("ab") - 3, sys.getsizeof(b"\xe9\xe9".decode("latin-1")) - 3
_MOST_UTF8_BYTES = {1: 2, 2: 3, 4: 4}  # of a code point, by its width
_READ_ONLY = 0x100  # PyBUF_READ
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def _pack_str(text: str) -> Packed | None:
    state = ctypes.c_uint8.from_address(id(text) + _STATE_OFFSET).value
    width, length = state >> _KIND_SHIFT & _KIND_MASK, len(text)
    if not state & _COMPACT or width not in _MOST_UTF8_BYTES:
        return None
    if state & _ASCII:
        return Packed(UTF8, [_view(id(text) + _ASCII_HEADER, length, _READ_ONLY)], length)
    points = _view(id(text) + _WIDE_HEADER, length * width, _READ_ONLY)
    return Packed(CHARACTERS, [points], length * _MOST_UTF8_BYTES[width], length)


def _knows_str_layout() -> bool:
    """The layout is private to CPython, so check it on a string of each kind."""
    samples = {"plain": "ascii", "café": "latin-1", "中文 a": "utf-16-le", "a 😀": "utf-32-le"}
    packed = {text: _pack_str(text) for text in samples}
    return all(each and each.parts[0] == text.encode(samples[text]) for text, each in packed.items())


_READS_STR = _knows_str_layout()


def pack_str(text: str) -> Packed | None:
    """Lay out a string's own code points, or return None. Keep `text` alive while the result is in use."""
    return _pack_str(text) if _READS_STR else None
