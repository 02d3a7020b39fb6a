"""`previous_response_id` and `item_reference` through real Dynamo, on shared memory and on a real Redis."""

import asyncio
import contextlib
import json
import random
import shutil
import signal
import time
from types import SimpleNamespace

import openai
import pytest
import valkey

from dynamo_graphtok.frontend.options import FrontendOptions
from dynamo_graphtok.frontend.stored.responses import StoredResponses
from dynamo_graphtok.local import Cluster, Model, Script, free_ports
from tests.support.client import events
from tests.support.families import expected, folder, reference
from tests.support.pair import QUIET, RESPONSES, ask, begin, metric
from tests.support.templates import trl_templates

TOOLS = [{"type": "function", "name": "read", "parameters": {"type": "object"}}]
CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "é.txt"}}\n</tool_call>'
REPLY = f"<think>\nA thought.\n</think>\n\nI will look.\n{CALL}"
STORE_BYTES = 4 << 20

pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="Redis is not installed")


@pytest.fixture(scope="module")
def rig():
    with Cluster(QUIET | {"DYN_HTTP_BODY_LIMIT_MB": "2"}) as cluster:
        (port,) = free_ports()
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        redis = cluster.start("redis", ["-c", f"import os; os.execvp('redis-server', {command})"])
        model = Model(
            "qwen3",
            folder("smollm2"),
            chat_template=trl_templates()["qwen3"],
            tool_call_parser="hermes",
            reasoning_parser="qwen3",
        )
        worker = cluster.scripted_worker(model, script=Script(expected("smollm2", REPLY)), record=True)
        url, light = f"redis://127.0.0.1:{port}", ["--graphtok-verify-share", "0"]
        pod = cluster.frontend(replicas=2, flags=[*light, "--graphtok-store-bytes", str(STORE_BYTES)])
        (shared,) = cluster.frontend(flags=[*light, "--graphtok-store-url", url]).ports
        cluster.wait_ready()
        ports = {"memory": pod.ports, "redis": [shared] * 2}
        yield SimpleNamespace(cluster=cluster, worker=worker, redis=redis, url=url, ports=ports)


@pytest.fixture(params=["memory", "redis"])
def ports(rig, request):
    """Those of two replicas that share a store."""
    return rig.ports[request.param]


def create(port, stream=False, **fields):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
        answer = client.responses.create(model="qwen3", tools=TOOLS, stream=stream, **fields)
        return [*answer][-1].response if stream else answer


def last_prompt(rig):
    *_, request = rig.worker.requests()
    rig.worker.forget()
    return reference("smollm2").decode(request["token_ids"], skip_special_tokens=False)


def result(response, output="the file"):
    (call,) = (item for item in response.output if item.type == "function_call")
    return {"type": "function_call_output", "call_id": call.call_id, "output": output}


def references(response):
    """A reference may leave its type out."""
    first, *rest = response.output
    return [{"id": first.id}, *({"type": "item_reference", "id": item.id} for item in rest)]


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_refer_gives_the_prompt_of_the_whole_conversation(rig, ports, stream):
    first = create(ports[0], stream, input='Read "é".', instructions="Be brief.")
    asked = last_prompt(rig)
    second = create(
        ports[1], stream, input=[result(first)], previous_response_id=first.id, instructions="Be brief."
    )
    prompt = last_prompt(rig)
    assert prompt.startswith(asked + REPLY.removesuffix(CALL))
    assert "the file" in prompt.partition(CALL)[2]
    assert (first.store, second.previous_response_id) == (True, first.id)
    items = [{"role": "user", "content": 'Read "é".'}, *references(first), result(first)]
    create(ports[1], stream, input=items, instructions="Be brief.", store=False)
    assert last_prompt(rig) == prompt
    counted = ask(
        ports[0],
        f"{RESPONSES}/input_tokens",
        {"model": "qwen3", "input": items, "tools": TOOLS, "instructions": "Be brief."},
    )
    assert json.loads(counted.text)["input_tokens"] == second.usage.input_tokens


def test_a_chain_has_its_own_branch_and_no_past_instructions(rig, ports):
    root = create(ports[0], input="root", instructions="Only once.")
    left, right = (
        create(ports[1], input=[result(root, side)], previous_response_id=root.id) for side in ("<L>", "<R>")
    )
    create(ports[0], input="and now?", previous_response_id=left.id)
    prompt = last_prompt(rig)
    assert [word in prompt for word in ("root", "<L>", "and now?", "<R>", "Only once.")] == [True] * 3 + [
        False
    ] * 2
    create(ports[0], previous_response_id=right.id)
    assert "<R>" in last_prompt(rig)


