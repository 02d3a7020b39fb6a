"""Encode a text in which some added tokens are marked as ordinary text.

The ids are those of transformers' `sanitize_control_tokens`. The marks are two bytes that UTF-8 forbids, so
no client's text can hold one. They give no ids, and each ends a piece that is encoded on its own:

    text     a b [ <eos> ] c ] <eos>       [ is OPENING, and ] is CLOSING
    pieces   a b | < eos > | c | <eos>     only a token that fills a pair of marks becomes text

A mark alone is a break, across which nothing merges and no added token is found.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from .text import Ids

if TYPE_CHECKING:
    from .reference import Reference

OPENING, CLOSING = b"\xfd", b"\xfe"
MARK = re.compile(b"([\xfd\xfe])")
_PIECES = re.compile(b"([\xfd\xfe]?)([^\xfd\xfe]*)(?=(.?))")

Encode = Callable[[bytes], Ids]


def has_marks(data: bytes) -> bool:
    return CLOSING in data or OPENING in data


def encode_later_piece(encode: Encode, piece: bytes) -> Ids:
    """Encode a piece that follows a mark, without the space that some tokenizers put before a text.

    Like transformers, this puts a line end first, and drops its ids. A piece that joins the line end is
    encoded alone.
    """
    line_end, ids = encode(b"\n"), encode(b"\n" + piece)
    return ids[len(line_end) :] if ids[: len(line_end)].tobytes() == line_end.tobytes() else encode(piece)


class AddedSpellings:
    """A tokenizer's added tokens, and the ids that they have as ordinary text.

    Attributes:
        is_special: By the spelling of every added token.
        as_text: The ids of each, by its UTF-8.
        inevitable: The tokens that ordinary text gives too, so that marking them achieves nothing.
    """

    def __init__(self, reference: Reference) -> None:
        tokens = reference.added_tokens()
        encode = functools.lru_cache(4)(lambda data: reference.encode_ordinary(data.decode()))
        self.is_special = {text: is_special for text, (_, is_special) in tokens.items()}
        self.as_text = {data: encode_later_piece(encode, data) for data in map(str.encode, tokens)}
        self.inevitable = {
            text for text, (own, _) in tokens.items() if own in self.as_text[text.encode()].tolist()
        }

    def encode(self, encode: Encode, data: bytes) -> Ids:
        """Encode a text that may have marks, with a function that encodes texts that have none."""
        if not has_marks(data):
            return encode(data)
        encode = functools.cache(encode)
        later = functools.cache(lambda piece: encode_later_piece(encode, piece).tobytes())
        ids = bytearray()
        for found in _PIECES.finditer(data):
            mark, piece, next_mark = found.groups()
            if mark == OPENING and next_mark == CLOSING and piece in self.as_text:
                ids += self.as_text[piece].data
            elif piece:
                ids += later(piece) if mark else encode(piece).data
        return np.frombuffer(ids, np.uint32)
