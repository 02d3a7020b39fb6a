"""Options change what a reply reports, and never what it says. The official SDK reads the replies."""

import json

import openai
import pytest

from dynamo_graphtok.local import Cluster, Model, Script
from dynamo_graphtok.local.playback import made_up_logprob
from tests.chat.rendering.cases import ASK, TEMPLATES, tool
from tests.chat.replies.writers import FAMILIES
from tests.frontend.cases import WIDE
from tests.support.client import fold_chunks
from tests.support.families import folder, reference
from tests.support.harmony_vocabulary import write_o200k_base
from tests.support.pair import ANTHROPIC, BY_STOCK, CHAT, QUIET, RESPONSES, ask, metric
from tests.support.small_tokenizer import write_small_tokenizer

COMPLETIONS = "/v1/completions"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [tool("write", parameters=SCHEMA), tool("other", parameters=SCHEMA)]
VALUE = "    a &amp; b\n"
SESSION = {"x-session-id": "s"}
# Fields, headers, and the reason for which stock then routes the request.
OPTIONS = [
    ({"logprobs": True, "top_logprobs": 0}, {}, None),
    ({"n": 2}, {}, None),
    ({"return_token_ids": True, "allowed_token_ids": [1], "bad_words": ["x"], "verbosity": "low"}, {}, None),
    ({}, {"x-session-id": "é"}, None),
    ({}, SESSION, "session_affinity"),
    ({"n": 2, "logprobs": True}, {"x-session-id": "s" * 300}, "session_affinity"),
    (BY_STOCK, {}, "nvext_extra_fields"),
    ({"mm_processor_kwargs": {}, "logprobs": True}, {}, "media"),  # stock then has the tools, and parses too
]
WAYS = pytest.mark.parametrize("headers", [{}, SESSION], ids=["served", "routed by stock"])


class Rig:
    def __init__(self, cluster, small):
        self.tokenizer = write_small_tokenizer(small)
        models = [
            Model(name, small, tool_call_parser=family.calls, reasoning_parser=family.reasoning)
            for name, family in FAMILIES.items()
        ]
        tagged = {"tool_call_parser": "hermes", "chat_template": TEMPLATES["xml_calls"]}
        models += [Model("tagged", small, structural_tag={"scope": "always"}, **tagged)]
        models += [
            Model("untagged", small, runtime_data={"logit_bias": True}, **tagged),
            Model("gemma3", folder("gemma3")),
        ]
        self.worker = cluster.scripted_worker(*models, record=True)
        flags = [
            "--enable-anthropic-api",
            "--router-session-affinity-ttl-secs=60",
            "--graphtok-verify-share=0",
        ]
        frontend = cluster.frontend(flags=flags)
        cluster.wait_ready()
        (self.port,) = frontend.ports
        self.client = openai.OpenAI(base_url=f"{frontend.url}/v1", api_key="none", max_retries=0)

    def play(self, text, **options):
        """Return the ids that the worker will write, with the end of the sequence."""
        ids = [*self.tokenizer.encode(text).ids, 2]
        self.worker.play(Script(ids, **{"tokens_per_chunk": 3, **options}))
        self.worker.forget()
        return ids

    def post(self, path, headers=(), **fields):
        answer = ask(self.port, path, {"model": "qwen3", **fields}, headers)
        assert answer.status == 200, answer.text
        if not fields.get("stream"):
            return json.loads(answer.text)
        return [json.loads(line[6:]) for line in answer.text.split("\n") if line.startswith("data: {")]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    write_o200k_base(encodings := tmp_path_factory.mktemp("encodings"))
    with Cluster({**QUIET, "TIKTOKEN_ENCODINGS_BASE": str(encodings)}) as cluster:
        yield Rig(cluster, tmp_path_factory.mktemp("small"))


