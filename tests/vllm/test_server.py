"""`vllm serve` with the plug-in, beside one without it."""

import importlib.metadata
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dynamo_graphtok.local.cluster import Cluster
from dynamo_graphtok.local.conversations import source_conversation
from dynamo_graphtok.local.models import Script
from tests.chat.rendering.cases import ANSWER, ASK, CONVERSATIONS, TOOLS, evolving, parts, says
from tests.support.client import stable
from tests.support.families import expected, folder, hard_texts
from tests.support.pair import ANTHROPIC, CHAT, RESPONSES, ask, metric

from .servers import PLUGIN, START_SECONDS, TOOL_FLAGS, Server, qwen3

COMPLETIONS, TOKENIZE = "/v1/completions", "/tokenize"
REPLY = "<think>\nHm.\n</think>\n\nIt is déjà done.<|im_end|>"
TAKES_HASHES = not importlib.metadata.version("vllm").startswith("0.31")
LONG = [says("user", f"Line {number} of a long file.\n" * 400) for number in range(5)]


class Servers:
    def __init__(self, cluster):
        flags = [*TOOL_FLAGS, "--renderer-num-workers", "2", "--trust-request-chat-template"]
        self.stock = Server(cluster, qwen3(), flags)
        self.ours = Server(cluster, qwen3(), [*flags, *PLUGIN])
        for server in (self.stock, self.ours):
            server.worker.play(Script(expected("qwen3", REPLY)))
            cluster.wait_until(server.is_ready, START_SECONDS)

    def same(self, path, status=200, fallbacks=(), **body):
        """Check that both give the same answer, and their engines the same ids, hashes and cache hits.

        Return the answer and the ids.
        """
        before, results, caching = self.fallbacks(), [], []
        for server in (self.ours, self.stock):
            server.worker.forget()
            got, answer = server.post(path, **body)
            assert status in (None, got), answer
            for varying in ("system_fingerprint", "metrics"):
                answer.pop(varying, None)
            for block in answer.get("content", ()):
                block.pop("signature", None)  # of a thinking block; it is random
            results.append(
                (got, stable(answer), sorted(each["token_ids"] for each in server.worker.requests()))
            )
            hashes = sorted(each["hashes"] for each in server.worker._records("hashes"))
            hits = [each["cached_tokens"] for each in server.worker.requests()]
            caching.append((hashes, hits if len(hits) == 1 else None))  # several may start in any order
        assert results[0] == results[1]
        assert caching[0] == caching[1]
        if status:
            assert {kind for kind, count in self.fallbacks().items() if count > before.get(kind, 0)} == {
                *fallbacks
            }
        return results[0][1:]

    def engine_hits(self, path, **body):
        """How many tokens the engine had cached, of a prompt whose hashes the plug-in sent if it can."""
        self.same(path, max_tokens=1, **body)
        ((hashed,), (request,)) = self.ours.worker._records("hashes"), self.ours.worker.requests()
        assert hashed["hashes"] and hashed["were_sent"] == TAKES_HASHES
        return request["cached_tokens"]

    def fallbacks(self):
        lines = ask(self.ours.port, "/metrics").text.splitlines()
        counts = [line.split('"') for line in lines if line.startswith("graphtok_vllm_fallbacks_total")]
        return {f"{step} {reason}": float(end[2:]) for _, reason, _, step, end in counts}

    def reuse(self, path, **body):
        """How many messages the plug-in knew, and whether it repaired earlier ids."""

        def counts():
            known = metric(self.ours.port, "graphtok_messages_total", known="true")
            return known, metric(self.ours.port, "graphtok_requests_total", engine="repair")

        before = counts()
        self.same(path, **body)
        return tuple(now - then for now, then in zip(counts(), before, strict=True))


@pytest.fixture(scope="module")
def servers():
    with Cluster() as cluster:
        yield Servers(cluster)


def test_a_vllm_that_did_not_ask_for_the_plugin_does_not_load_it(servers):
    groups = {point.group for point in importlib.metadata.distribution("dynamo-graphtok").entry_points}
    assert groups == {"console_scripts"}
    assert "graphtok_" not in ask(servers.stock.port, "/metrics").text
    assert "graphtok encodes" not in servers.stock.worker.process.log()
    assert "graphtok encodes on the CPU" in servers.ours.worker.process.log()


