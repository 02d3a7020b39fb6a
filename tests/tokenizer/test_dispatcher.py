"""Which engine takes a text, with a scripted GPU and with the real one emulated."""

import asyncio
import logging
import threading

import numpy as np
import pytest

from dynamo_graphtok import DeviceError, InputError, Tokenizer
from dynamo_graphtok.errors import Declined, Uncovered
from dynamo_graphtok.tokenizer import cpu
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.text import MAX_TEXT_BYTES
from tests.support.emulator import open_engine
from tests.support.families import folder
from tests.support.tokenizers import (
    ScriptedGpu,
    assert_exact,
    gpt2,
    model_of,
    on_cpu,
    prose,
    template,
    toy_file,
    wait_until,
)

TEXT = prose(0, 100)


@pytest.fixture(params=["sync", "async"])
def encode(request):
    if request.param == "sync":
        return lambda tokenizer, *arguments: tokenizer.encode(*arguments)
    return lambda tokenizer, *arguments: asyncio.run(tokenizer.encode_async(*arguments))


@pytest.fixture
def model():
    model = model_of(toy_file(post_processor=template(7, "A", 8)))
    assert model.cpu.name == "cpu"  # waits for it, so that no text goes to the reference meanwhile
    return model


@pytest.fixture
def gpu(model):
    return ScriptedGpu(model)


def expected(model, text):
    return model.reference.library.encode(text).ids


def test_short_texts_stay_on_the_cpu(model, gpu, encode):
    tokenizer, seen = gpu.tokenizer(model), []
    tokenizer.observers.append(seen.append)
    for size in (99, 100):
        assert encode(tokenizer, "a" * size).tolist() == expected(model, "a" * size)
    assert [(one.engine, one.reason, one.bucket, one.bytes, one.tokens) for one in seen] == [
        ("cpu", "short", 0, 99, 101),
        ("gpu", "", gpu.max_bytes, 100, 102),
    ]
    everything = gpu.tokenizer(model, gpu_min_bytes=0)
    assert encode(everything, "").tolist() == [7, 8]
    assert everything.stats().encodes == {("gpu", ""): 1}


def test_a_declined_text_is_counted_and_the_gpu_stays(model, gpu, encode):
    tokenizer = gpu.tokenizer(model)
    gpu.errors.append(Declined("rare"))
    for _ in range(2):
        assert encode(tokenizer, TEXT).tolist() == expected(model, TEXT)
    assert tokenizer.stats().encodes == {("cpu", "rare"): 1, ("gpu", ""): 1}


@pytest.mark.parametrize("max_bytes", [1 << 20, 128])
def test_a_gpu_that_fails_loses_no_request_and_is_not_used_again(model, gpu, encode, caplog, max_bytes):
    gpu.max_bytes = max_bytes
    tokenizer = gpu.tokenizer(model)
    gpu.errors.append(DeviceError("hung"))
    for _ in range(2):
        assert encode(tokenizer, TEXT).tolist() == expected(model, TEXT)
    stats = tokenizer.stats()
    assert (stats.engine, stats.reason, stats.gpu_failures, len(gpu.sizes)) == ("cpu", "gpu_failed", 1, 1)
    assert stats.encodes == {("cpu", "gpu_failed"): 2}
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    assert "hung" in caplog.text
    assert "build" not in caplog.text


@pytest.mark.parametrize(("middle", "route"), [("", ("gpu", "")), ("ab" * 500, ("cpu", "no_safe_cut"))])
def test_text_beyond_the_largest_bucket_is_cut(model, gpu, encode, middle, route):
    gpu.max_bytes = 128
    tokenizer, text = gpu.tokenizer(model), TEXT + middle + TEXT
    assert encode(tokenizer, text).tolist() == expected(model, text)
    assert len(gpu.sizes) > 5
    assert max(gpu.sizes) <= 128
    assert tokenizer.stats().encodes == {route: 1}


@pytest.mark.parametrize(
    ("error", "reason"), [(DeviceError("why"), "no_gpu"), (Uncovered("why"), "uncovered")]
)
def test_auto_falls_back_where_cuda_raises(model, error, reason):
    def refuse(*_):
        raise error

    tokenizer = Tokenizer(model, Options("auto"), open_gpu=refuse)
    assert_exact(tokenizer, TEXT)
    assert tokenizer.stats().encodes == {("cpu", reason): 1}
    with pytest.raises(DeviceError, match="why"):
        tokenizer.encode_to_device(TEXT)
    with pytest.raises(DeviceError, match=r"cannot use cuda:1: .*why"):
        Tokenizer(model, Options("cuda:1"), open_gpu=refuse)


