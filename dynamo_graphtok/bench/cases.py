"""Build the texts of each case: unseen texts of one size, or cached conversations with a new turn."""

from __future__ import annotations

import random

from dynamo_graphtok.inputs.texts import character_start
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.model import TokenizerModel
from dynamo_graphtok.tokenizer.tokenizer import Options

from .corpora import SOURCES, WORST_CASES, Corpora

SIZES = (100, 1_000, 10_000, 121_000, 1_000_000)
AGENT_TOKENS = 121_000
WORST_CASE_BYTES = 1_000_000
APPEND_TOKENS = 875
SHORT_BYTES = 40
BATCH_TOKENS = 5_500_000  # 10,000 texts
DOCUMENTS_BYTES = 10**9

_CASE_BYTES = 64 << 20  # the most text for one case
_RESULT_TOKENS, _STEP_TOKENS = (
    1560,
    1610,
)  # of a tool's result, and with its call: 150 messages in 121k tokens
_BATCHED_TOKENS = (100, 1000)  # the least and the most in a text of a batch
_DOCUMENT_TOKENS = (100, 10_000)
_DOCUMENTS_SOURCE_BYTES = 48 << 20  # few installations have a gigabyte of code, so passages repeat
_HISTORY_BYTES = 512 << 20  # of full-size conversations; the others are short
_SHORT_HISTORY_BYTES = 16 << 10


def default_sizes(corpus: str) -> tuple[int | None, ...]:
    """Return the sizes to time for a corpus, in tokens. None stands for a fixed number of bytes."""
    if corpus in WORST_CASES or corpus in ("short", "documents"):
        return (None,)
    sizes = {"append": (AGENT_TOKENS, 1_000_000), "batch": (BATCH_TOKENS,)}
    return sizes.get(corpus, (AGENT_TOKENS,) if corpus in SOURCES else SIZES)


def label(corpus: str, tokens: int | None) -> str:
    if tokens is None and corpus == "documents":
        return f"{DOCUMENTS_BYTES // 10**9} GB"
    if tokens is None:
        return f"{SHORT_BYTES} bytes" if corpus == "short" else f"{WORST_CASE_BYTES // 10**6} MB"
    for unit, letter in ((10**6, "M"), (10**3, "k")):
        if tokens % unit == 0:
            return f"{tokens // unit}{letter} tokens"
    return f"{tokens} tokens"


class Texts:
    """Cuts one model's corpora into texts of a given number of tokens."""

    def __init__(self, model: TokenizerModel, corpora: Corpora) -> None:
        self._model = model
        self._corpora = corpora
        self._bytes_per_token: dict[str, float] = {}

    def _size(self, corpus: str, tokens: int | None) -> int:
        if tokens is None:
            return SHORT_BYTES if corpus == "short" else WORST_CASE_BYTES
        corpus = SOURCES.get(corpus, corpus)
        if corpus not in self._bytes_per_token:
            sample = self._corpora.sample(corpus)
            self._bytes_per_token[corpus] = len(sample) / max(
                1, len(self._model.reference.encode(sample.decode()))
            )
        return max(4, round(tokens * self._bytes_per_token[corpus]))

    def _take(self, corpus: str, size: int, count: int) -> list[bytes]:
        return [text for _ in range(count) if (text := self._corpora.take(corpus, size))]

    def fresh(self, corpus: str, tokens: int | None, samples: int) -> list[bytes]:
        """Return one text to check and up to `samples` to time, or fewer if the corpus runs out."""
        size = self._size(corpus, tokens)
        allowed = self._corpora.share(corpus, min(samples * size, _CASE_BYTES))
        return self._take(corpus, size, 1 + max(1, allowed // size))

    def batches(self, tokens: int | None, samples: int) -> list[list[bytes]]:
        """Return a batch to check and up to `samples` to time, each of about `tokens` in all."""
        size, rng = self._size("batch", tokens), random.Random(0)
        count = max(1, (tokens or 0) * 2 // sum(_BATCHED_TOKENS))
        allowed = self._corpora.share("batch", min(samples * size, 2 * _CASE_BYTES))

        def batch() -> list[bytes]:
            sizes = [self._size("batch", rng.randint(*_BATCHED_TOKENS)) for _ in range(count)]
            return [text for size in sizes for text in self._take("batch", size, 1)]

        return [texts for _ in range(1 + max(1, allowed // size)) if len(texts := batch()) == count]

    def documents(self, tokens: int | None, samples: int) -> list[list[memoryview]]:
        """Return a small batch to check, and up to three to time. Each has passages of its own new text."""
        size, rng = self._size("documents", tokens) if tokens else DOCUMENTS_BYTES, random.Random(0)
        least, most = (self._size("documents", each) for each in _DOCUMENT_TOKENS)

        def batch(left: int) -> list[memoryview]:
            source_size = self._corpora.share("documents", min(max(left, most), _DOCUMENTS_SOURCE_BYTES))
            source = self._corpora.take("documents", source_size) or b""
            texts = []
            while left > 0 and len(source) > least:
                length = min(round(least * (most / least) ** rng.random()), max(left, least))
                start = character_start(source, rng.randrange(max(len(source) - length, 1)))
                texts.append(memoryview(source)[start : character_start(source, start + length)])
                left -= len(texts[-1])
            return texts

        return list(filter(None, map(batch, [size // 100, *[size] * min(samples, 3)])))

    def tool_results(self, tokens: int | None, samples: int) -> list[list[bytes]]:
        """Return the tool results of a conversation to check, and of up to `samples` to time."""
        size, count = self._size("request", _RESULT_TOKENS), max(2, round((tokens or 0) / _STEP_TOKENS))
        allowed = self._corpora.share("request", min(samples * count * size, _CASE_BYTES))
        each = (self._take("request", size, count) for _ in range(1 + max(1, allowed // (count * size))))
        return [results for results in each if len(results) == count]

    def next_turns(
        self, tokens: int | None, samples: int, conversations: int
    ) -> tuple[list[bytes], Tokenizer]:
        """Return next turns of different conversations, and a CPU tokenizer that has their histories cached.

        The conversations share their first tenth, as agents share a system prompt. Their sizes
        vary by a fifth each way: were all equal, no next turn could reuse the memory of an earlier one.
        """
        size = self._size("append", tokens)
        tokenizer = Tokenizer(self._model, Options("cpu", cache_bytes=1 << 40))
        base = self._corpora.take("append", size + size // 2) or b""
        if base and tokens:  # every conversation has this text, so fit its size rather than trust the mean
            size = size * tokens // len(tokenizer.encode(base[: character_start(base, size)], cache=False))
        shared = character_start(base, size // 10)
        rng = random.Random(0)
        full = []
        for number in range(conversations if base else 0):
            end = character_start(base, min(len(base), round(size * rng.uniform(0.8, 1.2))))
            turn = character_start(base, rng.randint(min(shared, end), end))
            own = b"conversation %d\n" % number + base[turn:end] + base[shared:turn]
            if number * size < _HISTORY_BYTES:
                full.append(history := base[:shared] + own)
            else:
                history = own[: character_start(own, _SHORT_HISTORY_BYTES)]
            tokenizer.encode(history, False)
        count = min(len(full), 1 + samples, 2 * _CASE_BYTES // size + 2)
        appended = self._take("append", self._size("append", APPEND_TOKENS), count)
        return [
            history + new for history, new in zip(rng.sample(full, count), appended, strict=False)
        ], tokenizer
