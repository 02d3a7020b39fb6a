"""One replica under overload, faults, bad input and shutdown."""

import contextlib
import json
import random
import signal
import socket
import struct
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from dynamo_graphtok.frontend.prompt.turn import SHORTEST_KEPT
from dynamo_graphtok.local import Cluster, Frontend, Model, Script, free_ports
from tests.chat.rendering.cases import says
from tests.support.families import expected, folder
from tests.support.http2 import Http2Client
from tests.support.pair import ANTHROPIC, BY_STOCK, CHAT, ask, begin, metric
from tests.support.raw import HTTP2_OPENING, WEBSOCKET_OPENING, post_head

TEMPLATE = (
    "{% for m in messages %}{{ m.content if m.role == 'user' else raise_exception(m.content) }}{% endfor %}"
)
QUEUE, QUEUE_BYTES = 3, 3 << 20
SLOW, SECRET = 7, "aSecretWord"  # the seed of a reply that takes its time, and a word that no log may hold
ROOT = Path(__file__).parents[3]


def chat(text, model="smollm2", **fields):
    return {"model": model, "messages": [says("user", f"{text} {SECRET}")], **fields}


@pytest.fixture(scope="module")
def rig():
    with Cluster() as cluster:
        gate, (port,) = cluster.folder / "gate", free_ports()
        models = [Model(family, folder(family), chat_template=TEMPLATE) for family in ("smollm2", "gpt2")]
        worker = cluster.scripted_worker(*models, record=True)
        worker.play(Script(range(1000, 1400), tokens_per_chunk=1, chunk_delay=1), seed=SLOW)
        flags = ["--http-port", str(port), "--enable-anthropic-api", "--graphtok-max-queue", str(QUEUE)]
        flags += ["--graphtok-replicas", "1", "--graphtok-cache-bytes", "0", "--graphtok-verify-share", "1"]
        flags += ["--router-session-affinity-ttl-secs", "60", "--graphtok-queue-bytes", str(QUEUE_BYTES)]
        env = {"GATE": str(gate), "DYN_HTTP_BODY_LIMIT_MB": "2"}
        env["PYTHONPATH"] = f"{ROOT}:{cluster.env.get('PYTHONPATH', '')}"
        cluster.wait_ready()
        gate.touch()
        process = cluster.start("frontend", ["-m", "tests.support.faulty_gpu", *flags], env=env)
        cluster.wait_until(lambda: Frontend(process, [port]).serves([]), 300)
        cluster.wait_until(lambda: ask(port, "/health").status == 503)
        while_cold = ask(port, "/live").status, json.loads(ask(port, "/v1/models").text)["data"]
        gate.unlink()
        cluster.wait_until(lambda: Frontend(process, [port]).serves(["smollm2", "gpt2"]), 300)
        yield SimpleNamespace(
            while_cold=while_cold,
            until=cluster.wait_until,
            gate=gate,
            port=port,
            worker=worker,
            process=process,
        )


def test_ready_only_when_warm(rig):
    assert rig.while_cold == (200, [])
    assert ask(rig.port, "/health").status == 200


def test_session_affinity_is_left_to_stock(rig):
    assert ask(rig.port, CHAT, chat("a"), {"x-dynamo-session-id": "s"}).handover == "session_affinity"
    assert ask(rig.port, CHAT, chat("a")).handover is None


def test_a_full_queue_answers_at_once_and_health_checks_pass(rig):
    rig.gate.touch()
    held = [begin(rig.port, CHAT, chat("HOLD", stream=bool(n % 2))) for n in range(QUEUE)]
    rig.until(lambda: metric(rig.port, "graphtok_queue_depth") == QUEUE)
    refused = ask(rig.port, CHAT, chat("one more"))
    assert (refused.status, refused.headers["retry-after"]) == (529, "1")
    assert json.loads(ask(rig.port, ANTHROPIC, chat("one more")).text)["error"]["type"] == "overloaded_error"
    assert [ask(rig.port, path).status for path in ("/health", "/live", "/v1/models")] == [200] * 3
    held.pop().close()  # a client that leaves gives up its place
    rig.until(lambda: metric(rig.port, "graphtok_queue_depth") == QUEUE - 1)
    assert ask(rig.port, CHAT, chat("one more")).status == 200
    rig.gate.unlink()
    for connection in held:
        with contextlib.closing(connection):
            assert connection.getresponse().status == 200
    assert metric(rig.port, "graphtok_refusals_total", status="529") == 2


