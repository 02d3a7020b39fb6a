"""Keep the control tokens in messages from forging turns, as transformers' `sanitize_control_tokens` does.

Before the template runs, each control token in a message is put between two marks. The template's own tokens
have none, and the tokenizer encodes a marked token as ordinary text (`tokenizer/marks.py`).
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jinja2 import nodes

from dynamo_graphtok.tokenizer.cpu.presplit import longest_of

# transformers' own marks. It removes them from the messages first, so its ids never have them.
PRIVATE_MARKS = "\U000f0000", "\U000f0001"


def control_tokens(
    template: nodes.Template, is_special: Mapping[str, bool], listed: Collection[str] | None
) -> list[str]:
    """Return the special tokens, and the added tokens that the template spells or the model lists.

    Args:
        is_special: By the spelling of every added token.
        listed: The `chat_control_tokens` of tokenizer_config.json.
    """
    if listed is not None:
        return [token for token, special in is_special.items() if special or token in listed]
    texts = [node.data for node in template.find_all(nodes.TemplateData)]
    texts += [node.value for node in template.find_all(nodes.Const) if isinstance(node.value, str)]
    spelled = "\0".join(texts)
    return [
        token
        for token, special in is_special.items()
        if special or (token in spelled and not token.isspace())
    ]


class TokenMarker:
    """Puts some tokens between an opening and a closing mark."""

    def __init__(self, tokens: Iterable[str], marks: tuple[str, str] = PRIVATE_MARKS, place: int = 0) -> None:
        """The opening mark goes after the first `place` characters of a token."""
        self.tokens = sorted(tokens)
        self._pattern = re.compile(longest_of(self.tokens) if self.tokens else "(?!)")
        self._marked = lambda found: found[0][:place] + marks[0] + found[0][place:] + marks[1]

    def changes(self, text: str) -> bool:
        return PRIVATE_MARKS[0] in text or PRIVATE_MARKS[1] in text or bool(self._pattern.search(text))

    def marked(self, value: Any) -> Any:
        """Mark a text, or the values in lists, tuples and dicts. As in transformers, keys are left alone."""
        if type(value) is str:
            text = value.replace(PRIVATE_MARKS[0], "").replace(PRIVATE_MARKS[1], "")
            return self._pattern.sub(self._marked, text)
        if isinstance(value, dict):
            return {key: self.marked(inner) for key, inner in value.items()}
        return list(map(self.marked, value)) if isinstance(value, list | tuple) else value