def test_the_gpu_gets_its_ordinal_and_cap_and_is_closed(model, gpu):
    asked = []
    options = Options("cuda:3", gpu_memory_bytes=99)
    with Tokenizer(model, options, open_gpu=lambda *arguments: asked.append(arguments) or gpu) as tokenizer:
        assert tokenizer.stats().gpu_memory_bytes == gpu.memory_bytes
    assert asked == [(model.spec, options)]
    assert gpu.closed
    assert_exact(tokenizer, TEXT)
    assert (tokenizer.stats().encodes, tokenizer.stats().gpu_memory_bytes) == ({("cpu", "closed"): 1}, 0)


@pytest.mark.parametrize("size", [3, 110, 40_000])
@pytest.mark.parametrize("bad", [b"\xff", b"\xed\xa0\x80", b"\xc0\xaf", b"\xf4\x90\x80\x80", b"\xe4\xb8"])
def test_invalid_utf8_names_its_place(model, gpu, encode, size, bad):
    gpu.max_bytes = 128
    uncovered = on_cpu(model_of(toy_file(normalizer={"type": "Lowercase"})))
    for tokenizer in (gpu.tokenizer(model), on_cpu(model), uncovered):
        with pytest.raises(InputError, match=f"invalid UTF-8 at byte {size}:"):
            encode(tokenizer, (b"ab " * size)[:size] + bad)
        assert tokenizer.stats().gpu_failures == 0


def test_other_bad_input(model, encode):
    tokenizer = on_cpu(model)
    with pytest.raises(InputError, match="lone surrogate at character 2"):
        encode(tokenizer, "ab\ud800")
    with pytest.raises(InputError, match="over the limit of 256 MiB"):
        encode(tokenizer, bytes(MAX_TEXT_BYTES + 1))
    for wrong in (None, 5, ["a"]):
        with pytest.raises(TypeError, match="str or UTF-8 bytes"):
            encode(tokenizer, wrong)
    for second in ("world", "", b"world", ["world"]):
        with pytest.raises(TypeError, match="use encode_batch for several texts"):
            encode(tokenizer, "Hello", second)


@pytest.mark.parametrize("kind", [str, bytes, bytearray, memoryview])
def test_every_kind_of_text_gives_a_writable_array(model, encode, kind):
    ids = encode(on_cpu(model), TEXT if kind is str else kind(TEXT.encode()))
    assert (ids.tolist(), ids.dtype, ids.flags.writeable) == (expected(model, TEXT), np.uint32, True)


def test_only_long_work_leaves_the_event_loop(model, monkeypatch):
    tokenizer, threads = on_cpu(model), []
    encode = model.cpu.encode
    monkeypatch.setattr(
        model.cpu, "encode", lambda *rest: threads.append(threading.current_thread()) or encode(*rest)
    )

    async def turns():
        long = prose(0, 20_000)
        return [
            (await tokenizer.encode_reported(text))[1].engine for text in (TEXT, long, long + TEXT, long * 2)
        ]

    assert asyncio.run(turns()) == ["cpu", "cpu", "repair", "repair"]
    assert [thread is threading.current_thread() for thread in threads] == [True, False, True, False]


def test_the_real_engine_emulated(encode):
    with Tokenizer(
        gpt2(), Options("cuda", gpu_min_bytes=0, cache_bytes=0), open_gpu=open_engine
    ) as tokenizer:
        tokenizer.engines.gpu.max_bytes = 4000
        for text in ("", TEXT, prose(1)):
            assert encode(tokenizer, text).tolist() == expected(gpt2(), text)
        with pytest.raises(InputError, match="at byte 6000:"):
            encode(tokenizer, b"ab " * 2000 + b"\xff")
        assert tokenizer.stats().encodes == {("gpu", ""): 3}


def test_ids_as_a_cuda_tensor():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with Tokenizer.from_pretrained(folder("llama3_1"), "cuda") as tokenizer:
        tokenizer.engines.gpu.max_bytes = 4000
        for text in ("", TEXT, prose(1), TEXT + "ab" * 3000):
            ids = tokenizer.encode_to_device(text)
            assert (ids.is_cuda, ids.dtype) == (True, torch.int32)
            assert ids.tolist() == expected(tokenizer.model, text)


@pytest.mark.parametrize(("distrusted", "engine"), [(False, "cpu"), (True, "reference")])
def test_a_gpu_does_not_wait_for_the_fast_cpu_engine(monkeypatch, distrusted, engine):
    release, load = threading.Event(), cpu.load_fastokens
    monkeypatch.setattr(
        "dynamo_graphtok.tokenizer.model.load_fastokens", lambda source: release.wait() and load(source)
    )
    model = model_of(toy_file())
    try:
        tokenizer = Tokenizer(model, Options("cuda"), open_gpu=lambda *_: ScriptedGpu(model))
        assert_exact(tokenizer, "ab")
        assert tokenizer.stats().encodes == {("reference", "short"): 1}
        if distrusted:
            tokenizer.engines.use_only_reference("wrong ids")
    finally:
        release.set()
    wait_until(lambda: "graphtok-load" not in {thread.name for thread in threading.enumerate()})
    assert tokenizer.engines.cpu.name == engine
