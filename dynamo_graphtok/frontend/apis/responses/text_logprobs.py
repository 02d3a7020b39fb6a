"""Find the tokens that a message's text was written with, among those of reasoning, markup and calls."""

import bisect
from collections import deque

import orjson

from ..base import Reply
from ..token_log import ScoredToken, TokenLog


class TextLogprobs:
    """Follows the pieces of a reply through the bytes of all its tokens. Give it every piece, in order."""

    def __init__(self, reply: Reply, log: TokenLog) -> None:
        self._reader, self._log = reply.reader, log
        self._written, self._place = bytearray(), 0
        self._ends: list[int] = []  # of each token in `_written`
        self._scored: list[ScoredToken] = []
        self._wanted = deque[int]()  # the text's tokens whose logprobs have not been returned
        self._next = 0  # the first token that no earlier piece of text has

    def skip(self, text: str) -> range:
        """Pass over a piece, and return the numbers of its tokens. A call's arguments may not be found."""
        log, count = self._log, self._reader.token_count
        for token in log.take_ids(count, "text"):
            self._written += log.piece(token)
            self._ends.append(len(self._written))
        self._scored += log.take_scored(count)
        if (start := self._written.find(data := text.encode(), self._place)) < 0:
            return range(0)
        self._place = start + len(data)
        return range(bisect.bisect_right(self._ends, start), bisect.bisect_left(self._ends, self._place) + 1)

    def entries(self, text: str) -> list[orjson.Fragment]:
        """Return the logprobs of a piece of a message. A token that two pieces share goes with the first."""
        tokens = self.skip(text)
        self._wanted += range(max(tokens.start, self._next), tokens.stop)
        self._next = max(self._next, tokens.stop)
        entries = []
        while self._wanted and self._wanted[0] < len(self._scored):
            entries.append(self._log.entry(self._scored[self._wanted.popleft()]))
        return entries
