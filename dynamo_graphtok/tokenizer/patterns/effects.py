"""Number what stretches of text do to an automaton's state, so that states can be found in parallel.

A stretch has an *effect*: the map from the state before it to the state after it. Effects compose,
so a scan can combine them in any grouping, and there are few of them, so a table can hold every result.
Most stretches forget the earlier state. Those effects come first and share their state's number,
so one table serves to advance both a state and an effect. kernels/effects.cuh scans with these tables.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from dynamo_graphtok.errors import Uncovered

_MOST_STATES = 256
_MOST_EFFECTS = 3000  # `then` takes 18 MB at this size


class Effects:
    """The effects of one direction. Effect `states` changes nothing."""

    def __init__(self, transitions: NDArray[np.intp]) -> None:
        """`transitions` is indexed by state and class. Raises `Uncovered` if there are too many effects."""
        self.states = count = len(transitions)
        if count > _MOST_STATES:
            raise Uncovered(f"pre-tokenizer that needs over {_MOST_STATES} states")
        moves = [bytes(column).ljust(256) for column in transitions.T.tolist()]
        effects = [bytes([state]) * count for state in range(count)] + [bytes(range(count))]
        numbers = {effect: number for number, effect in reversed(list(enumerate(effects)))}
        self._origins: list[tuple[int, int]] = []  # of each later effect: an earlier one, and a class
        step = []
        for number, effect in enumerate(effects):  # grows while it is walked
            for character_class, move in enumerate(moves):
                if (result := effect.translate(move)) not in numbers:
                    numbers[result] = len(effects)
                    effects.append(result)
                    self._origins.append((number, character_class))
                step.append(numbers[result])
            if len(effects) > _MOST_EFFECTS:
                raise Uncovered(f"pre-tokenizer whose parallel scan needs over {_MOST_EFFECTS} effects")
        self.step = np.array(step, np.uint16).reshape(len(effects), -1)  # [effect, class]

    @functools.cached_property
    def then(self) -> NDArray[np.uint16]:
        """[earlier effect, later effect] -> the effect of both."""
        count = len(self.step)
        columns = [*(np.full(count, state) for state in range(self.states)), np.arange(count)]
        for earlier, character_class in self._origins:
            columns.append(self.step[columns[earlier], character_class])
        return np.stack(columns, axis=1, dtype=np.uint16, casting="unsafe")

    def scan(self, classes: NDArray[np.uint8], first: int = 0) -> NDArray[np.uint16]:
        """The state before each character, starting from state `first`."""
        found = np.full(len(classes), first, np.uint16)
        found[1:] = self.step[self.states].take(classes[:-1])
        count, distance = np.int32(len(self.step)), 1
        # Each round doubles the stretch that an effect covers. Two rounds settle nearly all of a real text.
        for _ in range(2):
            found[distance:] = self.then.take(found[:-distance] * count + found[distance:])
            distance *= 2
        unsettled = np.flatnonzero(found >= self.states)
        while len(unsettled):
            effects = self.then.take(found[unsettled - distance] * count + found[unsettled])
            found[unsettled] = effects
            unsettled, distance = unsettled[effects >= self.states], distance * 2
        return found
