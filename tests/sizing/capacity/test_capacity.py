import json
import subprocess
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
from msgspec.structs import asdict, replace

from dynamo_graphtok.local import ClusterError
from dynamo_graphtok.local.playback import make_chunks
from dynamo_graphtok.machine import gpu_use
from dynamo_graphtok.paths import data_folder
from dynamo_graphtok.sizing import results
from dynamo_graphtok.sizing.capacity import servers, testbed
from dynamo_graphtok.sizing.loadgen import samples, usage
from dynamo_graphtok.sizing.options import VLLM_WORKERS
from dynamo_graphtok.sizing.wording import scenario_name
from dynamo_graphtok.sizing.workload import streams
from dynamo_graphtok.sizing.workload.traffic import Traffic
from tests.sizing.server import END, TOKEN
from tests.support.families import CASES, folder, reference

QUICK = ["--context-tokens", 2000, "--conversations", 4, "--duration", 0.5, "--min-requests", 5, "--p99", 200]


def stored(out):
    return json.loads((out / "capacity.json").read_text())


def test_a_search_of_a_url_is_resumed_and_refuses_other_settings(graphtok, serve, tmp_path, capsys):
    def reply(handler, _):
        """Answers two runs of warm-up and the trials at 20 and 22 req/s."""
        handler.stream(TOKEN, END, status=200 if len(server.requests) <= 2 * 4 + 10 + 11 else 503)

    server = serve(reply)
    command = ["capacity", "--url", server.url, "--model", "m", "--tokenizer", folder("smollm2"), *QUICK]
    command += [
        "--processes",
        1,
        "--start-rate",
        20,
        "--max-rate",
        99,
        "--precision",
        0.25,
        "--out",
        tmp_path,
    ]
    assert graphtok(*command, "--precision", 0.1, "--max-trials", 2) == 0
    assert graphtok(*command) == 0
    (run,) = stored(tmp_path)["runs"]
    trials = [(trial["rate"], trial["verdict"]) for trial in run["trials"]]
    assert trials[:3] == [(20, "pass"), (22, "pass"), (34.38, "missed target")]
    assert all((tmp_path / trial["samples"]).exists() for trial in run["trials"])
    assert "holds 22 req/s" in capsys.readouterr().out

    sent = len(server.requests)
    assert graphtok(*command) == 0
    assert graphtok(*command, "--seed", 1) == 2
    assert "has seed 0, not 1" in capsys.readouterr().err and len(server.requests) == sent


def test_a_server_that_refuses_everything_ends_the_search(graphtok, serve, tmp_path, capsys):
    server = serve(lambda handler, _: handler.stream(b"no such model", status=404))
    command = ["capacity", "--url", server.url, "--model", "m", "--tokenizer", folder("smollm2"), *QUICK]
    assert graphtok(*command, "--out", tmp_path, "--time-limit", 1) == 4 and not server.requests
    assert graphtok(*command, "--out", tmp_path, "--processes", 1) == 1
    assert "most requests fail: HTTP 404: no such model" in capsys.readouterr().err


def test_local_dynamo_compares_frontends(graphtok, tmp_path):
    pytest.importorskip("dynamo.frontend")
    before = psutil.Process().children()
    command = [
        "capacity",
        "--tokenizer",
        folder("gpt2"),
        "--chat-template",
        data_folder("load") / "gpt2.jinja",
    ]
    command += ["--frontends", "graphtok-cpu", "stock-fastokens", "--frontend-cores", 1]
    command += ["--stock-settings", '{"keep_heap": true, "cache_mib_per_core": 64}']
    command += ["--workers", 2, "--processes", 2, "--token-ms", 1, "--probe", 0.5, "--probes", 1]
    command += ["--start-rate", 10, "--max-trials", 1, "--timeout", 120, *QUICK]
    assert graphtok(*command, "--out", tmp_path) == 0
    assert psutil.Process().children() == before

    runs = results.read(tmp_path).runs
    assert [run.frontend for run in runs] == ["graphtok-cpu", "stock-fastokens"]
    for run in runs:
        (trial,) = run.trials
        assert (trial.verdict, trial.requests, trial.errors) == ("pass", 5, 0)
        assert trial.prompt_tokens_mean == pytest.approx(2000, rel=0.2)
        assert sum(trial.engine_shares.values()) == pytest.approx(1 if run is runs[0] else 0)
        assert run.obeys_interval and not run.settings.replica_sync and run.method.traffic.affinity == "none"
        assert (run.method.kv_cache_tokens, run.method.tool_calls) == ("fitted", True)
        assert run.settings.one_port == run.settings.is_pod == (run is runs[0])
        assert run.cold.cached_share < 0.5 < run.saturation.cached_share
        assert run.cold.kinds.keys() == {"cold start"} and run.saturation.cpu_ms > 0
        used = trial.usage
        assert all(use.memory_mib > 20 for use in (used.frontend, used.workers, used.generator, used.peer))
    assert graphtok("report", tmp_path) == 0
    assert "For 1,000 GPUs, run" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("max_tokens", [214, 3000])
