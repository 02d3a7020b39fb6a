"""A long stretch without a safe cut is encoded exactly, in windows."""

import random

import pytest

from dynamo_graphtok import Tokenizer
from dynamo_graphtok.tokenizer.cpu import engines, windows
from tests.support.families import FAMILIES, folder
from tests.support.gpu import EXHAUSTIVE
from tests.support.tokenizers import assert_exact, model_of, on_cpu
from tests.tokenizer.test_pipelines import FILES, file_of

WINDOW = 2048
RUNS = ["A", "a", "aA", "ACGT", " ", "\n", " \n", "=", "-=", "1", "0123456789", "中文字", "😀", "▁ ", "é"]
EDGES = ["", "x", "s", " ", "\n", "'", "<|endoftext|>", "<s>", "x 天天中彩票APP", "\u0301", "\x04"]


@pytest.fixture
def longest_calls(monkeypatch):
    """Shrink the windows, and note for each long segment whether they took it."""
    for module, name, value in (
        *((windows, "WINDOW", WINDOW), (windows, "_MARGIN", 300)),
        *((engines, "_LONG", 2 * WINDOW), (engines, "PART_BYTES", 1024)),
    ):
        monkeypatch.setattr(module, name, value)
    taken, encode = [], windows.Windows.encode

    def noting(self, text):
        ids = encode(self, text)
        taken.append(ids is not None)
        return ids

    monkeypatch.setattr(windows.Windows, "encode", noting)
    return taken


def check_runs(tokenizer, rng):
    def run():
        alphabet, size = rng.choice(RUNS), rng.choice([100, WINDOW, 5 * WINDOW]) + rng.randrange(500)
        return "".join(rng.choices(alphabet, k=size)) if rng.random() < 0.5 else alphabet * size

    for _ in range(20):
        text = "".join(rng.choice(EDGES) + run() for _ in range(rng.choice([1, 3]))) + rng.choice(EDGES)
        assert_exact(tokenizer, text, cache=False)


@pytest.mark.parametrize("family", [*FAMILIES, "llama2", "olmo2"] if EXHAUSTIVE else ["smollm2", "llama2"])
def test_real_tokenizers(family, longest_calls):
    tokenizer = Tokenizer.from_pretrained(folder(family), "cpu", verify_share=0)
    for run in ("A", "ab", " ", "="):
        assert_exact(tokenizer, "Say " + run * 9 * WINDOW + " now", cache=False)
    assert len(longest_calls) >= 2 and all(longest_calls)
    check_runs(tokenizer, random.Random(family))


@pytest.mark.parametrize("name", FILES if EXHAUSTIVE else ["o200k", "stripping, nfc, prefix space"])
def test_pipelines(name, longest_calls):
    check_runs(on_cpu(model_of(file_of(name)), verify_share=0), random.Random(name))
