"""Every family of models against stock Dynamo: what the worker is told, and how its reply is read."""

import json
import random
from types import SimpleNamespace

import pytest
from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

from dynamo_graphtok.chat.replies import ReplyFormat
from dynamo_graphtok.chat.replies.formats import TOOL_FORMATS
from dynamo_graphtok.chat.replies.reasoning import REASONING_FORMATS
from dynamo_graphtok.frontend.compat.guidance import Constraints, TagMemo, add_guidance, constrained_arguments
from dynamo_graphtok.local import Cluster, Model, Script
from dynamo_graphtok.tokenizer import reference
from dynamo_graphtok.tokenizer.decoding import Decoder
from tests.chat.replies.cases import PROSE, TOOLS
from tests.chat.replies.writers import CHANNELS, FAMILIES, fold
from tests.support.client import events, open_request
from tests.support.small_tokenizer import write_small_tokenizer

ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"
ON = {"thinking": True, "enable_thinking": True, "thinking_mode": "enabled"}
OFF = {"thinking": False, "enable_thinking": False, "thinking_mode": "disabled"}
FORCED = {"force_nonempty_content": True}
ALWAYS = {"scope": "always", "schema": "auto"}
WORKER_REASONS = {"tool_call_structural_tag_excludes_reasoning": True}
# Harmony needs its real vocabulary, and test_against_stock.py has it.
COMPARED = {name: family for name, family in FAMILIES.items() if name != "gpt-oss"}
CARDS = {name: (family.calls, family.reasoning, ALWAYS, {}) for name, family in COMPARED.items()} | {
    "qwen2.5": ("qwen25", None, ALWAYS, {}),
    "no parsers": (None, None, None, {}),
    "no tags": ("hermes", "deepseek_r1", None, {}),
    "kimi k2, no tags": ("kimi_k2", "kimi_k2", None, {}),
    "kimi k3, no tags": ("kimi-k3", "kimi-k3", None, {}),
    "some tags": ("deepseek-v4", "deepseekv4", {"scope": "auto", "schema": "strict"}, {}),
    "worker reasons": ("glm47", "step3", ALWAYS, WORKER_REASONS),
    "boundary in the tag": (
        "qwen3_coder",
        "qwen3_coder",
        ALWAYS | {"reasoning_boundary": "structural_tag"},
        {},
    ),
    "appended thinking": ("minimax-m3-nom", "minimax_append_think", ALWAYS, {}),
}
STRING, INTEGER = {"type": "string"}, {"type": "integer", "minimum": 0}
PROPERTIES = [STRING, INTEGER, {}, {"type": "boolean", "description": "d"}, {"type": ["string", "null"]}]
PROPERTIES += [
    STRING | more for more in ({"enum": ["a", "b"]}, {"minLength": 1}, {"maxLength": 9}, {"pattern": "^a"})
]
PROPERTIES += [{"anyOf": [STRING, INTEGER, {"type": "null"}], "default": None}, {"enum": ["a", 1, None]}]
PROPERTIES += [{"type": "number", "enum": [1, 2.5]}, {"type": "number", "enum": [1, 2]}, {"const": "a"}]
PROPERTIES += [{"$ref": "#/$defs/Line"}, {"type": "array", "items": {"$ref": "#/$defs/Line"}}]
# With these, a request for Kimi K3 is handed over.
REFERENCES = [{"$ref": "#/$defs/Place", "description": "beside"}, {"$ref": "#/$defs/Alias"}]
PLACE = {"type": "object", "description": "own", "properties": {"line": {"$ref": "#/$defs/Line"}}}
DEFINITIONS = {"Line": INTEGER, "Place": PLACE, "Alias": {"$ref": "#/$defs/Line"}}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = [None, {"type": "object"}, NOTHING]
SCHEMAS += [NOTHING | more for more in ({"required": []}, {"title": "t", "default": {}}, {"$schema": "s"})]
FORMATS = [
    {"type": "text"},
    {"type": "json_object"},
    {"type": "json_schema", "json_schema": {"name": "n", "schema": NOTHING}},
]
NAMED = {"type": "function", "function": {"name": "edit"}}
EDIT = (
    "edit",
    {"path": "café/日本.py", "line": 3, "ratio": 1.5, "force": True, "tags": ["a"], "options": {"z": "x"}},
)


