"""The ring that a pod's replicas share, against a dictionary and across processes."""

import asyncio
import os
import random
import subprocess
import sys
import time

import pytest

from dynamo_graphtok.frontend.stored.ring import SharedRing, ring_memory
from tests.support.loops import on_a_loop

SIZE = 1 << 16


def key(number):
    return random.Random(number).randbytes(16)


def value(number):
    rng = random.Random(~number)
    return rng.randbytes(1 + int(rng.random() ** 4 * 3000))


@on_a_loop
async def test_recent_values_are_kept_and_none_is_ever_wrong():
    memory, rng = ring_memory(SIZE), random.Random(1)
    replicas = [SharedRing(memory, 60), SharedRing(memory, 60)]
    traffic, last_use, lost = 0, {}, 0
    for _ in range(10_000):
        number, ring = int(rng.random() ** 2 * 600), rng.choice(replicas)
        if rng.getrandbits(1):
            await ring.put({key(number): value(number)})
        elif (found := await ring.get([key(number)])) == [None]:
            assert traffic - last_use.get(number, -SIZE) > SIZE / 3
            lost += number in last_use
            continue
        else:
            assert found == [value(number)]
        last_use[number] = traffic
        traffic += len(value(number)) + 40
    assert (lost > 100, os.fstat(memory).st_size) == (True, SIZE)


@on_a_loop
async def test_a_value_expires_after_its_last_use(monkeypatch):
    ring, real, ahead = SharedRing(ring_memory(SIZE), 1000), time.monotonic, 0
    await ring.put({key(1): b"used", key(2): b"left"})
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: real() + ahead)
        ahead = 600
        assert await ring.get([key(1)]) == [b"used"]
        ahead = 1200
        assert await ring.get([key(1), key(2)]) == [b"used", None]


@on_a_loop
async def test_a_replica_that_dies_with_the_lock_holds_up_nobody():
    ring = SharedRing(memory := ring_memory(SIZE), 60)
    await ring.put({key(1): b"kept"})
    code = f"import fcntl; fcntl.lockf({memory}, fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], pass_fds=[memory], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(TimeoutError):  # which shows that the event loop goes on meanwhile
            await asyncio.wait_for(ring.get([key(1)]), 0.05)
        holder.kill()
    assert await ring.get([key(1)]) == [b"kept"]


def test_a_replaced_value_is_its_latest_or_none_and_is_counted_once():
    memory, rng, latest = ring_memory(SIZE), random.Random(2), {}
    replicas = [SharedRing(memory), SharedRing(memory)]
    for step in range(3000):
        ring, number = rng.choice(replicas), int(rng.random() ** 2 * 200)
        assert ring.read(key(number)) in (b"", latest.get(number))
        latest[number] = value(step)
        ring.replace(key(number), latest[number][:5], latest[number][5:], grows=True)
        assert ring.read(key(number)) == latest[number]
    assert 0.9 < ring.count / sum(bool(ring.read(key(number))) for number in latest) <= 1


def test_a_replica_that_is_killed_as_it_writes_leaves_no_mixed_value():
    ring = SharedRing(memory := ring_memory(64 << 20))
    code = f"""if True:
        import os
        from {SharedRing.__module__} import SharedRing

        class Fatal(bytes):  # its length is asked for once before the write, and again in the middle
            def __len__(self, calls=[]):
                calls.append(1)
                return 1000 if len(calls) == 1 else os.kill(os.getpid(), 9)

        with (ring := SharedRing({memory})).briefly_locked():
            ring.replace({key(1)}, b"b" * 1000, Fatal(1000))"""
    ring.replace(key(1), b"a" * 2000)
    ring.replace(key(2), b"kept")
    assert subprocess.run([sys.executable, "-c", code], pass_fds=[memory]).returncode == -9
    with ring.briefly_locked() as has_lock:
        assert (has_lock, ring.read(key(1)), ring.read(key(2))) == (True, b"", b"kept")
        ring.replace(key(1), b"c" * 2000)
        assert ring.read(key(1)) == b"c" * 2000
