"""The history that a pod's replicas share: across processes, when it is full, and when a replica fails."""

import asyncio
import fcntl
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dynamo_graphtok.frontend.apis.chat import CHAT
from dynamo_graphtok.frontend.compat.switches import Switches
from dynamo_graphtok.frontend.prompt.history import History
from dynamo_graphtok.frontend.prompt.history_memory import history_memory
from dynamo_graphtok.frontend.prompt.turn import RenderOptions, Turn
from tests.chat.rendering.cases import ASK, SYSTEM, calls, result, says, template_of, tool
from tests.frontend.prompt.test_turn import APIS, LONG, PLAIN, compiled, pod, serve, tokenizer
from tests.support.families import expected

MIB = 1 << 20
# Each leaves the tools' text in another place: before the loop, in its output, and in its checkpoints.
TOOL_TEMPLATES = [
    "{{ tools|tojson }}{% for m in messages %}{{ m.content }}{% endfor %}",
    "{% for m in messages %}{% if loop.index == 2 %}{{ tools|tojson }}{% endif %}{{ m.content }}{% endfor %}",
    "{% set ns = namespace(t='') %}{% for m in messages %}{% if loop.first %}{% set ns.t = tools|tojson %}"
    "{% endif %}{{ m.content }}{% endfor %}{{ ns.t }}",
    "{% set t = tools|tojson %}{% for m in messages %}{{ t if loop.first }}{{ m.content }}{% endfor %}",
]


def tools(name):
    return [tool(name, parameters={"type": "object", "description": f"What {name} takes. " * 80})]


def agent(steps, name="edit"):
    step = [calls('{"path": "a.py"}'), result("ok " * 100)]
    return {"model": "m", "messages": [SYSTEM, ASK, *step * steps], "tools": tools(name)}


def tokenized(history, body, source, checksum=""):
    """The prompt, and how many of its messages were parsed."""
    turn = Turn(CHAT, json.dumps(body).encode(), (), history, Switches())
    turn.read_messages()
    prompt = asyncio.run(turn.tokenize(compiled(source), tokenizer(), RenderOptions({}), checksum=checksum))
    return prompt, len(turn.messages) - turn.messages._messages.count(None)


def test_another_process_parses_renders_and_encodes_only_the_new_turn():
    memory = history_memory(MIB, MIB, 2)
    code = (
        f"from {__name__} import *\n"
        f"history = History(MIB, MIB, {memory}, 2)\n"
        "tokenized(history, agent(3, 'other'), TOOL_TEMPLATES[0])\n"
        "tokenized(history, agent(300), template_of('qwen3'))"
    )
    env = os.environ | {"PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", code], pass_fds=memory, env=env, check=True, timeout=300)
    prompt, parsed = tokenized(History(MIB, MIB, memory, 2), agent(301), template_of("qwen3"))
    assert prompt.ids == tokenized(History(0, 0), agent(301), template_of("qwen3"))[0].ids
    assert (prompt.encoded.engine, parsed < 60) == ("repair", True)


@pytest.mark.parametrize("source", TOOL_TEMPLATES)
def test_replicas_that_have_rendered_other_tools_or_none(source):
    replicas, rng = pod(MIB, MIB, 4), random.Random(0)
    for steps in range(40, 70):
        body = agent(steps, rng.choice(["edit", "edit", "edit", "read"]))
        assert serve(rng.choice(replicas), body, source)[1] == serve(History(0, 0), body, source)[1]
    for history in replicas:
        tokenized(history, agent(70), source)
    assert tokenized(replicas[0], agent(71), source)[1] < 30


def test_another_template_or_tokenizer_reuses_only_the_parse():
    history = History(MIB, MIB)
    tokenized(history, agent(40), "{% for m in messages %}{{ m.content }}!{% endfor %}", "one")
    assert (
        tokenized(history, agent(41), PLAIN, "one")[0].ids
        == tokenized(History(0, 0), agent(41), PLAIN)[0].ids
    )
    engines = [tokenized(history, agent(42), PLAIN, name)[0].encoded.engine for name in ("one", "two", "two")]
    assert [engine == "repair" for engine in engines] == [True, False, True]


def test_ids_that_a_rival_turn_has_replaced_are_not_used():
    first, second = pod(MIB, MIB, 2)
    messages = [says("user", f"Part {number}. " * 30) for number in range(100)]
    serve(first, {"messages": messages})
    body = {"model": "m", "messages": [*messages, ASK]}
    waiting = Turn(CHAT, json.dumps(body).encode(), (), first, Switches())
    serve(second, {"messages": [*messages[:90], says("user", "Something else. " * 500)]})
    waiting.read_messages()
    ids = asyncio.run(waiting.tokenize(compiled(PLAIN), tokenizer(), RenderOptions({}))).ids
    text = "".join(message["content"] for message in body["messages"])
    assert np.frombuffer(ids, np.uint32).tolist() == expected("smollm2", text)


