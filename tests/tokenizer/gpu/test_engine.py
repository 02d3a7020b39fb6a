"""Buckets, slots, ownership of results, the memory cap, and faults."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dynamo_graphtok.errors import Declined, DeviceError
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.gpu import slot as slots
from dynamo_graphtok.tokenizer.gpu.plan import Plan
from tests.support.families import expected, folder
from tests.support.gpu import Gated, Subject, needs_gpu, new_device, subject_of
from tests.support.tokenizers import prose, toy_file

POOLS = [{"slots": 2, "buckets": [4096, 8192]}, {"slots": 1, "buckets": [16384]}]
SEND_ABOVE = 6000


@pytest.fixture(scope="module")
def subject():
    return Subject.of_file(toy_file(normalizer={"type": "NFC"}), POOLS, send_above_bytes=SEND_ABOVE)


@pytest.fixture
def gated():
    device = Gated()
    yield device
    device.gate.set()


def test_bucket_edges(subject):
    for bucket in (4096, 8192, 16384):
        assert subject.engine.bucket(bucket) == subject.engine.bucket(bucket - 1) == bucket
        for size in {bucket - 1, bucket, min(bucket + 1, 16384)}:
            subject.check(("ab c" * bucket)[:size])
            subject.check(("1," * bucket)[:size])
    with pytest.raises(Declined, match="too_long"):
        subject.engine.encode(b"a" * 16385)


def test_text_that_nfc_makes_longer_than_its_bucket(subject):
    subject.check("\U0001d160" * 600)
    with pytest.raises(Declined, match="nfc_overflow"):
        subject.engine.encode("\U0001d160".encode() * 4096)
    subject.check("ab")


def test_a_request_is_one_launch(subject, gated):
    engine = subject.new_engine(gated)
    before = len(gated.launched_on)
    engine.encode(("e\u0301 " + "ab" * 1000).encode())
    assert len(gated.launched_on) == before + 1


def test_requests_in_turn_keep_to_one_slot(subject, gated):
    engine = subject.new_engine(gated)
    for _ in range(3):
        engine.encode(b"ab")
    assert len(set(gated.launched_on[-3:])) == 1


@pytest.mark.parametrize("size", [16384, 8193, 8192, SEND_ABOVE + 1, SEND_ABOVE])
def test_a_slot_takes_sent_and_pinned_text_in_turn(subject, size):
    engine = subject.engine
    ways = [engine.encode, lambda data: asyncio.run(engine.encode_async(data)), engine.encode_unfused]
    for seed, encode in enumerate(2 * ways):
        text = prose(seed, size).encode()[:size].decode(errors="ignore")
        data = memoryview(b"x" + text.encode().ljust(size))[1:]
        np.testing.assert_array_equal(encode(data), subject.reference.encode(str(data, "utf-8")))


def test_only_a_large_text_is_sent_and_never_from_the_event_loop(subject, gated):
    engine = subject.new_engine(gated)
    for size in (SEND_ABOVE, SEND_ABOVE + 1, 16384):
        engine.encode(b"1," * (size // 2) + b"1" * (size % 2))
    asyncio.run(engine.encode_async(b"1," * 5000))
    assert gated.sent == [SEND_ABOVE + 1, 16384]


def test_a_failed_send_fails_the_engine_and_frees_the_slot(subject, gated):
    engine = subject.new_engine(gated)
    gated.error = "ECC error"
    for text in (b"1," * 5000, b"1," * 5000, b"ab"):
        with pytest.raises(DeviceError, match="ECC error"):
            engine.encode(text)
    engine.close()  # waits for every slot


def test_special_ids_memoryviews_and_single_launches(subject):
    plain = subject.reference.encode("ab c").tolist()
    assert subject.engine.encode(memoryview(b"xab c")[1:], (7, 8), (9,)).tolist() == [7, 8, *plain, 9]
    assert subject.engine.encode_unfused(b"ab c").tolist() == plain


def test_results_belong_to_the_caller(subject):
    engine = subject.new_engine()
    texts = [f"{index}," * 6000 for index in range(4)]
    views = [engine.encode(text.encode())[1:] for text in texts]
    views[0][0] += 1
    engine.encode(b"9," * 6000)
    engine.close()
    del engine
    gc.collect()
    views[0][0] -= 1
    for text, view in zip(texts, views, strict=True):
        np.testing.assert_array_equal(view, subject.reference.encode(text)[1:])


def test_holding_one_result_does_not_make_the_next_a_copy(subject):
    engine = Subject.of_file(toy_file(), [{"slots": 2, "buckets": [16384]}]).engine
    held = [engine.encode(f"{index},".encode() * 6000) for index in range(3)]
    assert [ids.flags.owndata for ids in held] == [False, False, True]
    del held[0]
    for _ in range(3):
        assert not engine.encode(b"9," * 6000).flags.owndata
    assert held[0].tolist() == subject.reference.encode("1," * 6000).tolist()


def test_more_threads_than_slots(subject):
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(subject.check, [prose(seed, 30 * seed) for seed in range(48)]))) == 48


def test_the_event_loop_runs_during_a_replay_and_cancelling_frees_the_slot(subject, gated):
    engine = subject.new_engine(gated)

    async def scenario():
        gated.gate.clear()
        tasks = [asyncio.create_task(engine.encode_async(f"ab {index}".encode())) for index in range(8)]
        await asyncio.sleep(0.05)
        assert not any(task.done() for task in tasks)
        for task in tasks[:4]:
            task.cancel()
        gated.gate.set()
        engine.encode(b"blocks the loop while its tasks hold every slot")
        return await asyncio.gather(*tasks[4:])

    for index, ids in enumerate(asyncio.run(scenario()), 4):
        np.testing.assert_array_equal(ids, subject.reference.encode(f"ab {index}"))
    engine.close()  # waits for every slot


def test_the_event_loop_stops_spinning_for_a_gpu_that_is_busy(subject, monkeypatch):
    engine, spins = subject.new_engine(), []
    monkeypatch.setattr(slots.Slot, "spin", lambda *_: spins.append(None))

    async def requests():
        return [(await engine.encode_async(b"ab")).tolist() for _ in range(10)]

    assert (asyncio.run(requests()), len(spins)) == ([[256]] * 10, 2)


def test_a_slow_request_does_not_hold_up_others(subject, gated):
    engine = subject.new_engine(gated)
    release = threading.Event()
    engine.encode(b"the next request gets the same slot")
    gated.launched_on[-1].worker.submit(release.wait)

    async def scenario():
        slow = asyncio.create_task(engine.encode_async(b"slow"))
        await asyncio.sleep(0)
        assert (await engine.encode_async(b"ab")).tolist() == [256] and not slow.done()
        release.set()
        assert len(await slow) == 4

    try:
        asyncio.run(scenario())
    finally:
        release.set()


@pytest.mark.parametrize(("error", "message"), [(None, "did not finish"), ("ECC error", "ECC error")])
def test_a_hang_or_an_error_fails_this_and_every_later_request(subject, gated, error, message):
    engine = subject.new_engine(gated)
    for slot in engine._slots:
        slot._timeout = 0.05
    gated.gate.clear()
    gated.error = error
    for _ in range(5):
        with pytest.raises(DeviceError, match=message):
            engine.encode(b"ab")
    engine.close()


def test_a_hang_fails_a_request_that_waits_on_the_event_loop(subject, gated):
    engine = subject.new_engine(gated)
    for slot in engine._slots:
        slot._timeout = 0.05
    gated.gate.clear()

    async def scenario():
        return await asyncio.gather(*(engine.encode_async(b"ab") for _ in range(5)), return_exceptions=True)

    assert [str(error) for error in asyncio.run(scenario())] == 5 * ["the graph did not finish within 0.05 s"]
    engine.close()


def test_off_x86_the_ids_are_read_after_a_barrier(subject, monkeypatch):
    device, barriers = new_device(), []
    engine = subject.new_engine(device)
    kind = type(device.stream())
    wait = kind.synchronize
    monkeypatch.setattr(kind, "synchronize", lambda stream: barriers.append(wait(stream)))
    monkeypatch.setattr(slots, "_NEEDS_BARRIER", True)
    assert engine.encode(b"ab").tolist() == asyncio.run(engine.encode_async(b"ab")).tolist() == [256]
    assert len(barriers) == 2


@needs_gpu
def test_closing_does_not_wait_for_other_work_on_the_gpu(subject):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU build of torch")
    engine, stream = subject.new_engine(), torch.cuda.Stream()
    counter = torch.zeros(1, device="cuda").add_(1)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(4_000_000_000)  # cycles
    engine.close()
    assert counter.add_(1).item() == 2 and not stream.query()
    stream.synchronize()


def test_the_memory_cap_holds():
    plan = Plan(subject_of("gpt2").spec)
    largest = []
    for cap in (40 << 20, 64 << 20, 128 << 20, 512 << 20):
        slots, used = plan.slots_within(cap)
        assert used <= cap
        largest.append(max(map(max, slots)))
    assert largest == sorted(largest) and largest[0] < 1_000_000 and largest[-1] >= 5_000_000
    with pytest.raises(DeviceError, match="memory cap is 1048576 bytes"):
        plan.slots_within(1 << 20)


def test_ids_go_to_a_device_address_and_never_past_its_room(subject):
    device = new_device()
    engine = subject.new_engine(device)
    output = np.zeros(4096, np.uint32)
    address = device.pin(output)
    assert engine.encode_into(b"1,2,3", address, 5) == 5
    with pytest.raises(Declined):
        engine.encode_into(b"1,2,3,4,5", address, 5)
    assert output[:6].tolist() == [*subject.reference.encode("1,2,3"), 0]


@needs_gpu
def test_ids_as_a_cuda_tensor():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU build of torch")
    with Tokenizer.from_pretrained(folder("llama3_1"), "cuda") as tokenizer:
        for text in ("", prose(0, 20000), "ab " * 3_000_000):
            ids = tokenizer.encode_to_device(text)
            assert ids.is_cuda and ids.dtype == torch.int32
            assert ids.tolist() == [128000, *expected("llama3_1", text)]
        assert set(tokenizer.stats().encodes) == {("gpu", "")}
