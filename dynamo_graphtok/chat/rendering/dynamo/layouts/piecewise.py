"""Tokenize a prompt piece by piece, as Kimi K3 does.

K3 tokenizes each text on its own, and as ordinary text even where it spells a special token. So its layout
writes a boundary between pieces, which is a mark that stands alone (`tokenizer/marks.py`).

A special token's spelling inside a text is broken by a boundary too, between its last letter or digit and the
punctuation after it. Kimi's pre-tokenizer splits there in any case, so the ids are those of ordinary text.
"""

import re
from collections.abc import Collection
from typing import Any

from ...ranges.body import TOKEN_MARKS, resolved
from ..operators import unsupported

_CONTROLS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
_RESERVED = r"<\|reserved_token_[0-9]+\|>"
_BREAKABLE = re.compile(r"(.*[A-Za-z0-9])([\]|>]+)")
_WORD = re.compile(r"[A-Za-z0-9](?:.*[A-Za-z0-9])?", re.DOTALL)


def piecewise_tokens(added: Collection[str]) -> dict[str, str]:
    """Return the variables that K3's layout needs, given the model's added tokens. Raises `HandOver`."""
    if not (all(token in added for token in _CONTROLS) and all(map(_BREAKABLE.fullmatch, added))):
        unsupported("special tokens other than Kimi K3's")
    specials = "|".join([*map(re.escape, added), _RESERVED])
    return {"graphtok_boundary": TOKEN_MARKS[1], "graphtok_specials": specials}


def ordinary(text: str, specials: Any, boundary: str) -> str:
    """Break every spelling of a special token in `text`."""
    if not specials or not re.search(specials, whole := resolved(text)):
        return text
    return re.sub(specials, lambda found: boundary.join(_BREAKABLE.split(found[0])[1:3]), whole)


def is_word(text: str) -> bool:
    """Whether the pre-tokenizer splits at both ends of `text` when it stands in quotes."""
    return _WORD.fullmatch(resolved(text)) is not None
