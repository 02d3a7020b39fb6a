"""Start real vLLM, with a scripted model, in a `Cluster`."""

import json
import os
import tempfile
from pathlib import Path

from dynamo_graphtok.local.cluster import ScriptedWorker
from dynamo_graphtok.local.comparison import ask
from dynamo_graphtok.local.models import Model, Script
from dynamo_graphtok.local.processes import HOST, free_ports

ENGINE_FLAGS = ["--enforce-eager", "--no-async-scheduling"]
TOOL_FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
PLUGIN = ["--middleware", "dynamo_graphtok.vllm.Plugin"]
START_SECONDS = 900
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST}


def qwen3(name="qwen3", **options):
    from tests.support.families import folder  # it needs pytest, and the benchmark does not

    config = {"vocab_size": 151936, "bos_token_id": 151643, "dtype": "bfloat16"}
    return Model(name, folder("qwen3"), context_length=262144, config=config, **options)


def start(cluster, name, arguments, *, records=True, env=None, **options):
    """Run Python with `arguments` on the scripted platform."""
    scripts = Path(tempfile.mkdtemp(dir=cluster.folder))
    path = [str(Path(__file__).with_name("scripted")), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {
        "PYTHONPATH": os.pathsep.join(path),
        "SCRIPTED_MODEL": str(scripts),
        "SCRIPTED_MODEL_RECORDS": "1" if records else "",
        "PYTHONDONTWRITEBYTECODE": "",  # compiling vLLM and torch takes longer than starting them
        **OFFLINE,
        **(env or {}),
    }
    worker = ScriptedWorker(cluster.start(name, arguments, env=env, **options), scripts)
    worker.play(Script())
    return worker


def dynamo_worker(cluster, model):
    """Return Python's arguments for a `dynamo.vllm` worker that publishes KV events."""
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{cluster.folder}/kv-events"}
    arguments = ["-m", "dynamo.vllm", "--model", str(cluster.model_folder(model))]
    arguments += ["--served-model-name", model.name, "--dyn-tool-call-parser", "hermes"]
    return [*arguments, "--discovery-backend", "file", "--kv-events-config", json.dumps(events)]


def is_healthy(port):
    try:
        return ask(port, "/health").status == 200
    except OSError:
        return False


class Server:
    """`vllm serve` with `flags`."""

    def __init__(self, cluster, model, flags=(), **options):
        (self.port,) = free_ports()
        self.model = model.name
        arguments = ["-m", "vllm.entrypoints.cli.main", "serve", str(cluster.model_folder(model))]
        arguments += ["--served-model-name", model.name]
        arguments += ["--host", HOST, "--port", str(self.port), *ENGINE_FLAGS, *flags]
        self.worker = start(cluster, "vllm", arguments, **options)

    def is_ready(self):
        return is_healthy(self.port)

    def post(self, path, **body):
        answer = ask(self.port, path, {"model": self.model, **body})
        return answer.status, json.loads(answer.text)
