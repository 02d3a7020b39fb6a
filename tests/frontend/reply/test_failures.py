"""Failures and silences, through real Dynamo, as the vendors' clients need to see them."""

import contextlib
import json
from pathlib import Path

import anthropic
import openai
import pytest

from dynamo_graphtok.frontend.compat.failures import refusal_for
from dynamo_graphtok.local import Cluster, Model
from dynamo_graphtok.local.comparison import Answer
from tests.support.families import expected, folder
from tests.support.pair import ANTHROPIC, BY_STOCK, CHAT, QUIET, RESPONSES, ask, begin, metric

MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 400},
    ANTHROPIC: {"messages": MESSAGES, "max_tokens": 400},
    RESPONSES: {"input": MESSAGES, "max_output_tokens": 400},
}
HALF = {"token_ids": expected("smollm2", "Half a")}
BUDGET = {"combined_limit": 1000, "reject_prompt_overflow": True, "reject_total_overflow": True}
each_api = pytest.mark.parametrize("path", BODIES)
each_way = pytest.mark.parametrize("stream", [True, False])
each_model = pytest.mark.parametrize("model", ["whole", "split"])


class Rig:
    """The model "whole" has one worker, and "split" a prefill worker and a decode worker."""

    def __init__(self, cluster, keep_alive_ms):
        self.cluster = cluster
        flags = ["--enable-anthropic-api", "--graphtok-verify-share", "0", "--graphtok-drain-seconds", "1"]
        env = {
            "DYN_HTTP_SSE_KEEP_ALIVE_INTERVAL_MS": keep_alive_ms,
            "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "60000",
        }
        self.frontend = cluster.frontend(flags=flags, env=env)
        (self.port,) = self.frontend.ports

    def fail(self, **failure):
        (self.cluster.folder / "failure.json").write_text(json.dumps(failure))

    def ask(self, path, model, stream, **fields):
        return ask(self.port, path, {**BODIES[path], "model": model, "stream": stream, **fields})


@pytest.fixture(scope="module")
def rigs():
    with Cluster(QUIET) as cluster:
        for name, role in (("whole", "Aggregated"), ("split", "Prefill"), ("split", "Decode")):
            files = cluster.model_folder(Model(name, folder("smollm2")))
            worker = Path(__file__).with_name("failing_worker.py")
            cluster.start(role, [str(worker), name, str(files), role], serves=[name])
        cluster.scripted_worker(Model("small", folder("smollm2"), runtime_data={"token_budget": BUDGET}))
        patient, eager = Rig(cluster, "60000"), Rig(cluster, "50")
        cluster.wait_ready()
        patient.fail(raises=["HttpError", 409, "no"])
        for each in (patient, eager):  # a prefill worker is routed to a moment after its model is listed
            cluster.wait_until(lambda each=each: each.ask(CHAT, "split", False).status == 409)
        yield patient, eager


@pytest.fixture
def rig(rigs):
    return rigs[0]


def events(answer):
    return [json.loads(line[6:]) for line in answer.text.split("\n") if line.startswith("data: {")]


def error_of(answer):
    """The error object, of the response or of the stream's last event."""
    last = events(answer)[-1] if answer.status == 200 else json.loads(answer.text)
    return last.get("response", last)["error"]


def check_overflow(answer, path, stream, prompt, asked, limit):
    error = error_of(answer)
    assert answer.status == (200 if path == RESPONSES and stream else 400)
    if path == ANTHROPIC:
        assert error["type"] == "invalid_request_error"
        assert error["message"].startswith(
            f"input length and `max_tokens` exceed context limit: {prompt} + {asked} > {limit}"
            if asked
            else f"prompt is too long: {prompt} tokens > {limit} maximum"
        )
    else:
        assert error["code"] == "context_length_exceeded"
        assert f"maximum context length is {limit} tokens" in error["message"]
        assert f" {prompt + asked} tokens" in error["message"]
    if answer.status == 200:
        kinds = [event["type"] for event in events(answer)]
        assert kinds == ["response.created", "response.in_progress", "response.failed"]


