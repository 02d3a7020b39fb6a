"""Whole pipelines on small vocabularies: the CPU engine, the cuts, the cache and the kernels."""

import functools
import random
import re

import pytest

from dynamo_graphtok.errors import Declined
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.gpu.ptx import compile_ptx
from dynamo_graphtok.tokenizer.hard_strings import hard_strings
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.patterns import Split
from dynamo_graphtok.tokenizer.patterns.charsets import WHITE_SPACE
from tests.support.gpu import EXHAUSTIVE, TILE, Subject
from tests.support.patterns import BYTE_LEVEL, COMPILED, PIPELINES, pre_tokenizer, random_texts, split_step
from tests.support.tokenizers import (
    added_token,
    assert_exact,
    caching_every_text,
    character_file,
    check_code_points,
    check_cuts,
    edited,
    model_of,
    on_cpu,
    revealing_file,
    toy_file,
)

NFC = {"type": "NFC"}
BARS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, BARS]}
PLAIN = [added_token("<s>", 0), added_token("<s>b", 0), added_token("|", 0)]
STRIPPING = [
    *PLAIN,
    added_token("<l>", 0, lstrip=True),
    added_token("<r>", 0, rstrip=True),
    added_token("<both>", 0, lstrip=True, rstrip=True),
    added_token("[late]", 0, rstrip=True, normalized=True),
]
FRAGMENTS = [*"aabb1.é▁ \n\u0301\u3000\u2000", " ", "  ", *(token["content"] for token in STRIPPING)]


def splitting(*splits):
    return {"pre_tokenizer": pre_tokenizer(*map(split_step, splits), BYTE_LEVEL)}


def metaspace(scheme, split=False):
    return {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    }


FILES = {
    name: (revealing_file, splitting(*PIPELINES[name]) | {"added_tokens": PLAIN}) for name in COMPILED
} | {
    "no splits": (revealing_file, {"pre_tokenizer": BYTE_LEVEL}),
    "built-in steps": (
        revealing_file,
        {
            "pre_tokenizer": pre_tokenizer(
                {"type": "Punctuation", "behavior": "Contiguous"},
                {"type": "Digits", "individual_digits": False},
                {"type": "Split", "pattern": {"String": "a."}, "behavior": "MergedWithNext", "invert": False},
                BYTE_LEVEL | {"use_regex": True},
            )
        },
    ),
    "over 32 backward states": (revealing_file, splitting(Split(r"\s|\S(?=(?:\S{35})*(?!\S))"))),
    "phi-4": (revealing_file, splitting(*PIPELINES["o200k-removed"]) | {"added_tokens": STRIPPING}),
    "stripping, nfc": (revealing_file, {"added_tokens": STRIPPING, "normalizer": NFC}),
    "stripping, nfc, laguna": (
        revealing_file,
        splitting(*PIPELINES["laguna"]) | {"added_tokens": STRIPPING, "normalizer": NFC},
    ),
    "stripping, nfc, prefix space": (
        revealing_file,
        {
            "pre_tokenizer": BYTE_LEVEL | {"use_regex": True, "add_prefix_space": True},
            "added_tokens": STRIPPING,
            "normalizer": NFC,
        },
    ),
    "late spaces after nfc": (
        revealing_file,
        {"normalizer": NFC, "added_tokens": [added_token(" " * n, 0, normalized=True) for n in (2, 3)]},
    ),
    "llama 2": (character_file, {"normalizer": PREPEND, "added_tokens": PLAIN}),
    "phi-3": (character_file, {"normalizer": PREPEND, "added_tokens": STRIPPING[:-1]}),
    "metaspace first": (character_file, metaspace("first") | {"added_tokens": STRIPPING}),
    "metaspace always": (
        character_file,
        metaspace("always", True) | {"added_tokens": PLAIN, "normalizer": NFC},
    ),
    "metaspace never": (character_file, metaspace("never", True) | {"added_tokens": STRIPPING}),
}
# These take the same paths on the CPU as the rest, or as the real tokenizers in test_families.py.
LIKE_OTHERS = {"gpt2", "llama3", "qwen2", "o200k", "deepseek", "llama3-removed", "o200k-removed"}
LIKE_OTHERS |= {"flint", "falcon", "k-exaone", "over 32 backward states", "llama 2"}
# The emulator compiles slowly. With the real families, these reach every branch of the kernels.
EMULATED = ["over 32 backward states", "stripping, nfc, prefix space", "phi-3", "metaspace first"]


