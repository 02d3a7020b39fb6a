"""What happens to a text before BPE: added tokens, the normalizer and the pre-tokenizer.

A pipeline is recognised by what its files say, never by a model's name. Whatever the kernels, the cuts
and the CPU engine cannot reproduce exactly raises `Uncovered`, which names the part.
"""

from __future__ import annotations

import enum
import functools
import itertools
import json
import string
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from dynamo_graphtok.errors import Uncovered

from .patterns import Split, SplitAutomaton, compile_splits, published
from .patterns.charsets import WHITE_SPACE, Dialect

SPACE_BAR = "\u2581"  # what SentencePiece's vocabularies write for a space

_NFC = {"type": "NFC"}
_PREPEND_BAR = {"type": "Prepend", "prepend": SPACE_BAR}
_SPACE_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_BAR}
_MADE_BY_NFC = set(";`K")  # from U+037E, U+1FEF and U+212A
_TAKES_MARKS = string.ascii_letters + "<=>"


class Prefix(enum.IntEnum):
    """Which stretches of text, between added tokens, get a space put before them."""

    NONE = 0
    ALWAYS = 1  # Llama 2's `Prepend`
    UNLESS_SPACED = 2  # those that do not start with one
    FIRST = 3  # the one at the very start, unless it starts with one


