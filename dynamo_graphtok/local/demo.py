"""Send long agent requests through real Dynamo on loopback, and show what happened to each."""

import argparse
import json
import re
import signal
import sys
import time
from pathlib import Path

from dynamo_graphtok.errors import InputError, TokenizerFileError
from dynamo_graphtok.frontend.process.gpu import gpu_problem
from dynamo_graphtok.inputs.requests import ChatBody, read_requests

from .cluster import Cluster, Frontend
from .comparison import CHAT, Answer, ask
from .conversations import source_conversation
from .models import Model
from .processes import HOST, ClusterError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SERVED_NAME = "demo"
_REPLY_TOKENS = 16
_KV_EVENT_SECONDS = 0.3  # for a worker's KV events to reach the router, as they do while an agent's tool runs
_ROW = "{:>4}  {:>9}  {:<8}  {:>11}  {:<16}  {:>10}"


def _send(frontend: Frontend, request: ChatBody) -> Answer:
    replaced = ("stream", "stream_options", "max_tokens", "max_completion_tokens")
    body = {key: value for key, value in request.items() if key not in replaced}
    body.update(model=_SERVED_NAME, max_tokens=_REPLY_TOKENS)
    return ask(frontend.ports[0], CHAT, body)


def _last_worker(frontend: Frontend) -> str:
    """Find the worker of the latest request in the router's log, the only place where Dynamo names it."""
    chosen = re.findall(r"Selected worker.*?worker_id=(\d+)", frontend.process.log())
    return f"{int(chosen[-1]):x}" if chosen else "?"


def _replay(frontend: Frontend, requests: list[ChatBody]) -> int:
    """Print a row for each request, and return how many failed."""
    failures = 0
    print(_ROW.format("turn", "tokens", "engine", "tokenize ms", "worker", "prefix hit"))
    for turn, request in enumerate(requests, 1):
        response = _send(frontend, request)
        if response.status != 200:
            print(f"{turn:>4}  failed with {response.status}: {response.text}")
            failures += 1
            continue
        usage = json.loads(response.text)["usage"]
        tokens = usage["prompt_tokens"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        engine = response.headers.get("x-graphtok-engine", "stock")
        milliseconds = response.headers.get("x-graphtok-tokenize-ms", "-")
        row = _ROW.format(
            turn, f"{tokens:,}", engine, milliseconds, _last_worker(frontend), f"{cached / tokens:.1%}"
        )
        reason = response.handover
        print(f"{row}  handed over: {reason}" if reason else row, flush=True)
        time.sleep(_KV_EVENT_SECONDS)
    return failures


def _has_chat_template(folder: Path) -> bool:
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    return bool(settings.get("chat_template")) or (folder / "chat_template.jinja").exists()


def _device_note() -> str:
    if problem := gpu_problem("auto"):
        return f"No GPU is in use, so the CPU engine gives the ids.\n  ({problem})"
    return "The GPU is in use."


def run(tokenizer: str, requests_path: Path | None) -> int:
    requests = read_requests(requests_path) if requests_path else None
    model = Model(_SERVED_NAME, tokenizer)
    with Cluster({"DYN_LOG": "info"}) as cluster:
        folder = cluster.model_folder(model)
        if not _has_chat_template(folder):
            raise TokenizerFileError(f"{tokenizer} has no chat template, and the demo sends chat requests")
        print(
            f"Starting Dynamo on {HOST}: this frontend, KV routing and two mockers for {tokenizer}",
            flush=True,
        )
        for _ in range(2):
            cluster.mocker(model, flags=["--speedup-ratio", "0", "--num-gpu-blocks-override", "65536"])
        cluster.wait_ready()  # the workers first, so that the router knows both from its first request
        print(_device_note(), flush=True)
        frontend = cluster.frontend(flags=["--router-mode", "kv"])
        requests = requests or source_conversation(folder / "tokenizer.json")
        cluster.wait_ready()
        return _replay(frontend, requests)


def main() -> None:
    parser = argparse.ArgumentParser("python -m dynamo_graphtok.local.demo", description=__doc__)
    parser.add_argument("--requests", type=Path, metavar="FILE", help="chat requests, as JSON or JSON Lines")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="Hugging Face name or folder (default: %(default)s)"
    )
    arguments = parser.parse_args()
    try:
        if failures := run(arguments.model, arguments.requests):
            sys.exit(f"error: {failures} of the requests failed")
    except (ClusterError, InputError, TokenizerFileError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
