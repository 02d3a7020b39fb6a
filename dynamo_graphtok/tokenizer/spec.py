"""The frozen description of a tokenizer that every engine is built from: its pipeline and its BPE model."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from dynamo_graphtok.errors import Uncovered

from .patterns.charsets import points_of
from .pipeline import SPACE_BAR, Pipeline


class PackedVocabulary(Mapping[bytes, int]):
    """Entries and ids in a tenth of a dict's memory. Iteration is cheap, but a lookup builds the dict."""

    def __init__(self, text: bytes, lengths: NDArray[np.integer], ids: NDArray[np.integer]) -> None:
        """`text` holds the entries end to end."""
        self._text = text
        self._edges = np.append(0, np.cumsum(lengths)).astype(np.uint32)
        self._ids = ids.astype(np.uint32)

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[bytes]:
        text = self._text
        return (text[start:end] for start, end in itertools.pairwise(self._edges.data))

    def values(self) -> Any:
        return self._ids.data

    @functools.cached_property
    def _by_entry(self) -> dict[bytes, int]:
        return dict(zip(self, self.values(), strict=True))

    def __getitem__(self, entry: bytes) -> int:
        return self._by_entry[entry]


@dataclass(frozen=True, eq=False, kw_only=True)
class Spec(Pipeline):
    """Everything that decides the ids of a text, apart from the special tokens put around it."""

    vocab: Mapping[bytes, int]  # raw bytes; by character, UTF-8 with U+2581 kept and no <0xNN> entries
    merges: NDArray[np.int32]  # rows of (left id, right id, merged id, rank); the lowest rank merges first
    whole_word: bool  # a piece that is in the vocabulary is that token, whatever the merges give
    byte_ids: tuple[int, ...]  # the id of each byte, or of its <0xNN> entry; -1 where it is dropped

    @classmethod
    def of(cls, pipeline: Pipeline, **model: Any) -> Spec:
        return cls(
            **{field.name: getattr(pipeline, field.name) for field in dataclasses.fields(Pipeline)}, **model
        )

    def length(self, text: bytes) -> int:
        """The bytes of an entry or a text. By character, U+2581 counts as the space that it stands for."""
        return len(text.replace(SPACE_BAR.encode(), b" ") if self.by_character else text)

    @functools.cached_property
    def token_lengths(self) -> NDArray[np.int32]:
        """The `length` of each id's text."""
        ids = np.fromiter(self.vocab.values(), np.int64)
        size = 1 + max(ids.max(initial=0), *self.byte_ids, *(added.id for added in self.added))
        lengths = np.zeros(size, np.int32)
        lengths[ids] = np.fromiter(map(self.length if self.by_character else len, self.vocab), np.int32)
        lengths[[token for token in self.byte_ids if token >= 0]] = 1
        for added in self.added:
            lengths[added.id] = lengths[added.id] or self.length(added.text)
        return lengths


class _BpeSection(msgspec.Struct):
    """The `model` of a tokenizer.json."""

    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]
    unk_token: str | None = None
    byte_fallback: bool | None = None
    ignore_merges: bool | None = None