@dataclass(frozen=True)
class AddedToken:
    """A token that is found in the raw text, before any other step."""

    text: bytes
    id: int
    lstrip: bool = False  # it takes the white space before it
    rstrip: bool = False  # and after it


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The steps before BPE, in a form that no longer depends on how the files spell them."""

    added: tuple[AddedToken, ...]
    nfc: bool = False
    nfc_moves_tokens: bool = False  # some are found after NFC, so text that it changes needs the reference
    prefix: Prefix = Prefix.NONE
    splits: tuple[Split, ...] = ()
    by_character: bool = False  # spaces become U+2581, and BPE starts from characters rather than bytes
    splits_at_bars: bool = False  # by character: each U+2581 starts a piece

    @functools.cached_property
    def automaton(self) -> SplitAutomaton:
        """The compiled `splits`."""
        return compile_splits(self.splits)

    @functools.cached_property
    def strips(self) -> bool:
        """Whether any added token takes white space with it."""
        return any(token.lstrip or token.rstrip for token in self.added)


def _flatten(part: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if part["type"] == "Sequence":
        return [step for child in part[key] for step in _flatten(child, key)]
    return [part]


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    """As the reference writes them, so with every default filled in and older layouts brought up to date."""
    return [] if component is None else _flatten(json.loads(component.__getstate__()), key)


def _split(step: dict[str, Any]) -> Split:
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            return Split(pattern, step["behavior"], step["invert"])
        case {"type": "Split", "pattern": {"String": text}} if text:
            return Split(text, step["behavior"], step["invert"], Dialect.LITERAL)
        case {"type": "Digits", "individual_digits": alone}:
            return Split("Digits", "Isolated" if alone else "Contiguous", dialect=Dialect.BUILT_IN)
        case {"type": "Punctuation", "behavior": behavior}:
            return Split("Punctuation", behavior, dialect=Dialect.BUILT_IN)
    raise Uncovered(f"pre-tokenizer {step['type']}")


def _byte_level(steps: list[dict[str, Any]]) -> dict[str, Any]:
    *before, last = steps
    if any(step["type"] == "ByteLevel" for step in before):
        raise Uncovered(f"pre-tokenizer {last['type']} after ByteLevel")
    if last["add_prefix_space"] and before:
        raise Uncovered("pre-tokenizer that puts a space before every piece")
    return {
        "splits": (*map(_split, before), *[Split(published.GPT2)] * last["use_regex"]),
        "prefix": Prefix.UNLESS_SPACED if last["add_prefix_space"] else Prefix.NONE,
    }


def _by_character(normalizers: list[dict[str, Any]], steps: list[dict[str, Any]]) -> dict[str, Any]:
    prefix, at_bars = Prefix.NONE, False
    match steps:
        case [{"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": at_bars}]:
            prefix = {"always": Prefix.UNLESS_SPACED, "first": Prefix.FIRST, "never": Prefix.NONE}[scheme]
        # Gemma splits at spaces, of which its normalizer has left none.
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if (
            _SPACE_TO_BAR in normalizers
        ):
            pass
        case _:
            raise Uncovered("pre-tokenizer " + ("+".join(step["type"] for step in steps) or "none"))
    prefix = Prefix.ALWAYS if _PREPEND_BAR in normalizers else prefix
    return {"by_character": True, "prefix": prefix, "splits_at_bars": at_bars}


def _is_found_in_raw_text(token: str, normalizers: list[dict[str, Any]]) -> bool:
    """Whether a token is found at the same places before the normalizers as after, in text that is in NFC."""
    if _NFC in normalizers and not unicodedata.is_normalized("NFC", token):
        return False
    has_space = " " in token or SPACE_BAR in token
    return _PREPEND_BAR not in normalizers and not (_SPACE_TO_BAR in normalizers and has_space)


def _ignores_nfc(token: str) -> bool:
    """Whether NFC can neither make this token nor break it, whatever the text."""
    return token.isascii() and _MADE_BY_NFC.isdisjoint(token) and token[-1] not in _TAKES_MARKS


def _can_preempt(early: Iterable[str], late: Iterable[str]) -> bool:
    """Whether an early token can start inside a late one, or be the start of it."""
    whole = set(early)
    starts = {token[:end] for token in whole for end in range(1, len(token) + 1)}
    for token in late:
        for start in range(len(token)):
            end = start + 1
            while end <= len(token) and token[start:end] in starts:
                if token[start:end] in whole or (start and end == len(token)):
                    return True
                end += 1
    return False


def _added_tokens(
    tokens: Mapping[int, tokenizers.AddedToken], normalizers: list[dict[str, Any]]
) -> tuple[AddedToken, ...]:
    """The reference finds `normalized` tokens in a later pass. Refuse them unless one pass gives the same."""
    if any(token.single_word for token in tokens.values()):
        raise Uncovered("added token with single_word")
    early, late = ([t.content for t in tokens.values() if t.normalized is kind] for kind in (False, True))
    if not all(_is_found_in_raw_text(text, normalizers) for text in late):
        raise Uncovered("added token matched after a normalizer")
    if _can_preempt(early, late):
        raise Uncovered("normalized added tokens that overlap the others")
    strips = any(token.lstrip or token.rstrip for token in tokens.values())
    if strips and any(text != text.strip(WHITE_SPACE) for text in early + late):
        raise Uncovered("added tokens with lstrip or rstrip, beside ones that start or end in white space")
    return tuple(
        AddedToken(token.content.encode(), index, token.lstrip, token.rstrip)
        for index, token in sorted(tokens.items())
    )


def _without_special(tokens: Mapping[int, tokenizers.AddedToken]) -> dict[int, tokenizers.AddedToken]:
    """The reference still finds a special token that it is to split, and then looks for none inside it."""
    for normalized in (False, True):
        in_pass = [token for token in tokens.values() if token.normalized is normalized]
        plain, special = ([t.content for t in in_pass if t.special is kind] for kind in (False, True))
        if _can_preempt(plain, special):
            raise Uncovered("added tokens that overlap special tokens which are split")
    return {index: token for index, token in tokens.items() if not token.special}


def _compiled(pipeline: Pipeline) -> Pipeline:
    if not pipeline.by_character:
        compile_splits(pipeline.splits)
    return pipeline


def of_tokenizers(library: tokenizers.Tokenizer) -> Pipeline:
    """Describe a loaded tokenizer.json, or raise `Uncovered`."""
    normalizers = _steps(library.normalizer, "normalizers")
    steps = _steps(library.pre_tokenizer, "pretokenizers")
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    known = [_NFC] if is_byte_level else [_NFC, _PREPEND_BAR, _SPACE_TO_BAR]
    if any(step not in known for step in normalizers) or normalizers.count(_PREPEND_BAR) > 1:
        raise Uncovered("normalizer " + "+".join(step["type"] for step in normalizers))
    fields = _byte_level(steps) if is_byte_level else _by_character(normalizers, steps)
    tokens, nfc = library.get_added_tokens_decoder(), _NFC in normalizers
    if library.encode_special_tokens:
        tokens = _without_special(tokens)
    moves = nfc and any(token.normalized and not _ignores_nfc(token.content) for token in tokens.values())
    return _compiled(Pipeline(_added_tokens(tokens, normalizers), nfc, moves, **fields))


def of_tiktoken(pattern: str, special: Mapping[str, int]) -> Pipeline:
    """Describe a tiktoken encoding that allows the `special` tokens, or raise `Uncovered`."""
    names = sorted(special)
    if any(longer.startswith(name) for name, longer in itertools.pairwise(names)) or "" in special:
        raise Uncovered("special token that starts another")  # tiktoken's choice between them is arbitrary
    added = tuple(AddedToken(name.encode(), token) for name, token in special.items())
    only_matches = Split(pattern, "Removed", invert=True, dialect=Dialect.TIKTOKEN)
    return _compiled(Pipeline(added, splits=(only_matches,)))
