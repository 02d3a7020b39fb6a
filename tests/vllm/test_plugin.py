"""The parts of the plug-in that need no vLLM."""

import asyncio
import contextlib
import operator
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from packaging.utils import canonicalize_name

from dynamo_graphtok.errors import DeviceError
from dynamo_graphtok.vllm import Plugin
from dynamo_graphtok.vllm.ids import IdLists
from dynamo_graphtok.vllm.options import PluginOptions
from dynamo_graphtok.vllm.plugin import TESTED_RELEASES, check_release
from dynamo_graphtok.vllm.room import check_room
from tests.test_layout import ROOT, requirements


def test_settings_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("GRAPHTOK_DEVICE", "cuda:1")
    monkeypatch.setenv("GRAPHTOK_HISTORY_BYTES", "64MiB")
    options = PluginOptions.from_environment()
    assert (options.ordinal, options.history_bytes, options.cache_bytes) == (1, 64 << 20, 1 << 30)


@pytest.mark.parametrize("device", ["", "auto"])
def test_the_gpu_is_left_to_the_engine_unless_it_is_named(monkeypatch, device):
    monkeypatch.setenv("GRAPHTOK_DEVICE", device)
    assert PluginOptions.from_environment().device == "cpu"


@pytest.mark.parametrize(
    ("device", "utilization", "servers", "free_gib", "fits"),
    [
        ("cuda", None, 1, 2, False),
        ("cuda", None, 1, 9, False),  # a large model leaves more free, and needs it
        ("cuda", 0.99, 1, 9, False),
        ("cuda", 0.97, 1, 3, True),
        ("cuda", 0.97, 2, 9, False),
        ("cuda", 0.5, 1, 1, False),  # another program has the rest
        ("cuda:1", None, 1, 9, False),
        ("cuda:2", None, 4, 79, True),
    ],
)
def test_a_gpu_without_room_is_refused(device, utilization, servers, free_gib, fits):
    parallel = SimpleNamespace(_api_process_count=servers, world_size=2, data_parallel_size_local=1)
    cache = SimpleNamespace(gpu_memory_utilization=utilization)
    config = SimpleNamespace(parallel_config=parallel, cache_config=cache)
    refusal = pytest.raises(DeviceError, match="Lower --gpu-memory-utilization, or unset GRAPHTOK_DEVICE")
    with contextlib.nullcontext() if fits else refusal:
        check_room(PluginOptions(device), config, free_gib << 30, 80 << 30)


def test_a_bad_setting_stops_the_server_with_its_name(monkeypatch):
    monkeypatch.setenv("GRAPHTOK_CACHE_BYTES", "plenty")
    sent = asyncio.Queue()
    asyncio.run(Plugin(None)({"type": "lifespan"}, lambda: asyncio.sleep(0), sent.put))
    event = sent.get_nowait()
    assert event["type"] == "lifespan.startup.failed"
    assert event["message"].startswith("graphtok: GRAPHTOK_CACHE_BYTES: ")


def test_an_untested_vllm_is_refused_unless_allowed():
    check_release("0.36.2+cu130", PluginOptions())
    check_release("0.37.0", PluginOptions(allow_untested_vllm=True))
    with pytest.raises(RuntimeError, match="GRAPHTOK_ALLOW_UNTESTED_VLLM"):
        check_release("0.37.0", PluginOptions())


@pytest.mark.parametrize(
    "change",
    [
        lambda ids: ids.extend([7]),
        lambda ids: ids.sort(reverse=True),
        lambda ids: operator.setitem(ids, 0, 7),
        lambda ids: operator.delitem(ids, slice(1)),
        lambda ids: operator.iadd(ids, [7]),
    ],
)
def test_a_changed_list_of_ids_forgets_its_array(change):
    ids, plain = IdLists(0).of("", np.arange(3, dtype=np.uint32)), [0, 1, 2]
    assert ids.array.tolist() == ids == plain
    change(ids)
    change(plain)
    assert (ids, ids.array) == (plain, None)


def test_a_list_is_used_again_only_by_its_tenant_and_when_nothing_else_holds_it():
    lists, rng = IdLists(1 << 20), np.random.default_rng(0)
    array = rng.integers(0, 150_000, 20_000, np.uint32)
    held = lists.of("a", array)
    first = weakref.ref(lists.of("a", array[:-5]))
    assert first() is not held and held == array.tolist()
    assert lists.of("b", array) is not first()
    for place in (0, 7, 19_000, 19_999, 19_999):
        array = np.concatenate([array[: 20_000 + rng.integers(9)], rng.integers(0, 1 << 19, 9, np.uint32)])
        array[place] += 1
        assert lists.of("a", array) is first() and first() == array.tolist()
    first().reverse()
    assert lists.of("a", array) == array.tolist()
    for tenant in "cdef":
        lists.of(tenant, array)
    assert first() is None


@pytest.mark.parametrize("release", TESTED_RELEASES)
def test_each_tested_release_has_a_lock_that_fits_the_requirements(release):
    pins = dict(line.split("==") for line in (ROOT / f".ci/vllm/{release}.txt").read_text().splitlines())
    assert pins["vllm"].startswith(release)
    for requirement in requirements(["vllm", "dynamo", "frontend"] if "ai-dynamo" in pins else ["vllm"]):
        pin = pins.get(canonicalize_name(requirement.name))
        assert pin and pin in requirement.specifier, f"{requirement}: run `make lock`"