class Stock:
    def __init__(self, cluster, folder):
        self.tokenizer = write_small_tokenizer(folder, entries=600)
        self.decoder = Decoder(reference.load(folder))
        models = [
            Model(name, folder, 4096, calls, reasoning, ECHO, runtime_data=data, structural_tag=policy)
            for name, (calls, reasoning, policy, data) in CARDS.items()
        ]
        self.worker = cluster.scripted_worker(*models, record=True)
        self.url = cluster.frontend(stock=True).url + "/v1/chat/completions"
        cluster.wait_ready(40)

    def ask(self, name, text, prompt="Q", **fields):
        """Stock's chunks, at one token a chunk, and what the worker got."""
        self.worker.forget()
        self.worker.play(Script(self.tokenizer.encode(text).ids, 1))
        body = {"model": name, "messages": [{"role": "user", "content": prompt}], "stream": True}
        body |= {key: value for key, value in fields.items() if value is not None}
        with open_request(self.url, body | {"stream_options": {"include_usage": True}}) as response:
            assert response.status == 200, (response.read(), fields)
            return list(events(response)), self.worker.requests()[0]

    def same_reply(self, name, text, prompt="Q", arguments=None, guided_json=False, **fields):
        """Our reading of a reply, which must equal stock's."""
        chunks, _ = self.ask(name, text, prompt, tools=TOOLS, chat_template_args=arguments or None, **fields)
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
        calls = {}
        for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
            function = calls.setdefault(call["index"], {"name": "", "arguments": ""})
            function.update({key: function[key] + (call["function"].get(key) or "") for key in function})
        reader = ReplyFormat(self.decoder, *CARDS[name][:2]).start(
            tools=TOOLS,
            tool_choice=fields.get("tool_choice"),
            template_arguments=arguments,
            prompt_tail=prompt,
            guided_json=guided_json,
        )
        ours = fold(reader, [self.tokenizer.encode(text).ids])
        for key, got in (("reasoning_content", ours.reasoning), ("content", ours.content)):
            # Stock keeps the newlines that belong to the format.
            assert got.strip("\n") == "".join(delta.get(key) or "" for delta in deltas).strip("\n"), text
        assert ours.calls == [(call["name"], json.loads(call["arguments"])) for call in calls.values()], text
        # Stock counts the markup after these models' reasoning too, and miscounts reasoning that it holds.
        if name not in ("deepseek v4.1", "kimi k3", *CHANNELS) and arguments != FORCED:
            details = chunks[-1]["usage"].get("completion_tokens_details") or {}
            assert reader.reasoning_tokens == details.get("reasoning_tokens"), text
        return ours


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with Cluster({"DYN_LOG": "error"}) as cluster:
        yield Stock(cluster, tmp_path_factory.mktemp("small"))


def card_of(name):
    calls, reasoning, policy, data = CARDS[name]
    runtime = {"tool_call_parser": calls, "reasoning_parser": reasoning, "structural_tag": policy}
    runtime |= {"structural_tag_mode": "on" if policy else "off", "exclude_tools_when_tool_choice_none": True}
    return SimpleNamespace(runtime=runtime, engine_data=data)


def some_tool(rng, name, nests):
    properties = {
        key: rng.choice(PROPERTIES + REFERENCES * nests) for key in rng.sample("abc", rng.randint(1, 3))
    }
    schema = {
        "type": "object",
        "properties": properties,
        "$defs": DEFINITIONS if nests else {"Line": INTEGER},
    }
    schema["required"] = rng.sample(sorted(properties), rng.randint(0, len(properties)))
    function = {
        "name": name,
        "parameters": rng.choice([schema] * 12 + SCHEMAS),
        "strict": rng.choice([None, None, False]),
    }
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


