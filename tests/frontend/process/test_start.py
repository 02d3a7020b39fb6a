"""The command line, and what is said when the frontend cannot start."""

import http.client
import json
import shutil
import ssl
import subprocess
import sys

import pytest

from dynamo_graphtok.frontend.options import FrontendOptions, split_arguments
from dynamo_graphtok.local import Cluster, Model, free_ports
from tests.chat.rendering.cases import ASK
from tests.support.families import folder
from tests.support.pair import BY_STOCK, CHAT, QUIET, ask


def run(*arguments, **keywords):
    command = [sys.executable, "-m", "dynamo_graphtok.frontend", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)


def test_our_flags_are_taken_out_and_dynamos_are_left(monkeypatch):
    monkeypatch.setenv("GRAPHTOK_HISTORY_BYTES", "3 MiB")
    options, rest = split_arguments(
        ["--router-mode", "kv", "--graphtok-cache-bytes=2G", "-i", "--graphtok-device", "cuda:1"]
    )
    assert options == FrontendOptions(device="cuda:1", cache_bytes=2 << 30, history_bytes=3 << 20)
    assert rest == ["--router-mode", "kv", "-i"]
    assert FrontendOptions().verify_share > 0


@pytest.mark.parametrize(
    "flag", ["device=gpu", "replicas=0", "cache-bytes=-1", "verify-share=nan", "max-queue=x"]
)
def test_a_bad_value_names_its_flag(flag, capsys):
    with pytest.raises(SystemExit):
        split_arguments([f"--graphtok-{flag}"])
    assert f"argument --graphtok-{flag.split('=')[0]}:" in capsys.readouterr().err


def test_help_lists_both_sets_of_flags():
    text = run("--help").stdout
    assert "--graphtok-replicas" in text
    assert "--router-mode" in text


def test_a_dynamo_without_the_hook_is_named(tmp_path):
    (tmp_path / "dynamo/frontend").mkdir(parents=True)
    for name in ("__init__.py", "frontend/__init__.py", "frontend/main.py"):
        (tmp_path / "dynamo" / name).write_text("def main(): ...\n")
    (tmp_path / "ai_dynamo-0.4.0.dist-info").mkdir()
    (tmp_path / "ai_dynamo-0.4.0.dist-info/METADATA").write_text("Name: ai-dynamo\nVersion: 0.4.0\n")
    ended = run(cwd=tmp_path)
    assert ended.returncode == 1
    assert "Dynamo 0.4.0 lacks the chat_engine_factory hook" in ended.stderr


def test_an_untested_minor_release_of_dynamo_needs_a_flag(tmp_path):
    (tmp_path / "ai_dynamo-1.7.0.dist-info").mkdir()
    (tmp_path / "ai_dynamo-1.7.0.dist-info/METADATA").write_text("Name: ai-dynamo\nVersion: 1.7.0\n")
    refused = run("--help", cwd=tmp_path)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "this is Dynamo 1.7.0" in refused.stderr
    assert "--graphtok-allow-untested-dynamo" in refused.stderr
    allowed = run("--graphtok-allow-untested-dynamo", "--help", cwd=tmp_path)
    assert (allowed.returncode, "--router-mode" in allowed.stdout) == (0, True)


def test_a_card_that_cannot_be_read_ends_the_frontend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "newer_cards.py").write_text(
        "from dynamo_graphtok.frontend.models import registry\n"
        "from dynamo_graphtok.frontend.process import launch\n"
        "from dynamo_graphtok.frontend.process.main import main\n"
        "registry.read_card = lambda _: {}['renamed_field']\n"
        "launch.REPLICA_MODULE = 'newer_cards'\n"
        "main()"
    )
    with Cluster(QUIET) as cluster:
        cluster.scripted_worker(Model("m", folder("smollm2")))
        flags = ["--graphtok-replicas", "1", "--http-port", str(free_ports()[0])]
        process = cluster.start("frontend", ["-m", "newer_cards", *flags])
        assert process.popen.wait(200) == 2
        assert "Cannot read the card of m" in process.log()
        assert "renamed_field" in process.log()


def test_a_gpu_that_was_demanded_and_is_missing_ends_the_frontend():
    with Cluster(QUIET) as cluster:
        cluster.scripted_worker(Model("m", folder("smollm2")))
        process = cluster.frontend(flags=["--graphtok-device", "cuda:99"]).process
        assert process.popen.wait(200) == 2
        assert "Cannot use --graphtok-device cuda:99" in process.log()


def test_a_model_without_a_template_serves_only_completions():
    with Cluster(QUIET) as cluster:
        cluster.scripted_worker(Model("m", folder("gpt2")))
        (port,) = cluster.frontend().ports
        cluster.wait_ready()
        refused = ask(port, CHAT, {"model": "m", "messages": [ASK]})
        assert (refused.status, refused.handover) == (404, None) and "no chat template" in refused.text
        served = ask(port, "/v1/completions", {"model": "m", "prompt": "a"})
        assert (served.status, served.handover) == (200, None)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_mutual_tls(tmp_path):
    certificate, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    anonymous, known = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(certificate, key)
    (port,) = free_ports()

    def status(context, **fields):
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=100, context=context)
        try:
            body = json.dumps({"model": "m", "messages": [ASK], **fields})
            connection.request("POST", CHAT, body, {"content-type": "application/json"})
            return connection.getresponse().status
        except OSError:
            return None
        finally:
            connection.close()

    with Cluster(QUIET) as cluster:
        cluster.scripted_worker(Model("m", folder("smollm2")))
        flags = [
            "--graphtok-max-replicas=2",
            "--http-port",
            str(port),
            "--tls-cert-path",
            certificate,
            "--tls-client-ca-cert-path",
            certificate,
        ]
        process = cluster.start(
            "frontend", ["-m", "dynamo_graphtok.frontend", *flags], env={"DYN_TLS_KEY_PATH": key}
        )
        cluster.wait_until(lambda: status(known) == 200, 300)
        assert status(known, **BY_STOCK) == 200
        assert status(anonymous) is None
        assert "Traceback" not in process.log()
