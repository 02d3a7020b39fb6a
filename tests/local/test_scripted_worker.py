from types import SimpleNamespace

import numpy as np
import pytest

from dynamo_graphtok.local import Script
from dynamo_graphtok.local.kv_events import PrefixCache, block_hashes
from dynamo_graphtok.local.playback import Playback, make_chunks, stream_interval


def play(script, asked):
    """Each chunk's time in milliseconds and its number of tokens, on a clock that jumps to each timer."""
    request = {"sampling_options": {}, "extra_args": {"sampling_options": {"stream_interval": asked}}}
    chunks = make_chunks(script, stream_interval(script, request), 1, None)
    timers, sent, now = [], [], 0
    pacer = SimpleNamespace(now_ms=lambda: 0, call_at=lambda *timer: timers.append(timer))
    reply = Playback(pacer, script, chunks, lambda c: sent.append((now, len(c["token_ids"]))), bool, list)
    while timers:
        due, callback = timers.pop()
        assert due > now
        now = due
        callback(now)
    assert reply.finished and [token for chunk in chunks for token in chunk["token_ids"]] == script.ids
    return sent


@pytest.mark.parametrize(
    ("engine", "asked", "obeys", "chunks"),
    [
        (1, None, True, [(5 * token, 1) for token in range(10)]),
        (1, 4, True, [(0, 1), (20, 4), (40, 4), (45, 1)]),
        (6, 4, True, [(0, 1), (30, 6), (45, 3)]),
        (2, 50, True, [(0, 1), (45, 9)]),
        (3, 8, False, [(0, 1), (15, 3), (30, 3), (45, 3)]),
    ],
)
def test_the_interval_is_the_larger_of_the_engines_and_the_requests(engine, asked, obeys, chunks):
    script = Script(list(range(10)), engine, chunk_delay=0.005 * engine, obeys_interval=obeys)
    assert play(script, asked) == chunks


def test_an_interval_below_one_is_refused_as_by_vllm():
    with pytest.raises(ValueError, match="at least 1"):
        play(Script([1], obeys_interval=True), 0)


def test_fractions_of_a_millisecond_add_up_and_never_spin():
    assert play(Script(list(range(21)), 1, chunk_delay=0.0003), None)[-1] == (6, 1)


def test_kv_events_hold_the_new_blocks_and_the_evicted_ones():
    stored, removed = [], []
    publisher = SimpleNamespace(publish_stored=lambda *e: stored.append(e), publish_removed=removed.extend)
    cache, ids = PrefixCache(publisher, 4 * 64), np.arange(1000, dtype="<u4")
    for prompt in (ids[:130].tobytes(), ids[:200].tolist(), ids[:200].tobytes(), ids[64:192].tobytes()):
        cache.admit(prompt)
    first, grown, other = stored
    assert (list(first[0]), first[1], first[3]) == (list(range(128)), [64, 64], None)
    assert (list(grown[0]), grown[3]) == (list(range(128, 192)), first[2][-1])
    assert other[3] is None and not set(other[2]) & {*first[2], *grown[2]}
    assert removed == grown[2]


def test_the_cache_holds_exactly_the_blocks_that_its_events_describe():
    rng, parents, prompts = np.random.default_rng(0), {}, [np.empty(0, "<u4")]

    def stored(_tokens, _sizes, hashes, parent):
        assert parents.keys().isdisjoint(hashes) and (parent is None or parent in parents)
        parents.update(zip(hashes, [parent, *hashes], strict=False))

    def removed(hashes):
        for block in hashes:
            assert block not in parents.values()
            del parents[block]

    cache = PrefixCache(SimpleNamespace(publish_stored=stored, publish_removed=removed), 60 * 64)
    for _ in range(300):
        earlier = prompts[rng.integers(max(len(prompts) - 9, 0), len(prompts))]
        new = rng.integers(0, 1000, rng.integers(400), "<u4")
        prompts.append(np.concatenate([earlier[: rng.integers(len(earlier) // 2, len(earlier) + 1)], new]))
        known = sum(block in parents for block in block_hashes(prompts[-1]).tolist())
        assert cache.admit(prompts[-1].tobytes()) == 64 * known
        assert len(parents) <= 60
    assert len(parents) == 60
