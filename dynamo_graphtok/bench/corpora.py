"""Supply the text to time. No passage is given twice, because tokenizers cache the words that they see."""

from __future__ import annotations

import base64
import functools
import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dynamo_graphtok.inputs.library import python_files
from dynamo_graphtok.inputs.texts import character_start, read_if_text, read_texts

WORST_CASES = {
    "letter": "one letter, repeated",
    "spaces": "spaces, then a letter",
    "base64": "random bytes in base64",
    "dna": "random ACGT",
    "json": "minified JSON",
}
DESCRIPTIONS = {
    "code": "the Python files of this installation",
    "prose": "the sentences in the docstrings and comments of this installation",
    "chinese": "synthetic: the vocabulary's Chinese words and common characters, drawn by Zipf's law",
    "accent": "code, with one decomposed accent in the middle of each text",
    "emoji": "code, with one emoji in the middle of each text, which makes a str four bytes a character",
    "idle": "code; each call comes after 5 ms of sleep",
    "short": "prose, 40 characters at a time",
    "batch": "code; each call takes texts of 100 to 1,000 tokens",
    "documents": "code; each call takes texts of 100 to 10,000 tokens, drawn from up to 48 MiB of new text",
    "decode": "code; each call turns the ids back into a str",
    "request": "chat requests of an agent that reads code, from the body's bytes to ids as in the frontend",
    "append": "code; a cached conversation with 875 new tokens at its end",
    **{name: f"synthetic: {text}" for name, text in WORST_CASES.items()},
    "files": "the files that --files names",
    "recorded": "the longest request of --requests, from the body's bytes to ids as in the frontend",
}
NAMES = [name for name in DESCRIPTIONS if name not in ("files", "recorded")]
DEFAULT_NAMES = [name for name in NAMES if name != "documents"]  # which needs several GB of memory
BATCHES = ("batch", "documents")
# The corpora that draw on another's text.
SOURCES = dict.fromkeys(("accent", "emoji", "idle", *BATCHES, "decode", "request", "append"), "code") | {
    "short": "prose"
}

_INSERTS = {"accent": " cafe\u0301 ", "emoji": " \U0001f600 "}
_SENTENCE = re.compile(rb"\n[ #]*+((?:[A-Za-z][a-z']*+[,.;:]?+ ){6}[^\n=]*+\n)")
_CHINESE = re.compile(rb"(?:[\xe5-\xe9][\x80-\xbf]{2}|\xe4[\xb8-\xbf][\x80-\xbf])+")
_CHUNK_BYTES = 256 << 10
_SYNTHETIC_CASE_BYTES = 20 << 20
_SAMPLED_BYTES = 4 << 20


class Corpus:
    """A stream of text that is read once."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._buffer = bytearray()

    def _fill(self, size: int) -> bool:
        while len(self._buffer) < size and (chunk := next(self._chunks, None)) is not None:
            self._buffer += chunk
        return len(self._buffer) >= size

    def share(self, wanted: int) -> int:
        """Cap `wanted` bytes at a third of what is left, so that later cases get text too."""
        self._fill(3 * wanted)
        return min(wanted, len(self._buffer) // 3)

    def _slice(self, start: int, size: int) -> bytes:
        head = bytes(self._buffer[start : start + size + 1])
        return head[: character_start(head, size)]

    def take(self, size: int) -> bytes | None:
        """Remove and return up to `size` bytes of whole characters, or None if the corpus has run out."""
        if not self._fill(size):
            return None
        text = self._slice(0, size)
        del self._buffer[: len(text)]
        return text

    def sample(self) -> bytes:
        """Return snippets from the next few megabytes, without consuming them."""
        self._fill(_SAMPLED_BYTES)
        starts = range(0, min(len(self._buffer), _SAMPLED_BYTES), _SAMPLED_BYTES // 200)
        return b"".join(self._slice(start, 500) for start in starts).decode(errors="ignore").encode()


def _distinct(texts: Iterable[bytes]) -> Iterator[bytes]:
    """Drop repeated texts, since packages vendor each other's files."""
    seen = set()
    for text in texts:
        if (digest := hash(text)) not in seen:
            seen.add(digest)
            yield text