def file_of(name):
    make, parts = FILES[name]
    return make(**parts)


def texts(name, count):
    """Hard strings without long runs of marks, which the kernels decline, and texts full of added tokens."""
    file = file_of(name)
    added = [token["content"] for token in file["added_tokens"]]
    hard = (
        re.sub(r"(.)\1{12,}", r"\1", text) if file.get("normalizer") == NFC else text
        for text in hard_strings(0, count, added)
    )
    return [*hard, *random_texts(random.Random(1), FRAGMENTS, count)]


@pytest.mark.parametrize("name", FILES if EXHAUSTIVE else [name for name in FILES if name not in LIKE_OTHERS])
def test_the_cpu_engine_and_the_cache(name, monkeypatch):
    model, strings = model_of(file_of(name)), texts(name, 150)
    assert (model.uncovered, model.cpu.name) == ("", "cpu")
    expected = [model.reference.encode(text).tolist() for text in strings]
    assert [ids.tolist() for ids in on_cpu(model).encode_batch(strings, False)] == expected
    assert [model.cpu.encode_str(text).tolist() for text in strings[::3]] == expected[::3]
    tokenizer = caching_every_text(model, monkeypatch)
    assert_exact(tokenizer, "".join(strings).replace("\u017f", "s") * 2, cache=False)
    assert_exact(tokenizer, "a 1" * 6000 + "'\u017f\ufdd0 \ufdd1" + "b." * 9000, cache=False)
    batch = ["a b", "", "b a." * 9000, strings[1], "ab " * 6000]  # some are encoded in parts
    expected = [model.reference.encode(text).tolist() for text in batch]
    assert [ids.tolist() for ids in tokenizer.encode_batch(batch, False)] == expected
    if name == "no splits":
        return
    assert check_cuts(model, strings[::2]) > 20
    rng = random.Random(2)
    for _ in range(5):
        text = "".join(rng.choices(strings[150:], k=40))
        for _ in range(6):
            assert_exact(tokenizer, text := edited(rng, text, model.added_tokens))
    assert tokenizer.stats().cache_hits > 5


@pytest.mark.parametrize("name", ["qwen3.5", "tekken", "kimi"])
def test_the_scanners_that_no_family_has_know_the_references_unicode(name):
    """test_families.py does the same for the others."""
    points = [*range(0x17F), *range(0x180, 0x33500, 1 if EXHAUSTIVE else 61), *range(0xE0000, 0x110000, 997)]
    check_code_points(on_cpu(model_of(file_of(name))), points)


def test_a_stretch_without_cuts_does_not_shred_the_text_before_it():
    data = b"a b " * 1000 + b"a" * 20_000 + b" b" * 1000
    sizes = [len(part) for part in model_of(toy_file()).cuts.parts(data, 16 << 10)]
    assert sum(sizes) == len(data) and sizes[0] > 3800 and len(sizes) < 20


def test_an_entry_with_a_missing_character_keeps_fastokens_out():
    file = character_file(normalizer=BARS)
    file["model"]["vocab"]["zz"] = len(file["model"]["vocab"])
    tokenizer = on_cpu(model_of(file))
    assert (tokenizer.encode("zz").tolist(), tokenizer.stats().engine) == ([ord("z")] * 2, "reference")


@functools.cache
def subject_of(name):
    return Subject.of_file(file_of(name), [{"slots": 1, "buckets": [1 << 16]}])


