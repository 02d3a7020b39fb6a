"""Chooses how many tokens a model's workers should put in a chunk, from the pace of their recent replies."""

import math
from typing import NamedTuple

MAX_INTERVAL = 64  # a worker makes up to this many tokens for nothing after a stop string
_LONGEST_HOLD = 4  # times the merge time, once a request has waited that long to start
_READS_WHEN_BEHIND = 2  # chunks that are further apart than this many reads were waited for
_GUESSED_DELAY = 4  # how much of a first, late reply's time is taken to be the frontend's own
_GAIN, _DEVIATIONS = 1 / 8, 2


class ChunkSize(NamedTuple):
    seconds: float  # the longest that a token waits for others
    tokens: int | None  # how many come in that time, or None before the first measurement


class Pace:
    """A model's time for one token, estimated from its recent replies as TCP estimates a round trip.

    Chunks carry no time of their own, so a frontend that has fallen behind sees its own pace. If it asked for
    smaller chunks then, it would fall further behind. So such a reply only sets an upper bound.
    """

    def __init__(self, merge_seconds: float) -> None:
        self._merge_seconds = merge_seconds
        self._mean, self._deviation = math.inf, 0.0
        self._is_measured = False  # by a reply that the frontend kept up with
        self.was_ignored = False  # whether the workers have sent single tokens when asked for more

    @property
    def is_known(self) -> bool:
        return self._mean < math.inf

    def apart(self) -> "Pace":
        """Return one for replies whose chunks say nothing about a worker's pace, such as interleaved ones."""
        return Pace(self._merge_seconds)

    def chunk_size(self, queued_seconds: float = 0) -> ChunkSize:
        """Return the size for a new request. After a wait it is larger, which shortens the queue."""
        seconds = max(self._merge_seconds, _LONGEST_HOLD * min(queued_seconds, self._merge_seconds))
        slow = max(self._mean + _DEVIATIONS * self._deviation, 1e-9)
        return ChunkSize(seconds, max(1, int(min(seconds / slow, MAX_INTERVAL))) if self.is_known else None)

    def observe(self, tokens: int, chunks: int, seconds: float, slowest_read: float) -> None:
        """Take in what came after a reply's first chunk, and the longest that a waiting one took to read."""
        sample = seconds / tokens
        if seconds / chunks < _READS_WHEN_BEHIND * slowest_read:
            self._mean = min(self._mean, sample if self._is_measured else sample / _GUESSED_DELAY)
        else:
            if not self._is_measured or sample > 2 * self._mean:  # follow a slowdown at once
                self._mean, self._is_measured = sample, True
            self._deviation += _GAIN * (abs(sample - self._mean) - self._deviation)
            self._mean += _GAIN * (sample - self._mean)