@pytest.mark.parametrize("model", FAMILIES)
def test_no_option_changes_the_content_or_the_calls(rig, model):
    family = FAMILIES[model]
    rig.play(family.write("Hm.", "", [("write", {"text": VALUE}), ("other", {"text": "é"})]))

    def read(fields, headers, reason):
        body = {"model": model, "messages": [ASK], "tools": TOOLS, "chat_template_kwargs": family.arguments}
        whole, stream = (
            ask(rig.port, CHAT, body | fields | more, headers) for more in ({}, {"stream": True})
        )
        assert (whole.status, whole.handover, stream.handover) == (200, reason, reason), whole.text
        chunks = [json.loads(line[6:]) for line in stream.text.split("\n") if line.startswith("data: {")]
        choices = json.loads(whole.text)["choices"]
        assert [choice["index"] for choice in choices] == [*range(fields.get("n", 1))]
        for choice in choices:
            own = [each for each in chunks if each["choices"][0]["index"] == choice["index"]]
            folded, message = fold_chunks(own), choice["message"]
            calls = [
                (call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]
            ]
            said = (
                message.get("reasoning_content", ""),
                message["content"] or "",
                calls,
                [choice["finish_reason"]],
            )
            assert said == (
                folded["reasoning"],
                folded["content"],
                [*map(tuple, folded["calls"])],
                folded["finish"],
            )
            yield said

    (plain,) = read({}, {}, None)
    assert [(name, json.loads(text)) for name, text in plain[2]] == [
        ("write", {"text": VALUE}),
        ("other", {"text": "é"}),
    ]
    for option in OPTIONS:
        for said in read(*option):
            assert said == plain, option


@WAYS
@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_of_chat_cover_every_token(rig, headers, stream):
    ids = rig.play("<think>Hm.</think>Zürich 🙂")
    reply = rig.client.chat.completions.create(
        model="qwen3", messages=[ASK], logprobs=True, top_logprobs=2, stream=stream, extra_headers=headers
    )
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert [(entry.token_id, entry.logprob) for entry in entries] == [(t, made_up_logprob(t)) for t in ids]
    assert (
        bytes(byte for entry in entries for byte in entry.bytes).decode()
        == "<think>Hm.</think>Zürich 🙂<|im_end|>"
    )
    assert {tuple(top.logprob for top in entry.top_logprobs) for entry in entries} == {(-1 / 16, -2 / 16)}


def test_logprobs_end_with_a_stop_string_and_list_no_others_unless_asked(rig):
    ids = rig.play("one two three four five", tokens_per_chunk=10)
    (choice,) = rig.post(CHAT, messages=[ASK], logprobs=True, stop=" three")["choices"]
    assert choice["message"]["content"] == "one two"
    assert [(each["token_id"], each["top_logprobs"]) for each in choice["logprobs"]["content"]] == [
        (token, []) for token in ids[:3]
    ]


@WAYS
@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_of_responses_are_those_of_the_text(rig, headers, stream):
    rig.play('<think>Say it.</think>Say 🙂.<tool_call>{"name": "write", "arguments": {}}</tool_call>')
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 1, "stream": stream}
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    reply = rig.client.responses.create(
        model="qwen3", input="Hi", tools=tools, extra_headers=headers, **asked
    )
    events = list(reply) if stream else []
    (part,) = [
        item.content[0]
        for item in (events[-1].response if stream else reply).output
        if item.type == "message"
    ]
    assert bytes(byte for entry in part.logprobs for byte in entry.bytes).decode() == part.text == "Say 🙂."
    assert {entry.top_logprobs[0].logprob for entry in part.logprobs} == {-1 / 16}
    deltas = [
        entry.logprob
        for each in events
        if each.type == "response.output_text.delta"
        for entry in each.logprobs
    ]
    assert deltas == [entry.logprob for entry in part.logprobs] * stream


@WAYS
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_client_gets_the_ids_that_went_in_and_came_out(rig, path, headers, stream):
    ids = rig.play('<think>a</think><tool_call>{"name": "write", "arguments": {}}</tool_call>')
    fields = (
        {"messages": [ASK], "tools": TOOLS, "logprobs": True}
        if path == CHAT
        else {"prompt": "a b", "logprobs": 0}
    )
    nvext = {"extra_fields": ["completion_token_ids", "prompt_token_ids", "detailed_finish_reason"]}
    fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "nvext": nvext}
    reply = rig.post(path, headers, stream=stream, **fields)
    chunks, (sent,) = reply if stream else [reply], rig.worker.requests()
    choices = [chunk["choices"][0] for chunk in chunks]
    assert (chunks[0] if path == CHAT else choices[0])["prompt_token_ids"] == sent["token_ids"]
    assert chunks[-1]["nvext"]["prompt_token_ids"] == sent["token_ids"]
    assert [token for choice in choices for token in choice["token_ids"]] == ids
    assert [
        token for chunk in chunks for token in chunk.get("nvext", {}).get("completion_token_ids", ())
    ] == ids
    logprobs = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    names = [
        name
        for each in logprobs
        for name in each.get("tokens") or [e["token"] for e in each.get("content", ())]
    ]
    assert names == [f"token_id:{token}" for token in ids]
    text = rig.post("/detokenize", tokens=sent["token_ids"])["prompt"]
    assert text == rig.tokenizer.decode(sent["token_ids"], skip_special_tokens=False)


