"""This project's frontend before a real `python -m dynamo.vllm`."""

import itertools
import json

import pytest

from dynamo_graphtok.local.cluster import Cluster
from dynamo_graphtok.local.models import Script
from tests.support.client import events, fold_chunks, open_request
from tests.support.families import expected, reference
from tests.support.pair import ANTHROPIC, CHAT, RESPONSES

from .direct import ask_worker
from .servers import ENGINE_FLAGS, START_SECONDS, dynamo_worker, qwen3, start

END = 151645  # <|im_end|>
TEXT = " ".join(f"Step {number} is done, héllo 世界." for number in range(12))
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
QUESTION = [{"role": "user", "content": "What is done? " * 2000}]
PROMPT = f"<|im_start|>user\n{QUESTION[0]['content']}<|im_end|>\n<|im_start|>assistant\n"
SECONDS_PER_TOKEN, MERGE_MS = 0.01, 300


class Deployment:
    def __init__(self, cluster):
        self.cluster, model = cluster, qwen3()
        arguments = [*dynamo_worker(cluster, model), *ENGINE_FLAGS]
        self.worker = start(cluster, "dynamo-vllm", arguments, serves=[model.name])
        flags = ["--router-mode", "kv", "--enable-anthropic-api"]
        self.stock = cluster.frontend(stock=True, flags=flags)
        self.ours = cluster.frontend(flags=[*flags, "--graphtok-merge-ms", str(MERGE_MS)])
        cluster.wait_ready(START_SECONDS)
        self._seeds = itertools.count(1)

    def chat(self, reply=TEXT, frontend=None, **fields):
        """Stream a reply. Return it folded, with the hand-over's reason and what the engine got and gave."""
        seed = next(self._seeds)
        self.play(reply, seed)
        body = {"model": "qwen3", "messages": QUESTION, "seed": seed, "stream": True, **fields}
        body["stream_options"] = {"include_usage": True}
        with open_request((frontend or self.ours).url + CHAT, body) as response:
            assert response.status == 200, response.read()
            folded = fold_chunks(events(response))
        (request,) = (each for each in self.worker.requests() if each["seed"] == seed)
        chunks = [each["tokens"] for each in self.worker._records("chunks") if each["seed"] == seed]
        return {**folded, **request, "chunks": chunks, "handover": response.headers["x-graphtok-handover"]}

    def play(self, reply, seed=None):
        ids = [*expected("qwen3", reply), END]
        self.worker.play(Script(ids, chunk_delay=SECONDS_PER_TOKEN), seed=seed)


@pytest.fixture(scope="module")
def deployment():
    with Cluster() as cluster:
        deployment = Deployment(cluster)
        for _ in range(2):  # the frontend measures the pace
            deployment.chat()
        yield deployment


def counts(reply):
    return reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]


def test_the_first_token_comes_alone_and_the_rest_in_chunks_of_the_size_asked_for(deployment):
    reply = deployment.chat()
    interval, (first, *middle, last) = reply["stream_interval"], reply["chunks"]
    assert reply["handover"] is None
    assert 1 < interval <= MERGE_MS / 1000 / SECONDS_PER_TOKEN
    assert (first, set(middle)) == (1, {interval})
    assert 0 < last <= interval
    assert sum(reply["chunks"]) == len(expected("qwen3", TEXT)) + 1


