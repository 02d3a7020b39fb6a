"""Generate agent conversations that grow turn by turn around a set length.

A conversation keeps no text, only which stretches of the shared turns it has and their marks. Its body is
joined for each request, so a generator holds any number of live conversations at a few hundred bytes each.
"""

import bisect
import itertools
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .corpus import Material
from .distributions import COLD_SHARE, MEDIAN_OUTPUT_TOKENS, OUTPUT_TOKENS, TRACELAB, spread
from .traffic import (
    COLD_START,
    COMPACTION,
    NEXT_TURN,
    REWIND,
    AgentRequest,
    Traffic,
    new_session,
    pick_evenly,
)

BAND = 0.1  # a conversation stays this close to its length
_MARK_BYTES = 6
_MARKS = (36 ** (_MARK_BYTES - 1), 36**_MARK_BYTES // 2)  # in base 36, with room to count laps
_TRIES_TO_FIT = 20


class _Stretch(NamedTuple):
    """Consecutive turns of the material. After the last turn it goes on with the first, under a new mark."""

    mark: int
    start: int
    stop: int


class _TurnsText:
    """One API's turns in a row, with gaps for the marks. Filling gaps is faster than joining parts."""

    def __init__(self, turns: list[list[bytes]]) -> None:
        texts = [bytes(_MARK_BYTES).join(parts) for parts in turns]
        self._text = memoryview(b"".join(texts))
        self._starts = [0, *itertools.accumulate(map(len, texts))]
        zeros = np.flatnonzero(np.frombuffer(self._text, np.uint8) == 0)  # JSON has none of its own
        self._gaps = zeros[::_MARK_BYTES]

    def written(self, stretches: Iterable[_Stretch]) -> memoryview:
        starts, count = self._starts, len(self._starts) - 1
        laps = [
            (first_mark + lap, starts[max(0, start - offset)], starts[min(stop - offset, count)])
            for first_mark, start, stop in stretches
            for lap, offset in enumerate(range(0, stop, count))
        ]
        text, done = bytearray().join([self._text[start:end] for _, start, end in laps]), 0
        places = np.ndarray(max(0, len(text) - _MARK_BYTES + 1), f"S{_MARK_BYTES}", text, strides=(1,))
        for mark, start, end in laps:
            first, last = self._gaps.searchsorted((start, end))
            places[self._gaps[first:last] + (done - start)] = np.base_repr(mark, 36)
            done += end - start
        return memoryview(text)


@dataclass(slots=True)
class _LiveConversation:
    length: int
    session: bytes
    base: _Stretch  # up to the bottom of the band
    growth: _Stretch


class GeneratedConversations:
    """Conversations that hold their length without more cold steps than real agents have.

    At the top of its band, a conversation rewinds to the bottom and goes on with other turns.
    """

    def __init__(self, traffic: Traffic, material: Material, rng: random.Random) -> None:
        self._material, self._rng, self._apis = material, rng, traffic.apis
        self._turn_count = len(material.tokens_before) - 1
        self._texts = {api: _TurnsText(turns) for api, turns in material.turns.items()}
        if isinstance(traffic.context_tokens, int):
            self._lengths, reply_tokens = [traffic.context_tokens], [MEDIAN_OUTPUT_TOKENS]
        else:
            longest = traffic.max_context_tokens / (1 + BAND)
            self._lengths = [int(min(length, longest)) for length in spread(TRACELAB["context_tokens"], 2000)]
            reply_tokens = OUTPUT_TOKENS
        self._reply_tokens = [traffic.output_tokens] if traffic.output_tokens else reply_tokens
        self._mean_reply = round(np.mean(self._reply_tokens))
        # Cold steps come at even intervals, so that a short trial has its share of them.
        self._cold_due, self._compaction_due = rng.random(), rng.random()
        self._live: dict[int, _LiveConversation] = {}

    def current(self, slot: int) -> AgentRequest:
        return self._request(slot, COLD_START)

    def advance(self, slot: int, cold_share: float, mean_reply: bool = False) -> AgentRequest:
        conversation = self._get(slot)
        if kind := self._cold_step(cold_share):
            # A compaction keeps the session and its task. A cold start keeps only the system prompt.
            session = conversation.session if kind == COMPACTION else new_session(self._rng)
            self._live[slot] = self._create(conversation.length, session)
            return self._request(slot, kind, mean_reply)
        room = (
            conversation.length * (1 + BAND) - self._material.opening_tokens - self._tokens(conversation.base)
        )
        grown = conversation.growth._replace(stop=conversation.growth.stop + 1)
        fits = self._tokens(grown) <= room
        conversation.growth = grown if fits else self._one_turn(room)
        return self._request(slot, NEXT_TURN if fits else REWIND, mean_reply)

    def _cold_step(self, cold_share: float) -> str | None:
        self._cold_due += cold_share
        if self._cold_due < 1:
            return None
        self._cold_due -= 1
        if cold_share < 1:  # at 1, every request is a conversation that the server has never seen
            self._compaction_due += TRACELAB["compaction_share"] / COLD_SHARE
        if self._compaction_due < 1:
            return COLD_START
        self._compaction_due -= 1
        return COMPACTION

    def _get(self, slot: int) -> _LiveConversation:
        if slot not in self._live:
            length = pick_evenly(self._lengths, slot, math.sqrt(2))
            self._live[slot] = self._create(length, new_session(self._rng))
        return self._live[slot]

    def _create(self, length: int, session: bytes) -> _LiveConversation:
        """Make a history that ends anywhere in the band, as that of a conversation in progress would."""
        base = self._stretch(length * (1 - BAND) - self._material.opening_tokens)
        goal = length * self._rng.uniform(1 - BAND, 1 + BAND) - self._material.opening_tokens
        return _LiveConversation(length, session, base, self._stretch(goal - self._tokens(base)))

    def _stretch(self, most_tokens: float) -> _Stretch:
        """Take as many turns as fit in `most_tokens`, from a random place and under a new mark."""
        start, before = self._rng.randrange(self._turn_count), self._material.tokens_before
        laps, rest = divmod(before[start] + max(0, int(most_tokens)), before[-1])
        stop = laps * self._turn_count + bisect.bisect_right(before, rest) - 1
        return _Stretch(self._rng.randrange(*_MARKS), start, stop)

    def _one_turn(self, most_tokens: float) -> _Stretch:
        for _ in range(_TRIES_TO_FIT):
            if (stretch := self._stretch(most_tokens)).stop > stretch.start:
                break
        return stretch._replace(stop=stretch.start + 1)

    def _tokens(self, stretch: _Stretch) -> int:
        before = self._material.tokens_before
        laps, stop = divmod(stretch.stop, self._turn_count)
        return laps * before[-1] + before[stop] - before[stretch.start]

    def _request(self, slot: int, kind: str, mean_reply: bool = False) -> AgentRequest:
        conversation, api = self._get(slot), pick_evenly(self._apis, slot, math.sqrt(3))
        turns = self._texts[api].written((conversation.base, conversation.growth))
        reply_tokens = self._mean_reply if mean_reply else self._rng.choice(self._reply_tokens)
        pieces = self._material.envelopes[api].fill(conversation.session, reply_tokens, turns)
        return AgentRequest(slot, kind, api, conversation.session, pieces)
