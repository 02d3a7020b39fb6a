"""The kernels against the reference, on every real tokenizer."""

import argparse
import inspect
import random
import re

import pytest

from dynamo_graphtok.errors import Declined
from dynamo_graphtok.tokenizer.gpu.ptx import compile_ptx
from dynamo_graphtok.tokenizer.hard_strings import hard_strings
from tests.support.families import FAMILIES, hard_texts
from tests.support.gpu import TILE, subject_of

# What the kernels leave to the CPU engine, and why.
MARK_RUNS = dict.fromkeys(["nfc-mark-table", "marks-long"], "long_mark_run")
DROPPED = dict.fromkeys(["controls", "not-space", "dropped-bytes"], "dropped_byte")
DECLINED = {"qwen2_5": MARK_RUNS, "qwen3": MARK_RUNS, "smollm2": DROPPED}
MANY_MARKS = re.compile(r"[\u0300-\u036f\u07fd-\u1dff\u3099\U00010000-\U0001ffff]{15}")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def subject(family):
    return subject_of(family)


def generated(subject, seed, count):
    """Hard strings, without those that this tokenizer's kernels may decline."""
    dropped = {byte for byte, token in enumerate(subject.spec.byte_ids) if token < 0}
    return [
        text
        for text in hard_strings(seed, count, subject.added)
        if dropped.isdisjoint(text.encode()) and not (subject.spec.nfc and MANY_MARKS.search(text))
    ]


def test_hard_texts(family, subject):
    declined = {}
    for kind, text in hard_texts().items():
        try:
            subject.check(text, kind)
        except Declined as reason:
            declined[kind] = str(reason)
    assert declined == DECLINED.get(family, {})


def test_generated_strings_alone_and_joined(subject):
    texts = generated(subject, 1, 1500)
    for text in texts[:60]:
        subject.check(text)
    subject.check("".join(texts))


def test_real_source(subject):
    subject.check(inspect.getsource(argparse))


def test_vocabulary_entries_run_together(subject):
    entries = random.Random(2).sample(sorted(subject.spec.vocab), 6000)
    subject.check(b"".join(entries).decode(errors="ignore"))


def test_every_added_token(subject):
    subject.check("".join(subject.added) + " a".join(subject.added))


def test_every_offset_from_a_tile_edge(subject):
    probe = f"we'll  \n 12345 e\u0301中😀{max(subject.added, key=len)}\n\n x"
    size = len(probe.encode())
    # The period is one more than a tile, so each copy meets the edge a byte earlier.
    period = ("ab " * TILE)[: TILE + 1 - size] + probe
    subject.check(period * (size + 2))


@pytest.mark.parametrize("size", [TILE - 1, TILE, TILE + 1])
def test_text_that_ends_at_a_tile_edge(subject, size):
    for end in ("  ", "é", "e\u0301", "'l", "\n\n", subject.added[0], subject.added[0][:-1]):
        subject.check(("ab " * TILE)[: size - len(end.encode())] + end)


def test_short_text_after_a_long_one(subject):
    subject.check("word's 中文 \u0301\n 1234" * 400)
    for text in ("word'", "", "word's 中", "word's 中文 ", " "):
        subject.check(text)


def test_runs_of_many_lengths_in_one_piece(subject):
    rng = random.Random(3)
    for alphabet in (["-", "=", "*", ".:"], ["a", "b", "ab", "abc", "中"], [" ", "\t", "\n", "\u2581"]):
        subject.check(
            "".join(rng.choice(alphabet) * rng.choice([1, 2, 30, 129, 253, 700]) for _ in range(30))
        )


def test_pieces_of_every_length_around_a_chunk(subject):
    rng = random.Random(4)
    lengths = [*range(1, 40), *range(125, 132), *range(250, 260), *range(502, 512)]
    subject.check(",".join("".join(rng.choices("ACGT", k=length)) for length in lengths))
    subject.check("".join(" " * length + "x" for length in [*range(1, 100), 1023, 1040, 1055]))


def test_ptx_compiles_for_each_architecture(subject):
    for architecture in (80, 90):
        ptx = compile_ptx(subject.plan.program(), architecture).decode()
        launched = {launch.kernel for launch in subject.plan.launches("utf8", 1, 1)}
        assert set(re.findall(r"\.entry (\w+)", ptx)) == launched | {"fetch", "gather", "join", "transcode"}
