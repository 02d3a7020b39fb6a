"""New requests start only as fast as pings come back. Tests of whole frontends use Dynamo's real pings."""

import asyncio
from types import SimpleNamespace

import pytest

from dynamo_graphtok.frontend.server import gate as gate_module
from tests.support.loops import on_a_loop


@pytest.fixture
def rig(monkeypatch):
    rig = SimpleNamespace(pings=[], now=0.0, started=[])

    def ping():
        rig.pings.append(asyncio.get_running_loop().create_future())
        return rig.pings[-1]

    context = SimpleNamespace(stop_generating=lambda: None, async_killed_or_stopped=ping)
    monkeypatch.setattr(gate_module, "Context", lambda: context)
    monkeypatch.setattr(gate_module, "time", SimpleNamespace(perf_counter=lambda: rig.now))
    rig.gate = gate_module.Gate()
    return rig


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def arrive(rig, count):
    async def request(number):
        await rig.gate.enter()
        rig.started.append(number)

    tasks = [asyncio.create_task(request(number)) for number in range(count)]
    await settle()
    return tasks


async def answer_a_ping(rig):
    rig.pings.pop(0).set_result(True)
    await settle()


@on_a_loop
async def test_a_burst_starts_a_few_at_a_time_in_order_and_those_who_left_are_skipped(rig):
    tasks = await arrive(rig, 40)
    assert rig.started == [*range(8)]
    tasks[9].cancel()
    await answer_a_ping(rig)
    assert rig.started[8:] == [8, 10, 11, 12]
    while rig.pings:
        await answer_a_ping(rig)
    assert rig.started == [number for number in range(40) if number != 9]


@on_a_loop
async def test_slow_pings_hold_requests_back_but_not_for_ever(rig):
    await arrive(rig, 40)
    rounds = 0
    while len(rig.started) == 8:
        rig.now += 1
        rounds += 1
        for _ in range(2):
            await answer_a_ping(rig)
    assert (rounds, len(rig.started)) == (9, 16)


@on_a_loop
async def test_a_slow_ping_counts_for_every_reply_that_it_may_have_delayed(rig):
    await arrive(rig, 4)
    for seconds in (0.25, 2, 0.5, 0.125):
        rig.now += seconds
        await answer_a_ping(rig)
    rig.now += 1
    assert [rig.gate.slowest_ping(seconds) for seconds in (0.5, 1, 1.5, 9)] == [0, 0.125, 0.5, 2]
