"""A live text with the ids that it was given, and the check that the verifier's child makes of it."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import NamedTuple

from dynamo_graphtok.errors import InputError

from ..cache.overlap import common_start
from ..marks import AddedSpellings
from ..reference import Reference
from ..spans import Spans
from ..text import Ids, first_difference

# Gives a prompt's text from a request's body, or None to leave that comparison out. It must be picklable.
Recompute = Callable[[bytes], str | bytes | None]

_spellings = functools.lru_cache(1)(AddedSpellings)


class Verdict(NamedTuple):
    """What a check found. It holds no text."""

    wrong_token: int | None  # the first id that differs from the reference's
    wrong_byte: int | None = None  # the first byte in which spans differ from the recomputed text
    failure: str = ""  # the type of the error that stopped the text from being recomputed


class LiveSample(NamedTuple):
    text: str | bytes | Spans
    ids: Ids  # with no special ids around them
    recompute: bytes | None  # a pickled `Recompute`, for spans

    def check(self, reference: Reference) -> Verdict:
        """Compare the ids with the reference's, and the text of spans with the recomputed one."""
        try:
            text = self.text.text() if isinstance(self.text, Spans) else self.text
        except InputError:
            return Verdict(0)

        def encode(piece: str | bytes) -> Ids:  # invalid UTF-8 that an engine let through makes a difference
            return reference.encode(piece if isinstance(piece, str) else piece.decode(errors="replace"))

        is_marked = isinstance(self.text, Spans) and self.text.marked
        expected = _spellings(reference).encode(encode, _as_bytes(text)) if is_marked else encode(text)
        verdict = Verdict(first_difference(self.ids, expected))
        if self.recompute is None or not isinstance(self.text, Spans) or isinstance(text, str):
            return verdict
        try:
            again = pickle.loads(self.recompute)(self.text.body)
            again = text if again is None else self.text.join([_as_bytes(again)])
        except Exception as error:
            return verdict._replace(failure=type(error).__name__)
        return verdict if again == text else verdict._replace(wrong_byte=common_start(text, again))


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text
