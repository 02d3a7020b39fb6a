"""Encode a long stretch that has no safe cut, such as ten million `A`s, one window at a time.

fastokens takes about 60 bytes for each byte of a piece that it merges, and each of its threads keeps them.

    window 1   AAAAAAAA|AAAAAAAA|AAAA
    window 2            AAAAAAAA|AAAAAAAA|AAAA      it starts at a token of window 1, and must give it again

The ids are exact for two reasons. The automaton checks that each window splits as that part of the whole text
does. And a row of tokens is BPE's result exactly when every two neighbours are, so one shared token joins two
rows. Where a check fails, the stretch is encoded whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..patterns import SplitAutomaton
from ..patterns.charsets import points_of
from ..pipeline import SPACE_BAR
from ..spec import Spec
from ..text import Ids, join_ids

WINDOW = 64 << 10  # characters
_MARGIN = 4 << 10  # longer than any token, so that no part of a long piece is looked up as a whole word


class Windows:
    """Encodes segments, which have no added token and are already normalized (see `presplit`)."""

    def __init__(self, spec: Spec, encode: Callable[[str], Ids | None]) -> None:
        """`encode` takes a segment, and returns None if it cannot be trusted with it."""
        self._spec, self._encode = spec, encode

    def encode(self, text: str) -> Ids | None:
        """Return the ids of a segment, or None if it has to be encoded whole."""
        spec = self._spec
        if spec.by_character and spec.whole_word:
            return None
        splits = None if spec.by_character else _TrueSplits(spec.automaton, text)
        parts: list[Ids] = []
        position, shared = 0, list[int]()
        while (ids := self._encode(window := text[position : position + WINDOW])) is not None:
            is_last = position + WINDOW >= len(text)
            starts = splits.in_window(position, is_last) if splits else np.zeros(WINDOW, bool)
            if starts is None or ids[: len(shared)].tolist() != shared:
                break
            if is_last:
                return join_ids([*parts, ids])
            if (seam := self._seam(window, ids, starts)) is None:
                break
            token, character = seam
            parts.append(ids[:token])
            position, shared = position + character, [] if starts[character] else [int(ids[token])]
        return None

    def _seam(self, window: str, ids: Ids, starts: NDArray[np.bool_]) -> tuple[int, int] | None:
        """Choose the token at which the next window starts. Return its index, and its first character's."""
        data = (window.replace(SPACE_BAR, " ") if self._spec.by_character else window).encode()
        lengths = self._spec.token_lengths[ids]
        if lengths.sum() != len(data) or lengths.max() >= _MARGIN:  # the vocabulary drops some bytes
            return None
        characters = np.flatnonzero(np.frombuffer(data, np.uint8) & 0xC0 != 0x80)
        offsets = np.cumsum(lengths) - lengths
        places = characters.searchsorted(offsets, "right") - 1
        usable = (characters[places] == offsets) & (places > WINDOW // 2) & (places < WINDOW - _MARGIN)
        # Take the start of a piece. If the window's second half has none, one long piece goes through it.
        at_starts = usable & starts[places]
        tokens = np.flatnonzero(at_starts if at_starts.any() else usable & (places < WINDOW - 2 * _MARGIN))
        return (int(tokens[-1]), int(places[tokens[-1]])) if len(tokens) else None


class _TrueSplits:
    """Where the pieces of a long text start. It takes two bytes a character, and repeats no scan of a run."""

    def __init__(self, automaton: SplitAutomaton, text: str) -> None:
        self._automaton = automaton
        self._scan = functools.lru_cache(64)(self._states)
        blocks = [
            automaton.class_of.take(points_of(text[start : start + WINDOW])).tobytes()
            for start in range(0, len(text), WINDOW)
        ]
        afters = [0]
        for block in blocks[:0:-1]:
            afters.append(int(self._scan(block, afters[-1], True)[-1]))
        self._starts, before = np.empty(len(text), bool), 0
        for index, block in enumerate(blocks):
            self._starts[index * WINDOW :][:WINDOW] = self._decided(block, before, afters.pop())
            before = int(self._scan(block, before, False)[-1])
        self._classes = b"".join(blocks)

    def _states(self, classes: bytes, first: int, backward: bool) -> NDArray[np.uint16]:
        """Return the state before each character in the direction of the scan, and then the last state."""
        ordered = np.frombuffer((classes[::-1] if backward else classes) + b"\0", np.uint8)
        return self._automaton.effects[backward].scan(ordered, first)

    def _decided(self, classes: bytes, before: int, after: int) -> NDArray[np.bool_]:
        befores, afters = self._scan(classes, before, False)[:-1], self._scan(classes, after, True)[-2::-1]
        return self._automaton.decide(befores, np.frombuffer(classes, np.uint8), afters)

    def in_window(self, position: int, is_last: bool) -> NDArray[np.bool_] | None:
        """Return the starts in a window, or None if it splits otherwise alone, before its margin."""
        starts = self._starts[position : position + WINDOW]
        alone = self._decided(self._classes[position : position + WINDOW], 0, 0)
        compared = slice(1, None if is_last else WINDOW - _MARGIN)
        return starts if np.array_equal(alone[compared], starts[compared]) else None
