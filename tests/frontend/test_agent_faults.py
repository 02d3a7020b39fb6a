"""Faults from public bug reports, each with its right value, through the frontend with default settings."""

import copy
import json
import shutil

import pytest

from dynamo_graphtok.local import Cluster, Model, Script
from tests.support.client import fold_chunks
from tests.support.families import CASES, expected, folder, reference
from tests.support.pair import CHAT, QUIET, ask

FILES = (CASES / name for name in ("agent_faults.jsonl", "session_faults.jsonl"))
FAULTS = [json.loads(line) for file in FILES for line in file.read_text().splitlines()]
MODELS = list({json.dumps(fault["model"]): fault["model"] for fault in FAULTS}.values())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def served(number, model, root):
    files = shutil.copytree(folder(model["family"]), root / str(number))
    if changes := model.get("tokenizer_json"):
        edit(files / "tokenizer.json", **changes)
    if tokens := model.get("config_tokens"):
        edit(files / "tokenizer_config.json", added_tokens_decoder={token["id"]: token for token in tokens})
    parsers = {"tool_call_parser": model.get("calls"), "reasoning_parser": model.get("reasoning")}
    return Model(
        str(number), files, chat_template=model.get("template"), config=model.get("config", {}), **parsers
    )


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with Cluster(QUIET) as cluster:
        worker = cluster.scripted_worker(*(served(*each, root) for each in enumerate(MODELS)), record=True)
        flags = ["--enable-anthropic-api", "--graphtok-verify-share", "0"]
        (port,) = cluster.frontend(flags=flags).ports
        cluster.wait_ready()
        yield worker, port


@pytest.mark.parametrize("fault", FAULTS, ids=[fault["kind"] for fault in FAULTS])
def test_the_right_value(rig, fault):
    (worker, port), model, expect, path = rig, fault["model"], fault["expect"], fault.get("path", CHAT)
    worker.forget()
    worker.play(Script(expected(model["family"], fault.get("reply", "Done.")), tokens_per_chunk=1))
    answer = ask(port, path, {"model": str(MODELS.index(model)), **fault["body"], "stream": True})
    assert (answer.status, answer.handover) == (200, None), answer.text
    oracle = reference(model["family"])
    if added := model.get("config_tokens"):
        oracle = copy.deepcopy(oracle)  # other tests share it
        oracle.add_tokens([token["content"] for token in added])
    (request,) = worker.requests()
    if "prompt" in expect:
        assert request["token_ids"] == oracle.encode(expect["prompt"], add_special_tokens=False).ids
    prompt = oracle.decode(request["token_ids"], skip_special_tokens=False)
    assert all(part in prompt for part in expect.get("prompt_has", ())), prompt
    assert not any(part in prompt for part in expect.get("prompt_lacks", ())), prompt
    chunks = [json.loads(line[6:]) for line in answer.text.split("\n") if line.startswith("data: {")]
    reply = {}
    if path == CHAT:
        reply = fold_chunks(chunks)
        reply["calls"] = [[name, json.loads(arguments)] for name, arguments in reply["calls"]]
        (reply["finish"],) = reply["finish"]
    elif path == "/v1/completions":
        reply["content"] = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    if fault["body"].get("continue_final_message"):  # the case leaves out the space that joins the two texts
        reply["content"] = reply["content"].removeprefix(" ")
    wanted = expect.keys() - {"status", "prompt", "prompt_has", "prompt_lacks"}
    assert {name: reply[name] for name in wanted} == {name: expect[name] for name in wanted}
