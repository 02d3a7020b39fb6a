"""Read an Arrow array of strings in place, and wrap its ids in an Arrow list array."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dynamo_graphtok.errors import InputError

from ..text import Flat, Offsets
from .columns import TextColumn

ID_LISTS = pa.large_list(pa.uint32())  # a plain list's 32-bit offsets would overflow at 2 billion ids
_OFFSET_TYPES = {
    pa.string(): np.int32,
    pa.binary(): np.int32,
    pa.large_string(): np.int64,
    pa.large_binary(): np.int64,
}
_COPIED_TYPES = (pa.string_view(), pa.binary_view(), pa.null())


def holds_text(kind: pa.DataType) -> bool:
    """Whether an array of this type can be encoded."""
    if pa.types.is_dictionary(kind):
        return holds_text(kind.value_type)
    return kind in _OFFSET_TYPES or kind in _COPIED_TYPES


def _is_valid(array: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return array.is_valid().to_numpy(zero_copy_only=False)


def _with_offsets(chunk: pa.Array) -> pa.Array:
    """Convert the layouts that keep no texts end to end."""
    if pa.types.is_dictionary(chunk.type):
        return chunk.dictionary.cast(pa.large_binary()).take(chunk.indices)
    return chunk if chunk.type in _OFFSET_TYPES else chunk.cast(pa.large_binary())


def _buffer_and_offsets(chunk: pa.Array) -> tuple[memoryview, Offsets]:
    """Return the bytes of a chunk's texts, and their offsets from 0. Nulls are left out."""
    _, offset_buffer, data = chunk.buffers()
    offsets = np.frombuffer(offset_buffer, _OFFSET_TYPES[chunk.type], chunk.offset + len(chunk) + 1)
    offsets = offsets[chunk.offset :].astype(np.int64)
    view, sizes = memoryview(data or b"").cast("B"), np.diff(offsets)
    if offsets[0] < 0 or offsets[-1] > len(view) or sizes.min(initial=0) < 0:
        raise InputError("the Arrow array is damaged: its offsets are out of order or out of bounds")
    if chunk.null_count:
        valid = _is_valid(chunk)
        if sizes[~valid].any():  # Arrow lets a null cover bytes, though few programs leave them
            return _buffer_and_offsets(chunk.drop_null())
        offsets = offsets[np.append(valid, True)]
    return view[offsets[0] : offsets[-1]], offsets - offsets[0]


class ArrowColumn(TextColumn):
    """The texts of an array or a chunked array, without its nulls."""

    def __init__(self, array: pa.Array | pa.ChunkedArray) -> None:
        if not holds_text(array.type):
            raise TypeError(f"an Arrow array must hold strings or UTF-8 binaries, not {array.type}")
        self._is_chunked = isinstance(array, pa.ChunkedArray)
        chunks = [_with_offsets(chunk) for chunk in (array.chunks if self._is_chunked else [array])]
        self._valid = _is_valid(pa.chunked_array(chunks)) if any(c.null_count for c in chunks) else None
        self._buffers: list[memoryview] = []
        self._firsts = [0]  # the first text of each buffer
        offsets = [np.zeros(1, np.int64)]
        for chunk in chunks:
            if chunk.null_count < len(chunk):
                buffer, own = _buffer_and_offsets(chunk)
                self._buffers.append(buffer)
                self._firsts.append(self._firsts[-1] + len(own) - 1)
                offsets.append(own[1:] + offsets[-1][-1])
        self.offsets = np.concatenate(offsets)

    def _by_buffer(self, group: range) -> Iterator[tuple[memoryview, Offsets]]:
        """Yield each buffer that has some of the group's texts, with their offsets in it."""
        firsts = self._firsts
        for index in range(
            bisect.bisect_right(firsts, group.start) - 1, bisect.bisect_left(firsts, group.stop)
        ):
            first, end = max(group.start, firsts[index]), min(group.stop, firsts[index + 1])
            yield self._buffers[index], self.offsets[first : end + 1] - self.offsets[firsts[index]]

    def read(self, group: range) -> list[memoryview]:
        return [buffer[offsets[0] : offsets[-1]] for buffer, offsets in self._by_buffer(group)]

    def texts(self, group: range) -> list[str]:
        texts = []
        for buffer, offsets in self._by_buffer(group):
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(buffer)]
            strings = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
            try:
                strings.validate(full=True)  # without the GIL, which also brings them into the CPU's cache
            except pa.ArrowInvalid:
                raise InputError("invalid UTF-8") from None
            texts += strings.to_numpy(zero_copy_only=False).tolist()
        return texts

    def row(self, index: int) -> int:
        return index if self._valid is None else int(np.flatnonzero(self._valid)[index])

    def wrap(self, flat: Flat) -> pa.Array | pa.ChunkedArray:
        lists = id_lists(flat, self._valid)
        return pa.chunked_array([lists]) if self._is_chunked else lists


def id_lists(flat: Flat, valid: np.ndarray | None = None) -> pa.Array:
    """Wrap ids without a copy. `valid` says which rows they belong to, and the others are null."""
    ids, offsets = flat
    validity = None
    if valid is not None:
        offsets = offsets[np.append(0, np.cumsum(valid))]
        validity = pa.py_buffer(np.packbits(valid, bitorder="little"))
    # `pa.array` would import pandas, which takes longer than most batches.
    values = pa.Array.from_buffers(pa.uint32(), len(ids), [None, pa.py_buffer(ids)])
    buffers = [validity, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(ID_LISTS, len(offsets) - 1, buffers, children=[values])


def flat_ids(lists: pa.Array | pa.ChunkedArray) -> Flat:
    """View the ids and offsets of what `encode_batch` returned. A null has no ids."""
    _, offsets, _, ids = (lists.chunk(0) if isinstance(lists, pa.ChunkedArray) else lists).buffers()
    return np.frombuffer(ids, np.uint32), np.frombuffer(offsets, np.int64)
