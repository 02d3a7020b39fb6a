"""Recent conversations of a `ChatTokenizer`, found by their messages, so that callers need name none."""

import bisect
import itertools
import operator
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass

from .rendering.compiler.template import TemplateOutput
from .rendering.tools import Tools

_SUPERSEDED = 0.75  # a turn that shares more of its messages with a newer one is dropped
_key = operator.attrgetter("key")


@dataclass(frozen=True, eq=False, slots=True)
class RenderedTurn:
    """A rendering, under a key that is its namespace and template, and then a snapshot of each message."""

    key: list[bytes]
    output: TemplateOutput
    tools: Tools | None  # held so that the next turn finds them rendered
    nbytes: int


class RecentTurns:
    """Holds at most `capacity` bytes of turns, and evicts the least recently used. Safe for threads.

    The keys are kept sorted, which puts those with the longest common start next to a new one.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self._lock = threading.Lock()
        self._sorted: list[RenderedTurn] = []
        self._by_age: OrderedDict[RenderedTurn, None] = OrderedDict()

    def find(self, key: list[bytes]) -> tuple[RenderedTurn | None, int]:
        """Return the turn that has the most leading messages in common with `key`, and their number."""
        with self._lock:
            place = bisect.bisect_left(self._sorted, key, key=_key)
            neighbours = self._sorted[max(place - 1, 0) : place + 1]
        best, most = None, 0
        for turn in neighbours:
            differences = itertools.compress(itertools.count(), map(operator.ne, turn.key, key))
            if (shared := next(differences, min(len(turn.key), len(key))) - 1) > most:
                best, most = turn, shared
        return best, most

    def add(
        self,
        key: list[bytes],
        output: TemplateOutput,
        tools: Tools | None,
        earlier: RenderedTurn | None,
        shared: int,
    ) -> None:
        """Keep a turn, in the place of `earlier` if it continues that one."""
        kept = earlier.key[: shared + 1] if earlier else []
        key = kept + key[len(kept) :]
        snapshots = sum(map(len, key)) + len(key) * sys.getsizeof(b"") + sys.getsizeof(key)
        turn = RenderedTurn(key, output, tools, snapshots + output.nbytes + (tools.nbytes if tools else 0))
        with self._lock:
            if earlier is not None and earlier in self._by_age:
                self._by_age.move_to_end(earlier)
                if shared > _SUPERSEDED * (len(earlier.key) - 1):
                    self._discard(earlier)
            if turn.nbytes <= self.capacity:
                bisect.insort(self._sorted, turn, key=_key)
                self._by_age[turn] = None
                self.nbytes += turn.nbytes
            while self.nbytes > self.capacity:
                self._discard(next(iter(self._by_age)))

    def clear(self) -> None:
        with self._lock:
            self._sorted, self._by_age, self.nbytes = [], OrderedDict(), 0

    def _discard(self, turn: RenderedTurn) -> None:
        del self._by_age[turn]
        self._sorted.remove(turn)
        self.nbytes -= turn.nbytes
