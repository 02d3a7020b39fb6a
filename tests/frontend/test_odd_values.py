"""A valid request with one value changed is served or refused, all the way to a worker, and never fails.

GRAPHTOK_ODD_REQUESTS=200000 is the full run.
"""

import json
import os
import random

import pytest

from dynamo_graphtok.local import Cluster, Model, Script
from tests.chat.rendering.cases import ASK, CONVERSATIONS, TEMPLATES, TOOLS, tool
from tests.frontend import cases
from tests.frontend.apis import agent_cases as agent
from tests.support.pair import ANTHROPIC, CHAT, QUIET, RESPONSES, ask
from tests.support.small_tokenizer import write_small_tokenizer

REQUESTS = int(os.environ.get("GRAPHTOK_ODD_REQUESTS", 1500))
PARSERS = ["hermes", "qwen3_coder", "glm47", "kimi_k2", "deepseek_v4", "kimi_k3"]
ABSENT = object()
VALUES = [ABSENT, None, True, 0, -1, 1 << 31, (1 << 64) - 1, 1 << 64, 10**400, 1e308, -1e39, 1e-320, 0.5]
VALUES += ["", "\0", "é" * 300, "#", "text", [], {}, [None], [[]], [{}], {"": None}, [1 << 64]]
SCHEMA = {
    "type": "object",
    "required": ["a"],
    "$defs": {"x": {"type": "string", "enum": ["a"]}},
    "properties": {
        "a": {"$ref": "#/$defs/x"},
        "b": {"anyOf": [{"type": "string", "minLength": 1}, {"type": "array", "items": {"const": 1}}]},
    },
}
WORKER = {"backend_instance_id": 1, "prefill_worker_id": 1, "decode_worker_id": 1, "dp_rank": 0}
CHATS = [*cases.SERVED_FIELDS, *cases.CHAT_OPTIONS, {"nvext": WORKER}]
CHATS += [{"messages": messages, "tools": TOOLS} for messages in CONVERSATIONS.values()]
CHATS += [{"tools": [tool("f", parameters=SCHEMA)], "tool_choice": mode} for mode in ("auto", "required")] * 4
FIELDS = {
    CHAT: ({"messages": [ASK]}, CHATS),
    "/v1/completions": ({"prompt": ["a"], "echo": True, "logprobs": 1}, cases.SAMPLING_FIELDS),
    ANTHROPIC: (
        {"messages": [ASK], "max_tokens": 9},
        [*agent.MESSAGE_HISTORIES * 5, *agent.MESSAGES, *agent.GUIDED_MESSAGES],
    ),
    RESPONSES: ({"input": [ASK]}, [*agent.RESPONSE_HISTORIES * 3, *agent.RESPONSES, *agent.GUIDED_RESPONSES]),
}


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    write_small_tokenizer(small := tmp_path_factory.mktemp("small"))
    models = [
        Model(name, small, 100_000, name, "qwen3", template, structural_tag={"scope": "always"})
        for name, template in zip(PARSERS, [*TEMPLATES.values()] * 2, strict=False)
    ]
    with Cluster(QUIET) as cluster:
        cluster.scripted_worker(*models, script=Script([70, 71]))
        flags = ["--enable-anthropic-api", "--router-mode=kv", "--graphtok-verify-share=0"]
        frontend = cluster.frontend(flags=flags)
        cluster.wait_ready()
        yield frontend.ports[0]


def places(value):
    for key, inner in value.items() if type(value) is dict else enumerate(value):
        yield value, key
        if type(inner) in (dict, list):
            yield from places(inner)


def assert_no_failure(port, path, body, headers=()):
    answer = ask(port, path, body, headers)
    has_failed = answer.status >= 500 or "Internal server error" in answer.text
    assert not has_failed, (path, json.dumps(body), headers, answer.text)
    return answer.status


def test_one_odd_value_fails_no_request(port):
    rng, statuses = random.Random(0), []
    for _ in range(REQUESTS):
        usual, choices = FIELDS[path := rng.choice([*FIELDS])]
        body = json.loads(json.dumps(usual | rng.choice(choices)))
        (owner, key), value = rng.choice([*places(body)]), rng.choice(VALUES)
        if value is ABSENT:
            del owner[key]
        else:
            owner[key] = value
        body = {"model": rng.choice(PARSERS), "stream": rng.random() < 0.5} | body
        statuses.append(assert_no_failure(port, path, body, rng.choice([{}, *cases.HEADERS])))
    assert min(statuses.count(200), statuses.count(400)) > REQUESTS / 10


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (ANTHROPIC, {"messages": [1]}),
        *((CHAT, {"nvext": {name: 1 << 64}}) for name in WORKER),
        (CHAT, {"tools": [tool("f", parameters={"properties": {"a": {"type": "string", "enum": None}}})]}),
    ],
)
def test_values_that_the_sample_may_miss(port, path, fields):
    assert_no_failure(port, path, {"model": "kimi_k3", **FIELDS[path][0], **fields})
