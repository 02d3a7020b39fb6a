"""Turn token ids back into text, whole or as they arrive, exactly as the reference does.

The decoders of today's models give each token fixed bytes, so they run from a table: byte-level BPE,
tiktoken, byte fallback (Gemma, Llama 2) and Metaspace. Any other decoder runs on the reference.
"""

from __future__ import annotations

import abc
import array
import codecs
import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from dynamo_graphtok.errors import InputError

from .reference import HuggingFaceReference, Reference
from .spec import byte_alphabet
from .token_bytes import TokenBytes

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f+][0-9A-Fa-f])>")
_FEW_IDS = 600  # up to here, joining bytes objects beats the fixed cost of the array calls
_REPLACEMENT = "\ufffd"


class TextStream(abc.ABC):
    """Decode ids as they arrive. The pieces join to the text of all the ids, and none splits a character.

    Attributes:
        state: What is held back. It is immutable, so assigning an earlier value rewinds the stream.
    """

    state: Any

    @abc.abstractmethod
    def feed(self, ids: Sequence[int]) -> str:
        """Take the next ids, none of them negative, and return the text that is now certain."""

    @abc.abstractmethod
    def finish(self) -> str:
        """Return what was held back, now that no id will follow. An unfinished character becomes U+FFFD."""


class _Start(NamedTuple):
    """What a decoder removes from the start of a text: the space that its tokenizer put there."""

    spaces: int = 0  # Strip: up to this many leading spaces
    first_token: Callable[[int], bytes] | None = None  # Metaspace: a token's bytes when it comes first


