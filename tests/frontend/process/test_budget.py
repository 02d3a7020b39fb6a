"""The limits that are read from cgroups, and the replicas and caches that are fitted to them."""

import math

import pytest

from dynamo_graphtok.frontend.options import FrontendOptions
from dynamo_graphtok.frontend.process.budget import plan_replicas
from dynamo_graphtok.frontend.process.limits import Limits, read_limits

MIB, GIB = 1 << 20, 1 << 30
V2 = "0::/pods/a\n", "1 0 0:1 / {0} rw - cgroup2 cgroup2 rw\n"
V1 = (
    "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n",
    "1 0 0:1 /docker/a {0}/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /docker/a {0}/memory rw - cgroup cgroup rw,memory\n",
)


def limits_of(folder, layout, files):
    files = {"self/cgroup": layout[0], "self/mountinfo": layout[1].format(folder), **files}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}")
    return read_limits(folder)


def plan(cores=16, quota=math.inf, memory=256 * GIB, gpu=False, **options):
    limits = Limits([*range(cores)], quota, memory)
    return plan_replicas(FrontendOptions(**options), limits, has_gpu=gpu)


def test_the_tightest_limits_of_a_v2_cgroup_and_its_ancestors_bind(tmp_path):
    files = {"pods/a/cpu.max": "max 100000", "pods/cpu.max": "150000 100000", "pods/memory.max": 900 * MIB}
    files |= {"pods/a/memory.max": 200 * MIB, "pods/a/memory.stat": f"anon {50 * MIB}\nfile {99 * MIB}"}
    limits = limits_of(tmp_path, V2, files | {"pods/a/memory.high": "max"})
    assert (limits.quota, limits.memory) == (1.5, 150 * MIB)


def test_v1_limits_are_found_where_a_container_mounts_them(tmp_path):
    files = {"cpu/cpu.cfs_quota_us": 20_000, "cpu/cpu.cfs_period_us": 100_000}
    limits = limits_of(tmp_path, V1, files | {"memory/memory.limit_in_bytes": 100 * MIB})
    assert (limits.quota, limits.usable_cores, limits.memory) == (0.2, 1, 100 * MIB)


def test_v1_without_limits(tmp_path):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}
    limits = limits_of(tmp_path, V1, files | {"memory/memory.limit_in_bytes": 9223372036854771712})
    assert (limits.quota, 0 < limits.memory < 1 << 50) == (math.inf, True)


@pytest.mark.parametrize(
    ("given", "replicas"),
    [
        ({"cores": 3}, 3),
        ({"cores": 128}, 8),
        ({"max_replicas": 64}, 16),
        ({"quota": 2.2}, 2),
        ({"memory": 3 * GIB}, 3),
        ({"memory": 0}, 1),
        ({"memory": 16 * GIB, "cache_bytes": 4 * GIB}, 3),
        ({"memory": 3 * GIB, "store_bytes": GIB}, 1),
        ({"replicas": 20, "memory": GIB}, 20),
    ],
)
def test_the_number_of_replicas(given, replicas):
    assert len(plan(**given)) == replicas


@pytest.mark.parametrize("memory", [2 * GIB, 4 * GIB, 16 * GIB, 64 * GIB])
@pytest.mark.parametrize("gpu", [False, True])
def test_full_caches_fit_the_memory(memory, gpu):
    plans = plan(memory=memory, gpu=gpu)
    sizes = [
        each.options.queue_bytes + each.options.history_bytes + each.options.cache_bytes for each in plans
    ]
    assert min(plans[0].options.history_bytes, plans[0].options.cache_bytes, plans[0].options.store_bytes) > 0
    sizes.append(plans[0].options.store_bytes)
    assert sum(sizes) + plans[0].stock_cache_bytes + (len(plans) + 1) * 450 * MIB < memory


def test_free_memory_holds_the_ids_of_4000_conversations_and_given_sizes_stand():
    options = plan(cores=8, memory=48 * GIB, history_bytes=0)[0].options
    assert (8 * options.cache_bytes > 2 * 4000 * 121_000 * 4, options.history_bytes) == (True, 0)


def test_with_a_gpu_the_history_and_its_ids_stay_small_on_a_large_host():
    plans = plan(memory=1024 * GIB, gpu=True)
    assert sum(each.options.history_bytes + each.options.cache_bytes for each in plans) <= 4 * GIB


def test_replicas_are_pinned_only_to_cores_that_are_theirs():
    assert [each.cores for each in plan(cores=2)] == [[0], [1]]
    assert [each.cores for each in plan(cores=2, quota=1.5)] == [[0, 1]] * 2


def test_memory_goes_to_the_history_with_a_gpu_and_to_ids_without():
    with_gpu, without = (plan(memory=12 * GIB, gpu=gpu) for gpu in (True, False))
    assert len(with_gpu) == len(without) == 8
    assert with_gpu[0].options.history_bytes > with_gpu[0].options.cache_bytes
    assert without[0].options.history_bytes < without[0].options.cache_bytes


def test_caches_that_were_planned_make_room_for_further_tokenizers():
    tight, roomy, given = (
        plan(cores=8, memory=memory * GIB, **options)[0].history_sizes
        for memory, options in ((12, {}), (256, {}), (12, {"history_bytes": 300 * MIB}))
    )
    assert sum(tight[0]) - sum(tight[2]) > 2 * 160 * MIB  # what two tokenizers of Qwen3's size take
    assert min(tight[-1]) > 0
    assert len(set(roomy)) == 1
    assert {history for history, _ in given} == {300 * MIB}
