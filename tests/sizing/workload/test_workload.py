import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from dynamo_graphtok import InputError
from dynamo_graphtok.sizing.workload import corpus, streams
from dynamo_graphtok.sizing.workload.traffic import Traffic
from tests.support.families import CASES, folder, reference


def stream(context=8000, conversations=20, replicas=1, salt=0, shard=(0, 1), **settings):
    traffic = Traffic("m", str(folder("smollm2")), context, conversations, **settings)
    return streams.RequestStream(traffic, streams.prepare(traffic), replicas, salt, *shard)


def body(request):
    return json.loads(b"".join(request.pieces))


def tokens(request):
    """As a ChatML template with tools renders it."""
    parsed = body(request)
    text = json.dumps(parsed["tools"])
    for message in parsed["messages"]:
        content = message["content"] if isinstance(message["content"], str) else message["content"][0]["text"]
        calls = "".join(json.dumps(call["function"]) for call in message.get("tool_calls", []))
        text += f"<|im_start|>{message['role']}\n{content}{calls}<|im_end|>\n"
    return len(reference("smollm2").encode(text))


def test_prompts_have_the_context_length():
    requests = stream()
    lengths = [tokens(requests.next()[1]) for _ in range(40)]
    assert np.mean(lengths) == pytest.approx(8000, rel=0.07)
    assert min(lengths) > 6600 and max(lengths) < 9400


def test_conversations_grow_turn_by_turn_with_tracelabs_cold_steps():
    requests = stream()
    last = {request.conversation: body(request)["messages"] for _, request in requests.openings()}
    kinds = Counter()
    for _ in range(2000):
        request = requests.next()[1]
        before, now = last[request.conversation], body(request)["messages"]
        shared = next((i for i, (a, b) in enumerate(zip(before, now, strict=False)) if a != b), len(before))
        if request.kind == "next turn":
            assert (shared, len(now)) == (len(before), len(before) + 2)
        elif request.kind == "rewind":
            assert shared == len(now) - 2 < len(before)
        else:
            assert shared == (2 if request.kind == "compaction" else 1)
        last[request.conversation] = now
        kinds[request.kind] += 1
    assert kinds["cold start"] == pytest.approx(0.0119 * 2000, abs=2)
    assert kinds["compaction"] == pytest.approx(0.0043 * 2000, abs=2)
    assert kinds["rewind"] < 0.1 * 2000


def test_no_message_but_the_system_prompt_is_in_two_conversations():
    streams = [stream(shard=(0, 2)), stream(shard=(1, 2)), stream(shard=(0, 2), salt=1)]
    bodies = [body(request) for each in streams for _, request in each.openings()]
    messages = [json.dumps(message) for each in bodies for message in each["messages"][1:]]
    assert len(bodies) == 30 and len(set(messages)) == len(messages)


def test_every_tool_result_answers_the_call_before_it():
    parsed = body(stream(extra_body={"ignore_eos": True}).next()[1])
    messages, names = parsed["messages"], [tool["function"]["name"] for tool in parsed["tools"]]
    results = [index for index, message in enumerate(messages) if message["role"] == "tool"]
    assert len(results) > 20
    for index in results:
        (call,) = messages[index - 1]["tool_calls"]
        assert call["id"] == messages[index]["tool_call_id"] and call["function"]["name"] in names
    assert (parsed["model"], parsed["stream"], parsed["max_tokens"], parsed["ignore_eos"]) == (
        "m",
        True,
        214,
        True,
    )


