"""Encode many texts in each replay, with a separator between them that the kernels treat as an added token.

A large batch takes several replays, so that the host copies the next texts while the GPU encodes the last.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from dynamo_graphtok.errors import Declined, InputError

from ..text import Ids, Text
from .inputs import UTF8, Packed, join_utf8
from .pinned import OutputBlocks
from .plan import SEPARATOR
from .replay import Replay
from .slot import MOST_SEPARATORS, Slot

_GROUP_CHARACTERS = 800_000  # a group stays in the CPU's cache while it is converted, joined and copied
_SHARED_BLOCK_CHARACTERS = 2 << 20  # less text does not deserve one of the largest output blocks


class Replayer(Protocol):
    """What a batch needs of the GPU engine."""

    max_bytes: int
    outputs: dict[int, OutputBlocks]

    def submit(
        self,
        data: Packed,
        destination: Callable[[], tuple[int, int] | None],
        collect: Callable[[Slot], Any],
        /,
    ) -> Replay[Any]: ...


def encode_batch(
    engine: Replayer, texts: Sequence[Text], lengths: list[int], prefix: Sequence[int], suffix: Sequence[int]
) -> list[Ids | None]:
    """Return the ids of each text, given the `len` of each.

    The ids are None for a text that is too long, or whose group was declined or held invalid input.
    """
    # The separators' ids are overwritten with the special ids, so there is one for each of those.
    gap = max(len(prefix) + len(suffix), 1)
    ends = list(itertools.accumulate(lengths))
    output = _Output(engine)
    results: list[Ids | None] = [None] * len(texts)
    last: tuple[int, Replay[tuple[Ids, Ids]]] | None = None

    def split(first: int, replay: Replay[tuple[Ids, Ids]]) -> None:
        try:
            each = _split(*replay.result(), prefix, suffix)
        except (Declined, InputError):
            return
        results[first : first + len(each)] = each

    for first, end in _groups(ends, min(_GROUP_CHARACTERS, engine.max_bytes // 2), MOST_SEPARATORS // gap):
        joined, _owner = join_utf8(SEPARATOR * gap, texts[first:end])
        parts = [SEPARATOR * len(prefix), joined, SEPARATOR * (gap - len(prefix))]
        packed = Packed(UTF8, parts, sum(map(len, parts)), separators=gap * (end - first))
        if packed.capacity <= engine.max_bytes and packed.separators <= MOST_SEPARATORS:
            earlier, last = last, (first, output.submit(packed, ends[-1] - ends[first] + lengths[first]))
            if earlier:
                split(*earlier)
    if last:
        split(*last)
    return results


def _groups(ends: list[int], characters: int, count: int) -> Iterator[tuple[int, int]]:
    first = 0
    while first < len(ends):
        end = bisect.bisect_right(ends, characters + (ends[first - 1] if first else 0), first)
        end = max(min(end, first + count), first + 1)
        yield first, end
        first = end


def _split(ids: Ids, places: Ids, prefix: Sequence[int], suffix: Sequence[int]) -> list[Ids]:
    """Put the special ids where the separators' are, and cut the ids into a view for each text."""
    specials = [*prefix, *suffix]
    by_text = places.reshape(-1, len(specials) or 1)
    if specials:
        ids[by_text] = specials
    if prefix:
        starts = by_text[:, 0].tolist()
        ends = [*starts[1:], len(ids)]
    else:
        starts = [0, *(by_text[:-1, -1] + 1).tolist()]
        ends = (by_text[:, -1] + bool(suffix)).tolist()
    return [ids[start:end] for start, end in zip(starts, ends, strict=True)]


class _Output:
    """Has one replay after another write to the same lent block, which saves copying the ids."""

    def __init__(self, engine: Replayer) -> None:
        self._engine = engine
        self._free = np.empty(0, np.uint32)  # the rest of the block
        self._address = 0
        self._last: Replay[tuple[Ids, Ids]] | None = None

    def submit(self, packed: Packed, remaining: int) -> Replay[tuple[Ids, Ids]]:
        """Start a replay, whose result is the ids and the separators' places among them.

        `remaining` is the length of this group and of all later ones.
        """
        in_block = False

        def destination() -> tuple[int, int] | None:
            nonlocal in_block
            if len(self._free) and self._last is not None:
                self._last.wait()  # only then is it known where its ids end
            if len(self._free) < packed.capacity and remaining >= _SHARED_BLOCK_CHARACTERS:
                self._borrow()
            in_block = len(self._free) >= packed.capacity
            return (self._address, len(self._free)) if in_block else None

        def collect(slot: Slot) -> tuple[Ids, Ids]:
            if not in_block:
                return slot.ids(), slot.separator_places()
            count = slot.wait()
            ids, self._free = self._free[:count], self._free[count:]
            self._address += ids.nbytes
            return ids, slot.separator_places()

        self._last = self._engine.submit(packed, destination, collect)
        return self._last

    def _borrow(self) -> None:
        blocks = self._engine.outputs[self._engine.max_bytes]
        if not blocks.may_lend:
            return
        block = blocks.take()
        if (lent := blocks.lend(block)) is None:
            blocks.put(block)
        else:
            self._free, self._address = lent, block.address
