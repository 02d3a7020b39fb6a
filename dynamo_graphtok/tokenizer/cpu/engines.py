"""The two CPU engines. Both raise `UnicodeError` for invalid UTF-8 or a lone surrogate."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..cuts import Cuts
from ..reference import Reference
from ..text import Flat, Ids, Text, as_str, flatten, join_ids, unflatten
from .presplit import Presplitter
from .setup import FastSetup
from .windows import WINDOW, Windows

if TYPE_CHECKING:
    import fastokens

# Parts run on all cores, and most are pure ASCII, which goes to and from `str` as a plain copy.
PART_BYTES = 16 << 10
_ID, _OFFSET = np.dtype(np.uint32), np.dtype(np.int64)
_LONG = 2 * WINDOW


def _long_apart(
    texts: list[str], encode_short: Callable[[list[str]], Flat], encode_long: Callable[[str], Ids]
) -> Flat:
    flat = encode_short([text if len(text) <= _LONG else "" for text in texts])
    if max(map(len, texts)) <= _LONG:
        return flat
    pairs = zip(texts, unflatten(flat), strict=True)
    return flatten([ids if len(text) <= _LONG else encode_long(text) for text, ids in pairs])


class ReferenceEngine:
    """The reference itself, behind the interface of `FastEngine`."""

    name = "reference"
    quick_bytes = 1 << 10  # what it encodes in under a millisecond

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def encode(self, data: bytes, prefix: Sequence[int] = (), suffix: Sequence[int] = ()) -> Ids:
        return join_ids([self._reference.encode(data.decode())], prefix, suffix)

    def encode_str(self, text: str) -> Ids:
        return self.encode(text.encode())

    def encode_many(self, texts: Sequence[Text]) -> Flat:
        return flatten([self._reference.encode(as_str(text)) for text in texts])


class FastEngine:
    """fastokens, with the reference for the rare part of a text on which it may be wrong.

    fastokens raises `ValueError` for a byte that the vocabulary lacks. The reference takes that part too.
    """

    name = "cpu"
    quick_bytes = PART_BYTES

    def __init__(
        self, library: fastokens.Tokenizer, setup: FastSetup, reference: Reference, cuts: Cuts
    ) -> None:
        """`library` must have been loaded from `setup.file`."""
        self._encode_flat = library.encode_batch_flat
        self._reference = ReferenceEngine(reference)
        self._cuts = cuts
        self._needs_reference = setup.needs_reference
        self._presplits = setup.presplits
        self._presplitter = Presplitter(setup.pipeline, setup.marks_pieces, self._in_fastokens)
        self._windows = Windows(cuts.spec, self._encode_window)
        self._leaves_nfc = cuts.spec.nfc and not setup.presplits  # to fastokens

    def _fast(self, texts: list[str]) -> Flat:
        if max(map(len, texts), default=0) > _LONG:
            return _long_apart(texts, self._fast, self._encode_long)
        return self._presplitter.encode(texts) if self._presplits else self._in_fastokens(texts)

    def _encode_long(self, text: str) -> Ids:
        """Encode a long stretch without a safe cut, in little memory if that can be done exactly."""
        if self._leaves_nfc and not unicodedata.is_normalized("NFC", text):
            return self._in_fastokens([text])[0]
        whole = self._presplitter.encode_segments

        def in_windows(segment: str) -> Ids:
            return whole([segment])[0] if (ids := self._windows.encode(segment)) is None else ids

        return self._presplitter.encode([text], lambda segments: _long_apart(segments, whole, in_windows))[0]

    def _encode_window(self, text: str) -> Ids | None:
        return None if self._needs_reference(text) else self._presplitter.encode_segments([text])[0]

    def _in_fastokens(self, texts: list[str]) -> Flat:
        ids, offsets = self._encode_flat(texts)
        return np.frombuffer(ids, _ID), np.frombuffer(offsets, _OFFSET)

    def encode(self, data: bytes, prefix: Sequence[int] = (), suffix: Sequence[int] = ()) -> Ids:
        """Encode UTF-8 into a new array, between the ids of `prefix` and `suffix`."""
        if len(data) <= PART_BYTES:
            ids = self.encode_str(data.decode())
            return join_ids([ids], prefix, suffix) if prefix or suffix else ids
        return join_ids([self.encode_many([data])[0]], prefix, suffix)

    def encode_str(self, text: str) -> Ids:
        """Encode a string into a new array. For a short one this is the quickest way."""
        if len(text) > PART_BYTES:
            return self.encode(text.encode())
        if self._presplits or self._needs_reference(text):
            return self._encode_each([text])[0].copy()
        try:
            return np.frombuffer(bytearray(self._encode_flat([text])[0]), _ID)
        except ValueError:
            return self._reference.encode_str(text)

    def encode_many(self, texts: Sequence[Text]) -> Flat:
        """Encode strings or UTF-8 on all cores. The arrays may be read-only."""
        if max(map(len, texts), default=0) <= PART_BYTES:
            return self._encode_each(
                [text if isinstance(text, str) else str(text, "utf-8") for text in texts]
            )
        lead = self._cuts.lead.decode()
        parts: list[str] = []
        firsts = [0]  # for each text, its first part
        for text in texts:
            if len(text) <= PART_BYTES:
                parts.append(as_str(text))
            else:
                data = text.encode() if isinstance(text, str) else bytes(text)
                first, *rest = map(as_str, self._cuts.parts(data, PART_BYTES))
                parts += [first, *(lead + part for part in rest)]
            firsts.append(len(parts))
        ids, offsets = self._encode_each(parts)
        if lead:
            led = np.delete(offsets, firsts)  # where each part that follows a cut starts
            ids = np.delete(ids, (led[:, None] + np.arange(self._cuts.lead_ids)).ravel())
            return ids, offsets[firsts] - self._cuts.lead_ids * (firsts - np.arange(len(firsts)))
        return ids, offsets[firsts]

    def _encode_each(self, texts: list[str]) -> Flat:
        doubted = list(itertools.compress(itertools.count(), map(self._needs_reference, texts)))
        trusted = texts.copy()
        for index in doubted:
            trusted[index] = ""
        try:
            flat = self._fast(trusted)
        except ValueError:
            if len(texts) == 1:
                return self._reference.encode_many(texts)
            return flatten([self._encode_each([text])[0] for text in texts])
        if not doubted:
            return flat
        results = unflatten(flat)
        for index in doubted:
            results[index] = self._reference.encode_str(texts[index])
        return flatten(results)


CpuEngine = FastEngine | ReferenceEngine