def test_a_scripted_reply_of_any_length_ends_in_a_whole_call(max_tokens):
    script = servers.reply_script(str(folder("gpt2")), 3000, VLLM_WORKERS, 5, calls_tool=True)
    chunks = make_chunks(script, 10, 0, max_tokens)
    ids = [token for chunk in chunks for token in chunk["token_ids"]]
    assert (len(ids), chunks[-1]["finish_reason"]) == (max_tokens, "stop")
    text = reference("gpt2").decode(ids)
    prose, call = text.removesuffix("</tool_call>").split("<tool_call>")
    assert prose.startswith("The test fails") and json.loads(call)["name"] == "read"


def test_fitted_caches_grow_with_the_live_conversations():
    played = []
    server = servers.ServerUnderTest([], workers=[SimpleNamespace(play=played.append)] * 2)
    flags = SimpleNamespace(kv_events="fitted", tool_calls=False, warm_up=0, url=None, header=[], timeout=1)
    frontend = testbed.LoadedFrontend(flags, server, MagicMock(), 1, remembers=True)
    frontend.set_up(testbed.Scenario(Traffic("m", str(folder("gpt2")), 100_000, None), VLLM_WORKERS))
    for live in (16, 4000, 3000):
        frontend.make_live(live)
    assert [script.kv_cache_tokens for script in played[::2]] == [None, None, 300_000_000, 300_000_000]


class FakeFrontend:
    """Saturates at 100 req/s, or 110 with a cache, and passes any trial, as a short one would."""

    def __init__(self, log, name, settings):
        self.log, self.name, self.runner = log, name, self
        self.limit = 110 if settings.cache_mib_per_core else 100

    def wait_ready(self):
        if self.name == "stock":
            raise ClusterError("it cannot load the model")

    def set_up(self, scenario):
        self.scenario = scenario

    def make_live(self, conversations):
        self.live = conversations

    set_live = make_live

    def opening_seconds(self, *_):
        return 0

    def probe(self, seconds, cold_share=0):
        self.log.append((self.name, "cold" if cold_share else "probe", self.live, self.scenario))
        return results.Probe(**asdict(samples.summarize([])) | {"rate": self.limit})

    def trial(self, pattern, rate, *_):
        self.log.append((self.name, rate, self.live, self.scenario))
        sent = [samples.Sample(0, 0, 0.1, 0.1, "next turn", 0, 0, 100, 25, "")]
        return replace(samples.judge(sent, 2, 30), rate=rate), sent


@pytest.fixture
def faked(graphtok, tmp_path, monkeypatch):
    """`faked(*flags)` runs `capacity` on fake frontends, and gives its status and their steps."""

    def run(*flags):
        log = []
        monkeypatch.setattr(
            testbed.Testbed, "start", lambda _, *which: nullcontext(FakeFrontend(log, *which))
        )
        monkeypatch.setattr(streams, "prepare", lambda traffic: None)
        return graphtok(
            "capacity", "--tokenizer", "fake", "--frontend-cores", 1, "--out", tmp_path, *flags
        ), log

    return run


