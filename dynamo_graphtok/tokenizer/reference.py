"""The references: `tokenizers` and `tiktoken`, whose ids are right by definition, and their loaders."""

from __future__ import annotations

import base64
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
import tokenizers

from dynamo_graphtok.errors import TokenizerFileError, Uncovered

from . import config_tokens, files, spec
from . import pipeline as pipelines
from .files import TokenizerFiles
from .patterns.published import KIMI
from .pipeline import Pipeline
from .text import Ids

if TYPE_CHECKING:
    import tiktoken

SpecialIds = tuple[tuple[int, ...], tuple[int, ...]]  # the special ids before and after a text
_KIMI_RESERVED_IDS = 256  # special tokens after the last rank, named or not


class SpecialUse(NamedTuple):
    """What is known of a vocabulary's special tokens beyond its own file."""

    splits: bool = False  # they are encoded as ordinary text
    bos_token: str | None = None  # as tokenizer_config.json names it
    eos_token: str | None = None


_USUAL = SpecialUse()


class HuggingFaceReference:
    """`tokenizers`, loaded from the bytes of a tokenizer.json on first use.

    The file's `truncation` and `padding` are ignored, as transformers ignores them by default.
    """

    def __init__(self, source: bytes, name: str, use: SpecialUse = _USUAL) -> None:
        self.source, self.name, self.use = source, name, use

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFaceReference, (self.source, self.name, self.use)

    @functools.cached_property
    def library(self) -> tokenizers.Tokenizer:
        try:
            library = tokenizers.Tokenizer.from_buffer(self.source)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # some broken files raise a Rust panic, which is no Exception
            raise TokenizerFileError(f"{self.name} is not a valid tokenizer.json: {error}") from None
        library.no_truncation()
        library.no_padding()
        library.encode_special_tokens = self.use.splits
        return library

    def add_config_tokens(self, settings: dict[str, Any]) -> None:
        """Add the tokens that only tokenizer_config.json lists, to the library and to `source`."""
        library = self.library
        if tokens := config_tokens.to_add(settings, library.get_added_tokens_decoder().values()):
            library.add_tokens(tokens)
            added = sorted(library.get_added_tokens_decoder().items())
            entries = [{"id": index, **token.__getstate__()} for index, token in added]
            self.source = msgspec.json.encode(self._sections() | {"added_tokens": entries})
            if self.use.splits:  # the library still holds a token for special that has ceased to be so
                del self.library

    @functools.cached_property
    def vocab_size(self) -> int:
        """The number of tokens, added ones included."""
        return self.library.get_vocab_size()

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, such as "Ġthe"; None if it has no such token."""
        return self.library.token_to_id(token)

    def id_to_token(self, index: int) -> str | None:
        """The vocabulary's spelling of an id; None if it has no such id."""
        return self.library.id_to_token(index) if 0 <= index < 1 << 32 else None

    def encode(self, text: str, add_special_tokens: bool = False) -> Ids:
        # Unlike `encode`, the batch call releases the GIL and tracks no offsets.
        (encoding,) = self.library.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return np.array(encoding.ids, np.uint32)

    def added_tokens(self) -> dict[str, tuple[int, bool]]:
        """The id of each added token, and whether it is special."""
        tokens = self.library.get_added_tokens_decoder()
        return {token.content: (index, token.special) for index, token in tokens.items()}

    def encode_ordinary(self, text: str) -> Ids:
        """Encode a text in which no added token is recognised, special or not."""
        normalizer, splitter, model = self.library.normalizer, self.library.pre_tokenizer, self.library.model
        text = normalizer.normalize_str(text) if normalizer else text
        pieces = [piece for piece, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return np.array([token.id for piece in pieces for token in model.tokenize(piece)], np.uint32)

    def decode(self, ids: Ids) -> str:
        return self.library.decode(ids.tolist(), skip_special_tokens=False)

    def unload(self) -> None:
        """Free the library, which takes 50 to 200 MB. Its next use loads it again."""
        if "library" in vars(self):
            self.vocab_size  # noqa: B018  (cached while that is cheap)
            del self.library

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """The steps before BPE. Raises `Uncovered` for those that only the reference can run."""
        model = self.library.model
        if not isinstance(model, tokenizers.models.BPE):
            raise Uncovered(f"model {type(model).__name__}")
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if getattr(model, option):
                raise Uncovered(f"BPE with {option}")
        listed = [
            entry["content"] for entry in msgspec.json.decode(self._sections().get("added_tokens", b"[]"))
        ]
        if len(set(listed)) != len(listed):
            raise Uncovered("added token listed twice")
        return pipelines.of_tokenizers(self.library)

    def _sections(self) -> dict[str, msgspec.Raw]:
        return msgspec.json.decode(self.source, type=dict[str, msgspec.Raw])

    def bpe_section(self) -> msgspec.Raw:
        """The file's `model`, unparsed."""
        return self._sections()["model"]

    def describe(self) -> tuple[spec.Spec, SpecialIds]:
        """Describe the whole tokenizer. Raises `Uncovered` if only the reference can run it."""
        return spec.from_bpe_section(self.pipeline, self.bpe_section()), self._special_ids()

    def _special_ids(self) -> SpecialIds:
        """Find the special ids that go around a text. Post-processors never read it: one probe will do."""
        probe = "a b 1"
        plain = self.encode(probe).tolist()
        wrapped = self.library.encode(probe, add_special_tokens=True)
        mask = wrapped.special_tokens_mask
        start = mask.index(0) if 0 in mask else 0
        end = start + len(plain)
        places = wrapped.offsets[start:end]  # out of order if a template repeats the text
        if (
            not plain
            or mask.count(0) != len(plain)
            or wrapped.ids[start:end] != plain
            or places != sorted(places)
        ):
            raise Uncovered("post-processor that does more than put ids around the text")
        return tuple(wrapped.ids[:start]), tuple(wrapped.ids[end:])


class TiktokenReference:
    """`tiktoken`, with every special token allowed, or with none if it splits them."""

    def __init__(self, encoding: tiktoken.Encoding, use: SpecialUse = _USUAL) -> None:
        self.library, self.use = encoding, use
        self.name = encoding.name
        self._allowed = {} if use.splits else encoding._special_tokens
        self._allowed_texts = set(self._allowed)

    def __reduce__(self) -> tuple[Any, ...]:
        return TiktokenReference, (self.library, self.use)

    @property
    def vocab_size(self) -> int:
        """One more than the highest id."""
        return self.library.n_vocab

    def token_to_id(self, token: str) -> int | None:
        """The id of a special token, or of an entry as a tokenizer.json would spell it, such as "Ġthe"."""
        if token in self.library._special_tokens:
            return self.library._special_tokens[token]
        entry = spec.from_stand_ins(token)
        return None if entry is None else self.library._mergeable_ranks.get(entry)

    def id_to_token(self, index: int) -> str | None:
        """The inverse of `token_to_id`; None if there is no such id."""
        try:
            entry = self.library.decode_single_token_bytes(index)
        except (KeyError, OverflowError):
            return None
        is_entry = self.library._mergeable_ranks.get(entry) == index
        return spec.to_stand_ins(entry) if is_entry else entry.decode()

    def encode(self, text: str, add_special_tokens: bool = False) -> Ids:
        try:
            return self._encode(self.library, text)
        except ValueError:
            return self._encode(self._for_long_spaces, text)

    def added_tokens(self) -> dict[str, tuple[int, bool]]:
        """The id of each special token, and that it is one."""
        return {text: (index, True) for text, index in self.library._special_tokens.items()}

    def encode_ordinary(self, text: str) -> Ids:
        """Encode a text in which no special token is recognised."""
        return np.array(self.library.encode_ordinary(text), np.uint32)

    def _encode(self, encoding: tiktoken.Encoding, text: str) -> Ids:
        return encoding.encode_to_numpy(
            text, allowed_special=self._allowed_texts, disallowed_special=()
        ).copy()

    @functools.cached_property
    def _for_long_spaces(self) -> tiktoken.Encoding:
        """An encoding with the same pieces, for runs of white space that overflow tiktoken's regex stack.

        The stack has a frame for each character that may be given back, so this takes a run in blocks.
        """
        trailing = r"|\s+(?!\S)"
        pattern = self.library._pat_str.replace(trailing, r"|(?:\s{1024}(?=\s\s))*+" + trailing[1:])
        return _encoding(self.name, pattern, self.library._mergeable_ranks, self.library._special_tokens)

    def decode(self, ids: Ids) -> str:
        return self.library.decode(ids.tolist())

    def describe(self) -> tuple[spec.Spec, SpecialIds]:
        """Describe the whole tokenizer. Raises `Uncovered` if only the reference can run it."""
        pipeline = pipelines.of_tiktoken(self.library._pat_str, self._allowed)
        return spec.from_ranks(pipeline, self.library._mergeable_ranks), ((), ())


Reference = HuggingFaceReference | TiktokenReference


def _encoding(name: str, pattern: str, ranks: dict[bytes, int], special: dict[str, int]) -> tiktoken.Encoding:
    import tiktoken

    return tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(files.read(path).splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise TokenizerFileError(f"{path}, line {number}: expected base64 and a rank") from None
    if len(set(ranks.values())) != len(ranks):
        raise TokenizerFileError(f"{path} gives two tokens the same rank")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise TokenizerFileError(f"{path} does not rank all 256 bytes")
    return ranks


def _of_ranks(
    path: Path, pattern: str, ranks: dict[bytes, int], special: dict[str, int], use: SpecialUse
) -> TiktokenReference:
    try:
        return TiktokenReference(_encoding(str(path), pattern, ranks, special), use)
    except (ValueError, OverflowError) as error:
        raise TokenizerFileError(f"tiktoken cannot load {path} with this pattern: {error}") from None


def load_ranks(
    path: str | os.PathLike[str], pattern: str, special: Mapping[str, int], use: SpecialUse = _USUAL
) -> TiktokenReference:
    """Load a tiktoken ranks file, which has a token in base64 and its rank on each line."""
    return _of_ranks(Path(path), pattern, _read_ranks(Path(path)), dict(special), use)


def is_kimi(settings: dict[str, Any]) -> bool:
    """Whether a tokenizer_config.json names Kimi's tokenizer class."""
    return bool(re.search("tokenization_(kimi|moonshot)", str(settings.get("auto_map"))))


def _load_kimi(path: Path, settings: dict[str, Any], use: SpecialUse) -> TiktokenReference:
    """Kimi keeps its pattern and its reserved tokens in Python code, which is not run here."""
    if not is_kimi(settings):
        raise TokenizerFileError(
            f"{path} does not say how to split text, and no tokenizer_config.json names Kimi's tokenizer: "
            "give the pattern to Tokenizer.from_tiktoken"
        )
    ranks = _read_ranks(path)
    names = {index: token.content for index, token in config_tokens.numbered(settings).items()}
    reserved = range(len(ranks), len(ranks) + _KIMI_RESERVED_IDS)
    special = {names.get(index, f"<|reserved_token_{index}|>"): index for index in reserved}
    return _of_ranks(path, KIMI, ranks, special, use)


def load_files(found: TokenizerFiles, split_special_tokens: bool = False) -> Reference:
    """Load a tokenizer.json or Kimi's tiktoken.model, with the added tokens of tokenizer_config.json."""
    path, settings = found.vocabulary, found.settings()
    try:
        named = (config_tokens.spelling(settings, role) for role in ("bos_token", "eos_token"))
        use = SpecialUse(split_special_tokens, *named)
        if path.name == files.RANKS_FILE:
            return _load_kimi(path, settings, use)
        reference = HuggingFaceReference(files.read(path), str(path), use)
        if settings:
            reference.add_config_tokens(settings)
        return reference
    except TokenizerFileError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TokenizerFileError(f"{found.config} has a malformed added token: {error!r}") from None


def load(
    name_or_path: str | os.PathLike[str], revision: str | None = None, token: str | bool | None = None
) -> Reference:
    """Load the reference for a model.

    Args:
        name_or_path: A folder, a tokenizer.json, or the name of a model on the Hugging Face hub.
        revision: The hub model's branch, tag or commit.
        token: The hub's access token. By default the hub's client finds the user's own.

    Raises:
        TokenizerFileError: The files are missing or broken. The message names the cause.
    """
    return load_files(files.locate(name_or_path, revision, token))