def test_a_turn_whose_ids_were_replaced_while_it_was_encoded_stores_all_of_its_own(monkeypatch):
    first, second = pod(MIB, MIB, 2)
    messages = [says("user", f"Part {number}. " * 30) for number in range(100)]
    serve(first, {"messages": messages})
    add = first.add

    def after_a_rival(*arguments):
        with ThreadPoolExecutor() as other:
            other.submit(serve, second, {"messages": [*messages[:90], says("user", "Else. " * 100)]}).result()
        add(*arguments)

    monkeypatch.setattr(first, "add", after_a_rival)
    serve(first, {"messages": [*messages, ASK]})
    for last in ({"messages": [*messages, ASK, ASK]}, {"messages": [*messages, ASK, ASK, ASK]}):
        shared, ids = serve(second, last)
        assert shared > 90 and ids == serve(History(0, 0), last)[1]


@pytest.mark.parametrize(("api", "write"), APIS)
def test_a_full_history_keeps_its_bounds_and_its_latest_conversations(api, write):
    def body(number, steps):
        texts = [f"{number}, step {step}: read the file, and then edit it. " * 2 for step in range(steps)]
        turns = [each for text in texts for each in (says("user", text * 2), says("assistant", text[:90]))]
        return write([says("system", f"Rules {number}."), *turns, ASK], random.Random(0))

    def ask(history, number, steps):
        return serve(history, body(number, steps), template_of("qwen3"), api)

    replicas = pod(100 << 10, 200 << 10, 2)
    for number in range(16):
        ask(replicas[number % 2], number, 200)
    assert 2 < replicas[0].conversations == replicas[1].conversations < 16
    for number, steps in ((15, 201), (14, 190), (13, 200)):
        shared, ids = ask(replicas[1 - number % 2], number, steps)
        assert shared > 300
        assert ids == ask(History(0, 0), number, steps)[1]
    assert ask(replicas[0], 0, 200)[0] == 0
    assert (replicas[0].size <= 200 << 10, replicas[0].memo_size <= 400 << 10) == (True, True)


def test_a_conversation_is_held_once_however_many_turns_it_has():
    replicas = pod(MIB, MIB, 8)
    serve(replicas[0], agent(300))
    size, ids = replicas[0].size, replicas[0].memo_size
    for steps in range(301, 325):
        serve(replicas[steps % 8], agent(steps))
    assert (replicas[0].conversations, replicas[0].memo_size) == (1, ids)
    assert replicas[0].size < 4 * size  # it has outgrown its room a few times


def test_a_short_request_leaves_the_history_alone():
    serve(history := History(MIB, MIB), {"messages": LONG[:20]})
    assert (history.conversations, history.memo_size) == (0, 0)


def test_a_replica_keeps_only_its_share_of_tools():
    history = History(200 << 10, 0)
    for number in range(40):
        serve(history, agent(1, f"tool{number}"), TOOL_TEMPLATES[0])
    assert 2 < len(history._tools) < 20


def test_shrinking_gives_memory_back_and_the_other_replicas_go_on():
    memory = history_memory(MIB, MIB, 2)
    first, second = (History(MIB, MIB, memory, 2) for _ in range(2))
    for number in range(30):
        ids = serve(second, {"messages": [says("user", f"{number} " * 9000), *LONG]})[1]
    first.shrink(MIB // 4, MIB // 4)
    assert sum(os.fstat(each).st_size for each in memory) <= MIB
    body = {"messages": [says("user", "29 " * 9000), *LONG]}
    assert serve(second, body) == (0, ids)
    second.shrink(MIB // 4, MIB // 4)
    assert serve(first, body)[0] > 0


def test_requests_go_on_while_a_stopped_replica_holds_the_lock(monkeypatch):
    history, waits, lock = History(MIB, MIB), [], fcntl.lockf
    ids = serve(history, {"messages": LONG * 8})[1]

    def refuse(descriptor, command):
        if command != fcntl.LOCK_UN:
            raise BlockingIOError
        lock(descriptor, command)

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "lockf", refuse)
        assert serve(history, {"messages": LONG * 8}) == (0, ids)
        patch.setattr(time, "sleep", waits.append)
        assert (serve(history, {"messages": LONG * 8}), waits) == ((0, ids), [])
    assert serve(history, {"messages": LONG * 8})[0] > 0