def test_a_reply_that_its_client_broke_off_can_be_referred_to(rig, ports):
    rig.worker.play(Script(expected("smollm2", "Half a sentence " * 99), chunk_delay=1))
    with contextlib.closing(
        begin(ports[0], RESPONSES, {"model": "qwen3", "input": "a", "stream": True})
    ) as held:
        item = next(event["item_id"] for event in events(held.getresponse()) if "delta" in event)
    rig.worker.play(Script(expected("smollm2", REPLY)))
    body = {"model": "qwen3", "input": [{"id": item}, {"role": "user", "content": "Go on."}]}
    rig.cluster.wait_until(lambda: ask(ports[1], RESPONSES, body).status == 200)
    assert "Half" in last_prompt(rig)


def test_unknown_ids_and_those_of_others_get_the_vendors_errors(ports):
    mine = {"extra_headers": {"x-tenant-id": "a"}}
    kept, unkept = create(ports[0], input="a", **mine), create(ports[0], input="a", store=False)
    assert unkept.store is False
    assert create(ports[1], input=[result(kept)], previous_response_id=kept.id, **mine).status == "completed"
    others = [{}, {"extra_headers": {"x-tenant-id": "b"}}, {**mine, "extra_body": {"cache_salt": "s"}}]
    for response, asker in [(unkept, {}), *((kept, other) for other in others)]:
        with pytest.raises(
            openai.BadRequestError, match=f"Previous response with id '{response.id}' not found"
        ) as error:
            create(ports[1], True, input="b", previous_response_id=response.id, **asker)
        assert (error.value.code, error.value.param) == (
            "previous_response_not_found",
            "previous_response_id",
        )
        with pytest.raises(openai.NotFoundError, match=f"Item with id '{response.output[0].id}' not found"):
            create(ports[1], input=references(response), **asker)
    with pytest.raises(openai.BadRequestError):
        create(ports[1], input="b", previous_response_id=kept.output[0].id, **mine)


def test_a_long_chain_resumes_and_takes_room_only_for_what_is_new(rig):
    """Twelve whole copies of it would be twice the store."""
    port = rig.ports["memory"][0]
    old, response = create(port, input="old"), create(port, input="word " * 140_000)
    for turn in range(12):
        new = metric(port, "graphtok_messages_total", known="false")
        response = create(port, input=[result(response, f"{turn} " * 3000)], previous_response_id=response.id)
        assert turn < 3 or metric(port, "graphtok_messages_total", known="false") - new <= 6
    assert last_prompt(rig).count(CALL) == 12
    assert create(port, input="again", previous_response_id=old.id).status == "completed"


def test_the_oldest_responses_make_room_and_one_that_is_too_large_is_served(rig):
    port = rig.ports["memory"][0]

    def padded(number, size):
        """The item's id is not part of the prompt, so its bytes need no tokenizing."""
        return [{"role": "user", "content": "a", "id": random.Random(number).randbytes(size // 2).hex()}]

    first, *_, last = (create(port, input=padded(number, STORE_BYTES // 5)) for number in range(7))
    assert create(port, input=padded(0, STORE_BYTES // 3)).store is False
    assert create(port, input="b", previous_response_id=last.id).status == "completed"
    with pytest.raises(openai.BadRequestError, match="not found"):
        create(port, input="b", previous_response_id=first.id)


def test_references_cannot_make_a_request_larger_than_a_body_may_be(rig, ports):
    (*_, call) = create(ports[0], input="a").output
    assert ask(ports[0], RESPONSES, {"model": "qwen3", "input": [{"id": call.id}] * 15_000}).status == 413
    assert metric(ports[0], "graphtok_queue_bytes") == 0


def test_another_pod_reads_the_server_and_all_keys_expire(rig):
    response = create(rig.ports["redis"][0], input="From the first pod.")

    async def expand():
        async with contextlib.aclosing(StoredResponses(FrontendOptions(store_url=rig.url), ring=-1)) as other:
            return await other.expand(json.dumps({"previous_response_id": response.id}).encode(), (), int)

    question, *output = json.loads(asyncio.run(expand()))["input"]
    assert (question["content"], [item["id"] for item in output]) == (
        "From the first pod.",
        [item.id for item in response.output],
    )
    with valkey.from_url(rig.url) as client:
        assert all(0 < client.ttl(key) <= FrontendOptions.store_seconds for key in client.scan_iter())


def test_a_server_that_hangs_ends_no_reply_and_is_used_again_later(rig):
    port = rig.ports["redis"][0]
    kept = create(port, input="a")
    rig.redis.popen.send_signal(signal.SIGSTOP)
    try:
        assert create(port, input="b").store is False
        with pytest.raises(openai.InternalServerError, match="cannot be read"):
            create(port, input="b", previous_response_id=kept.id)
    finally:
        rig.redis.popen.send_signal(signal.SIGCONT)
    assert create(port, input="b", previous_response_id=kept.id).status == "completed"
    rig.cluster.wait_until(lambda: time.sleep(0.5) or create(port, input="b").store)
