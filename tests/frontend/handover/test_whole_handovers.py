"""For media and request traces, stock Dynamo gets the whole conversation, and our ids with it."""

import json

import pytest

from dynamo_graphtok.chat import rendering
from dynamo_graphtok.chat.outcomes import HandOver
from dynamo_graphtok.local import Cluster, Model
from tests.frontend.apis.agent_cases import ASK, LONG, call, output, part, result, text, turn, use
from tests.support.families import folder
from tests.support.pair import ANTHROPIC, CHAT, QUIET, RESPONSES, Pair, ask
from tests.support.templates import trl_templates

URL = "data:image/png;base64," + "A" * 400
IMAGE_URL = {"type": "image_url", "image_url": {"url": URL}}
VIDEO_URL = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
INPUT_IMAGE = {"type": "input_image", "image_url": URL}
ANSWER = {"role": "assistant", "content": "Done."}
TEXT_TURNS = [ASK, ANSWER, ASK, ANSWER]
WITH_MEDIA = {
    CHAT: [turn("user", text(LONG), IMAGE_URL, text(" b ")), ANSWER, turn("user", VIDEO_URL)],
    ANTHROPIC: [
        turn("user", text(LONG), IMAGE),
        turn("assistant", text("x"), use(input={})),
        turn("user", result([text("r"), IMAGE])),
    ],
    RESPONSES: [turn("user", INPUT_IMAGE), ANSWER, call(), output([part(LONG), INPUT_IMAGE])],
}
VISION = ["qwen3_5_think", "smolvlm"]  # the second takes even plain text as parts


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces") / "requests.jsonl"


def tracing(path, **more):
    variables = {"SINKS": "file", "FILE_FORMAT": "jsonl", "FILE_PATH": str(path), **more}
    return QUIET | {f"DYN_REQUEST_TRACE_{name}": value for name, value in variables.items()}


def event_with(words, cluster, path):
    def recorded():
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [line for line in lines if words in line and line.endswith("\n")]

    cluster.wait_until(recorded)
    return json.loads(recorded()[0])["event"]


@pytest.fixture(scope="module")
def cluster(traces):
    with Cluster(tracing(traces, RECORDS="request_payload")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def pair(cluster):
    sources = trl_templates()
    models = [Model(name, folder("smollm2"), chat_template=sources[name]) for name in VISION]
    phi3 = Model("phi3", folder("smollm2"), chat_template=sources["phi3"], config={"img_processor": {}})
    return Pair(cluster, [*models, phi3])


def request(model, path, elements):
    return {"model": model, "max_tokens": 3, "input" if path == RESPONSES else "messages": elements}


@pytest.mark.parametrize("model", VISION)
@pytest.mark.parametrize("path", WITH_MEDIA)
def test_media_is_remembered_in_later_turns_and_forgotten_with_its_own(pair, model, path):
    elements = [*TEXT_TURNS, *WITH_MEDIA[path], ANSWER, *TEXT_TURNS, ASK]
    for count in range(len(TEXT_TURNS) + 1, len(elements) + 1):
        if path == ANTHROPIC and elements[count - 1]["role"] == "assistant":
            continue  # that is a prefill, which stock does not continue
        answer = pair.same(request(model, path, elements[:count]), path, handover="media")
        assert "x-graphtok-tokens" in answer.headers
    pair.same(request(model, path, [*TEXT_TURNS, ASK]), path, handover="request_trace")


def test_stock_makes_the_prompt_where_it_writes_its_own_image_markers(pair):
    answer = pair.same(request("phi3", CHAT, WITH_MEDIA[CHAT]), handover="template")
    assert "x-graphtok-tokens" not in answer.headers


def test_no_prompt_is_made_with_a_template_that_drops_media():
    template = rendering.ChatTemplate(rendering.builtin_template("deepseek_v4", "m"), {})
    with pytest.raises(HandOver, match="media"):
        template.render([turn("user", text("a"), rendering.IMAGE)], None, {})


def test_tokenize_gives_no_ids_for_media(pair):
    assert ask(pair.ours, "/tokenize", {"model": VISION[0], "messages": WITH_MEDIA[CHAT]}).status == 501


def test_a_request_trace_has_every_message(cluster, pair, traces):
    messages = [{"role": "user", "content": "Traced."}, ANSWER, *TEXT_TURNS, ASK]
    answer = ask(pair.ours, CHAT, request("phi3", CHAT, messages))
    assert answer.handover == "request_trace"
    traced = event_with("Traced.", cluster, traces)["payload"]["request"]
    assert traced["messages"] == messages
    assert len(traced["nvext"]["token_data"]) == int(answer.headers["x-graphtok-tokens"])


def test_a_trace_without_payloads_has_the_whole_prompts_length(tmp_path):
    with Cluster(tracing(tmp_path / "trace") | {"DYN_REQUEST_TRACE": "1"}) as cluster:
        cluster.scripted_worker(Model("m", folder("smollm2")))
        frontend = cluster.frontend(flags=["--router-mode", "kv", "--graphtok-verify-share=0"])
        cluster.wait_ready()
        answer = ask(frontend.ports[0], CHAT, request("m", CHAT, [*TEXT_TURNS, turn("user", text(LONG))]))
        traced = event_with("request_end", cluster, tmp_path / "trace")["request"]
    assert answer.handover == "request_trace"
    assert (
        traced["input_tokens"] == traced["replay"]["input_length"] == int(answer.headers["x-graphtok-tokens"])
    )