@WAYS
@pytest.mark.parametrize("stream", [False, True])
def test_completions_number_the_choices_of_all_prompts(rig, headers, stream):
    ids = rig.play(" <think>x</think>")
    prompts = ["Red", 'Blue "sky"\n']
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    reply = rig.client.completions.create(
        model="qwen3", prompt=prompts, n=2, echo=True, stream=stream, extra_headers=headers, **usage
    )
    texts, finished = dict.fromkeys(range(4), ""), []
    for chunk in reply if stream else [reply]:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
            finished += filter(None, [choice.finish_reason])
    assert [*texts.values()] == [f"{prompt} <think>x</think>" for prompt in prompts for _ in range(2)]
    given = [rig.tokenizer.encode(prompt).ids for prompt in prompts]
    assert {tuple(sent["token_ids"]) for sent in rig.worker.requests()} == {*map(tuple, given)}
    assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (sum(map(len, given)), 4 * len(ids))
    assert finished == ["stop"] * 4


@WAYS
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_has_the_prompts_logprobs(rig, headers, stream, max_tokens):
    prompt, ids = rig.tokenizer.encode("é is red").ids, rig.play(" too")[:max_tokens]
    reply = rig.post(
        COMPLETIONS, headers, prompt=[prompt], echo=True, logprobs=1, max_tokens=max_tokens, stream=stream
    )
    (choice,) = (reply[-1] if stream else reply)["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == ("é is red" + " too" * max_tokens, "length")
    assert logprobs["token_logprobs"] == [None, *map(made_up_logprob, prompt[1:] + ids)]
    assert [top and max(top.values()) for top in logprobs["top_logprobs"]] == [
        None,
        *[-1 / 16] * len(prompt[1:] + ids),
    ]
    assert choice["text"][logprobs["text_offset"][-1] :] == logprobs["tokens"][-1]


@pytest.mark.parametrize("stream", [False, True])
def test_many_logprobs_of_a_prompt_come_through_stock_and_are_the_same(rig, stream):
    rig.play(" too")
    prompt = [5 + place % 200 for place in range(12_000)]
    body = {"model": "qwen3", "echo": True, "logprobs": 4, "prompt_logprobs": 4, "max_tokens": 0}
    choices = []
    for size, reason in ((12_000, "prompt_logprobs"), (600, None)):
        answer = ask(rig.port, COMPLETIONS, body | {"prompt": prompt[:size], "stream": stream})
        assert (answer.status, answer.handover) == (200, reason)
        choices += json.loads(answer.text.split("data: ")[-2] if stream else answer.text)["choices"]
    many, few = choices
    assert many["logprobs"]["token_logprobs"] == [None, *map(made_up_logprob, prompt[1:])]
    assert {name: values[:600] for name, values in many["logprobs"].items()} == few["logprobs"]
    assert (len(many["prompt_logprobs"]), many["prompt_logprobs"][:600]) == (12_000, few["prompt_logprobs"])


@WAYS
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": "a", "allowed_token_ids": [5] * 510_000}, "500,000 values"),
        ({"prompt": ["a"] * 128, "allowed_token_ids": [5] * 20_000}, "2,000,000 for all"),
        ({"prompt": ["a"] * 128, "guided_regex": "a" * 1_100_000}, "128 MiB"),
        ({"prompt": [5] * 140_000, "n": 128, "return_token_ids": True}, "128 MiB"),
        ({"prompt": [5] * 20_000, "n": 8, "prompt_logprobs": 20}, "2,000,000 logprobs"),
    ],
    ids=["settings", "settings for each prompt", "a text for each prompt", "ids for each choice", "logprobs"],
)
def test_a_request_is_not_multiplied_without_bound(rig, headers, fields, named):
    rig.worker.forget()
    answer = ask(rig.port, COMPLETIONS, {"model": "qwen3", **fields}, headers)
    assert (answer.status, rig.worker.requests()) == (413, [])
    assert named in json.loads(answer.text)["error"]["message"]


@WAYS
@pytest.mark.parametrize("field", ["guided_json", "chat_template_kwargs"])
def test_settings_reach_the_worker_only_if_dynamo_can_carry_their_depth(rig, headers, field):
    def post(levels):
        rig.play("a")
        nested = json.loads('{"items":' * levels + "{}" + "}" * levels)
        return ask(rig.port, CHAT, {"model": "qwen3", "messages": [ASK], field: nested}, headers)

    assert post(110).status == 200
    assert json.dumps(rig.worker.requests()).count('"items"') == 110
    for levels in (130, 600):
        answer = post(levels)
        assert (answer.status, rig.worker.requests()) == (400, [])
        assert "120 levels" in json.loads(answer.text)["error"]["message"]


