"""The list of ids that vLLM wants, which keeps their array so that vLLM need not walk the list again."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from dynamo_graphtok.tokenizer.text import Ids

_USUAL_BITS = 18  # enough for vocabularies of up to 262,144 tokens
_MIN_REUSED_TOKENS = 4096
_SAMPLE_TOKENS = 256
_BYTES_PER_TOKEN = 13  # in the list, with its spare room, and in the array
_MUTATORS = (
    *("append", "extend", "insert", "pop", "remove", "clear", "reverse", "sort"),
    *("__setitem__", "__delitem__", "__iadd__", "__imul__"),
)


class PromptIds(list[int]):
    """A list of ids. `array` has the same ids, or is None once the list has been changed."""

    array: Ids | None = None

    def become(self, array: Ids) -> None:
        """Take the ids of `array`, and keep the start of the list that already has them."""
        shared = 0
        if self.array is not None and (size := min(len(self.array), len(array))):
            differs = self.array[:size] != array[:size]
            shared = int(differs.argmax()) if differs.any() else size
        rest = array[shared:]
        integers = _integers(max(int(rest.max(initial=0)).bit_length(), _USUAL_BITS))
        self[shared:] = integers.take(rest, mode="clip").tolist()  # no id is clipped, but this mode is faster
        self.array = array


class IdLists:
    """Makes lists of ids. A long one takes 2 ms to fill, so a next turn gets the last turn's list, extended.

    It keeps at most `capacity` bytes of them.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._recent: dict[tuple[str, bytes], tuple[PromptIds, int]] = {}  # with sizes, the oldest first

    def of(self, namespace: str, array: Ids) -> PromptIds:
        ids = PromptIds()
        if len(array) >= _MIN_REUSED_TOKENS:
            # Ids from the second half tell conversations apart. They move only when the length doubles.
            place = 1 << ((len(array) * 7 // 8).bit_length() - 1)
            key = namespace, array[place - _SAMPLE_TOKENS : place].tobytes()
            earlier, size = self._recent.pop(key, (None, 0))
            if earlier is not None and sys.getrefcount(earlier) == sys.getrefcount(ids):
                ids = earlier  # like the new list, it has no other user: vLLM is done with its request
            self._recent[key] = ids, len(array) * _BYTES_PER_TOKEN
            self._room += size - len(array) * _BYTES_PER_TOKEN
            while self._room < 0:
                self._room += self._recent.pop(next(iter(self._recent)))[1]
        ids.become(array)
        return ids


@functools.cache
def _integers(bits: int) -> np.ndarray:
    """Python's ints for all ids of this many bits. Sharing them halves the time to build a list."""
    return np.arange(1 << bits).astype(object)


def _dropping_array(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def mutate(self: PromptIds, *arguments: Any, **options: Any) -> Any:
        self.array = None
        return method(self, *arguments, **options)

    return mutate


for _name in _MUTATORS:
    setattr(PromptIds, _name, _dropping_array(getattr(list, _name)))