def prompt_tokens(rig, messages):
    return json.loads(ask(rig.port, "/tokenize", {"model": "small", "messages": messages}).text)["count"]


@each_api
@each_way
@pytest.mark.parametrize(("words", "asked"), [(700, 400), (1200, 0)])
def test_an_overflow_of_the_published_budget(rig, path, stream, words, asked):
    messages = [{"role": "user", "content": "a " * words}]
    answer = rig.ask(path, "small", stream, **{"input" if path == RESPONSES else "messages": messages})
    check_overflow(answer, path, stream, prompt_tokens(rig, messages), asked, 1000)


VLLM = "The decoder prompt (length 90) is longer than the maximum model length of 64. Make sure that..."
VLLM_FULL = (
    "The decoder prompt (length 64) plus the number of requested output tokens (at least 1) is longer than "
    "the maximum model length of 64."
)
SGLANG = "The input (90 tokens) is longer than the model's context length (64 tokens)."
SGLANG_SCHEDULER = "Input length (90 tokens) exceeds the maximum allowed length (64 tokens)."
SGLANG_TOTAL = "Requested token count exceeds the model's maximum context length of 64 tokens. You requested"
TRTLLM = "The sum of prompt length (90.0), query length (0) should not exceed max_num_tokens (64)"
TRTLLM_SEQUENCE = "`default_max_tokens` (-26) = max_seq_len (64) - `splited_prompt_len` (90) - `query"


@each_api
@each_way
@each_model
@pytest.mark.parametrize(
    ("failure", "prompt"),
    [
        ({"raises": ["HttpError", 400, VLLM]}, 90),
        ({"raises": ["HttpError", 400, VLLM_FULL]}, 64),
        ({"raises": ["ValueError", SGLANG]}, 90),
        ({"raises": ["InvalidArgument", SGLANG_SCHEDULER]}, 90),
        ({"raises": ["ValueError", SGLANG_TOTAL]}, None),
        ({"chunks": [{"token_ids": [], "finish_reason": {"error": TRTLLM}}]}, 90),
        ({"chunks": [{"token_ids": [], "finish_reason": {"error": TRTLLM_SEQUENCE}}]}, 90),
    ],
)
def test_an_overflow_that_the_engine_finds(rig, path, stream, model, failure, prompt):
    rig.fail(**failure)
    sizes = (prompt, 0) if prompt else (prompt_tokens(rig, MESSAGES), 400)
    check_overflow(rig.ask(path, model, stream), path, stream, *sizes, 64)


@each_api
@each_way
@each_model
@pytest.mark.parametrize(
    ("raised", "status", "is_public"),
    [
        (["InvalidArgument"], 400, True),
        (["ValueError"], 400, False),
        (["RuntimeError"], 500, False),
        *((["HttpError", status], status, False) for status in (400, 404, 429, 503, 529)),
    ],
)
def test_a_refusal_keeps_its_status_and_only_public_words(
    rig, path, stream, model, raised, status, is_public
):
    rig.fail(raises=[*raised, "the grammar is bad: line 1"])
    answer = rig.ask(path, model, stream)
    assert answer.status == status
    assert (error_of(answer)["message"] == "the grammar is bad: line 1") == is_public
    assert ("grammar" in answer.text) == is_public


def test_the_loss_of_the_last_worker_is_a_503():
    assert refusal_for(Exception("no endpoints available to route work"), 1, None, None).status == 503


