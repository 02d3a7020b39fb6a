"""What stock answers by itself is named, counted and salted, also with Dynamo's extensions turned off."""

import json
import re
from pathlib import Path

import pytest

from dynamo_graphtok.frontend.handover.reasons import REASONS
from dynamo_graphtok.local import Cluster, Model
from tests.chat.rendering.cases import ASK
from tests.support.families import folder
from tests.support.pair import ANTHROPIC, CHAT, QUIET, RESPONSES, Pair, ask, metric

ROOT = Path(__file__).parents[3]
BODIES = {CHAT: {"messages": [ASK]}, ANTHROPIC: {"messages": [ASK]}, RESPONSES: {"input": "Hi"}}
UNCOVERED = "{% for m in messages %}{{ m.content }}{% endfor %}{% filter upper %}a{% endfilter %}"


@pytest.fixture(scope="module")
def pair():
    models = [Model("ours", folder("smollm2")), Model("theirs", folder("smollm2"), chat_template=UNCOVERED)]
    with Cluster({**QUIET, "DYN_DISABLE_FRONTEND_NVEXT": "1"}) as cluster:
        yield Pair(cluster, models, ["--router-session-affinity-ttl-secs=60", "--graphtok-verify-share=0"])


@pytest.mark.parametrize("path", BODIES)
def test_the_salt_reaches_the_worker(pair, path):
    body = {"model": "theirs", "max_tokens": 5, "cache_salt": "top", **BODIES[path]}
    for headers, salt in (({}, "top"), ({"x-tenant-id": "é".encode()}, "%C3%A9")):
        answer, (sent,) = pair.sent(pair.ours, path, body, headers)
        assert (answer.handover, sent["routing"]["cache_salt"]) == ("template", salt)


@pytest.mark.parametrize(("model", "reason"), [("theirs", "template"), ("ours", "session_affinity")])
def test_extensions_stay_off_for_clients(pair, model, reason):
    body = {"model": model, "messages": [ASK], "nvext": {"token_data": [1], "cache_salt": "s"}}
    pair.same(body, headers={"x-session-id": "a", "x-dynamo-request-priority": "5"}, handover=reason)


def test_hosted_tools_are_left_out(pair):
    tools = [{"type": "web_search"}, {"type": "function", "name": "f", "parameters": {"type": "object"}}]
    answer = ask(pair.ours, RESPONSES, {"model": "theirs", "input": "Hi", "tools": tools})
    assert (answer.status, answer.headers["x-graphtok-tools-left-out"]) == (200, "web_search")


def test_completions_need_no_template(pair):
    assert "x-graphtok-engine" in pair.same({"model": "theirs", "prompt": "a"}, "/v1/completions").headers


def test_another_route_is_named_and_counted(pair):
    answer = ask(pair.ours, "/v1/embeddings", {"model": "ours", "input": "a"})
    assert (answer.status, answer.handover) == (
        ask(pair.stock, "/v1/embeddings", {"model": "ours", "input": "a"}).status,
        "route",
    )
    assert json.loads(answer.text)["error"]["message"]
    assert metric(pair.ours, "graphtok_handovers_total", reason="route") == 1


def test_the_docs_and_the_source_have_the_tables_reasons():
    rows = re.findall(
        r"^\| `(\w+)` \| (Routed by stock|Not ours) \|", (ROOT / "docs/frontend.md").read_text(), re.M
    )
    assert rows == [(name, reason.way.value) for name, reason in REASONS.items()]
    source = "".join(path.read_text() for path in (ROOT / "dynamo_graphtok").rglob("*.py"))
    assert set(re.findall(r'(?:HandOver|Transfer)\(\s*"(\w+)"', source)) <= REASONS.keys()
