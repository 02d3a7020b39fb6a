"""An agent's screenshots: stock routes them by their content, and the reply's calls are read here."""

import json

import pytest

from dynamo_graphtok.local import Cluster, Model, Script
from tests.frontend.apis.agent_cases import (
    ASK,
    LONG,
    READ,
    SCHEMA,
    call,
    output,
    part,
    result,
    text,
    turn,
    use,
)
from tests.support.families import expected, folder
from tests.support.pair import ANTHROPIC, CHAT, QUIET, RESPONSES, Pair, ask
from tests.support.templates import trl_templates

FUNCTION = {"name": "read", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    ANTHROPIC: [READ],
    RESPONSES: [{"type": "function", **FUNCTION}],
}
ANSWER = {"role": "assistant", "content": 'No "image" here.'}


def url(data):
    return f"data:image/png;base64,{data * 200}"


def image_url(address, **fields):
    return {"type": "image_url", "image_url": {"url": address, **fields}}


def image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}


def input_image(data, **fields):
    return {"type": "input_image", "image_url": url(data), **fields}


TURNS = {
    CHAT: [
        turn("user", text(LONG), image_url(url("AA")), text(" b ")),
        ANSWER,
        turn("user", image_url(url("B/"), detail="low"), image_url(url("C+"))),
    ],
    ANTHROPIC: [
        turn("user", text(LONG), image("AAAA")),
        turn("assistant", text("x"), use(input={})),
        turn("user", result([text("r"), image("BBBB")]), image("CC==")),
    ],
    RESPONSES: [
        turn("user", input_image("AA")),
        ANSWER,
        call(),
        output([part(LONG), input_image("BB", detail="high")]),
    ],
}


@pytest.fixture(scope="module")
def pair():
    template = trl_templates()["qwen3_5_think"]
    with Cluster(QUIET) as cluster:
        model = Model("m", folder("smollm2"), chat_template=template, tool_call_parser="qwen3_coder")
        yield Pair(cluster, [model])


def request(path, elements, **fields):
    name = "input" if path == RESPONSES else "messages"
    return {"model": "m", "max_tokens": 99, "tools": TOOLS[path], name: elements, **fields}


@pytest.mark.parametrize("path", TURNS)
def test_the_worker_gets_every_image_in_every_later_turn(pair, path):
    elements = [ASK, ANSWER, *TURNS[path], ANSWER, ASK, ANSWER, ASK]
    for count in range(3, len(elements) + 1):
        if path == ANTHROPIC and elements[count - 1]["role"] == "assistant":
            continue  # that is a prefill, which stock does not continue
        pair.same(request(path, elements[:count]), path, handover="media")
        assert pair.worker.requests()[0]["multi_modal_data"]["image_url"]


@pytest.mark.parametrize("path", TURNS)
def test_an_argument_keeps_its_indentation_and_entities(pair, path):
    value = "    a &amp; b  "
    written = (
        f"<tool_call>\n<function=read>\n<parameter=path>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )
    pair.worker.play(Script(expected("smollm2", written)))
    assert value in ask(pair.ours, path, request(path, TURNS[path])).text


def test_custom_tools_work_beside_an_image(pair):
    tools = [{"type": "custom", "name": "apply_patch"}]
    answer = ask(pair.ours, RESPONSES, request(RESPONSES, TURNS[RESPONSES], tools=tools))
    assert (answer.status, json.loads(answer.text)["status"]) == (200, "completed")


@pytest.mark.parametrize(
    ("other", "fields", "reason"),
    [
        (image_url("data:image/png,%00"), {}, "media"),
        ({**image_url(url("AA")), "uuid": "u"}, {}, "media"),
        ({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}, {}, "media"),
        (text("a"), {"mm_processor_kwargs": {"max_pixels": 9}}, "media"),
        (image_url(url("AA") + "\n"), {}, "media"),
    ],
)
def test_stock_gets_the_whole_conversation_for_anything_else(pair, other, fields, reason):
    pair.same(request(CHAT, [*TURNS[CHAT], ANSWER, turn("user", other)], **fields), handover=reason)
