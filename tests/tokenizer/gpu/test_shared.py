"""The service that drives one GPU for several processes, and their links to it."""

import asyncio
import contextlib
import functools
import gc
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dynamo_graphtok.errors import Declined, DeviceError, GpuInUse, InputError
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.gpu import occupancy, plan
from dynamo_graphtok.tokenizer.gpu.shared import link
from dynamo_graphtok.tokenizer.gpu.shared.link import SharedEngine, keep_linked
from dynamo_graphtok.tokenizer.gpu.shared.messages import CELL
from dynamo_graphtok.tokenizer.gpu.shared.service import GpuService
from dynamo_graphtok.tokenizer.marks import CLOSING
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.spans import Section, Spans
from tests.support import emulator
from tests.support.gpu import Gated, new_device
from tests.support.spans import spans_of
from tests.support.tokenizers import assert_exact, model_of, prose, toy_file, wait_until

MIB = 1 << 20
POOLS = [{"slots": 2, "buckets": [4096, 2 * CELL // 4]}]  # an arena of three cells


@functools.cache
def model(nfc=False):
    return model_of(toy_file(normalizer={"type": "NFC"} if nfc else None))


class Host:
    """Runs one service after another on a thread, as a supervisor does in processes."""

    def __init__(self):
        self.channel, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.new_device, self.used, self.devices, self.faults = new_device, None, [], []
        self.awake, self._is_ending = threading.Event(), False
        self.awake.set()
        self._thread = threading.Thread(target=self._serve)

    def _device(self):
        self.devices.append(self.new_device())
        return self.devices[-1]

    def _tick(self):
        self.awake.wait()
        if self._is_ending:
            raise DeviceError("the test has ended")

    def _serve(self):
        while not self._is_ending:
            try:
                tenancy = self.used and occupancy.Tenancy(lambda: self.used())
                self.service = GpuService(self._far_end, self._device, 512 * MIB, tenancy)
                self.service.run(self._tick)
            except DeviceError as error:
                self.faults.append(str(error))

    def open(self, nfc=False):
        if self._thread.ident is None:
            self._thread.start()
        return SharedEngine.open(self.channel, model(nfc).spec)

    @contextlib.contextmanager
    def tokenizer(self):
        options = Options(gpu_min_bytes=0, cache_bytes=0)
        with Tokenizer(model(), options, open_gpu=lambda *_: self.open()) as tokenizer:
            (keeper := threading.Thread(target=keep_linked, args=[tokenizer.engines])).start()
            yield tokenizer
        keeper.join()

    def end(self):
        self._is_ending = True
        self.awake.set()
        for device in self.devices:
            if isinstance(device, Gated):
                device.gate.set()
        self._thread.join()
        self.channel.close()
        self._far_end.close()


@pytest.fixture
def small_graph(monkeypatch):
    graph = emulator.graph(POOLS)
    monkeypatch.setattr(plan, "declaration", lambda: graph)


@pytest.fixture
def host(small_graph, monkeypatch):
    monkeypatch.setattr(link, "_FIRST_RETRY_SECONDS", 0.01)
    host = Host()
    yield host
    host.end()


def expected(text, nfc=False):
    return model(nfc).reference.encode(text).tolist()


def arenas():
    return Path("/proc/self/maps").read_text().count("graphtok-arena")


def test_threads_and_loops_of_several_links_get_their_own_ids(host):
    kinds = [False, False, True]
    engines = [host.open(nfc) for nfc in kinds]
    assert len(host.devices) == 2 + 3  # one for each tokenizer, and one for each arena

    async def many(number):
        engine, texts = engines[number % 3], [prose(20 * number + n, 40 * n) + "e\u0301" for n in range(8)]
        results = await asyncio.gather(*(engine.encode_spans_async(spans_of([text])) for text in texts))
        for text, (ids, _) in zip(texts, results, strict=True):
            assert np.frombuffer(ids, np.uint32).tolist() == expected(text, kinds[number % 3])
        assert engine.encode(b"ab", (7,), (8,)).tolist() == [7, 256, 8]

    with ThreadPoolExecutor(6) as threads:
        assert len([*threads.map(lambda number: asyncio.run(many(number)), range(6))]) == 6


def test_spans_with_marks_stay_on_the_gpu(host):
    with host.tokenizer() as tokenizer:
        ids, encoded, _ = tokenizer.encode_spans(Spans(b"", [Section.of(b"aba%bb" % CLOSING)], marked=True))
    assert (np.frombuffer(ids, np.uint32).tolist(), encoded.engine) == (
        expected("aba") + expected("b"),
        "gpu",
    )


def test_the_largest_text_and_those_that_get_no_ids(host):
    engine = host.open(nfc=True)
    assert engine.encode(b"1," * (engine.max_bytes // 2)).tolist() == expected("1,") * (engine.max_bytes // 2)
    with pytest.raises(Declined, match="too_long"):
        engine.encode(bytes(engine.max_bytes + 1))
    with pytest.raises(Declined, match="long_mark_run"):
        engine.encode(("e" + "\u0301" * 99).encode())
    with pytest.raises(InputError, match="UTF-8"):
        engine.encode(b"\xff")
    with pytest.raises(InputError, match="JSON"):
        engine.encode_spans(spans_of([rb"\x"]))
    assert engine.encode(b"").tolist() == []


def test_a_cancelled_request_keeps_its_room_until_the_kernels_have_finished(host):
    host.new_device = Gated
    engine, gate = host.open(), host.devices[0].gate

    async def scenario():
        gate.clear()
        cancelled = [asyncio.create_task(engine.encode_async(b"9," * 500)) for _ in range(4)]
        await asyncio.sleep(0.05)
        for task in cancelled:
            task.cancel()
        later = asyncio.gather(*(engine.encode_async(f"ab {n}".encode()) for n in range(4)))
        await asyncio.sleep(0.05)
        gate.set()
        engine.encode(b"blocks the loop while its tasks fill the arena")
        return [ids.tolist() for ids in await later]

    assert asyncio.run(scenario()) == [expected(f"ab {n}") for n in range(4)]


def test_a_link_that_ends_with_replays_under_way_harms_no_other_and_leaves_nothing(host):
    host.new_device = Gated
    gc.collect()
    before, staying, leaving = arenas(), host.open(), host.open()
    engine, _, pinned = host.devices
    engine.gate.clear()
    engine.launched_on.clear()
    with ThreadPoolExecutor(4) as threads:
        lost = [threads.submit(leaving.encode, b"9," * 500) for _ in range(3)]
        wait_until(lambda: len(engine.launched_on) == 2)
        leaving.close()
        assert [type(each.exception()) for each in lost] == [DeviceError] * 3
        kept = threads.submit(staying.encode, b"ab c")
        joining = host.open()  # the service has by now seen the other end
        assert pinned.memory
        engine.gate.set()
        assert kept.result().tolist() == expected("ab c")
    wait_until(lambda: not pinned.memory)
    assert engine.memory
    for each in (staying, joining):
        each.close()
        each.watch()
    wait_until(lambda: not engine.memory and arenas() <= before)
    assert not host.faults


@pytest.mark.parametrize(("offset", "size"), [(3 * CELL, 2), (-CELL, 2), (2 * CELL, CELL // 4), (1, 2)])
def test_a_request_outside_its_arena_ends_only_that_link(host, offset, size):
    good, bad = host.open(), host.open()
    bad._socket.send(pickle.dumps((offset, "utf8", size, size, 0, 0)))
    assert isinstance(bad.watch(), DeviceError)
    assert (good.encode(b"ab").tolist(), host.faults) == ([256], [])


def test_the_cpu_takes_over_from_a_graph_that_hangs_until_the_gpu_is_back(host):
    host.new_device = Gated
    with host.tokenizer() as tokenizer:
        host.devices[0].gate.clear()
        for slot in next(iter(host.service._loaded.values())).engine._slots:
            slot._timeout = 0.05
        assert_exact(tokenizer, "ab c")
        wait_until(lambda: tokenizer.stats().engine == "gpu")
        assert_exact(tokenizer, "ab c")
        stats = tokenizer.stats()
    assert (stats.encodes, stats.gpu_failures) == ({("cpu", "gpu_failed"): 1, ("gpu", ""): 1}, 1)
    assert host.faults == ["the graph did not finish within 0.05 s"]


def test_the_cpu_takes_over_from_a_service_that_stops_answering(host):
    with host.tokenizer() as tokenizer:
        host.awake.clear()
        tokenizer.engines.gpu._patience = 0.05

        async def until_the_cpu_answers():
            while (result := await tokenizer.encode_reported("ab"))[1].engine == "gpu":
                pass
            return result[0].tolist()

        assert asyncio.run(until_the_cpu_answers()) == [256]
        assert "did not answer" in tokenizer.stats().detail
        host.awake.set()
        wait_until(lambda: tokenizer.stats().engine == "gpu")
        assert_exact(tokenizer, "ab c")


def test_auto_leaves_the_gpu_to_an_engine_and_returns_long_after_it(host, monkeypatch):
    host.used = lambda: 4 * MIB
    with host.tokenizer() as tokenizer:
        assert tokenizer.stats().engine == "gpu"
        host.service._loader.submit(int).result()  # until the load has ended, any memory counts as its own
        host.used = lambda: 400 * MIB  # an engine's context
        wait_until(lambda: "last ten minutes" in tokenizer.stats().detail)
        assert_exact(tokenizer, "ab c")
        host.used = lambda: 4 * MIB
        with pytest.raises(GpuInUse):
            host.open()
        stats = tokenizer.stats()
        assert (stats.encodes, stats.gpu_failures, stats.gpu_memory_bytes) == (
            {("cpu", "gpu_in_use"): 1},
            0,
            0,
        )
        assert len(host.devices) == 2
        monkeypatch.setattr(occupancy, "_QUIET_SECONDS", 0)
        wait_until(lambda: tokenizer.stats().engine == "gpu")


def test_a_tenant_tells_its_own_memory_from_that_of_others():
    used = [0]
    tenancy = occupancy.Tenancy(lambda: used[0] * MIB)

    def is_intruded(*readings):
        return [(used.insert(0, each), tenancy.is_intruded())[1] for each in readings]

    with tenancy.taking(512 * MIB):
        assert is_intruded(530, 800) == [False, False]
    with tenancy.taking(512 * MIB):  # a second tokenizer
        assert is_intruded(1100) == [False]
    assert is_intruded(1120, 800, 1100) == [False, False, True]  # the first is freed, and an engine starts


@pytest.mark.parametrize(
    ("mib", "is_ours", "reason"), [(79_000, False, "gpu_in_use"), (79_000, True, ""), (900, False, "")]
)
def test_the_library_leaves_a_gpu_that_an_engine_in_another_process_fills(
    small_graph, monkeypatch, mib, is_ours, reason
):
    contexts = []
    monkeypatch.setattr(occupancy, "used_bytes", lambda _: mib * MIB)
    monkeypatch.setattr(occupancy.driver, "has_context", lambda _: is_ours)
    monkeypatch.setattr(occupancy.driver, "context", contexts.append)
    monkeypatch.setattr(occupancy.driver, "CudaDevice", lambda _: emulator.EmulatedDevice())
    with Tokenizer(model(), Options("auto")) as tokenizer:
        assert (tokenizer.stats().reason, contexts) == (reason, [] if reason else [0])
    with Tokenizer(model(), Options("cuda")) as tokenizer:
        assert tokenizer.stats().engine == "gpu"
