"""The automaton that decides, at each character, whether the pre-tokenizer starts a piece there.

It is a bimachine. A forward state sums up the text before a character, and a backward state the text
after it. Neither depends on the other, so both can be found by scans, and the decision is one lookup.
"""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .charsets import CODE_POINTS
from .effects import Effects

EDGE = 0  # the class of an added token or the text's end, and the state on either side of one


def group_rows(rows: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Number the distinct rows in order of appearance. Returns their numbers, and the first row of each."""
    numbers: dict[bytes, int] = {}
    groups = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])
    return groups, np.unique(groups, return_index=True)[1]


def _merge_states(
    transitions: NDArray[np.intp], outputs: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Moore's algorithm. Returns the new transitions, and an old state for each new one."""
    groups, kept = group_rows(outputs)
    while True:
        finer, finer_kept = group_rows(np.column_stack([groups, groups[transitions]]))
        if len(finer_kept) == len(kept):
            return groups[transitions[kept]], kept
        groups, kept = finer, finer_kept


@dataclass(frozen=True, eq=False)
class SplitAutomaton:
    ranges: NDArray[np.uint32]  # the first code point of each range of characters, from 0 up
    classes: NDArray[np.intp]  # of each range
    forward: NDArray[np.intp]  # [state, class]
    backward: NDArray[np.intp]  # [state, class]
    starts: NDArray[np.bool_]  # [forward state, class, backward state]

    def minimal(self) -> SplitAutomaton:
        """Merge the states, then the classes, that no text tells apart."""
        forward, befores = _merge_states(self.forward, self.starts)
        backward, afters = _merge_states(self.backward, self.starts.transpose(2, 0, 1))
        starts = self.starts[befores][:, :, afters]
        decisions = starts.transpose(1, 0, 2).reshape(starts.shape[1], -1)
        groups, kept = group_rows(np.column_stack([forward.T, backward.T, decisions]))
        classes = groups[self.classes]
        changes = np.diff(classes, prepend=-1) != 0
        return SplitAutomaton(
            self.ranges[changes], classes[changes], forward[:, kept], backward[:, kept], starts[:, kept]
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two minimal automata that split every text alike, however their regexes are spelled.

        Classes are numbered by their first code point, and states by the first text that reaches them.
        """
        tables = (self.starts.shape, self.ranges, self.classes, self.forward, self.backward, self.starts)
        return hashlib.sha256(b"".join(np.array(table, "<u4").tobytes() for table in tables)).hexdigest()[:24]

    @functools.cached_property
    def class_of(self) -> NDArray[np.uint8]:
        """The class of each code point."""
        return np.repeat(self.classes.astype(np.uint8), np.diff(self.ranges, append=CODE_POINTS))

    @functools.cached_property
    def effects(self) -> tuple[Effects, Effects]:
        """Forward and backward."""
        return Effects(self.forward), Effects(self.backward)

    @functools.cached_property
    def _plain_tables(self) -> tuple[Any, Any, Any, Any]:
        return self.class_of.data, self.forward.tolist(), self.backward.tolist(), self.starts.tolist()

    def pieces(self, text: str) -> list[str]:
        """Split a text one character at a time. For a long text `piece_starts` is faster."""
        class_of, forward, backward, starts = self._plain_tables
        classes, afters = [class_of[ord(character)] for character in text], [EDGE]
        for character_class in classes[:0:-1]:
            afters.append(backward[afters[-1]][character_class])
        before, found = EDGE, []
        for character, character_class in zip(text, classes, strict=True):
            if starts[before][character_class][afters.pop()]:
                found.append(character)
            else:
                found[-1] += character
            before = forward[before][character_class]
        return found

    def piece_starts(self, classes: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """For each character, whether a piece starts there. It scans as kernels/split.cu does."""
        forward, backward = self.effects
        return self.decide(forward.scan(classes), classes, backward.scan(classes[::-1])[::-1])

    def decide(
        self, befores: NDArray[np.uint16], classes: NDArray[np.uint8], afters: NDArray[np.uint16]
    ) -> NDArray[np.bool_]:
        """The same, given the states on both sides of each character."""
        _, class_count, after_count = map(np.int32, self.starts.shape)
        return self.starts.take((befores * class_count + classes) * after_count + afters)

    @functools.cached_property
    def safe_pairs(self) -> NDArray[np.bool_]:
        """[a, b]: whether any text splits as its two halves do alone, when it is cut between those classes.

        For that, `b` must always start a piece after `a`, and lead to the state that it leads to at the
        start of a text. And `a`, like all before it, must see `b` as it sees the end of a text.
        """
        count = self.starts.shape[1]
        fresh = self.starts.all(axis=2) & (self.forward == self.forward[EDGE])  # [state before, b]
        like_the_end = (self.starts == self.starts[:, :, EDGE, None]).all(axis=0).T
        like_the_end &= self.backward == self.backward[EDGE]  # [state after, a]
        return np.array([fresh[self.forward[:, a]].all(axis=0) for a in range(count)]) & np.transpose(
            [like_the_end[self.backward[:, b]].all(axis=0) for b in range(count)]
        )
