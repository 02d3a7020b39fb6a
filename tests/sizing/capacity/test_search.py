import math
from types import SimpleNamespace

import pytest

from dynamo_graphtok import InputError
from dynamo_graphtok.sizing.capacity import search, tuning
from dynamo_graphtok.sizing.capacity.servers import Cores
from dynamo_graphtok.sizing.results import FrontendSettings


def run_search(capacity, first, precision=0.05, lowest=1.0, highest=math.inf):
    trials = []
    while rate := search.next_rate(trials, first, precision, lowest, highest):
        trials.append(SimpleNamespace(rate=rate, verdict="pass" if rate <= capacity else "missed target"))
    return [trial and trial.rate for trial in search.bracket(trials)], len(trials)


@pytest.mark.parametrize(("first", "most_trials"), [(600, 3), (650, 3), (500, 7), (20, 12), (9000, 12)])
def test_the_search_encloses_the_capacity(first, most_trials):
    (passed, failed), count = run_search(617, first)
    assert passed <= 617 < failed <= passed * 1.052 and count <= most_trials


def test_the_search_ends_at_its_limits():
    assert run_search(0, first=50)[0] == [None, 1]
    assert run_search(1e6, first=50, highest=99.99999)[0] == [99.99999, None]
    assert run_search(617, first=600, precision=1e-9)[1] < 15


@pytest.mark.parametrize(("cache_gain", "cache"), [(5, 2048), (0, 0), (-5, 0)])
def test_stock_is_tuned_with_one_start_for_each_setting(cache_gain, cache):
    starts = []

    def measure(settings):
        starts.append(settings)
        return settings.processes + settings.keep_heap + cache_gain * bool(settings.cache_mib_per_core)

    assert tuning.tune(8, {}, measure) == FrontendSettings(8, None, cache, True)
    assert len(starts) == len(set(starts)) == 5
    starts.clear()
    fixed = {"processes": 2, "cache_mib_per_core": 0, "keep_heap": False}
    assert tuning.tune(8, fixed, measure) == FrontendSettings(**fixed) and not starts


def test_cores_are_split():
    assert Cores.split(list(range(16)), None, None) == Cores([*range(8)], [*range(8, 14)], [14, 15])
    assert Cores.split([2, 5], None, None) == Cores([2], [5], [5])
    assert Cores.split([0], None, None) == Cores([0], [0], [0])
    with pytest.raises(InputError, match="leave one"):
        Cores.split([0, 1], 2, None)
