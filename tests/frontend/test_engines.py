"""Both frontends before Dynamo's real SGLang and TensorRT-LLM handlers, aggregated and with prefill apart."""

import json

import pytest

from dynamo_graphtok.local.cluster import Cluster
from dynamo_graphtok.local.models import Model, Script
from tests.support.client import events, fold_chunks, open_request
from tests.support.engines import start_engines
from tests.support.families import expected, folder
from tests.support.pair import CHAT, QUIET, begin

END, LIMIT = 2, 4096
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ tools | length if tools }}"
    "{{ '<think>\n' if enable_thinking is not false }}"
)
TEXT = " ".join(f"Step {number} is done, héllo." for number in range(6))
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
QUESTION = [{"role": "user", "content": "What is done? " * 20}]
LAYOUTS = {"whole": ["aggregated"], "split": ["prefill", "decode"]}
MODELS = [f"{engine}-{layout}" for engine in ("sglang", "trtllm") for layout in LAYOUTS]
OTHER_CARDS = {
    "sglang-tagged": {"structural_tag": {"scope": "always", "reasoning_boundary": "structural_tag"}},
    "sglang-quiet": {"runtime_data": {"default_thinking_mode": "disabled"}},
}


class Engines:
    def __init__(self, cluster):
        def model(name, **card):
            card = {"structural_tag": {"scope": "always"}, "config": {"eos_token_id": END}, **card}
            return Model(name, folder("smollm2"), LIMIT, "hermes", "qwen3", TEMPLATE, **card)

        workers = [
            (name.split("-")[0], mode, model(name)) for name in MODELS for mode in LAYOUTS[name.split("-")[1]]
        ]
        workers += [("sglang", "aggregated", model(name, **card)) for name, card in OTHER_CARDS.items()]
        self.cluster, self.worker = cluster, start_engines(cluster, workers)
        self.stock = cluster.frontend(stock=True)
        self.ours = cluster.frontend(flags=["--graphtok-verify-share", "0", "--graphtok-merge-ms", "2000"])
        cluster.wait_ready()

    def play(self, reply, **options):
        self.worker.forget()
        self.worker.play(Script([*expected("smollm2", reply), END], **{"tokens_per_chunk": 1, **options}))

    def chat(self, frontend, model, reply, fields, headers=None, **options):
        """Return the folded reply or the status, and the calls that the engines got."""
        self.play(reply, **options)
        body = {
            "model": model,
            "messages": QUESTION,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with open_request(frontend.url + CHAT, body | fields, headers) as response:
            assert response.headers["x-graphtok-handover"] is None
            answer = fold_chunks(events(response)) if response.status == 200 else response.status
        if response.status == 200:  # a token that holds the end of the reasoning may count on either side
            answer["usage"].pop("completion_tokens_details", None)
        calls = sorted(self.worker.requests(), key=lambda call: call["mode"])
        assert len({call.pop("transfer") for call in calls}) <= 1  # prefill and decode name the same one
        for call in calls:  # the order of a grammar's keys means nothing
            for holder in (call, call.get("guided_decoding") or {}):
                holder["structural_tag"] = json.loads(holder.get("structural_tag") or "null")
        return answer, calls

    def same(self, model, reply, headers=None, **fields):
        ours, stock = (self.chat(each, model, reply, fields, headers) for each in (self.ours, self.stock))
        assert ours[1] == stock[1]
        assert ours[0] == stock[0]
        return ours


@pytest.fixture(scope="module")
def engines():
    with Cluster(QUIET) as cluster:
        yield Engines(cluster)


def test_the_log_says_once_how_to_get_larger_chunks(engines):
    """It comes first, before other tests make every model send single tokens."""

    def advice(model):
        return [line for line in engines.ours.process.log().splitlines() if f"{model} send" in line]

    for model, setting in (("sglang-whole", "--stream-interval"), ("trtllm-whole", "stream_interval")):
        for _ in range(3):  # the first reply sets the pace, and the others ask for chunks
            engines.chat(engines.ours, model, TEXT, {})
        (line,) = advice(model)
        assert setting in line
    for _ in range(3):
        reply, _ = engines.chat(engines.ours, "sglang-quiet", TEXT, {}, tokens_per_chunk=5)
        assert reply["content"] == TEXT
    assert not advice("sglang-quiet")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("fields", "content", "finish"),
    [
        ({}, TEXT, "stop"),
        ({"temperature": 0.5, "top_k": 0, "seed": 7, "min_tokens": 2, "frequency_penalty": 1}, TEXT, "stop"),
        ({"nvext": {"cache_salt": "a", "agent_hints": {"priority": 3}}}, TEXT, "stop"),
        ({"stop": "p 3 is"}, TEXT[: TEXT.index("p 3 is")], "stop"),
        ({"max_tokens": len(expected("smollm2", "Hm.</think>Step 0"))}, "Step 0", "length"),
    ],
    ids=["plain", "sampling", "nvext", "stop", "limit"],
)
def test_the_engines_get_stocks_calls_and_the_client_its_reply(engines, model, fields, content, finish):
    reply, calls = engines.same(model, f"Hm.</think>{TEXT}", {"x-claude-code-session-id": "s"}, **fields)
    assert (reply["reasoning"], reply["content"], reply["finish"]) == ("Hm.", content, [finish])
    assert {call["mode"] for call in calls} == {*LAYOUTS[model.split("-")[1]]}
    assert reply["usage"]["prompt_tokens"] == len(calls[0]["token_ids"])


