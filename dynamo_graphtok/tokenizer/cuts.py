"""Safe cuts: places where a text can be encoded in two parts, whatever surrounds them.

A cut lies between two characters `a` and `b` where all of these hold:

1. They are neighbours in no added token, and no token can strip white space across them.
2. The pre-tokenizer ends a piece there without looking past `b`, and starts the next without looking
   back: see `SplitAutomaton.safe_pairs`. Where BPE runs on unsplit characters, as in Gemma, they are
   instead neighbours in no vocabulary entry, so that no merge can join them.
3. Under NFC, both are left as they are, which also depends on the character after `b`.

The ids of the two parts then join to those of the whole. Some tokenizers put a space before every text,
and the second part must not get one, so it is always encoded through `Cuts.encode_rest`.
"""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .patterns.charsets import WHITE_SPACE, points_of
from .pipeline import SPACE_BAR
from .spec import Spec

_SCAN_BYTES = 16 << 10  # a search holds the GIL, so keep each one short
_CONTEXT_BYTES = 12  # three characters decide a cut
_NEAR_BYTES = 128
_HANGUL_JAMO = range(0x1100, 0x1200)  # the only characters but marks that compose with what precedes them
# A search stops only at likely cuts: a match is the last byte of `a`, and `Cuts._is_safe` decides.
_PUNCTUATION = rb"\xe2\x80|\xe3\x80|\xef\xbc|\xe0\xa5[\xa4\xa5]"  # general, CJK, full-width, Devanagari
_LIKELY_BEYOND_ASCII = rb"[\x80-\xbf](?=[\x00-\x7f]|%s)" % _PUNCTUATION
_LIKELY_UNSPLIT = rb"[^\t-\r ](?= )|[A-Za-z](?=[^A-Za-z\x80-\xff])|[0-9](?=[^0-9\x80-\xff])|\n(?=[^\n])"


def _neighbours(entries: Iterable[bytes]) -> frozenset[str]:
    """Every two characters that follow each other in an entry."""
    # A surrogate, which no text holds, keeps the entries apart.
    joined = b"\xed\xa0\x80".join(entries).decode(errors="surrogatepass")
    points = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
    every = np.sort(points[:-1] << 32 | points[1:])  # several times as fast as np.unique
    pairs = every[np.diff(every, prepend=-1) != 0].tolist()
    return frozenset(chr(pair >> 32) + chr(pair & 0xFFFFFFFF) for pair in pairs)


def _ignores_nfc(character: str) -> bool:
    """Whether NFC keeps a character, and never joins it to those before it.

    Python's Unicode is newer than the reference's NFC, so what holds here holds there.
    """
    is_mark = unicodedata.category(character)[0] == "M"
    return not is_mark and ord(character) not in _HANGUL_JAMO and unicodedata.is_normalized("NFC", character)


def _byte_set(points: Iterable[int]) -> bytes:
    return b"[%s]" % re.escape(bytes(points))


def _character_length(lead: int) -> int:
    return 1 if lead < 0xC0 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4