def test_without_tools_roles_alternate():
    parsed = body(stream(tools=False).next()[1])
    roles = [message["role"] for message in parsed["messages"]]
    assert "tools" not in parsed and roles == [
        "system",
        "user",
        *["assistant", "user"] * (len(roles) // 2 - 1),
    ]


@pytest.mark.parametrize(("affinity", "most_replicas"), [("sticky", 1), ("none", 3)])
def test_affinity(affinity, most_replicas):
    requests = stream(conversations=6, replicas=3, affinity=affinity)
    pairs = {(request.conversation, replica) for replica, request in (requests.next() for _ in range(3000))}
    assert set(Counter(conversation for conversation, _ in pairs).values()) == {most_replicas}
    assert {replica for _, replica in pairs} == {0, 1, 2}


def test_tracelabs_contexts_have_its_median_and_tail():
    sizes = np.array([sum(map(len, request.pieces)) for _, request in stream("tracelab", 100).openings()])
    assert 3 < np.median(sizes) / 118_656 < 5
    assert (sizes > np.median(sizes) * 256 / 118.7).mean() == pytest.approx(0.093, abs=0.04)


def test_a_probe_of_tracelab_asks_for_the_mean_of_the_replies_that_a_trial_does():
    requests = stream("tracelab", max_context_tokens=2000)
    trial = [body(requests.next()[1])["max_tokens"] for _ in range(4000)]
    (probe,) = {body(requests.next(mean_reply=True)[1])["max_tokens"] for _ in range(100)}
    assert np.median(trial) == pytest.approx(214, rel=0.15)
    assert np.mean(trial) == pytest.approx(probe, rel=0.15)


@pytest.mark.parametrize(
    ("api", "client"), [("chat", "opencode"), ("messages", "claude_code"), ("responses", "codex")]
)
def test_each_api_has_the_fields_of_its_agent_in_their_order(api, client):
    real = json.loads((CASES / f"clients/{client}.json").read_text())["body"]
    ours = body(stream(api=api).next()[1])
    assert [name for name in ours if name != "max_output_tokens"] == list(real)
    assert list(ours["tools"][0]) == list(real["tools"][0])


def test_the_cache_mark_moves_to_the_last_block_and_the_session_stays():
    requests = stream(api="messages", conversations=1, cold_share=0)
    first, second = next(
        pair for pair in iter(lambda: [requests.next()[1] for _ in "12"], 0) if pair[1].kind == "next turn"
    )
    before, now = body(first)["messages"], body(second)["messages"]
    assert before[-1]["content"][-1].pop("cache_control") == now[-1]["content"][-1].pop("cache_control")
    assert now[:-2] == before and "cache_control" not in str(now)
    assert first.session == second.session and first.session.decode() in body(first)["metadata"]["user_id"]


def test_a_mix_gives_every_replica_each_api():
    openings = stream(api="chat+messages+messages", conversations=180, replicas=3).openings()
    counts = Counter((replica, request.api) for replica, request in openings)
    assert counts == pytest.approx(
        {(n, api): 20 * share for n in range(3) for api, share in [("chat", 1), ("messages", 2)]}, abs=3
    )


def test_steps_are_as_far_apart_as_tracelabs_at_the_rate_that_the_conversations_imply():
    requests, last, gaps = stream(300, 283), {}, []
    for number in range(40_000):  # at 10 req/s
        conversation = requests.next()[1].conversation
        if conversation in last:
            gaps.append((number - last[conversation]) / 10)
        last[conversation] = number
    assert np.percentile(gaps, [50, 90]) == pytest.approx([5, 30], rel=0.2)


def test_only_new_conversations_are_opened_and_busy_ones_wait():
    requests = stream(conversations=10)
    assert len(list(requests.openings())) == 10
    assert requests.resize(15) == 5
    assert {request.conversation for _, request in requests.openings()} == set(range(10, 15))
    assert requests.resize(2) == 0
    assert Counter(requests.next(busy={0})[1].conversation for _ in range(100))[1] > 70


def test_a_warm_up_that_is_short_of_time_opens_the_latest_to_move():
    everything = [request.conversation for _, request in stream().openings()]
    assert [request.conversation for _, request in stream().openings(affordable=lambda: 5)] == everything[-5:]


def test_a_live_conversation_takes_under_a_kilobyte_whatever_its_length():
    requests = stream(300_000, 16)
    tracemalloc.start()
    requests.resize(200)
    sizes = [sum(map(len, request.pieces)) for _, request in requests.openings()]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert min(sizes) > 800_000 and held < 200 * 1024


def test_never_seen_conversations_share_no_session():
    requests = stream(conversations=2, cold_share=1)
    assert len({requests.next()[1].session for _ in range(50)}) == 50


RECORDED = {
    "model": "placeholder",
    "temperature": 0.5,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "héllo\u2028"}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Thanks"},
    ],
}


@pytest.fixture
def recorded(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(("\ufeff" + json.dumps(RECORDED, ensure_ascii=False) + "\r\n\r\n").encode())
    return str(path)


def test_a_recording_is_replayed_turn_by_turn_under_new_marks(recorded):
    requests = stream(conversations=1, requests=recorded)
    played = [requests.next()[1] for _ in range(9)]
    first = next(index for index, request in enumerate(played) if request.kind == "cold start")
    bodies = [body(request) for request in played[first : first + 4]]
    assert [len(each["messages"]) for each in bodies] == [2, 4, 6, 2]
    marks = [each["messages"][1]["content"].pop(0)["text"] for each in bodies]
    assert marks[0] == marks[1] == marks[2] != marks[3]
    assert (bodies[2]["messages"], bodies[2]["temperature"], bodies[2]["model"]) == (
        RECORDED["messages"],
        0.5,
        "m",
    )


def test_as_recorded_leaves_the_messages_alone(recorded):
    assert body(stream(requests=recorded, as_recorded=True).next()[1])["messages"] == RECORDED["messages"]


def test_recorded_turns_make_distinct_conversations_of_any_length(tmp_path):
    call = {"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "a real result " * 9}]},
    ]
    (tmp_path / "file").write_text(json.dumps({"messages": [{"role": "user", "content": "go"}, *turn * 5]}))
    requests = [request for _, request in stream(transcripts=str(tmp_path / "file")).openings()]
    results = [m for request in requests for m in body(request)["messages"] if m["role"] == "tool"]
    assert len({message["tool_call_id"] for message in results}) == len(results) > 20 * 50
    assert all(message["content"].endswith("a real result ") for message in results)
    assert np.mean([tokens(request) for request in requests]) == pytest.approx(8000, rel=0.2)


@pytest.mark.parametrize("source", ["requests", "transcripts"])
def test_a_request_that_cannot_be_converted_is_named_by_line(recorded, source):
    with pytest.raises(InputError, match=r"line 1: .*tool_call_id"):
        stream(api="messages", **{source: recorded})


def test_a_tokenizer_with_a_byte_order_mark_is_read(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(
        b"\xef\xbb\xbf" + (folder("smollm2") / "tokenizer.json").read_bytes()
    )
    assert (
        corpus.load_tokenizer(str(tmp_path)).encode("a b").tolist() == reference("smollm2").encode("a b").ids
    )


def test_a_corpus_folder_gives_its_text_but_not_its_hidden_files(tmp_path):
    (tmp_path / ".env").write_text("SECRET " * 30_000)
    (tmp_path / "image.png").write_bytes(b"\x89PNG\xff")
    with pytest.raises(InputError, match="0 characters"):
        stream(corpus=str(tmp_path))
    (tmp_path / "notes.txt").write_text('a "quoted" 字\n' * 10_000)
    text = str(body(stream(corpus=str(tmp_path)).next()[1]))
    assert 'a "quoted" 字' in text and "SECRET" not in text
