"""Both frontends play the same scripted replies, which must agree wherever stock reads them rightly."""

import contextlib
import json
import random

import pytest

from dynamo_graphtok.local import Cluster, Model, Script
from tests.chat.replies.cases import (
    ARGUMENTS,
    BETTER_THAN_STOCK,
    HARMONY_TEMPLATE,
    MODELS,
    NOW,
    REPLIES,
    TOOLS,
    hermes,
)
from tests.chat.replies.writers import FAMILIES
from tests.support.client import ask, events, open_request
from tests.support.families import expected, folder, reference
from tests.support.harmony_vocabulary import write_o200k_base
from tests.support.small_tokenizer import write_small_tokenizer

FULL_SIZE = ("plain", "hermes", "harmony")
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hi"}]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
EDIT_TOOL = TOOLS[0]["function"]
BODIES = {
    CHAT: {"messages": MESSAGES, "tools": TOOLS},
    "/v1/responses": {"input": "hi", "store": False, "tools": [{"type": "function", **EDIT_TOOL}]},
    "/v1/messages": {
        "messages": MESSAGES,
        "max_tokens": 500,
        "tools": [{"name": "edit", "input_schema": EDIT_TOOL["parameters"]}],
    },
}


def without_layout(value, has_calls=False):
    """Stock respells some formats' arguments, and keeps the newlines around calls in the content."""
    if isinstance(value, (list, tuple)):
        return [without_layout(each, has_calls) for each in value]
    if isinstance(value, dict):
        has_calls |= bool(value.get("calls") or value.get("tool_calls"))
        return {key: without_layout(each, has_calls) for key, each in value.items()}
    if has_calls and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
        return value.replace("\n", "")
    return "" if has_calls and value is None else value


class Pair:
    def __init__(self, cluster, small):
        self._small = write_small_tokenizer(small)
        models = [
            Model(
                name,
                folder(family) if name in FULL_SIZE else small,
                tool_call_parser=calls,
                reasoning_parser=reasoning,
                chat_template=HARMONY_TEMPLATE if family == "gptoss" else None,
            )
            for name, (family, calls, reasoning) in MODELS.items()
        ]
        opened = Model("opened", small, reasoning_parser="qwen3", chat_template="Q<think>\n")
        self.cluster = cluster
        self.worker = cluster.scripted_worker(*models, opened, record=True)
        self.stock = cluster.frontend(stock=True, flags=["--enable-anthropic-api"])
        self.ours = cluster.frontend(
            flags=["--enable-anthropic-api", "--graphtok-device=cpu", "--graphtok-verify-share=0"]
        )
        cluster.wait_ready()

    def script(self, model, text, tokens_per_chunk=1, **options):
        ids = expected(MODELS[model][0], text) if model in FULL_SIZE else self._small.encode(text).ids
        return Script(ids, tokens_per_chunk, **options)

    def same(self, model, script, path=CHAT, **fields):
        """Our reply, which must equal stock's."""
        self.worker.play(script)
        body = {"model": model, **({"messages": MESSAGES} if path == CHAT else {}), **fields}
        ours = ask(self.ours.url, path, body)
        assert without_layout(ours) == without_layout(ask(self.stock.url, path, body)), (script, fields)
        return ours


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    encodings = tmp_path_factory.mktemp("encodings")
    write_o200k_base(encodings)
    with Cluster({"TIKTOKEN_ENCODINGS_BASE": str(encodings), "DYN_LOG": "warn"}) as cluster:
        yield Pair(cluster, tmp_path_factory.mktemp("small"))


@pytest.mark.parametrize(
    ("model", "case"),
    [(model, case) for model in REPLIES for case in REPLIES[model] if (model, case) not in BETTER_THAN_STOCK],
)
def test_every_format(pair, model, case):
    played = pair.script(model, REPLIES[model][case], cached_tokens=2)
    assert pair.same(model, played, tools=TOOLS, **STREAMED)["finish"] in (["stop"], ["tool_calls"])
    pair.same(model, played, tools=TOOLS)