def test_the_packed_ids_the_text_and_the_usage_equal_stocks(deployment):
    ours, stock = deployment.chat(), deployment.chat(frontend=deployment.stock)
    assert stock["stream_interval"] is None
    assert ours["token_ids"] == stock["token_ids"] == expected("qwen3", PROMPT)
    assert ours["content"] == stock["content"] == TEXT
    assert ours["finish"] == stock["finish"] == ["stop"]
    assert ours["usage"] == stock["usage"]
    assert counts(ours) == (len(ours["token_ids"]), len(expected("qwen3", TEXT)) + 1)
    assert ours["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.parametrize("stop", ["p 1 is", "Step 3", "界. Step 7"])
def test_a_stop_string_inside_a_chunk_ends_the_text_and_the_count_as_on_stock(deployment, stop):
    ours, stock = deployment.chat(stop=stop), deployment.chat(stop=stop, frontend=deployment.stock)
    assert ours["stream_interval"] > 1
    assert ours["content"] == stock["content"] == TEXT[: TEXT.index(stop)]
    assert ours["finish"] == stock["finish"] == ["stop"]
    assert counts(ours) == counts(stock)


def test_max_tokens_inside_a_chunk_is_exact(deployment):
    reply = deployment.chat(max_tokens=9)
    assert reply["content"] == reference("qwen3").decode(expected("qwen3", TEXT)[:9])
    assert (reply["finish"], counts(reply)[1]) == (["length"], 9)


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_tool_call_passes_vllms_grammar_for_the_default_structural_tag(deployment, choice):
    fields = {"tools": TOOLS, "tool_choice": choice}
    ours, stock = deployment.chat(CALL, **fields), deployment.chat(CALL, deployment.stock, **fields)
    assert json.loads(ours["structural_tag"]) == json.loads(stock["structural_tag"])
    assert ours["token_ids"] == stock["token_ids"]
    assert [(name, json.loads(text)) for name, text in ours["calls"]] == [("weather", {"city": "Oslo"})]
    assert ours["finish"] == stock["finish"] == ["tool_calls"]
    assert ours["handover"] is None


def test_a_response_format_is_served_here(deployment):
    text, form = '{"city": "Oslo"}', {"type": "json_schema", "json_schema": {"name": "c", "schema": SCHEMA}}
    reply = deployment.chat(text, response_format=form)
    assert (reply["handover"], reply["content"], reply["finish"]) == (None, text, ["stop"])
    assert (
        reply["json_schema"] == deployment.chat(text, deployment.stock, response_format=form)["json_schema"]
    )
    assert reply["json_schema"] == SCHEMA


def test_a_structural_tag_binds_the_model_also_as_a_json_string(deployment):
    tag = deployment.chat(CALL, tools=TOOLS)["structural_tag"]
    request = {"model": "qwen3", "token_ids": [5] * 40, "stop_conditions": {"stop_token_ids_hidden": [END]}}
    request["sampling_options"] = {"guided_decoding": {"structural_tag": tag}}
    for reply, is_allowed in ((CALL, True), (CALL.replace("weather", "climate"), False)):
        deployment.play(reply)
        chunks = ask_worker(deployment.cluster, "local.backend.generate", request)
        assert deployment.worker.requests()[-1]["structural_tag"] == tag
        assert (chunks[-1]["finish_reason"] == "stop") == is_allowed, chunks[-1]


def test_choices_and_logprobs_come_through_vllm(deployment):
    deployment.play(TEXT)
    body = {"model": "qwen3", "messages": QUESTION, "n": 2, "logprobs": True, "top_logprobs": 2}
    with open_request(deployment.ours.url + CHAT, body) as response:
        choices = json.load(response)["choices"]
    assert [(choice["index"], choice["message"]["content"]) for choice in choices] == [(0, TEXT), (1, TEXT)]
    for choice in choices:
        entries = choice["logprobs"]["content"]
        assert [entry["token_id"] for entry in entries] == [*expected("qwen3", TEXT), END]
        assert {tuple(top["logprob"] for top in entry["top_logprobs"]) for entry in entries} == {(-1, -2)}


def test_a_handed_over_request_gets_the_same_ids_and_reply(deployment):
    reply = deployment.chat(nvext={"extra_fields": ["worker_id"]})
    assert reply["handover"] == "nvext_extra_fields"
    assert reply["token_ids"] == expected("qwen3", PROMPT)
    assert (reply["content"], reply["finish"]) == (TEXT, ["stop"])


def test_messages_and_responses_ask_for_chunks_too(deployment):
    deployment.play(TEXT)
    for path, fields, text in [
        (ANTHROPIC, {"messages": QUESTION, "max_tokens": 500}, lambda reply: reply["content"]),
        (RESPONSES, {"input": QUESTION}, lambda reply: reply["output"][0]["content"]),
    ]:
        with open_request(deployment.ours.url + path, {"model": "qwen3", **fields}) as response:
            assert text(json.load(response))[0]["text"] == TEXT
        assert deployment.worker.requests()[-1]["stream_interval"] > 1
