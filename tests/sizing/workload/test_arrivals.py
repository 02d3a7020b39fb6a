import gzip
import lzma

import numpy as np
import pytest

from dynamo_graphtok import InputError
from dynamo_graphtok.sizing.workload import arrivals, traces
from tests.support.families import CASES

CLEAN = "Timestamp,Model,Request tokens,Response tokens\n5,ChatGPT,472,18\n5,GPT-4,7,0\n12.5,GPT-4,417,276\n"
SAVED = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "exponents": CLEAN.replace("12.5", "1.25E+01"),
    "upper case": CLEAN.upper(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "sep=,\nLoad in May\n" + CLEAN,
    "quoted and padded": '"Model", "timestamp"\n"a,b", "5"\nb, 5 \nc,"12.5"',
    "unsorted and joined": "Timestamp\n12.5\n5\nTimestamp\n5\n",
}


def read(tmp_path, text, name="trace.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return traces.read(tmp_path / name)


@pytest.mark.parametrize("text", [CLEAN, *SAVED.values()], ids=["clean", *SAVED])
def test_a_spreadsheets_trace_reads_like_a_clean_one(tmp_path, text):
    trace = read(tmp_path, text)
    assert (trace.times.tolist(), trace.counts.tolist(), trace.tick) == ([0, 7.5], [2, 1], 0)


@pytest.mark.parametrize(("name", "codec"), [("t.csv.xz", lzma), ("t.csv.gz", gzip)])
def test_compressed_traces(tmp_path, name, codec):
    packed = codec.compress(CLEAN.encode())
    assert read(tmp_path, packed, name).counts.sum() == 3
    for broken in (packed[:-9], packed[:10] + b"\xff" * 40):
        with pytest.raises(InputError, match="cannot read"):
            read(tmp_path, broken, name)


def test_mooncake_is_in_milliseconds_and_counts_are_in_bins(tmp_path):
    trace = read(tmp_path, '\ufeff{"timestamp": 0}\r\n\r\n{"timestamp": 0}\n{"Timestamp": 6000}')
    assert (trace.times.tolist(), trace.counts.tolist(), trace.tick) == ([0, 6], [2, 1], 3)
    trace = read(tmp_path, "offset_s,requests\n0,56\n5,0\n10,46\n")
    assert (trace.times.tolist(), trace.counts.tolist(), trace.tick) == ([0, 5, 10], [56, 0, 46], 5)


@pytest.mark.parametrize(
    ("text", "times", "counts", "tick"),
    [
        ((CASES / "traces/trace_counts_ignored.csv").read_text(), [0, 1, 2, 3], [500, 20, 20, 20], 1),
        ((CASES / "traces/trace_epoch_ms.csv").read_text(), [0, 0.4, 1.3], [1, 1, 1], 0),
        ((CASES / "traces/trace_iso_timestamps.csv").read_text(), [0, 1], [1, 1], 1),
        ("timestamp\n1796119200.5\n1796119202\n", [0, 1.5], [1, 1], 0),
        ("timestamp\n1796119200000000\n1796119202000000\n", [0, 2], [1, 1], 1),
        ("timestamp\n1796119200000000000\n1796119202000000000\n", [0, 2], [1, 1], 1),
        ("Timestamp;Count\n2026-12-01 10:00;7\n2026-12-01 10:01:00;9\n", [0, 60], [7, 9], 60),
        ("timestamp\n2026-12-01T11:00:00.25+01:00\n2026-12-01 10:00:02 UTC\n", [0, 1.75], [1, 1], 0),
        ("timestamp,rps\n1796119200000,0.5\n1796119205000,2\n", [0, 5], [0.5, 2], 5),
        ('{"timestamp": 0}\n{"timestamp": 5999}', [0, 5.999], [1, 1], 3),
        ('{"timestamp": 0}\n{"timestamp": 250}', [0, 0.25], [1, 1], 0),
        ('{"timestamp": 0}\n{"timestamp": 1000}', [0, 1], [1, 1], 1),
        ('{"timestamp": 1796119200}\n{"timestamp": 1796119204}', [0, 4], [1, 1], 1),
        ('[{"timestamp": "2026-12-01T10:00:00Z", "requests": 3}]', [0], [3], 1),
    ],
)
def test_counts_unix_times_and_dates(tmp_path, text, times, counts, tick):
    trace = read(tmp_path, text)
    assert (trace.times.tolist(), trace.counts.tolist(), trace.tick) == (times, counts, tick)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("Timestamp,Model\n", "no requests"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN + "Total,,,\n", "line 5: timestamp 'Total'"),
        (CLEAN + ",GPT-4,1,1\n", "line 5: timestamp ''"),
        (CLEAN + "nan,GPT-4,1,1\n", "not a plain number"),
        (CLEAN + "1.94E+07,GPT-4,1,1\n", "scientific notation"),
        (CLEAN + '"1,234",GPT-4,1,1\n', "thousands separator"),
        ("Timestamp;Model\n1.028;GPT-4\n", "thousands separator"),
        (CLEAN + "13,5,GPT-4,1,1\n", "more cells"),
        (CLEAN + '13,"GPT-4,1,1\n14,GPT-4,1,1\n', "not a table"),
        ('{"timestamp": 0}\n{"input_length": 3}', 'line 2: no "timestamp"'),
        ("timestamp\n01/02/2026 10:00\n", "line 2: timestamp '01/02/2026 10:00' is not an ISO date"),
        ("timestamp\n2026-12-01 10:00\n2026-12-01T10:00Z\n", "line 3: .* with a time zone, but the first"),
        ("timestamp\n2026-12-01\n5\n", "line 3: .* is a number, but the first"),
        ("timestamp\n1796119200\n1796119200400\n", "use one unit"),
        ("timestamp,rps,count\n0,1,2\n", "two columns that may count"),
        ("timestamp,requests\n0,1\n1,\n", "line 3: requests ''"),
    ],
)
def test_a_bad_trace_gets_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize("pattern", ["bursts", "poisson"])
@pytest.mark.parametrize(("rate", "duration"), [(600, 10), (9.25, 61.5), (0.01, 1)])
def test_a_schedule_has_its_rate_and_follows_its_seed(pattern, rate, duration):
    due = arrivals.due_times(pattern, rate, duration, seed=1)
    assert len(due) == max(1, round(rate * duration))
    assert due[0] >= 0 and due[-1] < duration and (np.diff(due) >= 0).all()
    assert (due == arrivals.due_times(pattern, rate, duration, seed=1)).all()
    assert (due != arrivals.due_times(pattern, rate, duration, seed=2)).any()


