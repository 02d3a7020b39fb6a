"""Tokenize a prompt piece by piece, as Kimi K3 does, with a tokenizer that takes it whole.

K3 tokenizes each text on its own, and as ordinary text even where it spells a special token. A tokenizer does
that at every special token. So the layout writes a boundary between pieces, which is a special token that it
has no other use for, and the boundary's id is then removed from the result.

A special token's spelling inside a text is broken by a boundary too, between its last letter or digit and the
punctuation after it. Kimi's pre-tokenizer splits there in any case, so the ids are those of ordinary text.
"""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ...ranges.body import resolved
from ..operators import unsupported

_CONTROLS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
_RESERVED = r"<\|reserved_token_[0-9]+\|>"
_BREAKABLE = re.compile(r"(.*[A-Za-z0-9])([\]|>]+)")
_WORD = re.compile(r"[A-Za-z0-9](?:.*[A-Za-z0-9])?", re.DOTALL)


def piecewise_tokens(added: Collection[str]) -> dict[str, str]:
    """Return the variables that K3's layout needs, given the model's added tokens. Raises `HandOver`."""
    spare = sorted(token for token in added if token not in _CONTROLS)
    if not (spare and all(token in added for token in _CONTROLS) and all(map(_BREAKABLE.fullmatch, added))):
        unsupported("special tokens other than Kimi K3's")
    return {"graphtok_boundary": spare[0], "graphtok_specials": "|".join([*map(re.escape, added), _RESERVED])}


def without_boundaries(ids: bytes, boundary: int) -> bytes:
    """Remove the boundary's id from ids of little-endian uint32."""
    array = np.frombuffer(ids, "<u4")
    kept = array != boundary
    return ids if kept.all() else array[kept].tobytes()


def ordinary(text: str, specials: Any, boundary: str) -> str:
    """Break every spelling of a special token in `text`."""
    if not specials or not re.search(specials, whole := resolved(text)):
        return text
    return re.sub(specials, lambda found: boundary.join(_BREAKABLE.split(found[0])[1:3]), whole)


def is_word(text: str) -> bool:
    """Whether the pre-tokenizer splits at both ends of `text` when it stands in quotes."""
    return _WORD.fullmatch(resolved(text)) is not None
