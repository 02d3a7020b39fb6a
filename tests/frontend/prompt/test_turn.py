"""A turn that reuses the last one must give the ids that it would have given alone."""

import asyncio
import functools
import json
import pickle
import random

import numpy as np
import pytest

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import ChatTemplate
from dynamo_graphtok.frontend.apis.base import UNREADABLE
from dynamo_graphtok.frontend.apis.chat import CHAT
from dynamo_graphtok.frontend.apis.messages import MESSAGES
from dynamo_graphtok.frontend.apis.responses import RESPONSES
from dynamo_graphtok.frontend.compat.switches import Switches
from dynamo_graphtok.frontend.prompt import excerpt
from dynamo_graphtok.frontend.prompt.history import History
from dynamo_graphtok.frontend.prompt.history_memory import history_memory
from dynamo_graphtok.frontend.prompt.turn import RenderOptions, Turn, plain_prompt
from dynamo_graphtok.tokenizer import Tokenizer
from tests.chat.rendering.cases import (
    ANSWER,
    ASK,
    SYSTEM,
    TOOLS,
    calls,
    evolving,
    parts,
    result,
    says,
    template_of,
)
from tests.support.families import expected, folder

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
LOOKS_AT_TOOLS = "{% for m in messages %}{{ m.content }}{{ tools|length }}{% endfor %}{{ tools|tojson }}"
LONG = [says("user", f"Step {number}: read the file, and then edit it.") for number in range(40)]
LAYOUTS = [{}, {"indent": 2}, {"separators": (",", ":"), "ensure_ascii": False}]


@pytest.fixture(autouse=True)
def short_bodies_are_kept(monkeypatch):
    monkeypatch.setattr("dynamo_graphtok.frontend.prompt.turn.SHORTEST_KEPT", 0)


@functools.cache
def tokenizer():
    return Tokenizer.from_pretrained(folder("smollm2"), "cpu", cache_bytes=0)


@functools.cache
def compiled(source):
    return ChatTemplate(source, TOKENS)


def roomy():
    return History(1 << 30, 1 << 30)


def pod(capacity, memo_capacity, replicas):
    memory = history_memory(capacity, memo_capacity, replicas)
    return [History(capacity, memo_capacity, memory, replicas) for _ in range(replicas)]


def serve(history, body, source=PLAIN, api=CHAT, tenants=()):
    """How many messages were known, and the prompt's ids."""
    data = body if isinstance(body, bytes) else json.dumps({"model": "m", **body}).encode()
    turn = Turn(api, data, tenants, history, Switches())
    turn.read_messages()
    prompt = asyncio.run(turn.tokenize(compiled(source), tokenizer(), RenderOptions({})))
    return turn.messages.shared, np.frombuffer(prompt.ids, np.uint32).tolist()


def as_messages(messages, rng):
    """A conversation as Claude Code sends it, with a cache mark on the last message."""
    converted = []
    for message in messages[1:]:
        content = message["content"]
        blocks = parts(content) if isinstance(content, str) else [*content]
        if message["role"] == "tool":
            blocks = [{"tool_use_id": message["tool_call_id"], "type": "tool_result", "content": content}]
        for call in message.get("tool_calls", ()):
            blocks.append({"type": "tool_use", "id": call["id"], "name": "edit", "input": {"path": "a" * 70}})
        converted.append(says("user" if message["role"] == "tool" else message["role"], blocks))
    converted[-1]["content"][-1] = {**converted[-1]["content"][-1], "cache_control": {"type": "ephemeral"}}
    tools = [{"name": "edit", "input_schema": {"type": "object"}}]
    return {
        "messages": converted,
        "system": parts("Rules."),
        "tools": tools,
        "max_tokens": rng.randrange(1, 9999),
    }


def as_responses(messages, rng):
    items = []
    for message in messages:
        content = message["content"] if isinstance(message["content"], str) else message["content"][0]["text"]
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
            )
        else:
            items.append(says(message["role"], content))
        items += [
            {"type": "function_call", "call_id": call["id"], **call["function"]}
            for call in message.get("tool_calls", ())
        ]
    return {"max_output_tokens": rng.randrange(1, 9999), "instructions": "Rules.", "input": items}


def as_chat(messages, rng):
    return {"max_tokens": rng.randrange(1, 9999), "messages": messages, "tools": TOOLS}


APIS = [(CHAT, as_chat), (MESSAGES, as_messages), (RESPONSES, as_responses)]


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
@pytest.mark.parametrize(("api", "write"), APIS)
def test_agents_that_append_edit_and_rewind(family, api, write, monkeypatch):
    monkeypatch.setattr(excerpt, "_SEARCH_FROM_BYTES", 500)
    replicas, rng, known, total = pod(1 << 20, 1 << 20, 3), random.Random(family), 0, 0
    for turns in zip(*(evolving(seed, 40) for seed in range(3)), strict=True):
        for layout, messages in zip(LAYOUTS, turns, strict=True):
            body = json.dumps({"model": "m", **write(messages, rng)}, **layout).encode()
            history = rng.choice(replicas)
            try:
                alone = serve(History(0, 0), body, template_of(family), api)[1]
            except Refusal:
                with pytest.raises(Refusal):
                    serve(history, body, template_of(family), api)
                continue
            shared, ids = serve(history, body, template_of(family), api)
            assert ids == alone
            plainly = functools.partial(
                plain_prompt, api, Switches(), compiled(template_of(family)), RenderOptions({})
            )
            assert ids == expected("smollm2", pickle.loads(pickle.dumps(plainly))(body).decode())
            known, total = known + shared, total + len(messages)
    assert known > total / 2 > 100


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_json(layout):
    history = roomy()
    first = [says("user", 'é "messages": [{}], ]}' * 9), *LONG]
    for number, messages in enumerate([first, [*first, ASK], [*first, ASK], first, first[:20]]):
        body = {"user": '"messages":[' * (number + 1), "messages": messages, "model": "m"}
        shared, ids = serve(history, json.dumps(body, **layout).encode())
        assert ids == expected("smollm2", "".join(message["content"] for message in messages))
        assert shared >= len(messages) * 0.7 if number else shared == 0


