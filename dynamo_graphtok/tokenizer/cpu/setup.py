"""Decide which steps of a pipeline fastokens may run, and write the tokenizer.json that it gets.

fastokens has hand-written scanners for a few patterns, which the tests hold to the reference. For any
other it uses PCRE2, which gives wrong ids on some and fails on long pieces. So it never sees a user's
pattern: it gets a scanner's own if the two split every text alike, and otherwise text that is already split.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from ..patterns import published
from ..pipeline import SPACE_BAR, Pipeline
from ..spec import Spec
from .presplit import PIECE_MARK, SEGMENT_MARK

if TYPE_CHECKING:
    import fastokens

# By `SplitAutomaton.fingerprint`, which also changes if the reference moves to a newer Unicode.
SCANNERS = {
    "0b83f940d761af5f1c9b1f49": (published.GPT2,),
    "b6800dda26f6a5d04800011f": (published.LLAMA3,),
    "09dad7ca8d671ff00ed2142a": (published.QWEN2,),
    "d20ea8e5fb39a2e176f29ac9": (published.QWEN3_5,),
    "258e81b5c8fa26333b03c939": (published.O200K,),
    "d3e38ab3b0ae071c38d60956": (published.TEKKEN,),
    "f05154b282b538057bdcc39b": (published.KIMI,),
    "f6c8937c1e60fae2d098dc62": published.DEEPSEEK,
}
# tiktoken's: Llama 3's pattern, except that white space at the very end is one piece.
CL100K = "955f6417ccddc1c4788f417c"


def _has_long_s(text: str) -> bool:
    """Find a contraction to the reference, which folds U+017F to s, but not to the scanners."""
    return "\u017f" in text and "'\u017f" in text  # the search for one character is far quicker


def load_fastokens(source: bytes) -> fastokens.Tokenizer:
    """Load a tokenizer.json. It takes seconds for a large vocabulary, without the GIL."""
    import fastokens

    return fastokens.Tokenizer.from_json_str(source.decode())


def check_vocabulary(spec: Spec) -> None:
    """Raise `ValueError` if an entry has a character that is no entry itself.

    BPE can never make such an entry, but fastokens may still look it up whole.
    """
    if spec.by_character:
        entries = [entry.decode() for entry in spec.vocab]
        characters = {entry for entry in entries if len(entry) == 1}
        complete = characters.issuperset("".join(entries) + "<0x>123456789ABCDEF")  # with those of <0xNN>
    else:
        dropped = {byte for byte, token in enumerate(spec.byte_ids) if token < 0}
        complete = not dropped or dropped.isdisjoint(b"".join(spec.vocab))
    if not complete:
        raise ValueError("some entries of the vocabulary have a character that it lacks")


def _split(pattern: dict[str, str], behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


class FastSetup:
    """How one pipeline is shared between fastokens and this package.

    Attributes:
        scanner: The patterns of the scanner that splits the text; empty if there is none.
        marks_pieces: Whether the compiled automaton splits it instead.
        presplits: Whether `Presplitter` takes the steps before the scanner or BPE.
        needs_reference: Tells whether fastokens may be wrong on a text.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        fingerprint = "" if pipeline.by_character else pipeline.automaton.fingerprint
        self.scanner = (published.LLAMA3,) if fingerprint == CL100K else SCANNERS.get(fingerprint, ())
        self.marks_pieces = not (pipeline.by_character or self.scanner)
        self.presplits = self.marks_pieces or bool(pipeline.prefix)
        self.needs_reference: Callable[[str], bool] = _has_long_s
        if self.marks_pieces:
            self.needs_reference = lambda text: PIECE_MARK in text or SEGMENT_MARK in text
        elif fingerprint == CL100K:
            self.needs_reference = self._may_end_in_blank()
        if pipeline.nfc_moves_tokens:
            doubts = self.needs_reference
            self.needs_reference = lambda text: doubts(text) or not unicodedata.is_normalized("NFC", text)

    def _may_end_in_blank(self) -> Callable[[str], bool]:
        """Make cl100k's test: may white space other than a line end lie before a token or the end?"""
        texts = [token.text.decode() for token in self.pipeline.added]
        start = re.escape(os.path.commonprefix(texts)) if texts else r"\A"  # noqa: RUF071
        before_token = re.compile(rf"{start}(?<=[^\S\r\n]{start})").search
        return lambda text: (
            _has_long_s(text)
            or (text[-1:].isspace() and text[-1] not in "\r\n")
            or bool(texts and before_token(text))
        )

    def _pre_tokenizer(self) -> dict[str, Any] | None:
        if self.pipeline.by_character:
            return _split({"String": SPACE_BAR}, "MergedWithNext") if self.pipeline.splits_at_bars else None
        byte_level = {
            "type": "ByteLevel",
            "add_prefix_space": False,
            "trim_offsets": False,
            "use_regex": False,
        }
        if self.scanner == (published.GPT2,):
            return byte_level | {"use_regex": True}
        splits = [_split({"Regex": pattern}, "Isolated") for pattern in self.scanner]
        splits = splits or [_split({"String": PIECE_MARK}, "Removed")]
        return {"type": "Sequence", "pretokenizers": [*splits, byte_level]}

    def file(self, bpe_section: msgspec.Raw | dict[str, Any]) -> bytes:
        """Write the tokenizer.json for fastokens, around the `model` section of the user's."""
        pipeline = self.pipeline
        normalizers: list[dict[str, Any]] = [{"type": "NFC"}] if pipeline.nfc and not self.presplits else []
        if pipeline.by_character:
            normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": SPACE_BAR})
        flags = {"single_word": False, "normalized": False, "special": True}
        added = [
            {
                "id": token.id,
                "content": token.text.decode(),
                "lstrip": token.lstrip,
                "rstrip": token.rstrip,
                **flags,
            }
            for token in (() if self.presplits else pipeline.added)
        ]
        several = {"type": "Sequence", "normalizers": normalizers}
        return msgspec.json.encode(
            {
                "added_tokens": added,
                "normalizer": several if len(normalizers) > 1 else next(iter(normalizers), None),
                "pre_tokenizer": self._pre_tokenizer(),
                "model": bpe_section,
            }
        )