def test_frontends_alternate_up_to_saturation_with_the_live_conversations_of_each_rate(faked, capsys):
    status, log = faked("--frontends", "graphtok-gpu", "stock", "graphtok-cpu", "--probes", 2)
    assert status == 1 and "stock failed: it cannot load" in capsys.readouterr().err
    assert [name[9:] for name, *_ in log] == [
        "gpu",
        "cpu",
        "cpu",
        "gpu",
        "gpu",
        "cpu",
        "cpu",
        "gpu",
        "gpu",
        "cpu",
    ]
    steps = [(step, live) for name, step, live, _ in log if name == "graphtok-cpu"]
    assert steps == [("cold", 16), ("probe", 2830), ("probe", 2830), (90, 2547), (99, 2802)]
    assert faked("--frontends", "graphtok-gpu", "graphtok-cpu") == (0, [])


def test_traffic_with_no_next_turns_is_probed_with_none(faked):
    _, log = faked("--frontends", "graphtok-cpu", "--cold-share", 1, "--probes", 2, "--max-trials", 0)
    assert [step for _, step, *_ in log] == ["cold"] * 3


@pytest.mark.parametrize(("cold_share", "expected"), [(1, 400), (0.5, 160)])
def test_a_slow_first_probe_counts_only_if_no_other_had_new_conversations(
    faked, monkeypatch, capsys, cold_share, expected
):
    rates = iter([100, 390, 410])

    def probe(_frontend, _seconds, cold_share=0):
        kinds = {"cold start" if cold_share else "next turn": 1}
        return results.Probe(**asdict(samples.summarize([])) | {"rate": next(rates), "kinds": kinds})

    monkeypatch.setattr(FakeFrontend, "probe", probe)
    faked("--frontends", "graphtok-cpu", "--cold-share", cold_share, "--probes", 2, "--max-trials", 0)
    assert capsys.readouterr().out.endswith(f"saturates at {expected}\n")


def test_stock_is_tuned_for_each_context_and_variants_run_at_the_first(faked, tmp_path):
    flags = ["--context-tokens", "2k", "3k", "--stream-interval", "vllm", 10, "--api", "chat", "mix"]
    assert faked("--frontends", "stock-fastokens", *flags)[0] == 0
    found = results.read(tmp_path)
    assert [scenario_name(run) for run in found.runs] == [
        "2k tokens, chat completions",
        "2k tokens, chat completions, 10-token chunks",
        "2k tokens, chat completions + Messages + Responses",
        "3k tokens, chat completions",
    ]
    assert {run.settings.cache_mib_per_core for run in found.runs} == {2048}
    assert [entry.context for entry in found.tuning] == [2000] * 3 + [3000] * 3


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_results_of_an_earlier_format_are_never_written_over(faked, tmp_path, capsys, name):
    old = (CASES / name / "capacity.json").read_bytes()
    (tmp_path / "capacity.json").write_bytes(old)
    assert faked() == (2, []) and "use another --out" in capsys.readouterr().err
    assert (tmp_path / "capacity.json").read_bytes() == old


@pytest.mark.parametrize(
    "figures", ["81559, 400, [N/A]", "[Insufficient Permissions], [Insufficient Permissions], [N/A]"]
)
def test_a_gpu_that_withholds_its_use_is_still_tested(faked, nvidia_smi, tmp_path, figures):
    nvidia_smi(figures)
    faked()
    first = results.read(tmp_path).runs[0]
    assert (first.frontend, first.environment.gpu, gpu_use()) == ("graphtok-gpu", "0", None)


def test_the_meter_counts_descendants_and_the_gpu(nvidia_smi):
    nvidia_smi("81559, 400, 0")
    idle = gpu_use()
    nvidia_smi("81559, 1400, 12")

    burn = "import time\nwhile time.process_time() < 1.2: pass\nprint(flush=True)\ninput()"
    parent = f"import subprocess, sys; input(); subprocess.run([sys.executable, '-c', {burn!r}])"
    with subprocess.Popen(
        [sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        with usage.Meter({"frontend": [process.pid]}, idle) as meter:
            start = time.monotonic()
            process.stdin.write(b"\n")
            process.stdin.flush()
            process.stdout.readline()
        process.communicate(b"\n")
    summary = meter.summary(100, start, time.monotonic())
    assert summary.frontend.cpu_ms_per_request == pytest.approx(12, abs=2)
    assert asdict(summary.gpu) == {"busy": pytest.approx(0.12), "memory_mib": 1000, "total_mib": 81559}
