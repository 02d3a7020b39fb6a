"""`graphtok load` and plain Locust, as real processes against a server on loopback."""

import csv
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from dynamo_graphtok.paths import data_folder
from tests.sizing.server import END, REPLIES, ROLE, TOKEN
from tests.support.families import folder


def traffic():
    return ["--model", "m", "--tokenizer", str(folder("smollm2")), "--context-tokens", "2000"]


def outputs(out):
    with (out / "samples.csv").open() as file:
        return json.loads((out / "result.json").read_text()), list(csv.DictReader(file))


def test_several_processes_share_a_schedule_over_replicas(graphtok, serve, tmp_path):
    servers = [serve(lambda handler, _: handler.stream(ROLE, 0.1, TOKEN, END)) for _ in range(2)]
    flags = [
        "--url",
        servers[0].url,
        "--url",
        servers[1].url + "/v1",
        "--header",
        "Authorization: Bearer k3y",
    ]
    flags += ["--gpus", 2, "--rate-per-gpu", 10, "--duration", 2, "--processes", 3, "--conversations", 12]
    assert graphtok("load", *traffic(), *flags, "--p99", 200, "--out", tmp_path) == 0
    result, rows = outputs(tmp_path)
    assert (result["format"], result["passed"], result["requests"], result["errors"]) == (3, True, 40, 0)
    assert result["ttft_p99_s"] == pytest.approx(max(float(row["ttft_s"]) for row in rows), abs=1e-6)
    assert len(rows) == 40 and min(float(row["ttft_s"]) for row in rows) >= 0.1
    assert sum(len(server.requests) for server in servers) == 12 + 40
    assert all(int(row["replica"]) == int(row["conversation"]) % 2 for row in rows)
    path, headers, _ = servers[1].requests[0]
    assert (path, headers["authorization"]) == ("/v1/chat/completions", "Bearer k3y")
    assert "k3y" not in json.dumps(result)
    assert graphtok("report", tmp_path) == 0
    assert "holds at least 20 req/s" in (tmp_path / "report.md").read_text()


def test_a_mix_of_apis_records_who_served_it_and_warns_of_handovers(graphtok, serve, tmp_path, capsys):
    def reply(handler, _):
        api = handler.path.split("/")[2]
        served = (
            {"x-graphtok-handover": "tool_choice"} if api == "responses" else {"x-graphtok-engine": "gpu"}
        )
        handler.stream(*REPLIES[api], headers=served)

    flags = ["--url", serve(reply).url, "--api", "mix", "--rate", 20, "--duration", 2]
    assert graphtok("load", *traffic(), *flags, "--p99", 200, "--out", tmp_path) == 0
    result, rows = outputs(tmp_path)
    assert result["conversations"] == result["warm_up"]["requests"] == round(20 * 28.3)
    assert set(result["warm_up"]["apis"]) == set(REPLIES) and result["unopened"] == 0
    handed_over = [row["api"] for row in rows if row["handover"] == "tool_choice"]
    assert handed_over == ["responses"] * result["apis"]["responses"]
    assert (
        result["handed_over_share"]
        == len(handed_over) / 40
        == pytest.approx(1 - result["engine_shares"]["gpu"])
    )
    assert "handed over to stock Dynamo (tool_choice)" in capsys.readouterr().out


def test_requests_keep_coming_while_the_server_stalls(graphtok, serve, tmp_path):
    everyone = threading.Barrier(40, timeout=60)
    server = serve(lambda handler, _: (everyone.wait(), handler.stream(TOKEN, END)))
    flags = ["--url", server.url, "--rate", 20, "--duration", 2, "--warm-up", 0, "--timeout", 90]
    assert graphtok("load", *traffic(), *flags, "--p99", 1, "--out", tmp_path) != 0
    result, rows = outputs(tmp_path)
    assert result["errors"] == 0 and not result["passed"]
    assert result["ttft_p99_s"] >= float(rows[-1]["due_s"]) - float(rows[0]["due_s"]) > 1


def test_errors_fail_the_run(graphtok, serve, tmp_path, capsys):
    server = serve(lambda handler, _: handler.stream(b"no such model", status=404))
    flags = ["--url", server.url, "--rate", 10, "--duration", 1, "--conversations", 4]
    assert graphtok("load", *traffic(), *flags, "--p99", 200, "--out", tmp_path) == 1
    assert outputs(tmp_path)[0]["error_messages"] == {"HTTP 404: no such model": 10}
    assert "no such model" in capsys.readouterr().out


def test_a_generator_that_falls_behind_is_invalid(graphtok, serve, tmp_path):
    def reply(handler, _):
        if first.acquire(blocking=False):
            children = psutil.Process().children()
            (locust,) = (child for child in children if child not in before)
            locust.suspend()
            time.sleep(2)
            locust.resume()
        handler.stream(TOKEN, END)

    first, before = threading.Lock(), psutil.Process().children()
    flags = ["--url", serve(reply).url, "--rate", 10, "--duration", 4, "--warm-up", 0]
    assert graphtok("load", *traffic(), *flags, "--p99", 5, "--out", tmp_path) == 3
    assert outputs(tmp_path)[0]["valid"] is False


def test_a_stopped_run_keeps_its_samples_and_leaves_no_process(graphtok, serve, tmp_path):
    def reply(handler, _):
        handler.stream(TOKEN, END)
        if len(server.requests) >= 30 and first.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGTERM)

    first, before, server = threading.Lock(), psutil.Process().children(), serve(reply)
    flags = ["--url", server.url, "--rate", 20, "--duration", 600, "--warm-up", 0]
    assert graphtok("load", *traffic(), *flags, "--out", tmp_path) == 130
    assert (tmp_path / "samples-interrupted.csv").read_text().startswith("due_s,")
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rate", "nan"], "not a number above 0"),
        (["--url", "localhost:8000"], "not a URL"),
        (["--url", "http://a:b@127.0.0.1"], "credentials"),
        (["--header", "A: b\r\nC: d"], "one line"),
        (["--context-tokens", "12"], "not a whole number from 256"),
        (["--arrivals", "steady"], "neither bursts"),
        (["--tokenizer", "."], "cannot load the tokenizer"),
        (["--requests", "missing.jsonl"], "cannot read missing.jsonl"),
        (["--api", "grpc"], "is not chat, messages"),
    ],
)
def test_bad_flags_send_nothing(graphtok, serve, tmp_path, capsys, flags, cause):
    server = serve()
    try:
        status = graphtok("load", *traffic(), "--url", server.url, "--rate", 1, "--out", tmp_path, *flags)
    except SystemExit as refusal:
        status = refusal.code
    assert status == 2 and cause in capsys.readouterr().err and not server.requests


def test_the_locustfile_runs_under_plain_locust(serve, tmp_path):
    server = serve()
    command = [sys.executable, "-m", "locust", "-f", data_folder("load") / "locustfile.py", "--headless"]
    command += ["--host", server.url, "--users", "2", "--rate", "10", "--conversations", "4", *traffic()]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as locust:
        deadline = time.monotonic() + 120
        while len(server.requests) < 20 and locust.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        locust.terminate()
        log = locust.communicate()[1]
    assert len(server.requests) >= 20 and locust.returncode == 0, log
    assert "next turn" in log