def test_replies_under_way_keep_no_new_request_waiting(rig):
    with contextlib.ExitStack() as stack:
        for _ in range(30):
            slow = stack.enter_context(
                contextlib.closing(begin(rig.port, CHAT, chat("a", seed=SLOW, stream=True)))
            )
            assert slow.getresponse().status == 200
        assert ask(rig.port, CHAT, chat("one more")).status == 200
    rig.until(lambda: metric(rig.port, "dynamo_frontend_inflight_requests") == 0)


def test_the_queue_is_bounded_by_the_bytes_that_wait(rig):
    rig.gate.touch()
    with contextlib.closing(begin(rig.port, CHAT, chat("HOLD " * 350_000))) as held:
        rig.until(lambda: metric(rig.port, "graphtok_queue_depth") == 1)
        assert 1_750_000 < metric(rig.port, "graphtok_queue_bytes") <= QUEUE_BYTES
        assert [ask(rig.port, CHAT, chat("word " * count)).status for count in (300_000, 10)] == [529, 200]
        rig.gate.unlink()
        assert held.getresponse().status == 200
    assert ask(rig.port, CHAT, chat("word " * 300_000)).status == 200
    assert metric(rig.port, "graphtok_queue_bytes") == 0


def body_with(field):
    """White space makes it long enough for the history."""
    messages = b'"messages": [{"role": "user", "content": "a"}, %s]' % field
    return b'{"model": "smollm2", %s%s}' % (b" " * SHORTEST_KEPT, messages)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (body_with(b'{"role": "user", "content": "%s\\ud800"}' % (b"long " * 99)), 400),
        (b'{"model": "smollm2", "messages": [', 400),
        (b'{"model": "smollm2", "messages": 5}', 400),
        (b'{"model": ["smollm2"], "nvext": 5, "messages": [{"role": "user", "content": "a"}, {}]}', 400),
        (body_with(b""), 400),
        (body_with(b'{"role": "user", "content": "\\ud800"}'), 400),
        (body_with(b"[" * 100_000 + b"]" * 100_000), 400),
        (body_with(b'{"role": "user", "content": "b"}], "messages": [{"role": "user", "content": "b"}'), 400),
        (body_with(b'{"role": "user", "content": "%s"}' % (b"x" * (3 << 20))), 413),
    ],
    ids=range(11),
)
def test_bad_input_gets_a_4xx_and_the_frontend_goes_on(rig, body, status):
    good = body_with(b'{"role": "user", "content": "b"}')
    assert ask(rig.port, CHAT, good).status == 200  # so that the bad one begins as a known conversation
    assert ask(rig.port, CHAT, body).status == status
    assert ask(rig.port, CHAT, good).status == 200
    assert metric(rig.port, "graphtok_queue_depth") == 0