def byte_alphabet() -> dict[int, int]:
    """ByteLevel's printable stand-ins -> bytes, as a table for `str.translate`."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in printable]
    # A hidden byte written as itself is outside the alphabet: map it to a character that Latin-1 lacks.
    return dict.fromkeys(hidden, 0xFFFD) | {256 + index: byte for index, byte in enumerate(hidden)}


_TO_BYTES = byte_alphabet()
_TO_STAND_INS = {byte: stand_in for stand_in, byte in _TO_BYTES.items() if stand_in >= 256}


def from_stand_ins(entry: str) -> bytes | None:
    """The bytes that a ByteLevel entry stands for; None if it has a character outside that alphabet."""
    try:
        return entry.translate(_TO_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return None


def to_stand_ins(entry: bytes) -> str:
    """Spell bytes as a ByteLevel vocabulary does."""
    return entry.decode("latin-1").translate(_TO_STAND_INS)


def _integers(values: Iterable[int]) -> NDArray[np.int64]:
    return np.fromiter(values, np.int64)


def _byte_level_vocabulary(entries: dict[str, int]) -> PackedVocabulary:
    """`from_stand_ins` for all entries at once. It leaves out those that no text can give."""
    table = np.append(np.arange(max(_TO_BYTES) + 1), 0xFFFD)
    table[list(_TO_BYTES)] = list(_TO_BYTES.values())
    units = table.take(points_of("".join(entries)), mode="clip")
    lengths = _integers(map(len, entries))
    usable = np.ones(len(entries), np.bool_)
    usable[np.searchsorted(np.cumsum(lengths), np.flatnonzero(units > 0xFF), side="right")] = False
    text = units[usable.repeat(lengths)].astype(np.uint8).tobytes()
    return PackedVocabulary(text, lengths[usable], _integers(entries.values())[usable])


def _merges(model: _BpeSection) -> NDArray[np.int32]:
    pairs: list[Any] = model.merges
    if pairs and isinstance(pairs[0], str):
        pairs = [pair.split(" ") for pair in pairs if not pair.startswith("#version")]
    id_of = model.vocab.__getitem__
    rows = np.empty((len(pairs), 4), np.int32)
    rows[:, :2] = np.fromiter(map(id_of, itertools.chain.from_iterable(pairs)), np.int32).reshape(-1, 2)
    rows[:, 2] = np.fromiter(map(id_of, map("".join, pairs)), np.int32)
    rows[:, 3] = np.arange(len(pairs))
    # The reference keeps the last rank of a pair that is listed twice.
    keys = rows[:, 0].astype(np.int64) << 32 | rows[:, 1]
    if np.diff(np.sort(keys)).all():
        return rows
    _, from_end = np.unique(keys[::-1], return_index=True)
    return rows[np.sort(len(rows) - 1 - from_end)]


def from_bpe_section(pipeline: Pipeline, section: msgspec.Raw) -> Spec:
    """Add the `model` of a tokenizer.json that the reference has loaded, or raise `Uncovered`."""
    try:
        model = msgspec.json.decode(section, type=_BpeSection)
    except msgspec.ValidationError as error:
        raise Uncovered(f"BPE model in an unusual layout: {error}") from None
    entries = model.vocab
    if len(set(entries.values())) != len(entries):
        raise Uncovered("vocabulary entries that share an id")
    if max(entries.values(), default=0) >> 31:
        raise Uncovered("vocabulary too large")
    merges, whole_word = _merges(model), bool(model.ignore_merges)

    if pipeline.by_character:
        byte_ids = tuple(entries.get(f"<0x{byte:02X}>", -1) for byte in range(256))
        if not model.byte_fallback or -1 in byte_ids or whole_word:
            raise Uncovered("character BPE without a full byte fallback")
        if SPACE_BAR not in entries:
            raise Uncovered("vocabulary without U+2581")
        if np.isin(merges[:, :3], byte_ids).any():
            raise Uncovered("merges of byte-fallback tokens")
        if pipeline.splits_at_bars:  # the same as never merging across the start of a bar
            barred = [token for entry, token in entries.items() if entry.startswith(SPACE_BAR)]
            merges = merges[~np.isin(merges[:, 1], barred)]
        for byte in range(256):
            del entries[f"<0x{byte:02X}>"]
        lengths = _integers(map(len, map(str.encode, entries)))
        vocab = PackedVocabulary("".join(entries).encode(), lengths, _integers(entries.values()))
    else:
        vocab = _byte_level_vocabulary(entries)
        byte_ids = tuple(entries.get(to_stand_ins(bytes([byte])), -1) for byte in range(256))
        if -1 in byte_ids and (model.unk_token or model.byte_fallback):
            raise Uncovered("bytes that map to an unknown token")
    return Spec.of(pipeline, vocab=vocab, merges=merges, whole_word=whole_word, byte_ids=byte_ids)


def from_ranks(pipeline: Pipeline, ranks: dict[bytes, int]) -> Spec:
    """Add a tiktoken vocabulary, or raise `Uncovered`."""
    byte_ids = tuple(ranks.get(bytes([byte]), -1) for byte in range(256))
    if -1 in byte_ids:
        raise Uncovered("tiktoken vocabulary without all 256 bytes")
    # tiktoken merges any two neighbours that spell a token, and ranks the pair as that token.
    merges = [
        (left, right, rank, rank)
        for entry, rank in ranks.items()
        for cut in range(1, len(entry))
        if (left := ranks.get(entry[:cut])) is not None and (right := ranks.get(entry[cut:])) is not None
    ]
    rows = np.array(merges, np.int32).reshape(-1, 4)
    return Spec.of(pipeline, vocab=ranks, merges=rows, whole_word=True, byte_ids=byte_ids)


def to_bpe_section(spec: Spec) -> dict[str, Any]:
    """Write a byte-level vocabulary as the `model` of a tokenizer.json.

    Pairs that share a rank get one each. They all spell the same token, and BPE only ever makes a token
    from one pair: the last that it merges in the token's own text.
    """
    spelling = {token: to_stand_ins(entry) for entry, token in spec.vocab.items()}
    lefts, rights = spec.merges[np.argsort(spec.merges[:, 3], kind="stable"), :2].T.tolist()
    return {
        "type": "BPE",
        "vocab": {entry: token for token, entry in spelling.items()},
        "merges": [f"{spelling[left]} {spelling[right]}" for left, right in zip(lefts, rights, strict=True)],
        "ignore_merges": spec.whole_word,
    }