def test_a_reply_that_takes_its_time(pair):
    played = pair.script(
        "hermes", "<think>One é, two.</think>I will ask, " + hermes(NOW) + " and wait.", chunk_delay=0.02
    )
    assert pair.same("hermes", played, stream=True, **BODIES[CHAT])["calls"]


def test_messages_names_its_stop_sequence(pair):
    body = {**BODIES["/v1/messages"], "stop_sequences": ["two"]}
    assert (
        pair.same("plain", pair.script("plain", "one two three"), "/v1/messages", **body)["stop_sequence"]
        == "two"
    )


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
@pytest.mark.parametrize("model", ["hermes", "harmony"])
def test_calls_stay_text_unless_tools_are_offered(pair, model, fields):
    reply = pair.same(model, pair.script(model, REPLIES[model]["call"]), **fields, **STREAMED)
    assert "edit" in reply["content"]


def test_a_forced_call_is_read_from_plain_json(pair):
    played = pair.script("hermes", f'<think>Hm.</think>[{{"name": "edit", "parameters": {ARGUMENTS}}}]')
    [choice] = pair.same("hermes", played, tools=TOOLS, tool_choice="required")["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "edit", "arguments": ARGUMENTS}
    assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == ("Hm.", "tool_calls")


def test_kimi_is_guided_as_by_stock_and_keeps_its_ids(pair):
    pair.worker.forget()
    played = pair.script("kimi", FAMILIES["kimi k2.5"].write("Hm.", "", [("now", {})]))
    assert pair.same("kimi", played, tools=TOOLS, tool_choice="required", **STREAMED)["calls"] == [
        ("now", "{}")
    ]
    ours, theirs = pair.worker.requests()
    assert (
        ours["sampling_options"]["guided_decoding"]
        == theirs["sampling_options"]["guided_decoding"]
        is not None
    )
    assert ours["require_reasoning"] and theirs["require_reasoning"]
    with open_request(pair.ours.url + CHAT, {"model": "kimi", **BODIES[CHAT]}) as response:
        assert json.load(response)["choices"][0]["message"]["tool_calls"][0]["id"] == "functions.now:0"


@pytest.mark.parametrize(("ending", "finish"), [({}, ["stop"]), ({"error": "no"}, [])])
def test_a_call_cut_short_arrives_as_text(pair, ending, finish):
    cut = '<tool_call>\n{"name": "edit", "arguments": {"path": "a'
    pair.worker.play(pair.script("hermes", hermes(NOW) + cut, **ending))
    reply = ask(pair.ours.url, CHAT, {"model": "hermes", **BODIES[CHAT], **STREAMED})
    assert (reply["calls"], reply["content"], reply["finish"]) == ([("now", "{}")], cut, finish)


def test_one_call_when_parallel_calls_are_off(pair):
    played = pair.script("hermes", hermes(NOW, NOW))
    assert len(pair.same("hermes", played, tools=TOOLS, parallel_tool_calls=False, **STREAMED)["calls"]) == 1


def test_a_call_that_meets_the_token_limit_ends_with_length(pair):
    played = pair.script("hermes", REPLIES["hermes"]["text then call"])
    for limit in range(1, len(played.ids), 3):
        pair.worker.play(played)
        body = {"model": "hermes", "messages": MESSAGES, "tools": TOOLS, "max_tokens": limit, **STREAMED}
        reply = ask(pair.ours.url, CHAT, body)
        assert reply["finish"] == ["length"]
        if reply["calls"]:
            assert reply["calls"] == [("edit", ARGUMENTS)]
        else:
            assert reply["content"] == reference("qwen3").decode(played.ids[:limit])


@pytest.mark.parametrize("model", ["hermes", "v3", "hybrid"])
@pytest.mark.parametrize("args", [{}, {"thinking": True}, {"enable_thinking": False}], ids=str)
def test_template_arguments_switch_reasoning(pair, model, args):
    assert pair.same(model, pair.script(model, "a b"), chat_template_args=args, **STREAMED)["finish"] == [
        "stop"
    ]


def test_a_prompt_can_open_the_reasoning(pair):
    assert pair.same("opened", pair.script("opened", "a b</think>c"), **STREAMED)["reasoning"] == "a b"


def test_seeded_stops(pair):
    rng = random.Random(1)
    for _ in range(150):
        text = "".join(rng.choices(["a", "b", " ab", "é", "🙂", "\n", "<|im_start|>"], k=rng.randint(1, 14)))
        played = pair.script("plain", text, rng.choice([1, 2, 5]))
        starts = [rng.randrange(len(text)) for _ in range(rng.randint(0, 3))]
        # Of two strings that one token completes, stock takes the first listed, and we take the earliest.
        strings = [text[at : at + rng.randint(1, 4)] + rng.choice(["", "", "b"]) for at in starts]
        fields = {
            "stop": sorted(strings, key=text.find),
            "include_stop_str_in_output": rng.random() < 0.3,
            "skip_special_tokens": rng.random() < 0.7,
            "min_tokens": rng.choice([0, 0, 0, 3]),
            "stop_token_ids": rng.choice([[], [], [rng.choice(played.ids)]]),
            "nvext": {"extra_fields": ["stop_reason"]},
        }
        if fields["min_tokens"] or fields["skip_special_tokens"]:  # these change which comes first
            fields["stop"] = strings[:1]
        pair.same("plain", played, **{key: value for key, value in fields.items() if value != []}, **STREAMED)


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_the_end_of_sequence_token(pair, ignore_eos):
    reply = pair.same("plain", pair.script("plain", "a<|im_end|>b", 5), ignore_eos=ignore_eos, **STREAMED)
    assert reply["content"] == ("ab" if ignore_eos else "a")


@pytest.mark.parametrize("model", ["plain", "hermes"])
def test_seeded_ids_that_are_not_text(pair, model):
    rng = random.Random(2)
    size = reference(MODELS[model][0]).get_vocab_size()
    for _ in range(20):  # single bytes have low ids
        ids = [
            rng.randrange(*rng.choice([(110, 500), (110, 500), (500, size), (size, size + 9)]))
            for _ in range(30)
        ]
        pair.same(model, Script(ids, 3), **STREAMED)


@pytest.mark.parametrize("fields", [STREAMED, {"stream": True}, {}], ids=["usage", "streamed", "whole"])
@pytest.mark.parametrize("text", ["", "a b"])
@pytest.mark.parametrize("reason", ["eos", "length", "content_filter"])
def test_finish_reasons(pair, reason, text, fields):
    pair.same("plain", pair.script("plain", text, finish_reason=reason), **fields)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("status", [None, 400, 413, 429, 500, 503])
def test_a_workers_error_in_mid_reply(pair, status, stream):
    reply = pair.same("plain", pair.script("plain", "a b", error="no", error_status=status), stream=stream)
    assert (reply["error"] if stream else reply) == (status or 500)


def test_an_error_as_the_finish_reason(pair):
    assert pair.same("plain", pair.script("plain", "a b", finish_reason={"error": "no"})) == 500


@pytest.mark.parametrize("stop", [None, "two"], ids=["client leaves", "stop string"])
def test_the_worker_is_stopped(pair, stop):
    pair.worker.forget()
    pair.worker.play(pair.script("plain", "one two" + " three" * 2000, chunk_delay=0.1))
    body = {"model": "plain", "messages": MESSAGES, "stream": True, "stop": stop}
    with open_request(pair.ours.url + CHAT, body) as response:
        stream = events(response)
        assert next(stream)["choices"][0]["delta"]["content"] == "one"
        if stop:
            assert list(stream)[-1]["choices"][0]["finish_reason"] == "stop"
    sent = pair.worker.requests()[0]["id"]
    pair.cluster.wait_until(lambda: sent in [each["id"] for each in pair.worker.cancellations()])
