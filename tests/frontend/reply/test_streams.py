"""The parts of a reply on every API, as the official SDKs read them under strict validation."""

import contextlib
import json

import anthropic
import openai
import pytest

from dynamo_graphtok.local import Cluster, Model, Script
from tests.support.families import expected, folder
from tests.support.pair import ANTHROPIC, CHAT, QUIET, RESPONSES, ask, begin

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
FUNCTION = {"name": "save", "parameters": SCHEMA}
MESSAGES = [{"role": "user", "content": "Go."}]
BODIES = {
    CHAT: {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]},
    ANTHROPIC: {
        "messages": MESSAGES,
        "max_tokens": 9000,
        "tools": [{"name": "save", "input_schema": SCHEMA}],
    },
    RESPONSES: {
        "input": MESSAGES,
        "tools": [{"type": "function", "strict": False, **FUNCTION}, {"type": "custom", "name": "patch"}],
        "reasoning": {"summary": "auto"},
    },
}
SHORT, LONG = {"input": "a"}, {"input": 'say("é\\🙂")\n' * 150}
each_api = pytest.mark.parametrize("path", BODIES)
each_way = pytest.mark.parametrize("stream", [True, False])


def written(arguments, name="save"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Rig:
    def __init__(self, cluster):
        model = Model("m", folder("smollm2"), tool_call_parser="hermes", reasoning_parser="qwen3")
        self.worker = cluster.scripted_worker(model)
        flags = ["--enable-anthropic-api", "--graphtok-verify-share", "0", "--graphtok-merge-ms", "0"]
        (self.port,) = cluster.frontend(flags=flags).ports
        cluster.wait_ready()

    def play(self, text, **options):
        self.worker.play(Script(expected("smollm2", text), **{"tokens_per_chunk": 7, **options}))

    def events(self, path, **fields):
        answer = ask(self.port, path, {"model": "m", **BODIES[path], "stream": True, **fields})
        return [json.loads(line[6:]) for line in answer.text.split("\n") if line.startswith("data: {")]

    def reply(self, path, stream, **fields):
        """The SDK's own object for the whole reply."""
        url, body = f"http://127.0.0.1:{self.port}", {"model": "m", **BODIES[path], **fields}
        options = {"api_key": "none", "_strict_response_validation": True}
        if path == ANTHROPIC:
            with anthropic.Anthropic(base_url=url, **options) as client:
                if not stream:
                    return client.messages.create(**body)
                with client.messages.stream(**body) as events:
                    return events.get_final_message()
        with openai.OpenAI(base_url=f"{url}/v1", **options) as client:
            api = client.chat.completions if path == CHAT else client.responses
            if not stream:
                return api.create(**body)
            with api.stream(**body) as events:
                if path == RESPONSES:
                    return list(events)[-1].response
                events.until_done()
                return events.current_completion_snapshot

    def parts(self, path, stream):
        """The reply's texts and its calls' arguments in order, and how it ended."""
        reply = self.reply(path, stream)
        if path == ANTHROPIC:
            keys = {"thinking": "thinking", "text": "text", "tool_use": "input"}
            return [getattr(block, keys[block.type]) for block in reply.content], reply.stop_reason
        if path == RESPONSES:
            parts = [
                parsed(item.arguments) if item.type == "function_call" else item.content[0].text
                for item in reply.output
            ]
            return parts, reply.status
        message = (choice := reply.choices[0]).message
        texts = filter(None, [getattr(message, "reasoning_content", None), message.content])
        return [
            *texts,
            *(parsed(call.function.arguments) for call in message.tool_calls or ()),
        ], choice.finish_reason


def parsed(arguments):
    with contextlib.suppress(ValueError):
        return json.loads(arguments)
    return arguments


@pytest.fixture(scope="module")
def rig():
    with Cluster(QUIET) as cluster:
        yield Rig(cluster)


CALLED = {CHAT: "tool_calls", ANTHROPIC: "tool_use", RESPONSES: "completed"}
CUT = {CHAT: "length", ANTHROPIC: "max_tokens", RESPONSES: "incomplete"}


@each_api
@each_way
@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"<think>Hm.</think>Saving.\n{written(SHORT)}", ["Hm.", "Saving.", SHORT]),
        (
            f"<think>Hm.</think>\n\n{written(LONG)}\n{written(SHORT)}\n{written(LONG)}\n",
            ["Hm.", LONG, SHORT, LONG],
        ),
    ],
    ids=["short", "long"],
)
def test_parts_keep_the_models_order(rig, path, stream, text, parts):
    rig.play(text)
    assert rig.parts(path, stream) == (parts, CALLED[path])