@pytest.mark.parametrize("name", CARDS)
def test_the_worker_is_guided_as_by_stock(stock, name, rounds=2):
    rng, card = random.Random(name), card_of(name)
    opening = {"kimi k3": "<|open|>think<|sep|>", "minimax m3": "<mm:think>"}.get(
        name.split(",")[0], "<think>\n"
    )
    for choice in [None, "auto", "none", "required", NAMED] * rounds:
        tools = [some_tool(rng, tool, "k3" not in name) for tool in rng.choice([["edit"], ["now", "edit"]])]
        asked = Constraints(tools, choice, rng.choice([None, True, False]), rng.choice([None] * 5 + FORMATS))
        given, prompt = (
            rng.choice([None, None, ON, OFF, ON | {"reasoning_effort": "high"}]),
            rng.choice(["Q", opening]),
        )
        fields = {key: getattr(asked, key) for key in Constraints._fields[:4]}
        _, theirs = stock.ask(name, "a", prompt, chat_template_args=given, **fields)
        ours, arguments = {"sampling_options": {}}, constrained_arguments(given, asked, card)
        add_guidance(ours, asked, arguments, prompt, card)
        extra = theirs.get("extra_args") or {}
        case = asked, given, prompt
        assert ours["sampling_options"].get("guided_decoding") == (
            theirs["sampling_options"]["guided_decoding"] or None
        ), case
        assert ours.get("require_reasoning") == theirs.get("require_reasoning"), case
        assert ours.get("extra_args", {}).get("reasoning_ended") == extra.get("reasoning_ended"), case
        if card.runtime["reasoning_parser"]:
            assert arguments == extra.get("reasoning_parser_kwargs", {}).get("chat_template_kwargs"), case
    keeps_special_tokens = ReplyFormat(stock.decoder, *CARDS[name][:2]).keeps_special_tokens
    assert keeps_special_tokens == (theirs["output_options"]["skip_special_tokens"] is False)


# Stock loses the calls of Devstral and the arguments of GLM 4.5, and leaves the ";" between Llama's calls.
@pytest.mark.parametrize(
    "name", [name for name in COMPARED if name not in ("devstral", "glm 4.5", "llama 3")]
)
def test_replies_are_read_as_by_stock(stock, name):
    family = FAMILIES[name]
    untyped = "edit", {"free": "7", "x": "null", "y": "[1]", "z": "true"}
    for content, calls in [
        (PROSE.rstrip("<"), []),
        ("", [EDIT]),
        ("I will.", [EDIT, ("now", {})]),
        ("", [untyped]),
    ]:
        reply = stock.same_reply(name, family.write("Hm, é.", content, calls), arguments=family.arguments)
        assert (reply.content.rstrip(), len(reply.calls)) == (content.rstrip(), len(calls))


@pytest.mark.parametrize("name", ["no tags", "minimax m2", "deepseek r1"])
@pytest.mark.parametrize("thought", ["", "Hm.</think>"])
def test_guided_json_is_read_as_by_stock(stock, name, thought):
    arguments, listed = json.dumps(EDIT[1]), json.dumps([{"name": "edit", "parameters": EDIT[1]}] * 2)
    assert (
        stock.same_reply(name, thought + listed, guided_json=True, tool_choice="required").calls == [EDIT] * 2
    )
    assert stock.same_reply(name, thought + arguments, guided_json=True, tool_choice=NAMED).calls == [EDIT]
    reply = stock.same_reply(name, thought + arguments, guided_json=True, response_format=FORMATS[1])
    assert reply.content == arguments


def test_a_remembered_tag_is_used_only_for_the_same_choices():
    def tag(name, memo, prompt, *choices):
        request = {"sampling_options": {}}
        add_guidance(request, Constraints(TOOLS, *choices, memo=memo), None, prompt, card_of(name))
        return request["sampling_options"]["guided_decoding"]["structural_tag"]

    memo, rng = TagMemo(), random.Random(0)
    for _ in range(100):
        name, prompt = rng.choice(["qwen3", "glm 5"]), rng.choice(["Q", "<think>"])
        choices = rng.choice([None, "required", NAMED]), rng.choice([None, False])
        remembered = tag(name, memo, prompt, *choices)
        assert remembered == tag(name, None, prompt, *choices)
        assert remembered is tag(name, memo, prompt, *choices)


@pytest.mark.parametrize("text", ["Hm.", "Hm.</think>", "Hm.</think>Yes."])
def test_forced_content_is_read_as_by_stock(stock, text):
    assert stock.same_reply("nemotron 3", text, arguments=FORCED).content


def test_appended_thinking_stays_in_the_content(stock):
    assert stock.same_reply("appended thinking", "Hm.</think>Yes.").content == "<think>Hm.</think>Yes."


def test_every_name_that_dynamo_has_is_known():
    assert set(get_tool_parser_names()) == {*TOOL_FORMATS}
    assert set(get_reasoning_parser_names()) == {*REASONING_FORMATS}
    assert not ReplyFormat.supports("newer", None) and not ReplyFormat.supports(None, "newer")
