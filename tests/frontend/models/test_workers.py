"""One replica before workers that come, go and differ, with default settings and with tracing."""

import asyncio
import collections
import contextlib
import json
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest

from dynamo_graphtok.local import Cluster, Model, Script
from tests.chat.rendering.cases import ASK, says
from tests.support.families import expected, folder
from tests.support.pair import BY_STOCK, CHAT, QUIET, ask, begin, metric

MODEL = Model("m", folder("smollm2"))
TRACE = "0123456789abcdef0123456789abcdef"


def chat(model="m", **fields):
    return {"model": model, "messages": [ASK], **fields}


@pytest.fixture(scope="module")
def rig():
    with Cluster({**QUIET, "DYN_LOGGING_JSONL": "1"}) as cluster:
        worker = cluster.scripted_worker(MODEL, record=True)
        frontend = cluster.frontend(
            flags=["--migration-limit", "2", "--namespace-prefix", "local", "--graphtok-verify-share", "0"]
        )
        cluster.wait_ready()
        yield SimpleNamespace(cluster=cluster, worker=worker, frontend=frontend, port=frontend.ports[0])


def start_named(rig, namespace, name, template, adapter=""):
    files = rig.cluster.model_folder(Model(f"{namespace} {name}", folder("smollm2"), chat_template=template))
    arguments = [Path(__file__).with_name("named_worker.py"), namespace, name, files, adapter]
    worker = rig.cluster.start("named", [*map(str, arguments)], serves=[name, *filter(None, [adapter])])
    rig.cluster.wait_ready()
    return worker


def heard(rig, name, **fields):
    """What a `named_worker` got for a request."""
    answer = ask(rig.port, CHAT, chat(name, **fields))
    assert (answer.status, answer.handover) == (200, "nvext_extra_fields" if fields else None), answer.text
    return json.loads((rig.cluster.folder / "heard.json").read_text())


def test_a_thousand_small_requests_at_once_are_all_served(rig):
    async def burst():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def one():
                async with session.post(rig.frontend.url + CHAT, json=chat()) as response:
                    return response.status

            return await asyncio.gather(*(one() for _ in range(1000)))

    assert collections.Counter(asyncio.run(burst())) == {200: 1000}
    assert metric(rig.port, "graphtok_queue_bytes") == 0


def test_the_worker_gets_the_clients_trace_id_and_metadata(rig):
    request_id = "123e4567-e89b-12d3-a456-426614174000"
    headers = {"x-dynamo-request-id": request_id, "x-dynamo-meta-team": "a", "x-dynamo-meta-key": "Bearer b"}
    before = metric(rig.port, "dynamo_frontend_requests_total")
    rig.worker.forget()
    answer = ask(
        rig.port,
        CHAT,
        chat(),
        {**headers, "traceparent": f"00-{TRACE}-0123456789abcdef-01", "x-request-id": "r"},
    )
    assert (answer.handover, json.loads(answer.text)["id"]) == (None, f"chatcmpl-{request_id}")
    assert answer.headers["x-request-id"] == "r"
    (got,) = rig.worker.requests()
    assert (got["id"], got["context"]) == (request_id, {"trace_id": TRACE, "metadata": {"team": "a"}})
    assert metric(rig.port, "dynamo_frontend_requests_total") == before + 1


def test_a_request_id_alone_begins_no_trace(rig):
    assert ask(rig.port, CHAT, chat(), {"x-request-id": "untraced"}).headers["x-request-id"] == "untraced"
    traced = {"x-request-id": "with-a-parent", "traceparent": f"00-{TRACE}-0123456789abcdef-01"}
    for fields in ({}, BY_STOCK):
        rig.worker.forget()
        assert ask(rig.port, CHAT, chat(**fields), traced).status == 200
        assert rig.worker.requests()[0]["context"]["trace_id"] == TRACE
    (log,) = rig.cluster.folder.glob("frontend-*.log")  # Dynamo's server logs the id of all that it gets
    rig.cluster.wait_until(lambda: "with-a-parent" in log.read_text())
    assert "untraced" not in log.read_text()


def test_workers_are_asked_for_chunks_that_fit_the_merge_time(rig):
    rig.worker.play(Script(range(1000, 1011), tokens_per_chunk=1, chunk_delay=0.02), seed=1)
    rig.worker.forget()
    for _ in range(2):
        assert ask(rig.port, CHAT, chat(seed=1, stream=True)).status == 200
    assert 1 < rig.worker.requests()[1]["extra_args"]["sampling_options"]["stream_interval"] <= 7