@each_way
@pytest.mark.parametrize("path", [ANTHROPIC, RESPONSES])
@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"<think>\n\n</think>\n\nOne{written(SHORT)}\n two", ["\n\nOne", SHORT, "\n two"]),
        ("\n<think>Hm.</think>\n\n", ["Hm."]),
        ("", []),
    ],
)
def test_no_block_is_blank(rig, path, stream, text, parts):
    rig.play(text, tokens_per_chunk=1)
    assert rig.parts(path, stream)[0] == parts


@each_api
def test_a_long_calls_arguments_arrive_before_its_end(rig, path):
    ids = expected("smollm2", written({"input": "word " * 300 + "HERE" + " word" * 100_000}))
    rig.worker.play(Script(ids, tokens_per_chunk=100, chunk_delay=0.05))
    body = {"model": "m", **BODIES[path], "stream": True}
    with contextlib.closing(begin(rig.port, path, body)) as connection:
        line = next(line for line in connection.getresponse() if b"HERE" in line)
    assert len(line) < 100_000 and any(key in line for key in (b"arguments", b"partial_json"))


@each_api
@each_way
@pytest.mark.parametrize("finish_reason", ["length", "stop"])
def test_a_long_call_that_is_cut_is_marked(rig, path, stream, finish_reason):
    rig.play(written(SHORT) + written(LONG)[:-100], finish_reason=finish_reason)
    (first, cut), ending = rig.parts(path, stream)
    assert (first, ending) == (SHORT, CUT[path]) and cut != LONG
    if path != ANTHROPIC:
        assert json.dumps(LONG).startswith(cut)
    if path == RESPONSES:
        assert [item.status for item in rig.reply(path, stream).output] == ["completed", "incomplete"]


def test_a_failure_in_a_long_call_leaves_it_unfinished(rig):
    rig.play(written(LONG)[:-100], error="no")
    assert [event["type"] for event in rig.events(ANTHROPIC)][-2:] == ["content_block_delta", "error"]
    *_, done, failed = rig.events(RESPONSES)
    assert (done["item"]["status"], failed["type"]) == ("incomplete", "response.failed")


@pytest.mark.parametrize("arguments", [SHORT, LONG], ids=["short", "long"])
def test_a_custom_tools_input_streams_as_text(rig, arguments):
    rig.play(written(arguments, "patch"), chunk_delay=0.001)
    events = rig.events(RESPONSES)
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == events[-1]["response"]["output"][0]["input"] == arguments["input"]
    assert (len(deltas) > 1) == (arguments is LONG)


def test_one_item_is_open_at_a_time(rig):
    rig.play(f"<think>Hm.</think>One{written(LONG)}two{written(SHORT)}")
    events = rig.events(RESPONSES)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    indexes = [event["output_index"] for event in events if "output_index" in event]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert indexes == sorted(indexes) and done == events[-1]["response"]["output"] and len(done) == 5


@each_way
@pytest.mark.parametrize("include", [[], ["reasoning.encrypted_content"]])
@pytest.mark.parametrize("summary", ["auto", None])
def test_reasoning_is_shown_only_as_a_summary_and_can_always_be_returned(rig, stream, include, summary):
    rig.play("<think>Hm.</think>Yes.")
    item = rig.reply(RESPONSES, stream, reasoning={"summary": summary}, include=include).output[0]
    assert [part.text for part in item.summary] == ["Hm."] * bool(summary)
    assert bool(item.encrypted_content) == bool(include or not summary) != bool(item.content)
