"""Reports of made-up results, written out in format 1: later releases must go on reading them."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from msgspec.json import encode

from dynamo_graphtok.sizing import results
from dynamo_graphtok.sizing.report.fleet import INDEX_BYTES_PER_TOKEN
from tests.support.families import CASES


def usage(frontend_ms, busy=7.8, workers=2.0, others=0.1, gpu=False):
    roles = {"frontend": (frontend_ms, busy, 8192), "workers": (3, workers, 900), "generator": (1, 0.5, 700)}
    keys = ("cpu_ms_per_request", "cores_busy", "memory_mib")
    used = {role: dict(zip(keys, figures, strict=True)) for role, figures in roles.items()}
    used["other_programs"] = {"cores_busy": others}
    return used | ({"gpu": {"busy": 0.05, "memory_mib": 8000, "total_mib": 80000}} if gpu else {})


def run(frontend, passed, context=121_000, interval=10, **use):
    """Eight processes on eight cores. `passed` holds, and 5% more does not."""
    sent = {"requests": 2000, "errors": 0, "error_messages": {}, "kinds": {}}
    sent |= {"request_bytes_mean": 500_000, "prompt_tokens_mean": 125_000}
    cpu_ms = 8000 / passed

    def trial(rate, verdict, p99):
        times = {"ttft_p99_s": p99, "ttft_p99_interval_s": [p99 * 0.9, p99 * 1.1], "ttft_max_s": p99 * 1.2}
        used = usage(cpu_ms, gpu=frontend == "graphtok-gpu", **use)
        outcome = {"verdict": verdict, "stopped_early": False, "usage": used}
        return {"rate": rate, "duration_s": 60, **outcome, **times, **sent}

    traffic = {
        "model": "m",
        "tokenizer": "qwen3",
        "context_tokens": context,
        "conversations": 2000,
        "seed": 0,
    }
    traffic |= {"cold_share": 0.0162, "output_tokens": None, "affinity": "sticky"}
    traffic |= {"requests": None, "as_recorded": False}
    method = {"target_p99_s": 2.0, "duration_s": 60, "arrivals": "bursts", "traffic": traffic, "urls": None}
    method |= {"frontend_cores": 8, "worker_cores": 6, "generator_cores": 2, "workers": 6, "token_ms": 5.0}
    machine = {"date": "2026-01-01", "cpu": "Some CPU", "cores": 16, "memory_gib": 128, "gpu": "Some GPU"}
    return {
        "frontend": frontend,
        "context": context,
        "stream_interval": interval,
        "settings": {"processes": 8},
        "method": method | {"workers_share_generator_cores": False},
        "environment": machine | {"versions": {"ai-dynamo": "1.6.1"}},
        "warm_up": {"rate": passed / 3, **sent, "usage": usage(3 * cpu_ms)},
        "saturation": {"rate": passed * 1.1, **sent, "usage": usage(cpu_ms)},
        "trials": [trial(passed * 1.05, "missed target", 2.6), trial(passed, "pass", 0.8)],
    }


@pytest.fixture
def report(graphtok, tmp_path):
    def make(runs, *flags, **more):
        stored = {"format": 1, "kind": "capacity", "runs": runs, **more}
        (tmp_path / "capacity.json").write_text(json.dumps(stored))
        assert graphtok("report", tmp_path, *flags) == 0
        page, text, data = ((tmp_path / f"report.{kind}").read_text() for kind in ("html", "md", "json"))
        return page, text, json.loads(data)["scenarios"]

    return make


PRICES = [
    "--core-price",
    0.1,
    "--memory-price",
    0.01,
    "--headroom",
    0.25,
    "--rate-per-gpu",
    10,
    "--kv-tokens-per-gpu",
    0,
]
RIVALS = [run("stock-fastokens", 400), run("graphtok-gpu", 800)]


def test_a_fleet_is_sized_and_priced(report):
    _, text, (scenario,) = report(
        RIVALS, *PRICES, "--gpu-price", 2, "--fleets", 1, 1000, "--gpu-billing", "slice"
    )
    ours = scenario["frontends"][0]
    assert (ours["highest_pass_rps"], ours["lowest_failure_rps"], ours["gpus_fed"]) == (800, 840, 80)
    small, large = scenario["fleets"]
    # 12,500 req/s with headroom, at 100 a replica, and a spare. Each has a core, a GiB and 1/80 of a GPU.
    expected = {
        "deployments": 1,
        "replicas": 126,
        "cores": 126,
        "memory_gib": 126,
        "gpus": 1.575,
        "gbit_in": 40,
        "gbit_out": 40,
    }
    assert large["orders"][0] == pytest.approx({"frontend": "graphtok-gpu", **expected, "cost": 13.86 + 3.15})
    assert large["break_even_gpu_price"] == pytest.approx((251 * 0.11 - 13.86) / 1.575)
    assert (small["cheapest"], small["orders"][0]["replicas"]) == ("stock-fastokens", 2)
    first_screen = text.split("\n## ")[0]
    assert "For 1,000 GPUs, run 126 replicas of GraphTok on the GPU, at \\$17.01 an hour." in first_screen
    assert "through chat completions: agent conversations of 121k tokens" in first_screen
    assert (
        "holds 2.00x the requests a core of stock Dynamo with fastokens (likely 1.72x to 2.32x)"
        in first_screen
    )
    assert "holds 800 req/s on 8 cores (likely 760 to 882)" in first_screen
    assert "| GraphTok on the GPU | 10 | 2.00x | 30 |" in text and "placeholder" not in text
    assert "the cheapest from 5 GPUs up" in text


def as_pod(stored):
    return stored | {"settings": {"processes": 8, "one_port": True, "is_pod": True}}


@pytest.mark.parametrize(
    ("stored", "billing", "gpus"),
    [
        (run("graphtok-gpu", 800), "share", 126 / 8 * 800 * 0.35e-3),  # a turn of the GPU for each request
        (as_pod(run("graphtok-gpu", 800)), "share", 17 * (0.05 + 200 * 0.35e-3)),  # and for each round
        (as_pod(run("graphtok-gpu", 800)), "slice", 17 * 0.1),
        (as_pod(run("graphtok-gpu", 800)), "whole", 2),
    ],
)
def test_a_shared_gpu_is_charged_at_what_it_costs_the_engine(report, stored, billing, gpus):
    (scenario,) = report([stored], *PRICES, "--fleets", 1000, "--gpu-billing", billing)[2]
    assert scenario["fleets"][0]["orders"][0]["gpus"] == pytest.approx(gpus)


def test_a_pod_is_scaled_whole_and_has_one_index_of_the_fleets_size(report):
    pod = as_pod(run("graphtok-cpu", 800))
    pod["saturation"]["usage"]["peer"] = {"cpu_ms_per_request": 0.1, "cores_busy": 0.08, "memory_mib": 99}
    pod["method"]["kv_cache_tokens"] = "fitted"
    pod["trials"][1] |= {"conversations": 20_000, "cached_share": 0.96}
    _, text, (scenario,) = report([pod], *PRICES, "--fleets", 990, "--kv-tokens-per-gpu", "2M")
    (order,) = scenario["fleets"][0]["orders"]
    # Following 12,375 req/s takes 15% of a pod's eight cores, which leaves it 683 of its own.
    assert (order["deployments"], order["replicas"], order["cores"]) == (1, 19 + 1, 160)
    indexed = 990 * 2e6 - 20_000 * 125_000 * 0.96
    assert order["memory_gib"] == pytest.approx(20 * (8 + indexed * INDEX_BYTES_PER_TOKEN / 2**30))
    assert "run 20 pods of GraphTok on the CPU" in text


def test_the_first_screen_is_for_the_given_fleet_and_has_the_one_open_chart(report):
    page = report(RIVALS, "--gpus", 48)[0]
    unfolded = page.split("<details>")[0]
    assert "For 48 GPUs, run" in unfolded and (unfolded.count("<figure>"), unfolded.count("<table>")) == (
        1,
        2,
    )


def test_a_lead_over_a_rival_that_the_workers_held_back_is_an_upper_bound(report):
    text = report([run("stock-fastokens", 400, busy=5, workers=5.9), RIVALS[1]])[1]
    assert "holds at most 2.00x" in text and "| ≤ 2.00x |" in text


@pytest.mark.parametrize(
    ("coarse", "row"), [(0, "| 800 | 400–640 | ≥ 1.25x |"), (1, "| 800–1,280 | 400 | ≥ 2.00x |")]
)
def test_a_coarse_search_gives_a_range_and_the_least_lead(report, coarse, row):
    runs = [run("stock-fastokens", 400), run("graphtok-gpu", 800)]
    failure, success = runs[coarse]["trials"]
    failure["rate"] = 1.6 * success["rate"]
    runs[coarse]["saturation"]["rate"] = 2 * success["rate"]
    text = report(runs, "--gpu-billing", "slice")[1]
    assert row in text and "holds at least" in text and "over 25% between the pass and the failure" in text
    bills = re.search(r"\*\*Cost\.\*\* (.*) a month.* Stock with fastokens would cost (.*)\.", text).groups()
    assert [bill.endswith(" or less") for bill in bills] == [coarse == 1, coarse == 0]


@pytest.mark.parametrize(("repeats", "is_unsteady"), [([800, 900], False), ([700, 900], True)])
def test_a_machine_whose_speed_moved_gets_a_caution(report, repeats, is_unsteady):
    ours = run("graphtok-cpu", 800)
    ours["repeats"] = [ours["saturation"] | {"rate": each} for each in repeats]
    assert ("whose speed is steady" in report([ours])[1]) == is_unsteady


def test_a_pass_above_saturation_does_not_count(report):
    lucky = run("graphtok-cpu", 973)
    lucky["saturation"]["rate"] = lucky["warm_up"]["rate"] = 848
    _, text, (scenario,) = report([lucky])
    assert scenario["frontends"][0]["capacity_rps"] == 848 and "passed above saturation" in text


@pytest.mark.parametrize(
    ("rate", "repeats", "is_tie"), [(430, [], True), (480, [], False), (480, [400, 660], True)]
)
def test_a_difference_within_the_noise_is_a_tie(report, rate, repeats, is_tie):
    ours = run("graphtok-cpu", rate)
    ours["repeats"] = [ours["saturation"] | {"rate": each} for each in repeats]
    _, text, (scenario,) = report([run("stock-fastokens", 400), ours])
    assert scenario["frontends"][1]["ties_with_stock"] == is_tie
    assert ("It is a tie with Stock" in text) == ("A tie: GraphTok" in text) == ("| tie |" in text) == is_tie


def test_following_peers_and_their_index_split_a_large_fleet(report):
    ours = run("graphtok-cpu", 800)
    ours["saturation"]["usage"]["peer"] = {"cpu_ms_per_request": 0.1, "cores_busy": 0.08, "memory_mib": 99}
    _, text, (scenario,) = report([ours], *PRICES, "--fleets", 64, 990, "--kv-tokens-per-gpu", "2M")
    measured, large = (fleet["orders"][0] for fleet in scenario["fleets"])
    assert (measured["deployments"], measured["replicas"]) == (1, 9)
    # A quarter of a core follows 2,500 req/s. At 2,475, a replica serves 100 * 0.7525 / 0.92 = 81.8.
    assert (large["deployments"], large["replicas"]) == (5, 5 * (31 + 1))
    assert large["memory_gib"] == pytest.approx(160 * (1 + 198 * 2e6 * INDEX_BYTES_PER_TOKEN / 2**30))
    assert "Split a deployment of GraphTok on the CPU at about 200 GPUs" in text


def test_stock_is_named_when_it_is_the_better_buy(report):
    _, text, (scenario,) = report(RIVALS, *PRICES, "--gpu-price", 50, "--gpu-billing", "whole")
    assert {fleet["cheapest"] for fleet in scenario["fleets"]} == {"stock-fastokens"}
    assert scenario["fleets"][0]["orders"][1]["gpus"] == 1
    assert "replicas of Stock with fastokens" in text and "Stock Dynamo is the better buy" in text
    monthly = 50 * 730 * scenario["fleets"][-2]["orders"][1]["gpus"]
    assert f"of which \\${monthly:,} is for its share of GPUs" in text
    assert "GraphTok on the CPU was not measured" in text


def test_the_docs_chart_is_that_of_the_published_results(graphtok, tmp_path):
    docs = Path(__file__).parents[3] / "docs"
    assert graphtok("report", docs / "bench" / "capacity.json", "--out", tmp_path) == 0
    assert (tmp_path / "capacity.svg").read_bytes() == (docs / "capacity.svg").read_bytes()


def test_the_chart_file_has_every_capacity_on_one_scale(report, tmp_path):
    report([*RIVALS, run("graphtok-gpu", 200, context=512_000), run("<b>&", 100, context=512_000)])
    chart = ElementTree.parse(tmp_path / "capacity.svg").getroot()
    assert [float(bar.get("width")) for bar in chart.findall("{*}rect")] == [400, 200, 100, 50]
    texts = [text.text for text in chart.findall("{*}text")]
    assert texts[2:6] == ["GraphTok on the GPU", "800 (2.00x)", "Stock with fastokens", "400"]
    assert texts[-2:] == ["<b>&", "100"]


def test_the_chart_file_leaves_out_traffic_that_was_only_probed(report, tmp_path):
    report(RIVALS)
    searched = (tmp_path / "capacity.svg").read_text()
    _, text, _ = report([*RIVALS, run("graphtok-gpu", 200, context=512_000) | {"trials": []}])
    assert (tmp_path / "capacity.svg").read_text() == searched
    assert "512k tokens" in text


@pytest.mark.parametrize(
    ("use", "binds"),
    [
        ({}, "frontend CPU"),
        ({"busy": 5, "workers": 5.9}, "the workers"),
        ({"busy": 2, "others": 6}, "other programs"),
        ({"busy": 2}, "slow requests, with cores to spare"),
    ],
)
def test_what_binds(report, use, binds):
    _, text, (scenario,) = report([run("stock", 400, **use)])
    assert scenario["frontends"][0]["binds"] == binds
    assert ("holds at least 400" in text) == (binds == "the workers")


def test_cpu_is_split_between_the_prompt_and_the_reply(report):
    text = report(
        [run("stock", 800), run("stock", 8000 / 14, context=242_000), run("stock", 8000 / 28, interval=1)]
    )[1]
    assert re.search("of 10 ms, about 40% grows with the prompt .* about 20% grows with the reply", text)


def test_unfinished_searches_are_reported_as_such(report):
    failing, untried = run("stock", 10), run("graphtok-cpu", 10)
    del failing["trials"][1], untried["trials"][:]
    page, text, (scenario,) = report([failing, untried])
    assert "no trial has kept" in text and "no rate passed" in page and not scenario["fleets"][0]["orders"]


def test_probes_alone_say_what_binds_and_claim_no_missed_target(report):
    _, text, (scenario,) = report([run("graphtok-cpu", 10) | {"trials": []}])
    assert "no trial has run yet" in text and "no trial has kept" not in text
    assert scenario["frontends"][0]["binds"] == "frontend CPU"


def test_users_text_stays_text_and_the_page_needs_nothing_else(report):
    hostile = '"><script src=x>|[a](b)</script>'
    named = run(hostile, 400, context=hostile)
    named["trials"][0]["error_messages"] = {hostile: 1}
    page, text, _ = report([named], "--title", hostile, "--currency", hostile)
    attributes, tags = set(), set()

    class Collector(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.update(name for name, value in pairs if not (name == "href" and value.startswith("#")))

    Collector().feed(page)
    assert "svg" in tags and not tags & {"script", "link", "img"} and not attributes & {"src", "href"}
    assert r"\<script src=x\>\|\[a\](b)" in text and not re.search(r"(?<!\\)<", text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "not written by"),
        ('{"format": 4, "kind": "capacity"}', "has format 4"),
        ('{"format": 1, "kind": "capacity", "runs": [{}]}', "damaged"),
        ('{"format": 1, "kind": "capacity", "runs": []}', "no run"),
    ],
)
def test_bad_results_get_their_cause(graphtok, tmp_path, capsys, content, cause):
    (tmp_path / "capacity.json").write_text(content)
    assert graphtok("report", tmp_path) == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("late", "busy", "binds"),
    [(0.2, 7.8, "frontend CPU"), (1.0, 7.8, "the load generator"), (0.2, 3, "the load generator")],
)
def test_a_late_generator_is_blamed_unless_a_full_frontend_missed_anyway(report, late, busy, binds):
    stored = run("graphtok-cpu", 400, busy=busy)
    stored["trials"][0] |= {"verdict": "invalid", "send_delay_p99_s": late}
    assert report([stored])[2][0]["frontends"][0]["binds"] == binds


def test_a_lead_is_against_stock_at_its_best(report):
    assert "| 2.00x |" in report(RIVALS)[1]
    tuned = run("stock-fastokens", 500)  # saturates at 550 req/s, for 16 ms a request
    _, text, _ = report(RIVALS, tuning=[tuned])
    assert "| 1.45x |" in text and "| 1.60x |" in text
    assert "saturated rate in tuning: Stock with fastokens" in text


def test_real_results_of_format_1_open_with_no_extra_installed(tmp_path):
    program = (
        "import sys; sys.modules.update(psutil=None, locust=None, dynamo=None, transformers=None);"
        "from dynamo_graphtok.cli import main; sys.exit(main())"
    )
    subprocess.run(
        [sys.executable, "-c", program, "report", CASES / "format1", "--out", tmp_path], check=True
    )
    assert "A tie: GraphTok on the CPU and stock Dynamo" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("name", ["format1/capacity.json", "format1/result.json", "format2/capacity.json"])
def test_every_value_of_an_earlier_format_is_kept(name):
    def values(tree, path=()):
        if not isinstance(tree, dict | list):
            return {(path, tree)}
        branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {each for key, branch in branches for each in values(branch, (*path, key))}

    stored = values(json.loads((CASES / name).read_text()))
    assert len(stored) > 50 and stored <= values(json.loads(encode(results.read(CASES / name))))
