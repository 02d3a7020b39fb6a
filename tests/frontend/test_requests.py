"""Stock Dynamo is the oracle: the worker must get the same request from both frontends."""

import json
import re
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dynamo_graphtok.frontend.prompt.turn import SHORTEST_KEPT
from dynamo_graphtok.local import Cluster, Model
from tests.chat.rendering.cases import ASK, CONVERSATIONS, TEMPLATES, TOOLS, calls, evolving, result, says
from tests.frontend import cases
from tests.frontend.cases import BUDGET
from tests.support.families import FAMILIES, folder, reference
from tests.support.harmony_vocabulary import write_o200k_base
from tests.support.pair import ANTHROPIC, BY_STOCK, CHAT, QUIET, RESPONSES, Pair, ask, metric

PLANNERS = re.compile(
    "dynamo_frontend_(requests_|request_duration|time_to_first|inter_token|(in|out)put_sequence|output_tokens)"
)
TIMED = re.compile("seconds_(sum|bucket)")
ALWAYS = {"scope": "always"}
# The small tokenizer loads quickly, and stands in where the template or the card is what matters.
OTHERS = {
    "everything": {"chat_template": TEMPLATES["everything"]},
    "parts": {"chat_template": TEMPLATES["parts"]},
    "xml_calls": {
        "chat_template": TEMPLATES["xml_calls"],
        "tool_call_parser": "qwen3_coder",
        "reasoning_parser": "qwen3",
        "structural_tag": ALWAYS,
    },
    "backend_reasons": {
        "chat_template": TEMPLATES["xml_calls"],
        "tool_call_parser": "hermes",
        "reasoning_parser": "deepseek_r1",
        "structural_tag": {"scope": "auto", "schema": "strict"},
        "runtime_data": {"tool_call_structural_tag_excludes_reasoning": True},
    },
    "quiet": {
        "chat_template": TEMPLATES["everything"],
        "reasoning_parser": "qwen3",
        "runtime_data": {"default_thinking_mode": "disabled"},
        "config": {"eos_token_id": [0, 1]},
    },
    "deepseek_v32": {"config": {"model_type": "deepseek_v32"}},
    "budget": {"runtime_data": {"token_budget": BUDGET}},
    "lenient": {"runtime_data": {"token_budget": {**BUDGET, "reject_prompt_overflow": False}}},
    "other_parser": {"reasoning_parser": "granite"},
}
CARDS = {
    "gpt2": {"chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"},
    "qwen3": {"tool_call_parser": "hermes", "reasoning_parser": "qwen3", "structural_tag": ALWAYS},
    "llama3_1": {"tool_call_parser": "llama3_json", "structural_tag": ALWAYS},
    "deepseek_v3": {"tool_call_parser": "deepseek_v3", "structural_tag": ALWAYS},
    "gptoss": {
        "chat_template": TEMPLATES["channels"],
        "tool_call_parser": "harmony",
        "reasoning_parser": "gpt_oss",
        "config": {"eos_token_id": [200002, 199999, 200012]},
    },
}
TEMPLATED = [*FAMILIES, "everything", "parts", "xml_calls", "deepseek_v32"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    encodings = tmp_path_factory.mktemp("encodings")
    write_o200k_base(encodings)
    models = [Model(family, folder(family), **CARDS.get(family, {})) for family in FAMILIES]
    models += [Model(name, folder("smollm2"), **card) for name, card in OTHERS.items()]
    with Cluster({**QUIET, "TIKTOKEN_ENCODINGS_BASE": str(encodings)}) as cluster:
        yield Pair(cluster, models, ["--graphtok-verify-share", "0"])


@pytest.mark.parametrize(
    "model",
    ["qwen3", "gptoss", "llama3_1", "xml_calls", "backend_reasons", "quiet", "deepseek_v32"],
)
@pytest.mark.parametrize("fields", cases.SERVED_FIELDS, ids=lambda fields: ",".join(fields))
def test_fields(pair, model, fields):
    pair.same({"model": model, "messages": [ASK], **fields})


@pytest.mark.parametrize("model", TEMPLATED)
@pytest.mark.parametrize("stream", [False, True])
def test_responses_and_anthropic_messages(pair, model, stream):
    for path, bodies in ((RESPONSES, cases.RESPONSES), (ANTHROPIC, cases.ANTHROPIC)):
        pair.same({"model": model, "stream": stream, **bodies[0]}, path)
        if model not in ("gemma3", "deepseek_v3"):  # stock refuses the call, or drops it beside a text
            pair.same({"model": model, "stream": stream, **bodies[1]}, path)


@pytest.mark.parametrize("headers", cases.HEADERS, ids=",".join)
def test_headers(pair, headers):
    pair.same({"model": "qwen3", "messages": CONVERSATIONS["tool call"]}, headers=headers)
    pair.same({"model": "qwen3", "messages": CONVERSATIONS["ends with the assistant"]}, headers=headers)
    for path, bodies in ((RESPONSES, cases.RESPONSES), (ANTHROPIC, cases.ANTHROPIC)):
        for body in bodies:
            pair.same({"model": "qwen3", **body}, path, headers)


LONG_ENOUGH = {"metadata": {"padding": "x" * SHORTEST_KEPT}}  # for the history


@pytest.mark.parametrize("model", ["qwen3", "everything", "parts", "xml_calls", "deepseek_v32"])
def test_later_turns_reuse_earlier_ones(pair, model):
    as_stock = {"chat_template_kwargs": {"sanitize_control_tokens": False}}
    for messages in evolving(seed=model, steps=30):
        pair.same({**LONG_ENOUGH, "model": model, "messages": messages, "tools": TOOLS, **as_stock})
    assert metric(pair.ours, "graphtok_messages_total", model=model, known="true") > 30


def test_later_turns_of_anthropic_messages(pair):
    known, messages = metric(pair.ours, "graphtok_messages_total", known="true"), [ASK]
    for turn in range(5):
        messages = [*messages, says("assistant", f"<think>{turn}</think>."), says("user", f"And {turn}?")]
        pair.same({**LONG_ENOUGH, "model": "qwen3", "max_tokens": 5, "messages": messages}, ANTHROPIC)
    assert metric(pair.ours, "graphtok_messages_total", known="true") >= known + 15


def test_an_error_names_its_place_in_the_whole_request(pair):
    messages = CONVERSATIONS["turns"]
    pair.same({"model": "qwen3", "messages": messages})
    bad = {"model": "qwen3", "messages": [*messages, says("user", 5)]}
    assert "messages[4]" in pair.same(bad, status=400).text


@pytest.mark.parametrize("fields", cases.INVALID, ids=lambda fields: str(fields)[:50])
def test_what_stock_refuses_is_refused(pair, fields):
    body = {"model": "everything", "messages": [ASK], **fields}
    ours, theirs = ask(pair.ours, CHAT, body), ask(pair.stock, CHAT, body)
    assert (ours.status, theirs.status) == (400, 400) and json.loads(ours.text)["error"]["message"]


def test_an_unknown_model(pair):
    for path, body in (
        (CHAT, {"messages": [ASK]}),
        (RESPONSES, cases.RESPONSES[0]),
        (ANTHROPIC, cases.ANTHROPIC[0]),
    ):
        ours, theirs = (ask(port, path, {"model": "other", **body}) for port in (pair.ours, pair.stock))
        assert ours.status == 404 and json.loads(theirs.text).items() <= json.loads(ours.text).items()


@pytest.mark.parametrize("model", ["qwen3", "xml_calls"])
@pytest.mark.parametrize("fields", cases.CHAT_OPTIONS, ids=lambda fields: ",".join(fields))
def test_options(pair, model, fields):
    pair.same({"model": model, "messages": [ASK], **fields})


@pytest.mark.parametrize("model", ["xml_calls", "backend_reasons"])
@pytest.mark.parametrize("fields", cases.SERVED_FIELDS + cases.CHAT_OPTIONS[1:], ids=",".join)
def test_the_worker_gets_the_same_when_stock_routes(pair, model, fields):
    before = metric(pair.ours, "graphtok_handovers_total") if not fields.get("nvext", True) else None
    nvext = (fields.get("nvext") or {}) | BY_STOCK["nvext"]
    body = {"model": model, "messages": CONVERSATIONS["tool call"], **fields, "nvext": nvext}
    answer = pair.same(body, headers=cases.HEADERS[2], handover="nvext_extra_fields")
    assert json.loads(answer.text)["nvext"]["worker_id"]["decode_worker_id"]
    assert before is None or metric(pair.ours, "graphtok_handovers_total") == before + 1


def test_a_worker_that_does_not_exist(pair):
    body = {"model": "qwen3", "messages": [ASK], "nvext": {"backend_instance_id": 1}}
    for stream in (False, True):
        pair.same({**body, "stream": stream}, status=400)


@pytest.mark.parametrize(
    "fields",
    [
        *cases.SAMPLING_FIELDS,
        {"prompt": [1, 2], "cache_salt": "s", "stop": "a", "max_tokens": 3},
        {"logprobs": 1, "echo": True},
        {"model": "gemma3"},
    ],
    ids=",".join,
)
def test_completions(pair, fields):
    body = {"model": "qwen3", "prompt": 'def f(\n"é\\', **fields}
    pair.same(body, "/v1/completions", cases.HEADERS[1])
    if "n" not in fields:
        body["nvext"] = body.get("nvext", {}) | BY_STOCK["nvext"]
        pair.same(body, "/v1/completions", handover="nvext_extra_fields")


def test_reasoning_stands_in_for_null_content(pair):
    messages = [ASK, calls("{}", content=None, reasoning_content="Hm.", name="n"), result("ok")]
    pair.same({"model": "everything", "messages": messages})


@pytest.mark.parametrize("model", ["budget", "lenient"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("words", "max_tokens"), [(5, None), (5, 20), (5, 99), (200, None)])
def test_token_budget(pair, model, stream, words, max_tokens):
    messages = [says("user", "a " * words)]
    for path, body in (
        (CHAT, {"messages": messages, "max_tokens": max_tokens}),
        (RESPONSES, {"input": messages, "max_output_tokens": max_tokens}),
        (ANTHROPIC, {"messages": messages, "max_tokens": max_tokens or 1}),
    ):
        body |= {"model": model, "stream": stream}
        is_refused = max_tokens == 99 or (words == 200 and model == "budget")
        if not (is_refused and stream and path == RESPONSES):  # that refusal is an event
            pair.same(body, path, status=400 if is_refused else 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_rejection_by_the_template_names_its_cause(pair, stream):
    answer = pair.same(
        {"model": "gemma3", "messages": CONVERSATIONS["two assistants"], "stream": stream}, status=400
    )
    assert "roles must alternate" in json.loads(answer.text)["message"]


def test_the_response_says_how_it_was_tokenized(pair):
    answer, (request,) = pair.sent(pair.ours, CHAT, {"model": "qwen3", "messages": [ASK], "stream": True})
    assert int(answer.headers["x-graphtok-tokens"]) == len(request["token_ids"])
    assert float(answer.headers["x-graphtok-tokenize-ms"]) > 0
    assert metric(pair.ours, "graphtok_requests_total", engine=answer.headers["x-graphtok-engine"]) > 0


def test_counts_and_tokenize_give_what_the_worker_would_get(pair):
    def ids(path, body):
        return pair.sent(pair.ours, path, {"model": "qwen3", **body})[1][0]["token_ids"]

    def answer(path, body):
        answered, routed = pair.sent(pair.ours, path, {"model": "qwen3", **body})
        assert (answered.status, routed) == (200, [])
        return json.loads(answered.text)

    body = {name: cases.ANTHROPIC[1][name] for name in ("messages", "tools")}
    assert answer(f"{ANTHROPIC}/count_tokens", body) == {
        "input_tokens": len(ids(ANTHROPIC, {**body, "max_tokens": 5}))
    }
    body = {name: cases.RESPONSES[1][name] for name in ("input", "tools")}
    counted = answer(f"{RESPONSES}/input_tokens", body)
    assert counted == {"object": "response.input_tokens", "input_tokens": len(ids(RESPONSES, body))}
    body = {"messages": CONVERSATIONS["tool call"], "tools": TOOLS}
    tokens = ids(CHAT, body)
    assert answer("/tokenize", body) == {
        "count": len(tokens),
        "max_model_len": 2_097_152,
        "tokens": tokens,
        "token_strs": None,
    }
    body = {"model": "llama3_1", "prompt": "a b", "return_token_strs": True}
    assert answer("/tokenize", {**body, "add_special_tokens": False})["token_strs"] == ["a", "Ġb"]
    assert answer("/tokenize", body)["tokens"] == reference("llama3_1").encode("a b").ids


@pytest.mark.parametrize(
    ("body", "status"),
    [({"prompt": "a"}, 400), ({"model": "qwen3"}, 400), ({"model": "x", "prompt": "a"}, 404), (b"{", 400)],
)
def test_bad_requests_to_tokenize(pair, body, status):
    assert ask(pair.ours, "/tokenize", body).status == status


def test_dynamos_series_count_a_served_request_as_stock_counts_it(pair):
    def series(port):
        families = text_string_to_metric_families(ask(port, "/metrics").text)
        samples = [sample for family in families for sample in family.samples if PLANNERS.match(sample.name)]
        return Counter({(sample.name, *sorted(sample.labels.items())): sample.value for sample in samples})

    def counted(port, path, body):
        before = series(port)
        ask(port, path, {"model": "qwen3", **body})
        return {key: value for key, value in (series(port) - before).items() if not TIMED.search(key[0])}

    requests = [
        (CHAT, {"messages": [ASK], "stream": True}),
        (CHAT, {"messages": [ASK], "stream": True, **BY_STOCK}),
        (CHAT, {"messages": [ASK], "model": "other"}),
        (CHAT, {"messages": CONVERSATIONS["two assistants"], "model": "gemma3"}),
        (RESPONSES, cases.RESPONSES[0]),
        (ANTHROPIC, {**cases.ANTHROPIC[0], "stream": True}),
    ]
    for path, body in requests:
        assert counted(pair.ours, path, body) == counted(pair.stock, path, body) != {}
    buckets = [
        {key for key in series(port) if ("model", "qwen3") in key and "bucket" in key[0]}
        for port in (pair.ours, pair.stock)
    ]
    assert buckets[0] == buckets[1] != set()
