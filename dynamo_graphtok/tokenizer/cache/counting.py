"""Count a cached text's ids before a cut. Engines return no offsets, so this adds up token lengths."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable

import numpy as np

from ..cuts import Cuts
from ..pipeline import SPACE_BAR
from ..spec import Spec
from ..text import Ids
from .store import Entry

_BLOCK = 8192  # ids to add up at once
_SHORT_BYTES = 128  # a loop over this few ids is faster than calling numpy


class TokenCounter:
    """Converts a byte offset at a safe cut into an index among the ids."""

    def __init__(self, spec: Spec, cuts: Cuts) -> None:
        self._nfc, self._prefixed, self._cuts = spec.nfc, bool(spec.prefix), cuts
        # Text whose tokens do not have its length: dropped bytes, and whatever has two spellings.
        self._misleading = [bytes([byte]) for byte, token in enumerate(spec.byte_ids) if token < 0]
        # So is text beside a token that strips white space, or after which the tokenizer adds some.
        self._misleading += {
            added.text[:2] for added in spec.added if spec.prefix or added.lstrip or added.rstrip
        }
        if spec.by_character:
            self._misleading.append(SPACE_BAR.encode())
        self._lengths = lengths = spec.token_lengths
        self._misleading += [
            added.text for added in spec.added if lengths[added.id] != spec.length(added.text)
        ]
        self._length_of = self._lengths.data

    def _keeps_length(self, span: bytes) -> bool:
        if any(text in span for text in self._misleading):
            return False
        # Python's Unicode is newer than the reference's NFC, so what it leaves alone, the reference does too.
        return not self._nfc or span.isascii() or unicodedata.is_normalized("NFC", span.decode())

    def ids_before(self, entry: Entry, cut: int, encode: Callable[[bytes], Ids]) -> int:
        """Count the ids before `cut`, from the nearer end. A span whose lengths mislead is encoded."""
        from_start = cut < len(entry.text) - cut
        span = entry.text[:cut] if from_start else entry.text[cut:]
        if self._keeps_length(span) and not (from_start and self._prefixed):
            count = self._walk(entry, len(span), from_start)
        else:
            count = len(encode(span) if from_start else self._cuts.encode_rest(encode, span))
        return count if from_start else entry.tokens - count

    def _walk(self, entry: Entry, size: int, from_start: bool) -> int:
        """Count the ids that spell `size` bytes at one end of the entry."""
        count = 0
        if size <= _SHORT_BYTES and not from_start:  # as after an append
            for part in reversed(entry.ids(max(entry.tokens - size, 0), entry.tokens)):
                for token in reversed(part.data):
                    if size > 0:
                        size, count = size - self._length_of[token], count + 1
            return count
        while size > 0 and count < entry.tokens:
            block = min(size, _BLOCK, entry.tokens - count)
            start = count if from_start else entry.tokens - count - block
            lengths = self._lengths.take(np.concatenate(entry.ids(start, start + block)), mode="clip")
            total = int(lengths.sum()) if size > _BLOCK else size
            if total >= size:
                ends = (lengths if from_start else lengths[::-1]).cumsum()
                return count + int(ends.searchsorted(size)) + 1
            size -= total
            count += block
        return count