@functools.cache
def _python_files() -> list[Path]:
    files = list(python_files(with_packages=True))
    random.Random(0).shuffle(files)
    return files


@functools.cache
def _source(path: Path) -> bytes:
    data = read_if_text(path)
    return data if len(data) <= _CHUNK_BYTES else b""  # longer files are mostly generated tables


@functools.cache
def _sentences(path: Path) -> bytes:
    return b"".join(_SENTENCE.findall(read_if_text(path).replace(b"\n", b"\n\n")))


def _chinese(vocabulary: Iterable[bytes]) -> Iterator[bytes]:
    rng = np.random.default_rng(0)
    level_one = (bytes([high, low]) for high in range(0xB0, 0xD7) for low in range(0xA1, 0xFF))  # of GB 2312
    characters = [code.decode("gb2312").encode() for code in level_one]
    rng.shuffle(characters)
    words = np.array([*filter(_CHINESE.fullmatch, vocabulary), *characters], object)
    weights = 1 / np.arange(10, len(words) + 10)
    marks = np.array([mark.encode() for mark in ("，", "，", "，", "、", "。", "。", "。\n")], object)
    while True:
        chunk = rng.choice(words, 50_000, p=weights / weights.sum())
        ends = rng.random(len(chunk)) < 0.12
        chunk[ends] = rng.choice(marks, ends.sum())
        yield b"".join(chunk)


def _json(rng: random.Random) -> bytes:
    row = b'{"id":%d,"k%x":[%r,null,{"s":"a\\n\\"\\u00e9"}]},'
    return b"".join(row % (rng.getrandbits(30), rng.getrandbits(20), rng.random()) for _ in range(1000))


@dataclass
class Corpora:
    """Every corpus for one model. The cases that use code share one stream of it."""

    vocabulary: Iterable[bytes]
    files: list[Path]

    def __post_init__(self) -> None:
        rng = random.Random(0)
        bases = bytes(b"ACGT"[byte % 4] for byte in range(256))

        def endless(make: Callable[[], bytes]) -> Corpus:
            return Corpus(make() for _ in itertools.count())

        def installed(read: Callable[[Path], bytes], step: int) -> Iterator[bytes]:
            yield from _distinct(map(read, _python_files()[::step]))

        self._streams = {
            "code": Corpus(installed(_source, 1)),
            # From the other end, so that these are not the sentences of the code that has been timed.
            "prose": Corpus(installed(_sentences, -1)),
            "chinese": Corpus(_chinese(self.vocabulary)),
            "base64": endless(lambda: base64.b64encode(rng.randbytes(3 << 16))),
            "dna": endless(lambda: rng.randbytes(_CHUNK_BYTES).translate(bases)),
            "json": endless(lambda: _json(rng)),
            "files": Corpus(_distinct(data for _, data in read_texts(self.files))),
        }
        self._runs = itertools.count()

    def sample(self, name: str) -> bytes:
        """Return text from which to estimate the bytes per token."""
        return self._streams[name].sample() if name in self._streams else self.take(name, 10_000) or b""

    def share(self, name: str, wanted: int) -> int:
        """Return how many of `wanted` bytes one case may take."""
        if (source := SOURCES.get(name, name)) in ("code", "prose", "files"):
            return self._streams[source].share(wanted)
        return min(wanted, _SYNTHETIC_CASE_BYTES)

    def take(self, name: str, size: int) -> bytes | None:
        """Return about `size` bytes of new text, or None if the corpus has run out."""
        if name in ("letter", "spaces"):  # a new length makes it a word that no engine has cached
            return (b"a" if name == "letter" else b" ") * (size + next(self._runs)) + b"x"
        text = self._streams[SOURCES.get(name, name)].take(size)
        if text is None or name not in _INSERTS:
            return text
        middle = character_start(text, len(text) // 2)
        return text[:middle] + _INSERTS[name].encode() + text[middle:]
