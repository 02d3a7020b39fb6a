"""The added tokens that tokenizer_config.json names, read by the rules of transformers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Tokens that are new to the vocabulary are numbered in this order.
_STANDARD = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def _token(entry: str | dict[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})


def spelling(settings: dict[str, Any], role: str) -> str | None:
    """The text of the token that has a role, such as "eos_token"; None if no token has it."""
    entry = settings.get(role)
    return _token(entry).content if isinstance(entry, str | dict) else None


def numbered(settings: dict[str, Any]) -> dict[int, AddedToken]:
    """The entries of `added_tokens_decoder`, in the order of their ids."""
    entries = {int(index): entry for index, entry in (settings.get("added_tokens_decoder") or {}).items()}
    return {index: _token(entries[index]) for index in sorted(entries)}


def to_add(settings: dict[str, Any], known: Collection[AddedToken]) -> list[AddedToken]:
    """The tokens that transformers adds to a tokenizer which has the `known` ones, in its order.

    They are the numbered tokens that are missing or have other flags, then the missing special tokens.
    """
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    by_role = dict.fromkeys(_STANDARD) | {key: settings[key] for key in settings if key.endswith("_token")}
    if isinstance(extra, dict):
        by_role, extra = by_role | extra, []
    named = [_token(entry) for entry in by_role.values() if isinstance(entry, str | dict)]

    unchanged = set(map(repr, known))
    tokens = [token for token in numbered(settings).values() if repr(token) not in unchanged]
    contents = {token.content for token in (*known, *tokens)}
    for token in (*named, *map(_token, extra)):
        if token.content and token.content not in contents:
            contents.add(token.content)
            tokens.append(token)
    special = {token.content for token in named}
    for token in tokens:
        if token.content in special:
            token.special = True
    return tokens
