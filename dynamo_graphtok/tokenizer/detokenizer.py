"""The Tokenizer's calls that go from ids to text, and that look tokens up. None of them uses an engine."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from .decoding import TextStream
from .model import TokenizerModel

_END_OF_TEXT = "<|endoftext|>"


class Detokenizer:
    """The base class of `Tokenizer`."""

    model: TokenizerModel

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Decode token ids into text, as the reference does.

        Args:
            ids: A list, an array or another iterable of ids. Those that the vocabulary lacks are skipped.
            skip_special_tokens: Leave out special tokens, such as the one that ends a text.

        Returns:
            The text. Bytes that are not valid UTF-8 become U+FFFD.

        Raises:
            InputError: An id is negative, over 32 bits, or no integer.

        Example:
            >>> tokenizer.decode([15496, 995])
            'Hello world'
        """
        return self.model.decoder.decode(ids, skip_special_tokens)

    def decode_stream(self, skip_special_tokens: bool = True, *, after_text: bool = False) -> TextStream:
        """Begin to decode ids that arrive in pieces, such as a model's reply.

        Args:
            skip_special_tokens: As for `decode`.
            after_text: The ids continue a text. This keeps the first space, which some decoders strip.

        Returns:
            A stream whose `feed(ids)` takes a list of ints and returns the text that is now certain, and
            whose `finish()` returns the rest. Joined, they equal `decode` of all the ids.

        Example:
            >>> stream = tokenizer.decode_stream()
            >>> stream.feed([47249]), stream.feed([222]), stream.finish()
            ('', '😀', '')
        """
        return self.model.decoder.stream(skip_special_tokens, after_text=after_text)

    @property
    def vocab_size(self) -> int:
        """The number of tokens, added ones included. A model's embedding may have more rows."""
        return self.model.reference.vocab_size

    @property
    def eos_token_id(self) -> int | None:
        """The id that ends a text, to join documents with; None if the tokenizer's files name none.

        Example:
            >>> tokenizer.eos_token_id
            50256
        """
        return self._boundary_ids[1]

    @property
    def bos_token_id(self) -> int | None:
        """The id that starts a text; None if the tokenizer's files name none."""
        return self._boundary_ids[0]

    @functools.cached_property
    def _boundary_ids(self) -> tuple[int | None, int | None]:
        _, bos, eos = self.model.reference.use
        if bos or eos:
            return self.token_to_id(bos) if bos else None, self.token_to_id(eos) if eos else None
        # GPT-2's files and tiktoken name neither. GPT-2 uses its only added token for both.
        added, (prefix, suffix) = self.model.reference.added_tokens(), self.model.special_ids
        end = added[_END_OF_TEXT][0] if _END_OF_TEXT in added else None
        return prefix[0] if prefix else end if len(added) == 1 else None, suffix[-1] if suffix else end

    def token_to_id(self, token: str) -> int | None:
        """Return the id of a token as the vocabulary spells it, or None if it has no such token.

        Example:
            >>> tokenizer.token_to_id("Ġworld")
            995
        """
        return self.model.reference.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        """Return the vocabulary's spelling of an id, or None if it has no such id.

        Example:
            >>> tokenizer.id_to_token(995)
            'Ġworld'
        """
        return self.model.reference.id_to_token(token_id)