@pytest.mark.parametrize("name", CONVERSATIONS.keys() - {"reasoning in segments"})
def test_chat_and_tokenize_give_vllms_ids(servers, name):
    for tools in (None, TOOLS):
        _, (ids,) = servers.same(CHAT, messages=CONVERSATIONS[name], tools=tools)
        answer, _ = servers.same(TOKENIZE, messages=CONVERSATIONS[name], tools=tools)
        assert ids and answer["tokens"]


def test_completions_and_tokenize_give_vllms_ids_for_hard_texts(servers):
    texts = [text for text in hard_texts().values() if 0 < len(text) < 5000 and is_unicode(text)]
    _, prompts = servers.same(COMPLETIONS, prompt=texts, max_tokens=1)
    assert len(prompts) == len(texts) > 20
    for text in ["", *texts[::10]]:
        servers.same(TOKENIZE, prompt=text, return_token_strs=True)


def is_unicode(text):
    return not any("\ud800" <= character <= "\udfff" for character in text)


def test_an_agent_that_appends_edits_and_rewinds_gets_vllms_ids(servers):
    for messages in evolving(seed=1, steps=40, long=True):
        servers.same(CHAT, messages=messages, tools=TOOLS, max_tokens=1)


def test_a_next_turn_at_121k_tokens_resumes_the_rendering_and_repairs_the_ids(servers):
    first, second = (body["messages"] for body in source_conversation(folder("qwen3") / "tokenizer.json")[:2])
    assert servers.reuse(CHAT, messages=first, max_tokens=1) == (0, 0)
    assert servers.reuse(CHAT, messages=second, max_tokens=1) == (len(first), 1)


def test_tenants_share_nothing(servers):
    prompt = json.dumps(LONG)
    for salt in (None, "a", "b", "None"):
        assert servers.reuse(CHAT, messages=LONG, cache_salt=salt) == (0, 0)
        assert servers.reuse(COMPLETIONS, prompt=prompt, cache_salt=salt) == (0, 0)
    assert servers.reuse(TOKENIZE, messages=LONG, cache_salt="c") == (0, 0)
    assert servers.reuse(RESPONSES, input=LONG, cache_salt="d") == (0, 0)
    assert servers.reuse(CHAT, messages=[*LONG, ANSWER, ASK], cache_salt="a") == (len(LONG), 1)
    assert servers.reuse(COMPLETIONS, prompt=prompt + " More.", cache_salt="b") == (0, 1)


def test_the_engine_hits_its_cache_for_a_next_turn_and_never_across_tenants(servers):
    messages = [says("user", "For the engine."), *LONG]
    edited = [*messages[:3], ASK, *messages[3:]]
    for salt in (None, "a", "b", "None", "cache_salt"):
        assert servers.engine_hits(CHAT, messages=messages, cache_salt=salt) == 0
        length = len(servers.ours.worker.requests()[0]["token_ids"])
        assert servers.engine_hits(CHAT, messages=[*messages, ANSWER, ASK], cache_salt=salt) / length > 0.99
        assert 0.3 < servers.engine_hits(CHAT, messages=edited, cache_salt=salt) / length < 0.5


def test_blocks_that_the_engine_hashed_itself_are_hit_too(servers):
    prompt = "Sent as ids first. " * 1000
    ids = expected("qwen3", prompt)
    servers.same(COMPLETIONS, prompt=ids, max_tokens=1, cache_salt="a")
    assert servers.engine_hits(COMPLETIONS, prompt=prompt + "More.", cache_salt="a") > 0.98 * len(ids)


def test_a_fault_after_known_messages_gets_vllms_own_error(servers):
    known = CONVERSATIONS["tool call"]
    servers.same(CHAT, messages=known)
    for fields in (
        {"messages": [*known, {"content": "No role."}]},
        {"messages": [*known, 5]},
        {"messages": {"role": "user"}},
        {"messages": known, "temperature": "warm"},
        {"messages": known, "cache_salt": ["a"]},
        {"messages": known, "tools": [5]},
    ):
        servers.same(CHAT, 400, **fields)