@WAYS
@pytest.mark.parametrize(
    "fields",
    [
        {"model": "tagged", "tools": [tool("count", parameters=WIDE)]},
        {"model": "untagged", "tools": [tool("count", parameters=WIDE)], "tool_choice": "required"},
        {"tools": [tool("count", parameters=WIDE)], "tool_choice": tool("count")},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": WIDE}}},
        {"chat_template_kwargs": WIDE},
    ],
    ids=["tag", "any call", "named call", "format", "template"],
)
def test_an_integer_of_over_64_bits_reaches_the_worker_as_a_float(rig, headers, fields):
    rig.play("a")
    rig.post(CHAT, headers, messages=[ASK], **fields)
    sent = json.dumps(rig.worker.requests())
    assert f"[{-(1 << 63)}, {(1 << 64) - 1}]" in sent
    assert f'"minimum": {-(2.0**63)}' in sent and f'"maximum": {2.0**64}' in sent
    assert (
        ask(rig.port, CHAT, {"model": "qwen3", "messages": [ASK], "guided_json": {"a": 10**400}}).status
        == 400
    )


@WAYS
@pytest.mark.parametrize("field", ["guided_json", "chat_template_kwargs"])
@pytest.mark.parametrize("value", [1, "[2]"])
def test_the_key_that_dynamo_would_read_as_json_text_is_refused(rig, headers, field, value):
    rig.play("a")
    key = "$serde_json::private::RawValue"
    body = {"model": "qwen3", "messages": [ASK], field: {"const": {key: value}}}
    answer = ask(rig.port, CHAT, body, headers)
    assert (answer.status, rig.worker.requests()) == (400, [])
    assert key in json.loads(answer.text)["error"]["message"]


def test_an_annotation_comes_once_however_often_it_is_named(rig):
    rig.play("a")
    body = {"model": "qwen3", "messages": [ASK], "stream": True, "nvext": {"annotations": ["token_ids"] * 9}}
    assert ask(rig.port, CHAT, body).text.count("event: token_ids") == 1


def test_long_lists_of_ids_are_converted_whole(rig):
    text = "".join(f"é{number} 🙂" for number in range(6000))
    wanted = rig.tokenizer.encode(text, add_special_tokens=False)
    given = rig.post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert len(wanted.ids) > 30_000 and (given["tokens"], given["token_strs"]) == (wanted.ids, wanted.tokens)
    assert rig.post("/detokenize", tokens=wanted.ids) == {"prompt": text}
    assert rig.post("/tokenize", prompt="", add_special_tokens=False)["tokens"] == []


def test_a_bare_refusal_of_a_prompt_past_the_context_is_an_overflow(rig):
    """That is how Dynamo refuses ids that do not fit in one of its messages."""
    rig.worker.play(Script([], error="private", error_status=400))
    for prompt, code in (("\x01" * 2_200_000, "context_length_exceeded"), ("a", None)):
        answer = ask(rig.port, COMPLETIONS, {"model": "qwen3", "prompt": prompt})
        assert (answer.status, json.loads(answer.text)["error"]["code"]) == (400, code)


def test_the_prompts_logprobs_outlast_a_stop_string(rig):
    rig.play("one two three four five six", tokens_per_chunk=1, chunk_delay=0.06)
    (choice,) = rig.post(COMPLETIONS, prompt=[5, 6], prompt_logprobs=0, stop=" two", stream=True)[-1][
        "choices"
    ]
    assert choice["prompt_logprobs"] == [None, {"6": {"rank": 1, "logprob": made_up_logprob(6)}}]