class Cuts:
    """Finds safe cuts in UTF-8, as byte offsets. It finds a near one, which need not be the nearest.

    Attributes:
        spec: The tokenizer that they are safe for.
        lead: A text that `encode_rest` puts first, to take the tokenizer's space. Usually empty.
        lead_ids: The number of ids that `lead` gives.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._joined = _neighbours(token.text for token in spec.added)
        texts = [(token, token.text.decode()) for token in spec.added]
        self._strip_left = {text[0] for token, text in texts if token.lstrip}
        self._strip_right = {text[-1] for token, text in texts if token.rstrip}
        self._prefixed_after: set[str] = set()
        self.lead, self.lead_ids = b"", 0
        if spec.by_character:
            pairs = self._joined | _neighbours(spec.vocab)
            self._joined = frozenset(pair.replace(SPACE_BAR, " ") for pair in pairs)
            likely = [_LIKELY_UNSPLIT]
            if spec.prefix:
                self._prefixed_after = {text[-1].replace(SPACE_BAR, " ") for _, text in texts}
                self._choose_lead()
        else:
            self._class_of = spec.automaton.class_of.data
            self._safe_pairs = spec.automaton.safe_pairs.tolist()
            likely = self._likely_in_ascii()
        self._likely = re.compile(b"|".join([*likely, _LIKELY_BEYOND_ASCII])).search

    def _choose_lead(self) -> None:
        """A private-use character that the vocabulary lacks: it falls back to bytes, which never merge."""
        known = set(
            points_of(b"".join([*self.spec.vocab, *(t.text for t in self.spec.added)]).decode()).tolist()
        )
        self.lead = chr(next(point for point in range(0xF0000, 0x110000) if point not in known)).encode()
        self.lead_ids = 1 + len(self.lead)

    def _likely_in_ascii(self) -> list[bytes]:
        by_followers = defaultdict(list)
        for a in range(128):
            row = self._safe_pairs[self._class_of[a]]
            candidates = b" " if self.spec.prefix else range(128)
            by_followers[bytes(b for b in candidates if row[self._class_of[b]])].append(a)
        return [
            b"%s(?=%s)" % (_byte_set(firsts), _byte_set(seconds))
            for seconds, firsts in by_followers.items()
            if seconds
        ]

    def _is_safe(self, data: bytes, cut: int, start: int, end: int) -> bool:
        first, last = cut - 1, cut + _character_length(data[cut])
        while first > cut - 4 and first >= start and data[first] & 0xC0 == 0x80:
            first -= 1
        if self.spec.nfc:
            last += _character_length(data[last]) if last < end else 1
        if first < start or last > end:
            return False
        try:
            around = data[first:last].decode()
        except UnicodeDecodeError:
            return False
        if self.spec.nfc and not around.isascii() and not all(map(_ignores_nfc, around)):
            return False
        return self._parts(around.replace(SPACE_BAR, " ")[:2] if self.spec.by_character else around[:2])

    def _parts(self, pair: str) -> bool:
        """Whether two characters that NFC leaves alone may be cut apart."""
        a, b = pair[0], pair[1]
        if pair in self._joined or a in self._prefixed_after:
            return False
        if self.spec.strips and self._may_strip(a, b):
            return False
        if self.spec.by_character:
            return True
        # With no lead, only text that starts with a space is spared the tokenizer's own.
        return self._safe_pairs[self._class_of[ord(a)]][self._class_of[ord(b)]] and (
            b == " " or not self.spec.prefix
        )

    def _may_strip(self, a: str, b: str) -> bool:
        if a in WHITE_SPACE:
            return b in WHITE_SPACE or b in self._strip_left or bool(self.spec.prefix)
        return b in WHITE_SPACE and a in self._strip_right

    def encode_rest(self, encode: Callable[[Any], Any], data: bytes | memoryview) -> Any:
        """Encode text that follows a cut, with a function from UTF-8 to an array of ids."""
        return encode(self.lead + data)[self.lead_ids :] if self.lead else encode(data)

    def first(self, data: bytes, start: int, end: int) -> int | None:
        """Find a cut near `start` that `data[start:end]` alone decides."""
        position = start
        while position < end:
            match = self._likely(data, position, min(end, position + _SCAN_BYTES + 3))
            if match is None:
                position += _SCAN_BYTES
            elif self._is_safe(data, cut := match.end(), start, end):
                return cut
            else:
                position = cut + (cut - start) // 64  # stride through a long run of false leads
        return None

    def last(self, data: bytes, start: int, end: int) -> int | None:
        """Find a cut near `end` that `data[start:end]` alone decides."""
        width = 24
        while True:
            low = max(start, end - width)
            cut = self.first(data, low, end)
            if cut is not None and end - cut > _NEAR_BYTES:  # search the rest of a wide window from its end
                return self.last(data, cut, end) or cut
            if cut is not None or low == start:
                return cut
            end, width = min(end, low + _CONTEXT_BYTES), width * 2

    def before(self, data: bytes, position: int) -> int:
        """Find a cut that only the bytes before `position` decide; 0 if there is none."""
        return self.last(data, 0, position) or 0

    def after(self, data: bytes, position: int) -> int:
        """Find a cut that only the bytes from `position` on decide; the text's end if there is none."""
        return self.first(data, position, len(data)) or len(data)

    def parts(self, data: bytes, limit: int) -> Iterator[memoryview]:
        """Cut a text into parts of at most `limit` bytes, except where a longer stretch has no cut."""
        if self.spec.prefix:
            limit -= limit // 8  # room for the lead, and for the spaces that the tokenizer adds
        view, start = memoryview(data), 0
        while len(data) - start > limit:
            end = self.last(data, start, start + limit) or self.after(data, start + limit)
            if end == len(data):
                break
            yield view[start:end]
            start = end
        yield view[start:]