@pytest.mark.parametrize("model", [*MODELS, *OTHER_CARDS])
@pytest.mark.parametrize("choice", ["auto", "required", NAMED], ids=["auto", "required", "named"])
@pytest.mark.parametrize("thinks", [True, False, None])
def test_a_forced_call_ends_the_reasoning_once(engines, model, choice, thinks):
    fields = {} if thinks is None else {"chat_template_kwargs": {"enable_thinking": thinks}}
    is_open = model != "sglang-quiet" if thinks is None else thinks
    reply, calls = engines.same(
        model, "Hm.</think>" * is_open + CALL, tools=TOOLS, tool_choice=choice, **fields
    )
    assert [(name, json.loads(text)) for name, text in reply["calls"]] == [("weather", {"city": "Oslo"})]
    if choice != "auto":  # SGLang's gate waits for the end of the reasoning, or else the grammar does
        waits = calls[0].get("require_reasoning", False), '"end": "</think>"' in json.dumps(calls[0])
        assert sum(waits) == is_open


@pytest.mark.parametrize("model", MODELS)
def test_a_response_format_and_the_context_limit_are_as_on_stock(engines, model):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    reply, _ = engines.same(model, 'Hm.</think>{"city": "Oslo"}', response_format=form)
    assert reply["content"] == '{"city": "Oslo"}'
    assert engines.same(model, TEXT, messages=[{"role": "user", "content": "1" * LIMIT}]) == (400, [])
    reply, _ = engines.same(model, TEXT, max_tokens=LIMIT)
    assert (reply == 400) == model.startswith("sglang")  # TensorRT-LLM shortens the reply itself


@pytest.mark.parametrize("model", MODELS)
def test_logprobs_come_for_every_token(engines, model):
    engines.play(TEXT)
    body = {"model": model, "messages": QUESTION, "chat_template_kwargs": {"enable_thinking": False}}
    with open_request(engines.ours.url + CHAT, body | {"logprobs": True}) as response:
        tokens = json.load(response)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(each["bytes"]) for each in tokens).decode().removesuffix("<|im_end|>") == TEXT
    assert {each["logprob"] for each in tokens} == {-0.5}


@pytest.mark.parametrize("model", MODELS)
def test_a_client_that_leaves_aborts_the_engines_request(engines, model):
    engines.play(TEXT * 20, chunk_delay=0.1)
    connection = begin(engines.ours.ports[0], CHAT, {"model": model, "messages": QUESTION, "stream": True})
    with connection.getresponse() as response:
        next(events(response))
    connection.close()
    engines.cluster.wait_until(
        lambda: any(each["mode"] != "prefill" for each in engines.worker.cancellations())
    )