@each_api
@pytest.mark.parametrize(
    ("chunks", "status"), [([HALF, {"token_ids": [], "finish_reason": "cancelled"}], 503), ([HALF], 502)]
)
@pytest.mark.parametrize("way", [{}, BY_STOCK], ids=["served", "routed by stock"])
def test_a_reply_that_breaks_off_is_never_finished(rig, path, chunks, status, way):
    rig.fail(chunks=chunks)
    assert rig.ask(path, "whole", False, **way).status == status
    answer = rig.ask(path, "whole", True, **way)
    assert "Half a" in answer.text and "worker" in error_of(answer)["message"]
    assert not any(word in answer.text for word in ("end_turn", '"stop"', 'completed"', "invalid_prompt"))


@each_api
@pytest.mark.parametrize("fields", [{"model": "absent"}, {"temperature": "warm"}, {"temperature": 9}])
def test_the_sdks_read_every_error(rig, path, fields):
    url, body = f"http://127.0.0.1:{rig.port}", {**BODIES[path], "model": "whole", **fields}
    sdk = anthropic if path == ANTHROPIC else openai
    client = (anthropic.Anthropic if path == ANTHROPIC else openai.OpenAI)(base_url=url, api_key="none")
    with client, pytest.raises((sdk.BadRequestError, sdk.NotFoundError)) as raised:
        client.post(path, body=body, cast_to=object)
    page = raised.value.response.json()
    kind = anthropic.types.ErrorResponse if path == ANTHROPIC else openai.types.ErrorObject
    kind.model_validate(page if path == ANTHROPIC else page["error"], strict=True)
    assert page["error"]["message"]


@each_model
@pytest.mark.parametrize(
    ("path", "keep_alive"),
    [(CHAT, '"delta":{}'), (ANTHROPIC, "event: ping"), (RESPONSES, "event: response.in_")],
)
def test_a_stream_has_events_while_the_worker_is_silent(rigs, path, keep_alive, model):
    rigs[1].fail(delay=600)
    body = {**BODIES[path], "model": model, "stream": True}
    with contextlib.closing(begin(rigs[1].port, path, body)) as connection:
        keep_alives = (line for line in connection.getresponse() if keep_alive in line.decode())
        assert all(next(keep_alives) for _ in range(3))


def test_the_sdks_pass_over_keep_alives(rigs):
    rigs[1].fail(delay=0.3, chunks=[{**HALF, "finish_reason": "stop"}])
    options = {"api_key": "none", "_strict_response_validation": True}
    url = f"http://127.0.0.1:{rigs[1].port}"
    with openai.OpenAI(base_url=f"{url}/v1", **options) as client:
        with client.chat.completions.stream(model="whole", messages=MESSAGES) as stream:
            assert stream.get_final_completion().choices[0].message.content == "Half a"
        with client.responses.stream(model="whole", input="Hello") as stream:
            assert stream.get_final_response().output_text == "Half a"
    with (
        anthropic.Anthropic(base_url=url, **options) as client,
        client.messages.stream(model="whole", **BODIES[ANTHROPIC]) as stream,
    ):
        assert stream.get_final_text() == "Half a"


def test_replies_that_outlast_the_drain_end_with_an_error(rigs):
    """This comes last, since it ends a frontend."""
    rig = rigs[1]
    rig.fail(delay=600)
    asked = [(path, stream) for path in BODIES for stream in (True, False)]
    rig.cluster.wait_until(lambda: not metric(rig.port, "dynamo_frontend_inflight_requests"))
    held = [
        begin(rig.port, path, {**BODIES[path], "model": "whole", "stream": stream}) for path, stream in asked
    ]
    rig.cluster.wait_until(lambda: metric(rig.port, "dynamo_frontend_inflight_requests") == len(held))
    responses = [connection.getresponse() for connection in held[::2]]
    assert rig.frontend.process.stop() == 0
    responses += [connection.getresponse() for connection in held[1::2]]
    answers = [Answer(each.status, each.headers, each.read().decode()) for each in responses]
    for connection in held:
        connection.close()
    assert [answer.status for answer in answers] == [200] * 3 + [503] * 3
    assert all("shutting down" in error_of(answer)["message"] for answer in answers)