@pytest.mark.parametrize("following", [0, 60_000])
def test_a_long_conversation_parses_little_more_than_its_new_turn(following):
    history, step = roomy(), [calls("{}"), result("ok " * 100)]
    messages = [SYSTEM, ASK, *step * 500]
    body = {"messages": messages, "user": "u" * following}
    serve(history, body)
    for _ in range(20):
        messages += step
        assert serve(history, body)[0] == len(messages) - 3
    assert history.conversations == 1


def test_a_list_of_messages_inside_another_field_is_not_taken_for_the_conversation():
    history = roomy()
    serve(history, {"messages": LONG})
    body = {"metadata": {"messages": LONG}, "messages": [ANSWER]}
    assert serve(history, body) == (0, expected("smollm2", "Done."))
    assert serve(history, {"metadata": {"messages": [ANSWER]}, "messages": LONG})[0] > 0


DECOY = [{"role": "user", "content": "x"}, {"role": "user", "content": "y"}]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("inner", "fields"),
    [
        ({}, {}),
        ({"other": DECOY}, {}),
        ({}, {"cache_salt": "s", "tools": TOOLS, "metadata": DECOY}),
        ({}, {"metadata": {"a": DECOY}}),
    ],
)
def test_a_long_body_whose_elements_are_not_where_a_search_finds_them(layout, inner, fields):
    long = [says("user", f'{number} }},{{"role": ' * 900) for number in range(16)]
    for odd_one in (says("user", "odd", **inner), {"content": "odd", "role": "user", **inner}):
        for messages in ([*long[:8], odd_one, *long[8:]], [*long, odd_one]):
            history, body = (
                roomy(),
                json.dumps({"model": "m", "messages": messages, **fields}, **layout).encode(),
            )
            template = compiled(LOOKS_AT_TOOLS if "tools" in fields else PLAIN)
            prompt = plain_prompt(CHAT, Switches(), template, RenderOptions({}), body)
            for is_known in (False, True):
                shared, ids = serve(history, body, LOOKS_AT_TOOLS if "tools" in fields else PLAIN)
                assert (bool(shared), tokenizer().decode(ids).encode()) == (is_known, prompt)


@pytest.mark.parametrize(
    "ending", [b'], "messages": [{"role": "user", "content": "b"}]}', b",]}", b",5]}", b"]"]
)
def test_a_bad_ending_is_found_after_a_known_start(ending):
    history, body = roomy(), json.dumps({"model": "m", "messages": LONG}).encode()
    serve(history, body)
    with pytest.raises((Refusal, *UNREADABLE)):
        serve(history, body[:-2] + ending)


@pytest.mark.parametrize("padding", [0, 5000])
def test_salts_tenants_and_models_share_nothing(padding):
    replicas = pod(1 << 20, 0, 2)
    owners = [
        ({}, ()),
        ({"cache_salt": "a"}, ()),
        ({"cache_salt": "b"}, ()),
        ({"cache_salt": 'é"'}, ()),
        ({"nvext": {"cache_salt": "c"}}, ()),
        ({"nvext": {"cache_salt": "c"}, "cache_salt": "a"}, ()),
        ({"nvext": {"cache_salt": "c"}, "cache_salt": "b"}, ()),
        ({}, ["d"]),
        ({"cache_salt": "a"}, ["d"]),
    ]
    for is_known, history in enumerate(replicas):
        for fields, tenants in owners:
            body = {"messages": LONG * 4, **fields, "user": "u" + " " * padding}
            assert bool(serve(history, body, tenants=tenants)[0]) == is_known
    assert serve(history, {"messages": LONG * 4, "model": "other"})[0] == 0
    assert serve(history, {"messages": LONG * 4, "nvext": {"cache_salt": "a"}, "cache_salt": "c"})[0] == 0


def test_a_changed_system_prompt_is_rendered():
    history = roomy()
    for system in ("One.", "Two."):
        ids = serve(history, {"system": system, "messages": LONG, "max_tokens": 1}, api=MESSAGES)[1]
        assert ids == expected("smollm2", system + "".join(message["content"] for message in LONG))


def test_a_capacity_of_nothing_keeps_nothing():
    history = History(0, 0)
    for _ in range(2):
        assert serve(history, {"messages": LONG, "tools": TOOLS})[0] == 0
        assert (history.size, history.conversations) == (0, 0)
