"""Run the steps before BPE in Python and numpy, for pipelines that fastokens is not trusted with.

Added tokens divide a text into *segments*. Each is stripped, normalized and given its leading space.
The compiled automaton then puts a mark before every piece, at which fastokens splits.
"""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator

import numpy as np
from tokenizers import normalizers

from ..patterns.automaton import EDGE
from ..patterns.charsets import WHITE_SPACE, points_of, text_of
from ..pipeline import SPACE_BAR, Pipeline, Prefix
from ..text import Flat

# Noncharacters, which Unicode reserves for such internal use. A text that has one goes to the reference.
PIECE_MARK, SEGMENT_MARK = "\ufdd0", "\ufdd1"
_SHORT = 300  # characters that a plain loop splits sooner than numpy starts
_BLOCK = 64 << 10  # characters whose arrays stay in the CPU's cache


def longest_of(texts: list[str]) -> str:
    """A regex for the longest of some sorted texts. It is shaped as a trie, so its time is linear."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    rests = [text[len(shared) :] for text in texts if text != shared]
    branches = "|".join(
        longest_of(list(group)) for _, group in itertools.groupby(rests, lambda rest: rest[0])
    )
    return re.escape(shared) + (f"(?:{branches}){'?' * (len(rests) < len(texts))}" if rests else "")


def _blocks(segments: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for end, segment in enumerate(segments, 1):
        size += len(segment)
        if size >= _BLOCK or end == len(segments):
            yield segments[start:end]
            start, size = end, 0


class Presplitter:
    """Encodes texts with a function that knows only what comes after segments, or after pieces."""

    def __init__(
        self, pipeline: Pipeline, marks_pieces: bool, encode_segments: Callable[[list[str]], Flat]
    ) -> None:
        self._pipeline = pipeline
        self._marks_pieces = marks_pieces
        self._encode_segments = encode_segments
        self._tokens = {token.text.decode(): token for token in pipeline.added}
        self._split = re.compile(f"({longest_of(sorted(self._tokens))})").split if self._tokens else None
        self._spaces = (" ", SPACE_BAR) if pipeline.by_character else (" ",)
        self._nfc = normalizers.NFC().normalize_str

    def _segments(self, text: str) -> tuple[list[str], list[int]]:
        """The segments of a text, some of them empty, and the ids of the added tokens between them."""
        parts = self._split(text) if self._split else [text]
        segments, tokens = parts[::2], [self._tokens[part] for part in parts[1::2]]
        for index, token in enumerate(tokens if self._pipeline.strips else ()):
            if token.lstrip:
                segments[index] = segments[index].rstrip(WHITE_SPACE)
            if token.rstrip:
                segments[index + 1] = segments[index + 1].lstrip(WHITE_SPACE)
        if self._pipeline.nfc:  # Python's NFC is newer than the reference's, so it can only rule changes out
            segments = [
                part if unicodedata.is_normalized("NFC", part) else self._nfc(part) for part in segments
            ]
        if prefix := self._pipeline.prefix:
            for index, segment in enumerate(segments[:1] if prefix is Prefix.FIRST else segments):
                if segment and (prefix is Prefix.ALWAYS or not segment.startswith(self._spaces)):
                    segments[index] = " " + segment
        return segments, [token.id for token in tokens]

    def _marked(self, segments: list[str]) -> list[str]:
        automaton, text = self._pipeline.automaton, SEGMENT_MARK.join(segments)
        if len(text) <= _SHORT:
            return [PIECE_MARK.join(automaton.pieces(segment)) for segment in segments]
        points = points_of(text)
        classes = automaton.class_of.take(points)
        classes[points == ord(SEGMENT_MARK)] = EDGE
        starts = np.flatnonzero(automaton.piece_starts(classes))
        return text_of(np.insert(points, starts, ord(PIECE_MARK))).split(SEGMENT_MARK)

    def encode_segments(self, segments: list[str]) -> Flat:
        if self._marks_pieces:
            segments = [marked for block in _blocks(segments) for marked in self._marked(block)]
        return self._encode_segments(segments)

    def encode(self, texts: list[str], encode_segments: Callable[[list[str]], Flat] | None = None) -> Flat:
        """Encode texts, perhaps with a stand-in for the method `encode_segments`."""
        segments: list[str] = []
        token_ids: list[int] = []
        followers: list[int] = []  # for each added token, the segment after it
        firsts = [0]  # for each text, its first segment
        for text in texts:
            own_segments, own_ids = self._segments(text)
            followers += range(len(segments) + 1, len(segments) + len(own_segments))
            segments += own_segments
            token_ids += own_ids
            firsts.append(len(segments))
        ids, offsets = (encode_segments or self.encode_segments)(segments)
        if not token_ids:
            return ids, offsets
        tokens_before = np.array(firsts) - np.arange(len(firsts))
        return np.insert(ids, offsets[followers], token_ids), offsets[firsts] + tokens_before
