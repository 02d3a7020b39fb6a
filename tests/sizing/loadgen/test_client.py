import time

import pytest
from gevent import socket

from dynamo_graphtok.inputs import values
from dynamo_graphtok.sizing.loadgen.client import Endpoint
from dynamo_graphtok.sizing.loadgen.events import ReplyEvents, RequestFailed
from dynamo_graphtok.sizing.loadgen.target import Target
from dynamo_graphtok.sizing.workload.traffic import AgentRequest
from tests.sizing.server import END, REPLIES, ROLE, TOKEN, chunk, events


def request(api="chat"):
    return AgentRequest(0, "next turn", api, b"s-1", [b'{"a":', memoryview(b"1}")])


def endpoint_of(server, timeout=60, **more):
    return Endpoint(Target([values.url(server.url)], [], timeout, **more))


def chat(server, timeout=60, endpoint=None, api="chat"):
    """The seconds to the first token, and the prompt's tokens."""
    start, seen = time.monotonic(), []
    endpoint = endpoint or endpoint_of(server, timeout)
    facts = endpoint.send(request(api), lambda: seen.append(time.monotonic() - start))
    (ttft,) = seen
    return ttft, facts.prompt_tokens


@pytest.mark.parametrize(
    ("api", "path", "session"),
    [
        ("chat", "/v1/chat/completions", "x-session-id"),
        ("messages", "/v1/messages", "x-claude-code-session-id"),
        ("responses", "/v1/responses", "thread-id"),
    ],
)
def test_each_api_has_its_path_its_session_header_and_its_first_token(serve, api, path, session):
    before, token, end = REPLIES[api]
    server = serve(lambda handler, _: handler.stream(before, 0.1, token, end))
    ttft, tokens = chat(server, api=api)
    assert ttft >= 0.1 and tokens == 77
    ((got_path, headers, _),) = server.requests
    assert (got_path, headers[session]) == (path, "s-1")


@pytest.mark.parametrize("api", REPLIES)
@pytest.mark.parametrize("newline", [b"\n", b"\r", b"\r\n"])
@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_any_line_ending_and_data_over_several_lines_are_read_however_they_are_cut(api, newline, step):
    before, token, end = (part.replace(b', "', b',\ndata:"').replace(b"\n", newline) for part in REPLIES[api])
    reader = ReplyEvents()
    for part, has_token in ((b"\xef\xbb\xbf" + before, False), (token, True), (end, True)):
        for start in range(0, len(part), step):
            reader.feed(part[start : start + step])
        assert reader.has_token == has_token
    reader.finish()
    assert reader.prompt_tokens == 77


@pytest.mark.parametrize("delta", [{"content": "error"}, {"reasoning_content": "So"}, {"tool_calls": [{}]}])
def test_the_first_token_is_the_first_output_however_it_is_split(serve, delta):
    first = chunk(delta).replace(b"\n", b"\r\n")
    server = serve(lambda h, _: h.stream(b": ping\n\n", ROLE, first[:20], 0.2, first[20:], TOKEN * 3000, END))
    ttft, tokens = chat(server)
    assert ttft >= 0.2 and tokens == 77


def test_the_first_token_is_seen_before_the_reply_goes_on(serve):
    seen = []

    def reply(handler, _):
        handler.stream(TOKEN, end=False)
        while not seen:
            time.sleep(0.01)
        handler.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(END), END))

    assert endpoint_of(serve(reply)).send(request(), lambda: seen.append(1))[0] == 77


@pytest.mark.parametrize(
    ("steps", "settings", "cause"),
    [
        ([b'{"message": "too\nlong"}'], {"status": 400}, 'HTTP 400: {"message": "too long"}'),
        ([ROLE, END], {}, "without a token"),
        ([b'{"choices": []}'], {}, "not an event stream"),
        ([b'data: {"error": {"message": "no worker"}}\n\n'], {}, "error in the stream.*no worker"),
        ([TOKEN, 0.05, b'data: {"error": "lost"}\n\ndata: [DONE]\n\n'], {}, "error in the stream.*lost"),
        ([TOKEN, 0.05, b"event: error\n: lost\n\n", END], {}, "error event"),
        ([TOKEN, 0.05, chunk({}, "error"), END], {}, "error in the stream"),
        ([TOKEN], {}, "ended before the reply did"),
        ([TOKEN], {"end": False}, "closed in the middle"),
        ([b"data: [1]\n\n"], {}, "not a reply's event"),
        (REPLIES["messages"][:2], {}, "ended before the reply did"),
        ([REPLIES["messages"][1], events({"type": "error", "error": "busy"})], {}, "error event.*busy"),
        (
            [REPLIES["responses"][1], events({"type": "response.failed", "response": {"error": "lost"}})],
            {},
            "error in the stream.*lost",
        ),
    ],
)
def test_failures_are_named(serve, steps, settings, cause):
    with pytest.raises(RequestFailed, match=cause):
        chat(serve(lambda handler, _: handler.stream(*steps, **settings)))


def test_keep_alive_comments_do_not_put_off_the_timeout(serve):
    with pytest.raises(RequestFailed, match="timeout"):
        chat(serve(lambda handler, _: handler.stream(*[b": ping\n\n", 0.05] * 1000)), timeout=0.2)


def test_a_dropped_idle_connection_is_no_error(serve):
    def reply(handler, _):
        handler.stream(TOKEN, END)
        handler.close_connection = True

    server = serve(reply)
    endpoint = endpoint_of(server)
    assert [chat(server, endpoint=endpoint)[1] for _ in range(3)] == [77] * 3
    assert len(server.requests) == 3


@pytest.mark.parametrize(("options", "times"), [({}, 0), ({"quick_acks": True}, 3)])
def test_quick_acks_are_asked_for_anew_after_each_request(serve, monkeypatch, options, times):
    asked, set_option = [], socket.socket.setsockopt
    monkeypatch.setattr(socket.socket, "setsockopt", lambda *a: (asked.append(a[1:]), set_option(*a)))
    server = serve(lambda handler, _: handler.stream(TOKEN, END))
    endpoint = endpoint_of(server, **options)
    assert [chat(server, endpoint=endpoint)[1] for _ in range(3)] == [77] * 3
    assert asked.count((socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)) == times
