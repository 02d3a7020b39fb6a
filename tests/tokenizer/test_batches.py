"""`Tokenizer.encode_batch` against one encode for each text."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from dynamo_graphtok import DeviceError, InputError, Tokenizer
from dynamo_graphtok.tokenizer.batch import columns, encoder
from dynamo_graphtok.tokenizer.gpu import batch
from dynamo_graphtok.tokenizer.hard_strings import hard_strings
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.text import as_str
from tests.support.gpu import Subject
from tests.support.tokenizers import added_token, model_of, on_cpu, prose, template, toy_file

FILE = toy_file(
    [("a", "b"), ("Ġ", "Ġ"), ("Ċ", "Ċ"), ("1", "2")],
    normalizer={"type": "NFC"},
    added_tokens=[added_token("<|im_start|>", 260)],
    post_processor=template(7, 8, "A", 9),
)
# Neighbours that would merge, compose or form an added token if they touched.
TEXTS = ["", "", "a", "b", "x ", " ", " y", "\n", "\n", "1", "2", "e", "\u0301", "<|im_", "start|>", "é", ""]


@pytest.fixture(scope="module")
def model():
    model = model_of(FILE)
    assert model.cpu.name == "cpu"  # waits for it
    return model


@pytest.fixture(scope="module")
def engine(model):
    return Subject(
        model.reference, [{"slots": 2, "buckets": [8192]}, {"slots": 1, "buckets": [32768]}]
    ).engine


@pytest.fixture
def on_gpu(model, engine):
    return Tokenizer(model, Options("cuda", gpu_min_bytes=0), open_gpu=lambda *_: engine)


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(batch, "GROUP_BYTES", 2000)
    monkeypatch.setattr(encoder, "_CPU_SHARES", dict.fromkeys(("cpu", "reference"), (2, (1000, 2000))))


def expected(tokenizer, texts, special=True):
    encode = tokenizer.reference.encode
    return [None if text is None else encode(as_str(text), special).tolist() for text in texts]


def check(tokenizer, texts, special=True):
    results = tokenizer.encode_batch(iter(texts), special)
    assert [ids.tolist() for ids in results] == expected(tokenizer, texts, special)
    assert all(ids.dtype == np.uint32 and ids.flags.writeable for ids in results)
    return results


def check_arrow(tokenizer, array, special=True):
    lists = tokenizer.encode_batch(array, special)
    lists.validate(full=True)
    assert lists.type == pa.large_list(pa.uint32())
    assert isinstance(lists, pa.ChunkedArray) == isinstance(array, pa.ChunkedArray)
    assert lists.to_pylist() == expected(tokenizer, array.to_pylist(), special)


def many_texts(count=400):
    rng = random.Random(0)
    return [prose(seed, rng.randrange(40)) for seed in range(count)]


@pytest.mark.parametrize("special", [True, False])
def test_texts_do_not_touch(model, on_gpu, special):
    uncovered = on_cpu(model_of(FILE | {"normalizer": {"type": "Lowercase"}}))
    for tokenizer in (on_gpu, on_cpu(model), uncovered):
        for texts in ([], [""], TEXTS, [b"a", "b", bytearray(b"a"), memoryview(b"b")]):
            check(tokenizer, texts, special)
    assert on_gpu.stats().encodes == {("gpu", ""): len(TEXTS) + 5}


@pytest.mark.parametrize(
    ("prefix", "suffix"), [((7,), ()), ((7, 8), ()), ((), (9,)), ((), (8, 9)), ((7,), (9,))]
)
def test_special_ids_on_either_side(engine, prefix, suffix):
    model = model_of(FILE | {"post_processor": template(*prefix, "A", *suffix)})
    check(Tokenizer(model, Options("cuda", gpu_min_bytes=0), open_gpu=lambda *_: engine), TEXTS)
    check(on_cpu(model), TEXTS)


@pytest.mark.parametrize("special", [True, False])
def test_every_layout_of_arrow(model, on_gpu, special):
    texts = [None, *TEXTS[:9], None, None, *TEXTS[9:], None]
    plain = pa.array(texts)
    kinds = (pa.large_string(), pa.binary(), pa.large_binary(), pa.string_view(), pa.binary_view())
    covering = [pa.py_buffer(data) for data in (b"\x05", np.array([0, 2, 4, 6], np.int32), b"ab\xff\xff12")]
    for array in (
        *(pa.array(texts, kind)[3:] for kind in kinds),
        *(plain, plain[:0], plain[:1], plain[1:3], plain[4:9], plain[9:14], pa.nulls(2)),
        plain.dictionary_encode()[2:],
        pa.array([None, "ab", None]).dictionary_encode(null_encoding="encode"),
        pa.chunked_array([plain[:0], plain[2:7], plain[:1], plain[1:3], plain[5:]]),
        pa.chunked_array([], pa.string()),
        pa.Array.from_buffers(pa.string(), 3, covering),  # its null covers two bytes
    ):
        check_arrow(on_gpu, array, special)
        check_arrow(on_cpu(model), array, special)
    assert {engine for engine, _ in on_gpu.stats().encodes} == {"gpu"}


def test_what_is_no_column_of_text_is_refused(model):
    with pytest.raises(TypeError, match="not int64"):
        on_cpu(model).encode_batch(pa.array([1]))
    with pytest.raises(TypeError, match="one column"):
        on_cpu(model).encode_batch(pa.table({"text": ["a"]}))
    buffers = [None, pa.py_buffer(np.array([0, 9, 2], np.int32)), pa.py_buffer(b"ab")]
    with pytest.raises(InputError, match="damaged"):
        on_cpu(model).encode_batch(pa.Array.from_buffers(pa.string(), 2, buffers))


def test_a_batch_of_many_groups(model, on_gpu, small_groups):
    texts = ["ab" * 900, *many_texts(), "x" * 1900]  # the first group has the fewest ids for its size
    first = check(on_gpu, texts)
    before = np.concatenate(first)
    chunked = pa.chunked_array([texts[start : start + 7] for start in range(0, len(texts), 7)])
    check_arrow(on_gpu, chunked, False)
    np.testing.assert_array_equal(np.concatenate(first), before)
    assert on_gpu.stats().encodes == {("gpu", ""): 2 * len(texts)}
    check_arrow(on_cpu(model), chunked)


def test_batches_on_several_threads(on_gpu, small_groups):
    texts = many_texts(160)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda first: check(on_gpu, texts[first::2]), range(4)))


def test_it_works_in_datasets(model, on_gpu):
    import datasets

    texts = [*many_texts(50), None]
    dataset = datasets.Dataset.from_dict({"text": texts}).with_format("arrow")
    for tokenizer, processes in ((on_gpu, None), (on_cpu(model), 2)):

        def add_ids(table, tokenizer=tokenizer):
            return table.append_column("input_ids", tokenizer.encode_batch(table["text"]))

        mapped = dataset.map(add_ids, batched=True, batch_size=20, num_proc=processes)
        assert mapped[:]["input_ids"].to_pylist() == expected(tokenizer, texts)
    assert on_gpu.stats().encodes == {("gpu", ""): 50}


def test_more_texts_than_a_replay_has_separators(on_gpu):
    check(on_gpu, ["", "ab"] * 3000)
    assert on_gpu.stats().encodes == {("gpu", ""): 6000}


def test_what_the_gpu_declines_goes_to_the_cpu(on_gpu, monkeypatch):
    monkeypatch.setattr(batch, "_SPLIT_FROM", 100)
    seen = []
    on_gpu.observers.append(seen.append)
    check(on_gpu, ["ab", "a" + "\u0316\u0301" * 100, "12", "ab " * 22_000])
    assert [(one.engine, one.reason, one.bytes) for one in seen] == [
        ("gpu", "", 2),
        ("cpu", "batch", 401),
        ("gpu", "", 2),
        ("gpu", "", 66_000),
    ]
    check(on_gpu, list(hard_strings(0, 60, ["<|im_start|>"])))


def test_a_gpu_that_fails_midway_loses_no_text(on_gpu, engine, small_groups, monkeypatch):
    start, calls = engine.start_group, iter(range(100))

    def start_three(*arguments):
        if next(calls) >= 3:
            raise DeviceError("hung")
        return start(*arguments)

    monkeypatch.setattr(engine, "start_group", start_three)
    check(on_gpu, many_texts())
    assert list(on_gpu.stats().encodes) == [("gpu", ""), ("cpu", "gpu_failed")]


@pytest.mark.parametrize("bad", [b"a\xfe", b"a\xc3", b"a" * 3000])
def test_an_error_counts_the_rows_of_every_chunk(model, on_gpu, small_groups, monkeypatch, bad):
    monkeypatch.setattr(columns, "MAX_TEXT_BYTES", 2999)
    chunks = [many_texts(100), [None, "ab", bad, b"\xa9"], many_texts(100)]
    array = pa.chunked_array([pa.array(chunk, pa.binary()).view(pa.string()) for chunk in chunks])
    for tokenizer in (on_gpu, on_cpu(model)):
        with pytest.raises(InputError, match=r"text 102: (invalid UTF-8 at byte 1|the text is over)"):
            tokenizer.encode_batch(array)
        check_arrow(tokenizer, array[:102])


@pytest.mark.parametrize("bad", [b"a\xfe", b"a\xfe\x80", b"a\xff", b"a\xc3", "a\ud800"])
def test_an_error_names_its_text(model, on_gpu, bad):
    for tokenizer in (on_gpu, on_cpu(model)):
        with pytest.raises(InputError, match=r"text 1: .* at (byte|character) 1"):
            tokenizer.encode_batch([b"ab", bad, b"\xa9"])
        with pytest.raises(InputError, match="text 1: "):
            tokenizer.encode_batch([b"ab", bad, b"ab"])
        with pytest.raises(InputError):
            tokenizer.encode(bad)
        with pytest.raises(TypeError, match="text 1: text must be str"):
            tokenizer.encode_batch(["ab", None])
        with pytest.raises(TypeError, match="use encode for one"):
            tokenizer.encode_batch("ab")