def test_bursts_are_those_of_the_busiest_hour_and_end_with_no_backlog():
    counts = np.bincount((arrivals.due_times("bursts", 100, 3600, seed=0) // 5).astype(int)) / 500
    assert counts.std() == pytest.approx(0.21, abs=0.02)
    assert counts.max() == pytest.approx(1.36, abs=0.02)
    assert np.corrcoef(counts[:-1], counts[1:])[0, 1] == pytest.approx(0.68, abs=0.1)
    assert np.cumsum(counts[::-1] - 1).max() < 0.01


def test_poisson_gaps_are_exponential():
    gaps = np.diff(arrivals.due_times("poisson", 100, 200, seed=0))
    assert gaps.std() / gaps.mean() == pytest.approx(1, abs=0.03)


def test_a_replay_keeps_the_shape_of_the_busiest_stretch(tmp_path):
    trace = read(tmp_path, "offset_s,requests\n0,1\n5,10\n10,30\n15,2\n")

    def bins(start, duration):
        due = arrivals.due_times(arrivals.TraceReplay(trace, start), 43, duration, seed=0)
        assert len(set(due)) == len(due)
        return np.bincount((due // 5).astype(int)).tolist()

    assert bins(None, 10) == pytest.approx([107.5, 322.5], abs=1)
    assert bins(0, 40) == [20, 200, 600, 40] * 2
    assert "from 5 s (40 requests), counts multiplied" in arrivals.describe(
        arrivals.TraceReplay(trace, None), 10
    )


def test_timestamps_finer_than_a_second_are_replayed_as_they_are(tmp_path):
    times = [0, 0.001, 0.001, 0.02, 0.75, 1.5]
    text = "timestamp\n" + "".join(f"{1796119200 + each:.3f}\n" for each in times)
    replay = arrivals.TraceReplay(read(tmp_path, text), 0)
    assert arrivals.due_times(replay, 3, 2, seed=0).tolist() == times
    assert arrivals.due_times(replay, 3, 4, seed=0).tolist() == [*times, *(2 + each for each in times)]
    assert arrivals.due_times(replay, 6, 2, seed=0).tolist() == sorted(times * 2)


def test_a_stretch_with_no_requests_and_a_huge_run_are_refused(tmp_path):
    with pytest.raises(InputError, match="no request in the 3 s from 2 s"):
        arrivals.due_times(arrivals.TraceReplay(read(tmp_path, CLEAN), 2), 10, 3, seed=0)
    with pytest.raises(InputError, match="at most"):
        arrivals.due_times("poisson", 1e9, 1e9, seed=0)