def test_concurrent_conversations_keep_their_own_ids(servers):
    def turns(server, seed):
        bodies = ({"messages": messages, "cache_salt": str(seed % 2)} for messages in evolving(seed // 2, 8))
        return [server.post(TOKENIZE, **body)[1]["tokens"] for body in bodies]

    with ThreadPoolExecutor(8) as pool:
        ours = list(pool.map(turns, [servers.ours] * 8, range(8)))
    assert ours == [turns(servers.stock, seed) for seed in range(8)]


def test_responses_and_messages_are_rendered_here_too(servers):
    call = {"type": "function_call", "call_id": "c", "name": "now", "arguments": '{"zone": "é"}'}
    items = [
        says("developer", "Rules."),
        ASK,
        call,
        {"type": "function_call_output", "call_id": "c", "output": "9"},
    ]
    tools = [{"type": "function", "name": "now", "parameters": {"type": "object"}}]
    for turn in (items, [*items, ANSWER, ASK]):
        servers.same(RESPONSES, input=turn, instructions="Be brief.", tools=tools)
    use = says("assistant", [{"type": "tool_use", "id": "c", "name": "now", "input": {"zone": "é"}}])
    messages = [ASK, use, says("user", [{"type": "tool_result", "tool_use_id": "c", "content": parts("9")}])]
    tools = [{"name": "now", "input_schema": {"type": "object"}}]
    servers.same(ANTHROPIC, messages=messages, system="Be brief.", tools=tools, max_tokens=50)


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"add_generation_prompt": False, "echo": True},
        {"add_special_tokens": True},
        {"n": 2, "return_token_ids": True},
        {"truncate_prompt_tokens": 1000},
        {"continue_final_message": True, "add_generation_prompt": False},
    ],
    ids=str,
)
def test_options_that_need_no_fallback(servers, fields):
    servers.same(CHAT, messages=[ASK, ANSWER], **fields)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}


@pytest.mark.parametrize(
    ("fields", "status", "fallbacks"),
    [
        ({"chat_template": "{{ messages[0].content }}"}, 200, ["render request_template"]),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 200, ["render request_template"]),
        ({"truncate_prompt_tokens": 5}, 200, ["encode truncation"]),
        ({"messages": [says("user", "1" * 270_000)]}, 400, ["encode truncation"]),
        ({"messages": [says("user", [IMAGE])]}, 400, ["render media"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_done_exactly_is_left_to_vllm_counted_and_logged_once(
    servers, fields, status, fallbacks
):
    for _ in range(2):
        servers.same(CHAT, status, fallbacks, **{"messages": [ASK, ANSWER], **fields})
    step, reason = fallbacks[0].split()
    assert servers.ours.worker.process.log().count(f"to {step} ({reason})") == 1


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [says("user", [{"type": "text"}])],
        [says("user", [{"type": "text", "text": 5}])],
        [says("user", [{"type": "novel", "text": "?"}])],
        [ASK, says("assistant", None, tool_calls=[{"id": "c"}])],
        [
            ASK,
            says(
                "assistant",
                None,
                tool_calls=[{"id": "c", "type": "custom", "custom": {"name": "", "input": ""}}],
            ),
        ],
        CONVERSATIONS["reasoning in segments"],
    ],
    ids=range(7),
)
def test_odd_messages_get_vllms_own_answer(servers, messages):
    for _ in range(2):  # the second time, the plug-in may know them
        servers.same(CHAT, None, messages=messages)
    servers.same(CHAT, messages=[ASK])


@pytest.mark.parametrize(
    "value",
    [
        b"[-0, -0.0, 1E2, 0.1000000000000000055511151231257827, 5e-324, 123456789012345678901234567890]",
        b'{"b": 1, "a": 2, "b": "\\ud83d\\ude42\\u0000"}',
        b"[NaN, 1e400]",
        b'"\\ud800"',
        b'"\xff"',
        b'"\n"',
        b"[1,]",
        b"[" * 5000 + b"]" * 5000,
    ],
    ids=range(8),
)
def test_json_is_read_as_vllm_reads_it(servers, value):
    tool = b'{"type": "function", "function": {"name": "f", "parameters": {"default": %s}}}' % value
    body = b'{"messages": [{"role": "user", "content": "Hi"}], "tools": [%s]}' % tool
    for data in (body, b"\xef\xbb\xbf" + body, b'{"prompt": %s}' % value):
        ours, stock = (ask(server.port, TOKENIZE, data) for server in (servers.ours, servers.stock))
        assert (ours.status, ours.text) == (stock.status, stock.text)
    results = []
    for server in (servers.ours, servers.stock):
        server.worker.forget()
        status = ask(server.port, CHAT, body).status
        results.append((status, [each["token_ids"] for each in server.worker.requests()]))
    assert results[0] == results[1]
