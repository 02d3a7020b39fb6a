import json
import operator
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dynamo_graphtok.frontend.options import split_arguments
from dynamo_graphtok.frontend.process.budget import plan_replicas
from dynamo_graphtok.frontend.process.limits import Limits
from dynamo_graphtok.local import Cluster, Frontend, Model, Script, free_ports
from tests.support.client import events, fold_chunks, open_request
from tests.support.families import expected, folder
from tests.support.pair import metric

EXAMPLES = Path(__file__).parents[2] / "examples"
DEPLOYMENTS = sorted(EXAMPLES.glob("kubernetes/*.yaml"))
CLIENTS = Path(__file__).parents[1] / "cases/clients"


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


deployments = pytest.mark.parametrize("path", DEPLOYMENTS, ids=lambda path: path.stem)


def components(path):
    return yaml.safe_load(path.read_bytes())["spec"]["components"]


@deployments
def test_a_deployment_gives_the_frontend_its_flags_its_memory_and_time_to_drain(path, monkeypatch):
    from dynamo.frontend.main import parse_args

    pod = components(path)[0]["podTemplate"]["spec"]
    (container,) = pod["containers"]
    ours, dynamos = split_arguments(container["args"])
    monkeypatch.setattr(sys, "argv", ["frontend", *dynamos])
    config, limits = parse_args()[0], container["resources"]["limits"]
    assert (config.router_mode, config.enable_anthropic_api) == ("kv", True)
    assert config.http_port == container["readinessProbe"]["httpGet"]["port"]
    assert (ours.device == "cuda") == any(name.startswith("nvidia.com/") for name in limits)
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + ours.drain_seconds

    given = Limits([*range(64)], int(limits["cpu"]), int(limits["memory"].removesuffix("Gi")) << 30)
    plans = plan_replicas(ours, given, has_gpu=ours.device == "cuda")
    assert len(plans) == int(limits["cpu"])
    if ours.device == "cpu":
        assert plans[0].options.cache_bytes > 2000 * 121_000 * 4


def test_the_openai_client_gets_a_real_answer():
    pytest.importorskip("torch")
    done = run("ask.py", "What is the capital of France?")
    assert "Paris" in done.stdout, done.stderr


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
def test_nginx_streams_and_keeps_each_agents_session_on_one_replica(tmp_path):
    with Cluster() as cluster:
        script = Script(expected("smollm2", "one two three"))
        worker = cluster.scripted_worker(Model("m", folder("smollm2")), script=script)
        # Two of the four replicas are down.
        replicas = cluster.frontend(replicas=2, flags=["--router-mode", "kv", "--graphtok-device", "cpu"])
        public, *dead = free_ports(3)
        config = (EXAMPLES / "nginx.conf").read_text()
        for number, port in enumerate([public, *replicas.ports, *dead]):
            config = config.replace(f"127.0.0.1:{8000 + number};", f"127.0.0.1:{port};")
        (tmp_path / "nginx.conf").write_text(config)
        command = ["nginx", "-e", "stderr", "-p", os.fspath(tmp_path), "-c", "nginx.conf"]
        balancer = Frontend(
            cluster.start("nginx", ["-c", f"import os; os.execvp('nginx', {command})"]), [public]
        )
        cluster.wait_ready()
        cluster.wait_until(lambda: balancer.serves(["m"]))

        def send(headers=None, words=500_000):
            body = {"model": "m", "messages": [{"role": "user", "content": "hi " * words}], "stream": True}
            return open_request(balancer.url + "/v1/chat/completions", body, headers)

        def served_by(headers):
            """Send a request with each set of headers, and count the replicas that got any."""
            before = [metric(port, "graphtok_requests_total") for port in replicas.ports]
            for each in headers:
                with send(each, 1) as response:
                    assert fold_chunks(events(response))["content"] == "one two three"
            after = [metric(port, "graphtok_requests_total") for port in replicas.ports]
            return sum(map(operator.ne, before, after))

        for agent in ("claude_code", "codex", "opencode"):
            names = json.loads((CLIENTS / f"{agent}.json").read_bytes())["headers"]
            names = [name for name in names if "session" in name.lower() or "thread" in name]
            assert served_by([dict.fromkeys(names, "one")] * 16) == 1
            assert served_by(dict.fromkeys(names, f"s{number}") for number in range(40)) == 2
        worker.play(Script(script.ids, chunk_delay=3600))
        with send() as response:
            assert next(events(response))["choices"][0]["delta"]["content"] == "one"