def raw_exchange(port, *steps):
    """The first bytes that come back after each step."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        return [(connection.sendall(step), connection.recv(4096))[1] for step in steps]


def test_other_ways_to_speak_http(rig):
    body = json.dumps(chat("a")).encode()
    waiting = post_head(CHAT, "expect: 100-continue", f"content-length: {len(body)}")
    assert [reply[:12] for reply in raw_exchange(rig.port, waiting, body)] == [
        b"HTTP/1.1 100",
        b"HTTP/1.1 200",
    ]
    chunked = post_head(CHAT, "transfer-encoding: chunked")
    pieces = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (body[:9], body[9:], b""))
    assert raw_exchange(rig.port, chunked + pieces)[0].startswith(b"HTTP/1.1 200")
    assert b" 400 " in raw_exchange(rig.port, SECRET.encode() + b"\r\n\r\n")[0]
    assert raw_exchange(rig.port, WEBSOCKET_OPENING)[0][:12] in (b"HTTP/1.1 101", b"HTTP/1.1 404")


def test_http2_streams_take_the_same_routes(rig):
    rig.worker.play(Script(range(1000, 41_000)), seed=2)  # a reply that is larger than the client's window
    with Http2Client(rig.port) as client:
        bodies = [chat("word " * 300_000), chat("a", stream=True, seed=2), chat("a", **BY_STOCK)]
        long, streamed, handed_over = map(client.answer, [client.send(CHAT, body) for body in bodies])
        assert (long.status, long.headers["x-graphtok-engine"]) == (200, "gpu")
        assert (len(streamed.body) > 1 << 16, streamed.body.endswith(b"data: [DONE]\n\n")) == (True, True)
        assert (handed_over.status, handed_over.headers["x-graphtok-handover"]) == (200, "nvext_extra_fields")
        assert client.answer(client.send(CHAT, chat("x" * (3 << 20)))).status == 413
        assert b"smollm2" in client.answer(client.send("/v1/models?any=query")).body


@pytest.mark.parametrize("leaves", ["stream", "connection"])
def test_an_http2_client_that_leaves_stops_the_worker(rig, leaves):
    rig.worker.forget()
    with Http2Client(rig.port) as client:
        stream = client.send(CHAT, chat("a", seed=SLOW, stream=True))
        rig.until(rig.worker.requests)
        client.cancel(stream) if leaves == "stream" else client.socket.close()
        rig.until(rig.worker.cancellations)


@pytest.mark.parametrize("fields", [{}, BY_STOCK])
def test_a_stream_over_http_1_0_ends_even_with_keep_alive(rig, fields):
    body = json.dumps(chat("a", stream=True, **fields)).encode()
    head = post_head(CHAT, "connection: keep-alive", f"content-length: {len(body)}").replace(b"/1.1", b"/1.0")
    with socket.create_connection(("127.0.0.1", rig.port), timeout=60) as connection:
        connection.sendall(head + body)
        assert connection.makefile("rb").read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("fields", [{}, BY_STOCK])
@pytest.mark.parametrize(
    "headers",
    [
        ["user-agent: a", "User-Agent: b", "content-type: application/json", "host: again"],
        [f"x-{number}: a" for number in range(97)],
        ["cookie: " + "a" * 200_000],
    ],
    ids=["repeated", "many", "long"],
)
def test_headers_that_stock_accepts(rig, headers, fields):
    body = json.dumps(chat("a", **fields)).encode()
    (answer,) = raw_exchange(rig.port, post_head(CHAT, *headers, f"content-length: {len(body)}") + body)
    assert answer.startswith(b"HTTP/1.1 200")


def test_two_lengths_for_one_body_are_refused(rig):
    assert (
        b" 400 "
        in raw_exchange(rig.port, post_head(CHAT, "content-length: 1", "content-length: 2") + b"{}")[0]
    )


@pytest.mark.parametrize("status", [400, 404, 503])
def test_a_handed_over_request_is_sent_once(rig, status):
    rig.worker.play(Script([], error="no", error_status=status), seed=status)
    rig.worker.forget()
    body = chat("a", seed=status, **BY_STOCK)
    assert ask(rig.port, CHAT, body).status == status
    assert len(rig.worker.requests()) == 1


@pytest.mark.parametrize("fields", [{"stream": True}, {}, {"stream": True, **BY_STOCK}])
def test_a_client_that_leaves_stops_the_worker(rig, fields):
    rig.worker.forget()
    with contextlib.closing(begin(rig.port, CHAT, chat("a", seed=SLOW, **fields))):
        rig.until(rig.worker.requests)
    rig.until(rig.worker.cancellations)
    assert rig.worker.cancellations()[0]["tokens_sent"] < 400


def test_a_gpu_fault_loses_no_request(rig):
    assert ask(rig.port, CHAT, chat("fine")).headers["x-graphtok-engine"] == "gpu"
    for text in ("HANG", "fine"):
        rig.worker.forget()
        answer = ask(rig.port, CHAT, chat(text))
        assert (answer.status, answer.headers["x-graphtok-engine"] != "gpu") == (200, True)
        assert rig.worker.requests()[0]["token_ids"] == expected("smollm2", f"{text} {SECRET}")
    assert metric(rig.port, "graphtok_gpu_failures_total", model="smollm2") == 1
    assert metric(rig.port, "graphtok_fallbacks_total", reason="gpu_failed") == 2
    assert "the GPU failed" in rig.process.log()


def test_the_verifier_moves_a_model_with_wrong_ids_to_the_reference(rig):
    rig.until(
        lambda: ask(rig.port, CHAT, chat("LIE", "gpt2")).headers["x-graphtok-engine"] == "reference", 120
    )
    assert metric(rig.port, "graphtok_mismatches_total", model="gpt2") == 1
    assert metric(rig.port, "graphtok_engine", model="gpt2", engine="reference") == 1
    assert metric(rig.port, "graphtok_mismatches_total", model="smollm2") == 0


def test_clients_that_leave_at_any_moment_leave_nothing_behind(rig):
    def post(path, body, *headers):
        data = json.dumps(body).encode()
        return post_head(path, *headers, f"content-length: {len(data)}") + data

    messages = [
        HTTP2_OPENING,
        WEBSOCKET_OPENING,
        b"GET /metrics HTTP/1.1\r\nhost: h\r\n\r\n",
        post(CHAT, chat("a")),
        post(CHAT, chat("a", stream=True)),
        post(CHAT, chat("a", stream=True), "expect: 100-continue"),
        post(CHAT, chat("a", stream=True, **BY_STOCK)),
        post(CHAT, chat("a", "no-such-model")),
        post(ANTHROPIC, chat("a", stream=True, max_tokens=50)),
    ]
    rng = random.Random(1)
    for _ in range(300):
        message = rng.choice(messages)
        with socket.create_connection(("127.0.0.1", rig.port)) as connection:
            reset = struct.pack("ii", rng.getrandbits(1), 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
            connection.sendall(message if rng.random() < 0.8 else message[: rng.randrange(len(message))])
            time.sleep(rng.random() ** 3 / 50)
    rig.until(lambda: ask(rig.port, CHAT, chat("a")).status == 200)
    rig.until(lambda: metric(rig.port, "graphtok_queue_depth") == 0)
    assert "Traceback" not in rig.process.log()


def test_no_prompt_text_in_logs_or_metrics(rig):
    quoted = ask(rig.port, CHAT, {"model": "smollm2", "messages": [says("system", SECRET)]})
    assert (quoted.status, SECRET in quoted.text) == (400, True)
    metrics = ask(rig.port, "/metrics").text
    assert "dynamo_frontend_requests_total" in metrics
    assert "graphtok_tokenize_seconds_bucket" in metrics
    assert SECRET not in metrics + ask(rig.port, "/metrics/stock").text + rig.process.log()
    assert "Traceback" not in rig.process.log()


def test_sigterm_drains_and_leaves_no_process(rig):
    children = psutil.Process(rig.process.pid).children(recursive=True)
    rig.gate.touch()
    rig.worker.forget()
    replies = [begin(rig.port, CHAT, chat("a", seed=SLOW, max_tokens=8, stream=True, n=n)) for n in (1, 2)]
    client = Http2Client(rig.port)
    last = client.send(CHAT, chat("a", seed=SLOW, max_tokens=10, stream=True))
    rig.until(lambda: len(rig.worker.requests()) == 3)
    rig.process.stopped = True
    rig.process.popen.send_signal(signal.SIGTERM)
    rig.until(lambda: ask(rig.port, "/health").status == 503)
    assert (ask(rig.port, "/live").status, ask(rig.port, CHAT, chat("late")).status) == (200, 503)
    with client:
        assert client.answer(client.send("/health")).status == 503
        assert client.answer(last).body.endswith(b"data: [DONE]\n\n")
    for connection in replies:
        with contextlib.closing(connection):
            assert b'"finish_reason":"length"' in connection.getresponse().read()
    assert rig.process.popen.wait(120) == 0
    assert children
    assert not psutil.wait_procs(children, timeout=30)[1]