@pytest.mark.parametrize("name", FILES if EXHAUSTIVE else EMULATED)
def test_the_kernels(name):
    subject, strings = subject_of(name), texts(name, 300)
    for text in ["", *strings[-40:], "".join(strings[300:]), "1" * 5000 + " " * 3000 + "A" * 5000]:
        subject.check(text)
    for start in range(0, 300, 100):
        subject.check(" ".join(strings[start : start + 100]))
    subject.check("".join(f"a{c}<both>{c}b" for c in WHITE_SPACE + "\x1c\u180e\u200b\u2027\u202a\x08\x0e"))
    probe = "a\u3000 <l>b<r>\n\u3000a<s>b<both> <both>"
    size = len(probe.encode())  # each copy meets a tile's edge one byte earlier
    subject.check((("ab " * TILE)[: TILE + 1 - size] + probe) * min(size, 30))
    tokenizer = Tokenizer(
        model_of(file_of(name)), Options("cuda", gpu_min_bytes=0), open_gpu=lambda *_: subject.engine
    )
    batch = ["", *strings[300:]]
    expected = [subject.reference.encode(text).tolist() for text in batch]
    assert [ids.tolist() for ids in tokenizer.encode_batch(batch, False)] == expected
    assert tokenizer.stats().encodes == {("gpu", ""): len(batch)}


def test_nvrtc_compiles_the_stages_that_no_real_family_has():
    ptx = compile_ptx(subject_of("stripping, nfc, prefix space").plan.program(), 90)
    assert b".entry strip" in ptx


def test_tokens_that_are_found_after_nfc():
    """What `add_tokens` gives a Qwen fine-tune. NFC makes K from U+212A, and joins > with U+0338."""
    file = revealing_file(
        normalizer=NFC, added_tokens=[added_token(t, 0, normalized=True) for t in ("<K>", "é!")]
    )
    model, strings = (
        model_of(file),
        random_texts(random.Random(0), ["<K>", "<\u212a>", "\u0338", "e\u0301", *"é! a"], 200),
    )
    assert model.cpu.name == "cpu"
    assert [ids.tolist() for ids in on_cpu(model).encode_batch(strings, False)] == [
        model.reference.encode(t).tolist() for t in strings
    ]
    assert check_cuts(model, strings) > 20
    subject = Subject.of_file(file, [{"slots": 1, "buckets": [1 << 16]}])
    subject.check("a<K>é! 中<K>")
    for text in ("<\u212a>", "<K>\u0338", "e\u0301!"):
        with pytest.raises(Declined, match="normalized_token"):
            subject.engine.encode(text.encode())


def test_a_long_stripped_run_is_left_to_the_cpu():
    subject = subject_of("phi-3")
    subject.check("a" + " " * 4000 + "<both>" + "\n" * 4000 + "b" + " " * 9000)
    for text in ("<r>" + " " * 5000, " " * 5000 + "<l>"):
        with pytest.raises(Declined, match="long_strip"):
            subject.engine.encode(text.encode())


@pytest.mark.parametrize("name", ["phi-3", "metaspace first"])
def test_only_the_first_part_of_a_long_text_gets_the_leading_space(name):
    subject = subject_of(name)
    tokenizer = Tokenizer(
        model_of(file_of(name)), Options("cuda", cache_bytes=0), open_gpu=lambda *_: subject.new_engine()
    )
    assert_exact(tokenizer, "ab b.a 1\n" * 8000)
    assert list(tokenizer.stats().encodes) == [("gpu", "")]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (splitting(*PIPELINES["jais2"]), "regex with a count of 512"),
        ({"pre_tokenizer": pre_tokenizer({"type": "Whitespace"}, BYTE_LEVEL)}, "pre-tokenizer Whitespace"),
        ({"pre_tokenizer": pre_tokenizer(BYTE_LEVEL, split_step(Split("a")))}, "Split after ByteLevel"),
        (
            {"pre_tokenizer": pre_tokenizer(split_step(Split("a")), BYTE_LEVEL | {"add_prefix_space": True})},
            "a space before every piece",
        ),
        (
            {"normalizer": NFC, "added_tokens": [added_token("e\u0301", 0, normalized=True)]},
            "after a normalizer",
        ),
        ({"added_tokens": [*STRIPPING, added_token(" a", 0)]}, "start or end in white space"),
    ],
    ids=range(6),
)
def test_a_refused_pipeline_runs_on_the_reference(parts, cause):
    tokenizer = on_cpu(model_of(toy_file(**parts)))
    assert cause in tokenizer.stats().detail
    assert_exact(tokenizer, "ab <a> 12  ")