def test_a_worker_that_takes_text_gets_whole_conversations_and_holds_no_place(rig):
    gate, script = rig.cluster.folder / "gate", str(Path(__file__).with_name("text_worker.py"))
    worker = rig.cluster.start(
        "text", [script, str(rig.cluster.model_folder(MODEL)), str(gate)], serves=["text"]
    )
    rig.cluster.wait_ready()
    messages = [says("user", f"Message {number}") for number in range(30)]
    assert ask(rig.port, CHAT, chat(messages=messages)).status == 200
    gate.touch()
    with contextlib.closing(begin(rig.port, CHAT, chat("text", messages=[*messages, ASK], seed=1))) as held:
        rig.cluster.wait_until(gate.with_name("waiting-1").exists)
        assert metric(rig.port, "graphtok_queue_depth") == 0
        gate.unlink()
        assert json.load(held.getresponse())["choices"][0]["message"]["content"] == "31"
    worker.stop()


def test_a_reply_moves_to_another_worker_when_its_own_dies(rig):
    script = Script(range(1000, 1020), tokens_per_chunk=1, chunk_delay=0.2)
    model = Model("moving", folder("smollm2"))
    workers = [rig.cluster.scripted_worker(model, script=script, record=True) for _ in range(2)]
    rig.cluster.wait_ready()

    def has_reached_both():  # the model is listed as soon as either is known
        ask(rig.port, CHAT, chat("moving", max_tokens=1))
        return all(worker.requests() for worker in workers)

    rig.cluster.wait_until(has_reached_both)
    for worker in workers:
        worker.forget()
    with contextlib.closing(begin(rig.port, CHAT, chat("moving", stream=True, max_tokens=12))) as connection:
        response = connection.getresponse()
        assert b'"content"' in response.readline()
        first, second = sorted(workers, key=lambda worker: not worker.requests())
        first.process.stop(signal.SIGKILL)
        assert b'"finish_reason":"length"' in response.read()
    (begun,), (resumed,) = first.requests(), second.requests()
    assert resumed["token_ids"][: len(begun["token_ids"]) + 1] == [*begun["token_ids"], 1000]
    second.process.stop()


def test_an_adapter_is_served_under_its_name_with_the_base_models_tokenizer(rig):
    worker = start_named(rig, "local", "base", "A", adapter="tuned")
    for name, adapter in [("base", None), ("tuned", "tuned"), ("tuned", "tuned"), ("base", None)]:
        assert heard(rig, name) == {"namespace": "local", "ids": expected("smollm2", "A"), "adapter": adapter}
    worker.stop()


def test_each_of_a_models_worker_sets_gets_the_prompt_of_its_own_template(rig):
    """As during a rolling update."""
    workers = {name: start_named(rig, name, "rolling", name) for name in ("local-old", "local-new")}
    seen = set()

    def has_reached_both():
        for fields in ({}, *[BY_STOCK] * 10):
            got = heard(rig, "rolling", **fields)
            assert got["ids"] == expected("smollm2", got["namespace"])
            seen.add((got["namespace"], bool(fields)))
        return len(seen) == 4

    rig.cluster.wait_until(has_reached_both)
    workers["local-old"].stop()
    assert {heard(rig, "rolling")["namespace"] for _ in range(10)} == {"local-new"}
    workers["local-new"].stop()


def assert_a_twin_is_cheap(rig, replica):
    before = replica.memory_info().rss
    worker = rig.cluster.scripted_worker(Model("twin", folder("qwen3")))
    rig.cluster.wait_until(lambda: ask(rig.port, CHAT, chat("twin")).status == 200, 200)
    assert replica.memory_info().rss - before < 25 << 20
    worker.process.stop()
    rig.cluster.wait_until(lambda: "has no worker" in ask(rig.port, CHAT, chat("twin")).text, 30)


def test_a_model_goes_with_its_last_worker_and_leaves_no_memory_behind(rig):
    model, (process,), memory = Model("restarted", folder("qwen3")), rig.frontend.children(), []
    for _ in range(3):
        worker = rig.cluster.scripted_worker(model)
        rig.cluster.wait_until(lambda: ask(rig.port, CHAT, chat("restarted")).status == 200, 200)
        if not memory:
            assert_a_twin_is_cheap(rig, process)
        worker.process.stop()
        rig.cluster.wait_until(lambda: "has no worker" in ask(rig.port, CHAT, chat("restarted")).text, 30)
        assert ask(rig.port, CHAT, chat("restarted", **BY_STOCK)).status == 503  # which agents retry
        rig.cluster.wait_until(lambda: not metric(rig.port, "graphtok_engine", model="restarted"))
        time.sleep(1)  # the tokenizer is freed a moment later
        memory.append(process.memory_info().rss >> 20)
    assert memory[2] - memory[0] < 50, memory
