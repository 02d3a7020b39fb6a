"""Templates that search every call for each result take linear time, and give the same prompts."""

import random

import pytest

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.chat.rendering.compiler import rewrites
from dynamo_graphtok.chat.rendering.compiler.template import DYNAMO, Template
from dynamo_graphtok.chat.rendering.patience import PATIENCE, Patience
from dynamo_graphtok.chat.rendering.resume.conversation import Conversation, Messages
from dynamo_graphtok.chat.rendering.transformers import TRANSFORMERS
from tests.chat.rendering.cases import ASK
from tests.support.templates import trl_templates

SEARCHING = ["inkling", "muse_glimmer", "muse_spark_v3"]


class Counting(Patience):
    """Counts the iterations of loops."""

    count = 0

    def expire(self):
        self.count += 1


def calling(*pairs, role="assistant"):
    calls = [{"id": number, "function": {"name": name, "arguments": {}}} for number, name in pairs]
    return {"role": role, "content": "", "tool_calls": calls}


def answer(number):
    return {"role": "tool", "content": "ok", "tool_call_id": number}


def outcome(template, messages):
    variables = {"messages": Messages(Conversation(None, 0, messages, 0)), "bos_token": ""}
    try:
        return b"".join(section.literals for section in template.render(variables).sections)
    except (HandOver, Refusal):
        return None


@pytest.mark.parametrize("dialect", [DYNAMO, TRANSFORMERS], ids=["dynamo", "transformers"])
@pytest.mark.parametrize("name", SEARCHING)
def test_the_lookup(name, dialect, monkeypatch):
    template, rng = Template(trl_templates()[name], dialect), random.Random(0)
    steps = [each for n in range(300) for each in (calling((f"c{n % 200}", "f")), answer(f"c{n % 200}"))]
    parallel = [calling(*[(f"p{n}", "f") for n in range(300)]), *[answer(f"p{n}") for n in range(300)]]
    outside = PATIENCE.set(counter := Counting(0))
    assert outcome(template, [ASK, *steps, *parallel])
    PATIENCE.reset(outside)
    assert 900 < counter.count < 5000

    monkeypatch.setattr(rewrites, "look_calls_up", lambda *_: None)
    as_written = Template(trl_templates()[name], dialect)
    pool = [
        *(calling(("a", "f"), ("b", "g"), ("a", "h")), calling(("a", "i")), calling(("b", "j"), role="user")),
        *(
            calling((1, "k")),
            calling(("a", None)),
            answer("a"),
            answer("b"),
            answer("z"),
            answer(""),
            answer(1),
        ),
    ]
    conversations = [[ASK, *rng.choices(pool, [9, 9, 9, 1, 1, 9, 9, 2, 1, 1], k=6)] for _ in range(150)]
    prompts = [outcome(template, messages) for messages in conversations]
    assert prompts == [outcome(as_written, messages) for messages in conversations]
    assert len(set(prompts)) > 50
