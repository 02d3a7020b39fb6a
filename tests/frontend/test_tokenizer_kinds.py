"""Tokenizers that the frontend loads or cuts in a way of their own, against stock Dynamo."""

import json

import pytest

from dynamo_graphtok.local import Cluster, Model
from tests.support.families import folder
from tests.support.pair import QUIET, Pair
from tests.support.tokenizers import prose, write_kimi

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    kimi = write_kimi(tmp_path_factory.mktemp("kimi"))
    models = [
        Model("kimi", kimi, chat_template=TEMPLATE, config={"model_type": "kimi_k2"}),
        Model("llama2", folder("llama2"), chat_template=TEMPLATE),
    ]
    with Cluster(QUIET) as cluster:
        yield Pair(cluster, models, ["--graphtok-verify-share", "0", "--graphtok-device", "cpu"])


@pytest.mark.parametrize("model", ["kimi", "llama2"])
def test_a_growing_conversation(pair, model):
    messages, engines = [], []
    for turn in range(3):
        messages.append(
            {
                "role": "user",
                "content": f"{prose(turn, 500 if turn else 9000)} 中文Text <|reserved_token_5009|>",
            }
        )
        as_stock = {"sanitize_control_tokens": False}
        answer = pair.same({"model": model, "messages": messages, "chat_template_kwargs": as_stock})
        engines.append(answer.headers["x-graphtok-engine"])
        assert json.loads(answer.text)["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": prose(-turn, 50)})
    assert (engines[0], engines[-1]) == ("cpu", "repair")
