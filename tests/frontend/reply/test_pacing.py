"""How many tokens a worker is asked to put in a chunk."""

import pytest

from dynamo_graphtok.frontend.reply.pacing import Pace


def measured(seconds_per_token, merge_seconds=0.1):
    pace = Pace(merge_seconds)
    pace.observe(200, 200, 200 * seconds_per_token, 0)
    return pace


@pytest.mark.parametrize(("seconds", "interval"), [(0.00499, 20), (0.0249, 4), (0.3, 1), (0, 64)])
def test_the_interval_fits_in_the_merge_time(seconds, interval):
    assert measured(seconds).chunk_size() == (0.1, interval)


@pytest.mark.parametrize(("queued", "size"), [(0.02, (0.1, 4)), (0.0625, (0.25, 10)), (9, (0.4, 16))])
def test_a_long_wait_in_the_queue_makes_chunks_larger(queued, size):
    assert measured(0.0249).chunk_size(queued) == size


def test_no_wait_overrides_a_merge_time_of_zero():
    assert measured(0.005, 0).chunk_size(9) == (0, 1)


def test_the_interval_follows_a_slowdown_at_once_and_allows_for_an_uneven_pace():
    pace = Pace(0.1)
    for number in range(50):
        pace.observe(100, 10, 0.4 + number % 2 * 0.2, 0)
    assert 10 < pace.chunk_size().tokens <= 100 / 6
    pace.observe(100, 10, 2.5, 0)
    assert pace.chunk_size().tokens <= 4


def test_a_frontend_that_falls_behind_does_not_ask_for_smaller_chunks():
    pace = measured(0.00495)
    for _ in range(50):
        pace.observe(200, 10, 8, 0.8)
    assert pace.chunk_size().tokens == 20


def test_a_frontend_that_starts_behind_catches_up():
    pace = Pace(0.1)
    for _ in range(3):  # each chunk takes it 80 ms to read, and the worker takes 5 for a token
        chunks = 200 // (pace.chunk_size().tokens or 1)
        pace.observe(200, chunks, max(chunks * 0.08, 0.99), 0.08 if chunks > 12 else 0.002)
    assert 15 <= pace.chunk_size().tokens <= 20