class Decoder:
    """One tokenizer's decoder. It never changes, so threads may share it.

    Example:
        >>> decoder = Decoder(reference)
        >>> decoder.decode([15496, 995])
        'Hello world'
        >>> stream = decoder.stream()
        >>> stream.feed([15496]), stream.feed([995]), stream.finish()
        ('Hello', ' world', '')
    """

    def __init__(self, reference: Reference) -> None:
        """Build the tables from the loaded reference, which is kept only if there can be no table."""
        self._byte_ids: frozenset[int] = frozenset()  # the <0xNN> tokens of a byte fallback
        self._start: _Start | None = None
        self._tables: tuple[TokenBytes, TokenBytes] | None = None  # with, and without, the special tokens
        self._library: Any = None
        library: Any = reference.library
        if isinstance(reference, HuggingFaceReference):
            added = library.get_added_tokens_decoder()
            special = [token for token in added if added[token].special and not library.decode([token], True)]
            pieces = self._pieces(library, added)
        else:
            names = {token: name.encode() for name, token in library._special_tokens.items()}
            special = list(names)
            entries = names | {token: piece for piece, token in library._mergeable_ranks.items()}
            pieces = (entries.get(token, b"") for token in range(library.n_vocab))
        self._special = special
        if pieces is None:
            self._library = library
        else:
            table = TokenBytes.pack(pieces)
            self._tables = table, table.without(special)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Decode a list or array of ids. Invalid UTF-8 becomes U+FFFD, and unknown ids are skipped.

        Raises:
            InputError: An id is negative, does not fit in 32 bits, or is no integer.
        """
        checked = _checked(ids)
        if self._tables is None:
            return self._library.decode(checked.tolist(), skip_special_tokens)
        table, start = self._tables[bool(skip_special_tokens)], self._start
        if start is None or start.first_token is None:
            data = (
                table.join(checked.tolist())
                if len(checked) <= _FEW_IDS
                else table.join_array(np.asarray(checked))
            )
            text = str(data, "utf-8", "replace")
            if not (self._byte_ids and _REPLACEMENT in text):
                return text if start is None else _without_spaces(text, start.spaces)
        stream = self.stream(skip_special_tokens)
        return stream.feed(checked.tolist()) + stream.finish()

    def stream(self, skip_special_tokens: bool = True, *, after_text: bool = False) -> TextStream:
        """Begin to decode ids that arrive in pieces.

        Args:
            skip_special_tokens: Whether to leave special tokens out of the text.
            after_text: Whether the ids continue a text, such as a prompt. They keep their first space.
        """
        if self._tables is None:
            return _ReferenceStream(functools.partial(self.decode, skip_special_tokens=skip_special_tokens))
        table = self._tables[bool(skip_special_tokens)]
        stream = _FallbackStream(table, self._byte_ids) if self._byte_ids else _ByteStream(table)
        return stream if after_text or self._start is None else _TrimmedStream(stream, table, self._start)

    def piece(self, token: int) -> bytes:
        """Return the bytes that one token adds to a text. They may be only part of a character."""
        return self._tables[0][token] if self._tables else self.decode([token], False).encode()

    def showing(self, tokens: Collection[str]) -> Decoder:
        """Return a decoder on the same tables that never skips these special tokens."""
        if self._tables is None:
            return self
        table, shown = self._tables[0], {token.encode() for token in tokens}
        skipped = [token for token in self._special if table[token] not in shown]
        if len(skipped) == len(self._special):
            return self
        decoder = copy.copy(self)
        decoder._special, decoder._tables = skipped, (table, table.without(skipped))
        return decoder

    def _pieces(self, library: Any, added: Iterable[int]) -> Iterable[bytes] | None:
        """Return each id's bytes, or None if the decoder makes them depend on the token's neighbours."""
        steps = _steps(orjson.loads(library.decoder.__getstate__())) if library.decoder else []
        size = max(library.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        entries = [library.id_to_token(token) for token in range(size)]
        if None in entries:  # the ids have gaps, so there may be higher ones
            entries += map(library.id_to_token, range(size, max(library.get_vocab().values()) + 1))
        match steps:
            case [{"type": "ByteLevel"}]:
                alphabet = byte_alphabet()
                return (_byte_level_piece(entry or "", alphabet) for entry in entries)
            case _ if "" in entries:  # a table cannot tell an empty token from a skipped one
                return None
            case [{"type": "Metaspace", "replacement": bar, "prepend_scheme": scheme}]:
                if scheme != "never":
                    spelled = TokenBytes.pack((entry or "").replace(bar, "").encode() for entry in entries)
                    self._start = _Start(first_token=spelled.__getitem__)
                return ((entry or "").replace(bar, " ").encode() for entry in entries)
            case [
                {"type": "Replace", "pattern": {"String": bar}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                *rest,
            ]:
                match rest:
                    case [{"type": "Strip", "content": " ", "start": spaces, "stop": 0}]:
                        self._start = _Start(spaces)
                    case [_, *_]:
                        return None
                return self._fallback_pieces([(entry or "").replace(bar, " ") for entry in entries])
        return None

    def _fallback_pieces(self, entries: list[str]) -> Iterable[bytes]:
        values = {
            token: bytes([int(match[1], 16)])
            for token, match in enumerate(map(_BYTE_TOKEN.fullmatch, entries))
            if match
        }
        self._byte_ids = frozenset(values)
        return (values.get(token) or entry.encode() for token, entry in enumerate(entries))


class _ByteStream(TextStream):
    """Holds back the bytes of a character until the last one has come."""

    def __init__(self, table: TokenBytes) -> None:
        self._join = table.join
        self.state = b""

    def feed(self, ids: Sequence[int]) -> str:
        data = self.state + self._join(ids)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.state = data[used:]
        return text

    def finish(self) -> str:
        held, self.state = self.state, b""
        return held.decode(errors="replace")


class _FallbackStream(TextStream):
    """Holds back a whole run of <0xNN> tokens, because one bad byte turns all of the run into U+FFFD."""

    def __init__(self, table: TokenBytes, byte_ids: frozenset[int]) -> None:
        self._join = table.join
        self._byte_ids = byte_ids
        self.state = ()  # the run as a linked list, last byte first: (byte, the earlier ones)

    def feed(self, ids: Sequence[int]) -> str:
        if not self.state and self._byte_ids.isdisjoint(ids):
            return self._join(ids).decode()
        parts = []
        for token in ids:
            piece = self._join((token,))
            if token in self._byte_ids:
                self.state = piece[0], self.state
            elif piece:
                parts += [self.finish() if self.state else "", piece.decode()]
        return "".join(parts)

    def finish(self) -> str:
        run = bytearray()
        while self.state:
            byte, self.state = self.state
            run.append(byte)
        try:
            return run[::-1].decode()
        except UnicodeDecodeError:
            return _REPLACEMENT * len(run)


class _TrimmedStream(TextStream):
    """Removes from another stream what the decoder removes from the start of a text."""

    def __init__(self, stream: TextStream, table: TokenBytes, start: _Start) -> None:
        self._stream = stream
        self._table = table
        self._start = start  # what is still to be removed

    @property
    def state(self) -> Any:
        return self._start, self._stream.state

    @state.setter
    def state(self, state: Any) -> None:
        self._start, self._stream.state = state

    def feed(self, ids: Sequence[int]) -> str:
        if spell_first := self._start.first_token:
            for at, token in enumerate(ids):
                if self._table[token]:
                    self._start = _Start()
                    return spell_first(token).decode() + self._stream.feed(ids[at + 1 :])
        return self._trim(self._stream.feed(ids))

    def finish(self) -> str:
        return self._trim(self._stream.finish())

    def _trim(self, text: str) -> str:
        if not self._start.spaces:
            return text
        trimmed = _without_spaces(text, self._start.spaces)
        self._start = _Start(0 if trimmed else self._start.spaces - len(text))
        return trimmed


class _ReferenceStream(TextStream):
    """Decodes new ids after the last ones that gave text, and returns what they add to it."""

    def __init__(self, decode: Callable[[Iterable[int]], str]) -> None:
        self._decode = decode
        self.state = (), ()  # the ids that gave the last text, and those that have given none yet

    def feed(self, ids: Sequence[int]) -> str:
        context, pending = self.state
        self.state = context, (pending := (*pending, *ids))
        before, text = self._decode(context), self._decode(context + pending)
        if len(text) <= len(before) or text.endswith(_REPLACEMENT) or not text.startswith(before):
            return ""
        self.state = pending, ()
        return text[len(before) :]

    def finish(self) -> str:
        (context, pending), self.state = self.state, ((), ())
        before, text = self._decode(context), self._decode(context + pending)
        return text[len(before) :] if text.startswith(before) else self._decode(pending)


def _checked(ids: Any) -> NDArray[np.uint32] | array.array[int]:
    is_array = isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu"
    if is_array and (ids.dtype == np.uint32 or not len(ids) or 0 <= ids.min() <= ids.max() < 1 << 32):
        return ids.astype(np.uint32, copy=False)
    try:
        return array.array("I", ids if isinstance(ids, list) else list(ids))
    except (OverflowError, TypeError) as error:
        raise InputError(f"ids must be a flat sequence of integers from 0 to 2**32 - 1: {error}") from None


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        return [step for child in decoder["decoders"] for step in _steps(child)]
    return [decoder]


def _without_spaces(text: str, count: int) -> str:
    return text[:count].lstrip(" ") + text[count:]


def _byte_level_piece(entry: str, alphabet: dict[int, int]) -> bytes:
    try:
        return entry.translate(alphabet).encode("latin-1")
    except UnicodeEncodeError:  # an added token with characters outside the alphabet stands for itself
        return entry.encode()
