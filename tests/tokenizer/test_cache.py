import asyncio
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from dynamo_graphtok import InputError
from dynamo_graphtok.tokenizer.cache.overlap import common_rest, common_start
from dynamo_graphtok.tokenizer.cache.policy import RepairPolicy
from dynamo_graphtok.tokenizer.cache.tree import PrefixTree
from tests.support.tokenizers import (
    ScriptedGpu,
    added_token,
    assert_exact,
    gpt2,
    model_of,
    on_cpu,
    prose,
    toy_file,
)

LONG = prose(0, 30_000)


@pytest.fixture
def tokenizer():
    return on_cpu(gpt2())


def reused(tokenizer, text, **arguments):
    before = tokenizer.stats().cache_reused_bytes
    assert_exact(tokenizer, text, **arguments)
    return tokenizer.stats().cache_reused_bytes - before


@pytest.mark.parametrize(
    "changed",
    [
        LONG,
        LONG + " and more",
        LONG[:100_000],
        LONG[:40_000],
        "Now: " + LONG,
        LONG[50_000:],
        LONG[:70_000] + "an edit" + LONG[70_020:],
        LONG[:50] + "12:01" + LONG[55:] + " and more",
    ],
    ids=["same", "append", "truncate", "truncate-most", "prepend", "drop-start", "edit", "edit-and-append"],
)
def test_only_a_window_is_encoded_again(tokenizer, changed):
    for seed in range(1, 20):
        tokenizer.encode(prose(seed))
    tokenizer.encode(LONG)
    assert reused(tokenizer, changed) > len(changed.encode()) - 300


def test_a_conversation_is_found_among_many_with_one_system_prompt(tokenizer):
    texts = [prose(0) + prose(seed, 500) for seed in range(1, 60)]
    for text in texts:
        tokenizer.encode(text)
    for text in texts:
        assert reused(tokenizer, text + " next") > len(text.encode()) - 100
    assert tokenizer.stats().cache_entries == len(texts)


def test_a_long_conversation_stays_one_entry_of_bounded_size(tokenizer):
    text = prose(0)
    for turn in range(60):
        text += prose(turn, 60)
        assert_exact(tokenizer, text)
    stats = tokenizer.stats()
    assert (stats.cache_hits, stats.cache_misses, stats.cache_entries) == (59, 1, 1)
    assert stats.cache_bytes < 1.2 * (len(text.encode()) + tokenizer.encode(text).nbytes)


def test_namespaces_share_nothing(tokenizer):
    tokenizer.encode(LONG, namespace="a")
    assert reused(tokenizer, LONG, namespace="b") == reused(tokenizer, LONG) == 0
    assert reused(tokenizer, LONG, namespace="a") > 0


def test_the_least_recently_used_goes_first():
    texts = [f"{seed} " + prose(seed) for seed in range(4)]
    one = on_cpu(gpt2())
    one.encode(texts[0])
    capacity = int(3.5 * one.stats().cache_bytes)
    tokenizer = on_cpu(gpt2(), cache_bytes=capacity)
    for index in (0, 1, 2, 0, 3):
        tokenizer.encode(texts[index])
    stats = tokenizer.stats()
    assert (stats.cache_entries, stats.cache_evictions) == (3, 1)
    assert stats.cache_bytes <= capacity
    assert [reused(tokenizer, texts[index]) > 0 for index in (0, 2, 3, 1)] == [True, True, True, False]


def test_a_text_larger_than_the_cache_evicts_nothing():
    tokenizer = on_cpu(gpt2(), cache_bytes=len(LONG.encode()) + 100)
    tokenizer.encode(prose(1))
    assert_exact(tokenizer, LONG)
    assert (tokenizer.stats().cache_entries, tokenizer.stats().cache_evictions) == (1, 0)


def test_the_cache_can_be_off_or_skipped(tokenizer):
    off = on_cpu(gpt2(), cache_bytes=0)
    for _ in range(2):
        assert reused(off, LONG) == reused(tokenizer, LONG, cache=False) == 0


def test_the_caller_may_change_its_text_and_its_ids(tokenizer):
    for text in (LONG, LONG, LONG + " more"):
        buffer = bytearray(text.encode())
        tokenizer.encode(buffer, False)[:] = 0
        buffer[:] = bytes(len(buffer))
    assert reused(tokenizer, LONG + " more and more") > 0


@pytest.mark.parametrize("place", [0, 70_001, None])
def test_invalid_utf8_in_a_window_has_its_place_in_the_whole_text(tokenizer, place):
    data = LONG.encode("ascii", "ignore")
    tokenizer.encode(data)
    place = len(data) if place is None else place
    for bad in (b"\xff", b"\xe4\xb8", b"\x80 "):
        with pytest.raises(InputError, match=f"at byte {place}:"):
            tokenizer.encode(data[:place] + bad + data[place:])
    assert tokenizer.stats().cache_entries == 1


