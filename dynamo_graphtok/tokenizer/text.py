"""Helpers for the input and output of every engine: UTF-8 bytes, and an array of ids."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Sized

import numpy as np
from numpy.typing import NDArray

from dynamo_graphtok.errors import InputError

MAX_TEXT_BYTES = 256 << 20
ID_BYTES = 4

Ids = NDArray[np.uint32]
Offsets = NDArray[np.int64]  # where each item starts, and then where the last one ends
Flat = tuple[Ids, Offsets]  # the ids of many texts, end to end
Text = str | bytes | bytearray | memoryview


def to_utf8(text: Text) -> bytes:
    """Convert text to `bytes` and enforce the size limit. Each engine validates the UTF-8 itself."""
    if not isinstance(text, Text):
        raise TypeError(f"text must be str or UTF-8 bytes, not {type(text).__name__}")
    check_size(len(text))
    try:
        data = text.encode() if isinstance(text, str) else bytes(text)
    except UnicodeEncodeError as error:
        raise InputError(f"lone surrogate at character {error.start}") from None
    check_size(len(data))
    return data


def as_str(text: Text) -> str:
    return text if isinstance(text, str) else str(text, "utf-8")


def check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"the text is over the limit of {MAX_TEXT_BYTES >> 20} MiB")


def invalid_utf8(data: bytes) -> InputError:
    """Make the error for bytes that an engine refused, with the position in the whole text."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return InputError(f"invalid UTF-8 at byte {error.start}: {error.reason}")
    return InputError("an engine refused valid UTF-8")


def join_ids(parts: Sequence[Ids], prefix: Sequence[int] = (), suffix: Sequence[int] = ()) -> Ids:
    """Concatenate `prefix`, the parts and `suffix` into a new array."""
    if prefix or suffix:
        parts = [np.array(prefix, np.uint32), *parts, np.array(suffix, np.uint32)]
    return np.concatenate(parts)


def offsets_of(items: Sequence[Sized]) -> Offsets:
    offsets = np.zeros(len(items) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, items), np.int64, len(items)), out=offsets[1:])
    return offsets


def flatten(arrays: Sequence[Ids]) -> Flat:
    return np.concatenate([np.empty(0, np.uint32), *arrays]), offsets_of(arrays)


def unflatten(flat: Flat) -> list[Ids]:
    """Return a view of each text's ids."""
    ids, offsets = flat
    return [ids[start:end] for start, end in itertools.pairwise(offsets.tolist())]


def surround(flat: Flat, prefix: Sequence[int], suffix: Sequence[int]) -> Flat:
    """Put special ids before and after each text's."""
    ids, offsets = flat
    if not (special := [*prefix, *suffix]):
        return flat
    places = np.column_stack([offsets[:-1]] * len(prefix) + [offsets[1:]] * len(suffix))
    ids = np.insert(ids, places.ravel(), np.tile(special, len(places)))
    return ids, offsets + len(special) * np.arange(len(offsets))


def without_special_ids(ids: Ids, prefix: Sequence[int], suffix: Sequence[int]) -> Ids:
    """Return a view of the ids between `prefix` and `suffix`."""
    return ids[len(prefix) : len(ids) - len(suffix)]


def first_difference(ids: Ids, expected: Ids) -> int | None:
    """Return the first index at which two arrays differ or only one ends, or None if they are equal."""
    shared = min(len(ids), len(expected))
    differs = np.flatnonzero(ids[:shared] != expected[:shared])
    if len(differs):
        return int(differs[0])
    return None if len(ids) == len(expected) else shared
