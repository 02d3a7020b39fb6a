"""Find the places where a body's JSON strings may spell some texts, without undoing their escapes."""

import itertools
import re
from collections.abc import Collection, Iterator

import numpy as np

from dynamo_graphtok.tokenizer.cpu.presplit import longest_of

from .trimming import json_spellings

_WORD = 8  # the bytes that are compared at each place
_BLOCK = 256 << 10  # its masks stay in the CPU's cache
_NUMPY_FROM = 48 << 10  # regexes search fewer bytes sooner than numpy starts
_BACKSLASH, _U = b"\\u"


def _openings(text: str, size: int = _WORD) -> Iterator[bytes]:
    """Yield the first `size` bytes of every way in which JSON can spell a text."""
    if not text or size <= 0:
        yield b""
        return
    for first in json_spellings(text[0]):
        for rest in _openings(text[1:], size - len(first)):
            yield (first + rest)[:size]


class EscapedSearch:
    """Compares the first eight bytes of every spelling, so it finds all real places and a few false ones.

    Read as a big-endian number, the words that start with given bytes are an interval. So one binary search
    among the intervals' edges tests a place for all of the texts.
    """

    def __init__(self, texts: Collection[str]) -> None:
        openings = {opening for start in {text[:_WORD] for text in texts} for opening in _openings(start)}
        self._first_bytes = {each[0] for each in openings if not each.startswith(b"\\u")}
        # A regex is fast only if all that it matches starts with the same byte.
        groups = itertools.groupby(sorted(each.decode("latin-1") for each in openings), lambda each: each[0])
        self._patterns = [re.compile(longest_of([*group]).encode("latin-1")) for _, group in groups]
        edges: list[int] = []
        for opening in sorted(openings):
            low, high = (int.from_bytes(opening.ljust(_WORD, filler)) for filler in (b"\0", b"\xff"))
            if not edges or low >= edges[-1]:  # else it lies inside the interval of a shorter opening
                edges += low, high + 1
        self._edges = np.array(edges, np.uint64)

    def places(self, body: memoryview, start: int, end: int) -> list[int]:
        """Return the offsets, from `start` to `end`, at which one of the texts may begin."""
        if end - start < _NUMPY_FROM:
            matches = [each.finditer(body, start, end) for each in self._patterns]
            return sorted([match.start() for match in itertools.chain(*matches)])
        found = []
        for origin in range(start, end, _BLOCK):
            size = min(_BLOCK, end - origin)
            block = body[origin : origin + size + _WORD]
            text = np.frombuffer(
                block if len(block) == size + _WORD else bytes(block) + bytes(_WORD), np.uint8
            )
            possible = (text[:size] == _BACKSLASH) & (text[1 : size + 1] == _U)
            for byte in self._first_bytes:
                possible |= text[:size] == byte
            places = possible.nonzero()[0]
            words = np.ndarray(size, ">u8", text, strides=(1,))[places].astype(np.uint64)
            found += (places[self._edges.searchsorted(words, "right") % 2 == 1] + origin).tolist()
        return found
