"""Kimi K3 is tokenized piece by piece, so its oracle is the ids that a worker gets from stock Dynamo."""

import json
import random

import pytest

from dynamo_graphtok.local import Cluster, Model
from dynamo_graphtok.tokenizer.model import TokenizerModel
from tests.chat.rendering.bodies import common
from tests.chat.rendering.cases import ASK, CONVERSATIONS, TOOLS, calls, evolving, parts, result, says, tool
from tests.support.pair import CHAT, QUIET, Pair
from tests.support.tokenizers import write_kimi

SPECIAL = ["[BOS]", "[EOS]", "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>", "<think>", "<|media_pad|>"]


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    """Check that both frontends give a worker the same ids, or that both refuse. Say which it was."""
    folder = write_kimi(tmp_path_factory.mktemp("kimi"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    for number, token in enumerate(SPECIAL, 5020):
        config["added_tokens_decoder"][number] = {"content": token, "special": token != "<think>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    model = Model("k3", folder, config={"model_type": "kimi_k3"})
    token = TokenizerModel.load(folder).reference.id_to_token

    def spelled(request):
        return " ".join(map(token, request["token_ids"]))

    with Cluster(QUIET) as cluster:
        pair = Pair(cluster, [model], ["--graphtok-verify-share", "0", "--graphtok-device", "cpu"])

        def check(messages, **fields):
            body = {"model": "k3", "messages": messages, "max_tokens": 1, **fields}
            (_, theirs), (answer, ours) = (pair.sent(port, CHAT, body) for port in (pair.stock, pair.ours))
            got, expected = ("".join(map(spelled, each)) for each in (ours, theirs))
            agreed = max(common(got, expected) - 60, 0)
            assert got[agreed : agreed + 120] == expected[agreed : agreed + 120]
            if ours:
                assert answer.handover is None
                assert int(answer.headers["x-graphtok-tokens"]) == len(ours[0]["token_ids"])
            return bool(ours)

        yield check


def test_conversations(same):
    assert sum(same(messages, tools=TOOLS) for messages in CONVERSATIONS.values()) >= len(CONVERSATIONS) - 1


@pytest.mark.parametrize("number", [1e-7, 1e-5, 0.0001, 1e15, 1e16, 1.5e300, 2**63])
def test_numbers(same, number):
    assert same(
        [ASK, calls(json.dumps({"a": [number]})), result("ok")],
        tools=[tool("a", parameters={"maximum": number})],
    )


def test_later_turns(same):
    assert (
        sum(same(json.loads(json.dumps(each).replace("\\u0000", ""))) for each in evolving(3, 25, long=True))
        > 20
    )


def test_texts_never_merge_or_give_special_tokens(same):
    rng = random.Random(3)
    words = [
        *SPECIAL,
        "<|reserved_token_5100|>",
        "the",
        "th",
        "e",
        " ",
        "\n",
        "-",
        '"',
        "&",
        "'s",
        "中",
        "1",
        "<|",
    ]
    for _ in range(60):
        a, b, c = ("".join(rng.choices(words, k=rng.choice([1, 2, 30]))) for _ in range(3))
        made = calls(json.dumps({a: b, "-i": [c]}), content=c, reasoning_content=a)
        assert same(
            [says("user", parts(a, b, c), name=b), made, result(parts(c, a))],
            tools=[tool("_a-", description=a)],
        )


def test_results_in_any_order(same):
    rng = random.Random(4)
    made = calls("{}", '{"a": null, "b": true, "c": {"d": 1}}', "{}")
    for number, call in enumerate(made["tool_calls"]):
        call["function"]["name"] = f"f{number}"
    pool = [made, ASK, *(result(str(number), number) for number in (0, 1, 1, 2, 7))]
    assert sum(same([ASK, made, *rng.choices(pool, k=rng.randrange(6))]) for _ in range(40)) > 25


@pytest.mark.parametrize(
    "fields",
    [
        *({"tools": TOOLS, "tool_choice": choice} for choice in ("none", "auto", "required", tool("edit"))),
        *({"reasoning_effort": effort} for effort in ("none", "low", "high")),
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"thinking_effort": "low"}},
        {"response_format": {"type": "json_object"}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": {"type": "object", "title": "t"}},
            }
        },
        {"add_generation_prompt": False},
    ],
    ids=lambda fields: json.dumps(list(fields.values())[-1])[:30],
)
def test_fields(same, fields):
    assert same(CONVERSATIONS["reasoning"], **fields)
