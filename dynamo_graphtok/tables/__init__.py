"""A tokenizer's description -> the arrays that the kernels read, and the constants they are compiled with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from ..spec import Spec, Splitter
from . import added, automata, characters, hashing, nfc, rivals, vocabulary
from .rules import Kind


@dataclass(frozen=True)
class Tables:
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)  # named as in graphs/encode.toml
    constants: dict[str, int] = field(default_factory=dict)


def _add_vocabulary(tables: Tables, spec: Spec, longest_word: int) -> None:
    tokens = added.build(spec.added)
    vocab = vocabulary.build(spec, longest_word)
    # Entries that start like an alias are not UTF-8, so no piece of real text can equal one.
    words, spellings = hashing.word_table(vocab.words | tokens.words)
    pairs = hashing.pair_table(rivals.pair_rows(vocab.merges, len(vocab.symbol_ids)))
    tables.arrays.update(
        added_nodes=tokens.nodes,
        added_branches=tokens.branches,
        words=words,
        spellings=spellings,
        pairs=pairs,
        symbol_ids=vocab.symbol_ids,
    )
    tables.constants.update(
        LONGEST_ADDED=tokens.longest,
        ADDED_OVERLAP=tokens.overlap,
        WORD_SLOTS=len(words),
        PAIR_SLOTS=len(pairs),
        SYMBOL_BITS=hashing.SYMBOL_BITS,
        INLINE_BYTES=hashing.INLINE_BYTES,
        FOLD=hashing.FOLD,
        DROPPED=vocabulary.DROPPED,
        **{f"MULTIPLIER_{index}": value for index, value in enumerate(hashing.MULTIPLIERS)},
    )
    if vocab.characters:
        tables.arrays.update(character_symbols=vocab.characters.symbols, joins=vocab.characters.joins)
        tables.constants.update(JOIN_BITS=characters.JOIN_BITS, SPACE_RUN=vocab.characters.space_run)


def _add_splitting(tables: Tables, spec: Spec) -> None:
    splitting = automata.build(spec.splitter, spec.library)
    tables.arrays.update(class_of=splitting.class_of, start_rules=splitting.starts)
    for name, automaton in (("forward", splitting.forward), ("backward", splitting.backward)):
        tables.arrays[f"{name}_step"] = automaton.step
        tables.arrays[f"{name}_then"] = automaton.then
        tables.constants[f"{name.upper()}_STATES"] = len(automaton.states)
        tables.constants[f"{name.upper()}_EFFECTS"] = len(automaton.step)
    tables.constants.update(
        CLASSES=automata.CLASSES,
        CONTRACTIONS=splitting.contractions,
        **{f"CLASS_{k.name}": splitting.classes.get(k, 0) for k in (Kind.EDGE, Kind.QUOTE_1, Kind.QUOTE_2)},
    )


def _add_nfc(tables: Tables) -> None:
    data = nfc.build()
    compositions = hashing.pair_table(data.compositions)
    tables.arrays.update(
        nfc_properties=data.properties, decompositions=data.decompositions, compositions=compositions
    )
    tables.constants.update(NFC_POINTS=len(data.properties), COMPOSITION_SLOTS=len(compositions))


def build(spec: Spec, longest_word: int) -> Tables:
    """Raises `Uncovered` for a vocabulary that does not fit the tables."""
    by_character = spec.splitter is Splitter.GEMMA
    tables = Tables(constants={"NFC": spec.nfc, "BY_CHARACTER": by_character, "BY_REGEX": not by_character})
    _add_vocabulary(tables, spec, longest_word)
    if not by_character:
        _add_splitting(tables, spec)
    if spec.nfc:
        _add_nfc(tables)
    return tables