def test_an_added_token_that_shares_its_id_with_a_byte():
    """In a byte-level vocabulary "é" is the byte 0xE9, so this id has two lengths."""
    file = toy_file()
    tokenizer = on_cpu(model_of(file | {"added_tokens": [added_token("é", file["model"]["vocab"]["é"])]}))
    text = "ab é 键 " * 1000
    for end in (len(text), 6500, 6000):
        assert_exact(tokenizer, text[:end] + "!")
    assert tokenizer.stats().cache_hits == 2


def test_threads_and_tasks_share_a_cache_that_keeps_evicting():
    tokenizer = on_cpu(gpt2(), cache_bytes=120_000)

    def converse(seed):
        rng, text = random.Random(seed), prose(seed % 3, 1000)
        for turn in range(25):
            text = text[: len(text) - rng.randrange(100)] + prose(seed + turn, 30)
            ids = asyncio.run(tokenizer.encode_async(text)) if seed % 2 else tokenizer.encode(text)
            np.testing.assert_array_equal(ids, tokenizer.reference.encode(text))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(converse, range(8)))
    finally:
        sys.setswitchinterval(interval)
    stats = tokenizer.stats()
    assert stats.cache_hits + stats.cache_misses == sum(stats.encodes.values()) == 200
    assert stats.cache_hits
    assert 0 < stats.cache_bytes <= 120_000


def test_overlaps_are_true_and_whole():
    rng = random.Random(0)
    for _ in range(300):
        old = rng.randbytes(rng.choice([300, 5000, 400_000]))
        at = rng.randrange(len(old) - 200)
        new = (
            old[:at]
            + bytes([old[at] ^ 1]) * rng.randint(1, 50)
            + old[at + 1 :]
            + rng.randbytes(rng.randrange(3))
        )
        assert common_start(old, new) == at
        rest = common_rest(old, new, at)
        assert old[rest.start : rest.end] == new[rest.start + rest.shift : rest.end + rest.shift]
        assert rest.start <= at + 1
        assert rest.end == len(old)


@pytest.mark.parametrize("seed", range(5))
def test_the_tree_finds_the_longest_shared_start_as_texts_come_and_go(seed):
    rng, tree, held = random.Random(seed), PrefixTree(), {}
    for _ in range(2000):
        start = rng.choice([b"", *held])
        text = start[: rng.randint(0, len(start))] + bytes(rng.choices(b"ab\0", k=rng.randrange(4)))
        nearest = tree.nearest(text)
        shared = common_start(nearest.text, text) if held else 0
        assert shared == max((common_start(other, text) for other in held), default=0)
        assert nearest is held[nearest.text] if held else nearest is None
        if text in held:
            assert nearest is held[text]
        else:
            held[text] = SimpleNamespace(text=text)
            tree.add(held[text], nearest, shared)
        while held and rng.random() < 0.35:
            tree.remove(held.pop(rng.choice(list(held))))
        assert bool(tree) == bool(held)


def share_of_repairs(race, gpu_seconds, repair_seconds, size=500_000):
    repairs = []
    for _ in range(1000):
        repairs.append(race.prefers_repair(size))
        race.repair_took(size, repair_seconds) if repairs[-1] else race.gpu_took(size, gpu_seconds)
    return np.mean(repairs[500:])


def test_the_race_follows_whichever_is_faster():
    race = RepairPolicy()
    assert share_of_repairs(race, 0.00012, 0.0003) == 0
    assert share_of_repairs(race, 0.0012, 0.0003) > 0.95
    assert share_of_repairs(race, 0.00012, 0.0003) == 0
    assert share_of_repairs(race, 0.0012, 0.005) < 0.05
    assert share_of_repairs(race, 0.0012, 0.005, size=40_000_000) == 0


@pytest.mark.parametrize("repair_wins", [False, True])
def test_the_cache_is_untouched_while_the_gpu_wins(monkeypatch, repair_wins):
    monkeypatch.setattr(RepairPolicy, "prefers_repair", lambda *_: repair_wins)
    gpu = ScriptedGpu(gpt2())
    tokenizer = gpu.tokenizer(gpt2())
    assert_exact(tokenizer, prose(0))
    assert_exact(tokenizer, prose(0) + prose(1, 100))
    stats = tokenizer.stats()
    assert (stats.cache_hits, stats.cache_misses, stats.cache_entries) == (repair_wins,) * 3
    assert len(gpu.sizes) == (1 if repair_wins else 2)  # a repair's window never goes to the GPU