def test_special_tokens_are_added_to_a_completion_only_on_request(rig):
    rig.play("")
    for added in (None, True):
        rig.post(COMPLETIONS, model="gemma3", prompt="a b", add_special_tokens=added)
    wanted = [reference("gemma3").encode("a b", add_special_tokens=added).ids for added in (False, True)]
    assert [sent["token_ids"] for sent in rig.worker.requests()] == wanted and wanted[0] != wanted[1]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": [[]]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**8]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "128"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "best_of": 2}, "best_of"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"1": 1}}, "logit_bias"),
        (CHAT, {"messages": [ASK], "logit_bias": {"1": 1}}, "logit_bias"),
        (CHAT, {"messages": [ASK], "tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"messages": [ASK], "nvext": {"annotations": ["token_ids"] * 65}}, "annotations"),
        (CHAT, {"messages": [ASK], "nvext": {"extra_fields": ["timing"] * 65}}, "extra_fields"),
        (CHAT, {"messages": [ASK], "functions": []}, "functions"),
        ("/detokenize", {"tokens": [10**8]}, "tokens"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(rig, path, fields, named):
    rig.worker.forget()
    answer = ask(rig.port, path, {"model": "qwen3", **fields})
    assert (answer.status, answer.handover, rig.worker.requests()) == (400, None, [])
    assert named in json.loads(answer.text)["error"]["message"]


def test_bad_words_reach_the_worker_as_ids(rig):
    rig.play("")
    rig.post(CHAT, messages=[ASK], bad_words=["no way"], bad_words_token_ids=[[7]])
    banned = rig.worker.requests()[0]["extra_args"]["sampling_options"]["bad_words_token_ids"]
    assert banned == [[7], *(rig.tokenizer.encode(text).ids for text in ("no way", " no way"))]


@WAYS
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("model", "mode", "has_grammar"),
    [("tagged", "auto", True), ("untagged", "required", True), ("untagged", "auto", False)],
)
def test_only_allowed_tools_can_be_called(rig, headers, path, model, mode, has_grammar):
    """The prompt keeps the other tools, and so stays cached, wherever a grammar rules them out."""
    rig.play("")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[:1]}}
    body = {"messages": [ASK], "tools": TOOLS, "tool_choice": choice}
    if path == RESPONSES:
        tools = [{"type": "function", **each["function"]} for each in TOOLS]
        choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "write"}]}
        body = {"input": "Hi", "tools": tools, "tool_choice": choice}
    rig.post(path, headers, model=model, **body)
    (sent,) = rig.worker.requests()
    prompt, grammar = rig.tokenizer.decode(sent["token_ids"]), json.dumps(sent["sampling_options"])
    assert "write" in prompt and "other" not in grammar
    assert ("other" in prompt, "write" in grammar) == (has_grammar, has_grammar)


@WAYS
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, ANTHROPIC])
def test_every_salt_reaches_the_worker(rig, headers, path):
    rig.play("")
    body = {COMPLETIONS: {"prompt": "a"}, RESPONSES: {"input": "a"}}.get(path, {"messages": [ASK]})
    for tenant in ({}, {"x-tenant-id": "t"}, {"x-tenant-id": "é".encode()}):
        rig.post(path, headers | tenant, **body, max_tokens=5, cache_salt="top")
    assert [sent["routing"]["cache_salt"] for sent in rig.worker.requests()] == ["top", "t", "%C3%A9"]


def test_a_request_that_stock_routes_is_counted_once_and_can_have_custom_tools(rig):
    rig.play('<tool_call>{"name": "patch", "arguments": {"input": " a"}}</tool_call>')
    names = ("graphtok_handovers_total", "dynamo_frontend_requests_started_total")
    before = [metric(rig.port, name) for name in names]
    reply = rig.post(RESPONSES, SESSION, input="Hi", tools=[{"type": "custom", "name": "patch"}], **BY_STOCK)
    assert [(item["type"], item["input"]) for item in reply["output"]] == [("custom_tool_call", " a")]
    assert reply["nvext"]["worker_id"]["decode_worker_id"]
    assert [metric(rig.port, name) - count for name, count in zip(names, before, strict=True)] == [1, 1]


@WAYS
@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ({"finish_reason": "cancelled"}, 503),
        ({"finish_reason": None}, 502),
        ({"error": "no", "error_status": 429}, 429),
    ],
)
def test_a_reply_that_breaks_off_is_not_finished(rig, headers, n, ending, status):
    rig.worker.play(Script([500, 501, 502], **ending))
    body = {"model": "untagged", "messages": [ASK], "n": n}
    assert ask(rig.port, CHAT, body, headers).status == status
    chunks = rig.post(CHAT, headers, **body, stream=True)
    assert chunks[-1]["error"]["code"] == status
    assert not any(choice["finish_reason"] for chunk in chunks[:-1] for choice in chunk["choices"])


def test_logit_bias_reaches_a_worker_that_declares_it_unless_stock_would_drop_it(rig):
    rig.play("")
    body = {"model": "untagged", "messages": [ASK], "logit_bias": {"5": -3}}
    statuses = [ask(rig.port, CHAT, body, headers).status for headers in ({}, SESSION)]
    (sent,) = rig.worker.requests()
    assert (statuses, sent["extra_args"]["sampling_options"]["logit_bias"]) == ([200, 400], {"5": -3})
