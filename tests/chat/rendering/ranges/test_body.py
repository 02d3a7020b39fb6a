"""A prompt made from placeholders is the prompt that a plain parse gives, whatever the template does."""

import json
import random

import msgspec
import pytest

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.chat.rendering import Body, ChatTemplate
from dynamo_graphtok.errors import InputError
from tests.chat.rendering.bodies import SPELLINGS, Request
from tests.chat.rendering.cases import ASK, calls, long_text, says, template_of

# `a` and `b` are messages' texts, and `c` is both with literal text between them.
KEEP_RANGES = [
    *("X", "X|trim", "X.strip()", "X.lstrip()", "X.rstrip()", "X.strip('\\n')", "X.lstrip('\\n ')|trim"),
    *(
        "X.split('</think>')[-1].lstrip('\\n')",
        "X.split('</think>', 1)|join('|')",
        "X|replace('</think>', '')",
    ),
    *("X if '<none>' not in X", "X if X|length > 0", "X|string|safe", "X|default('')", "'%s!'|format(X)"),
]
OTHERS = [
    "X|e",  # only transformers' dialect has it
    *("X|tojson", "[X, {'k': X}]|tojson", "X|tojson|tojson", "(X|tojson).split('n')", "X|tojson|trim"),
    *("X|tojson(indent=1)", "X|tojson(ensure_ascii=true)", "X.strip('n\\n\\\\ ')", "X.rstrip('0')"),
    *("X.split('n')|join('|')", "X.split('1')|join('|')", "X.split('\\n\\n')|join('|')", "X.split()|length"),
    *("X.split('\\\\')|join('|')", "X.split(b)|length", "X.replace('', '-')", "X.replace('u', b, 2)|trim"),
    *(
        "X.splitlines()|length",
        "X|length",
        "X[3:-3]",
        "X[-1]",
        "X|first",
        "X|reverse",
        "X|list|length",
        "X < b",
    ),
    *("X == b", "X != a", "[X] == [b]", "X in [b, 1]", "X in c", "'\\n1' in X", "X in {b: 1}", "{X: 1}[a]"),
    *("{X: 1}.get(b)", "X is equalto b", "X.startswith(b)", "X.endswith(('\\n', b))", "[a, b]|unique|length"),
    *("[X, b]|sort(case_sensitive=true)|first", "X == '" + "\\n" * 60 + "'", "X.strip(b)", "X.join([a, b])"),
    *("'{}{}'.format(X, 1)", "[X]", "raise_exception(X)", "X|tojson|fromjson"),
]


def template_for(expression):
    uses = "|".join("{{ " + expression.replace("X", name) + " }}" for name in "ac")
    names = "{% set a, b = messages[0].content, messages[1].content %}{% set c = ' ' ~ a ~ '\\n' ~ b %}"
    return ChatTemplate("{% if case %}" + names + uses + "{% endif %}", {})


def outcome(template, messages, body=None):
    try:
        return template.render(messages, None, {"case": True}, body=body).spans(body).text()
    except Refusal as refusal:
        return refusal.message
    except HandOver as handover:
        return handover.reason


@pytest.mark.parametrize("expression", KEEP_RANGES + OTHERS)
def test_an_operation_sees_the_real_text(expression):
    template, rng, rendered = template_for(expression), random.Random(expression), 0
    for spelling in [*SPELLINGS] * 12:
        first = long_text(rng)
        messages = [says("user", first), says("assistant", rng.choice([first, long_text(rng)]))]
        request, expected = Request(messages, spelling, rng.randrange(9)), outcome(template, messages)
        assert outcome(template, request, request.body) == expected
        rendered += expected != "template"
    assert rendered


@pytest.mark.parametrize("expression", [*KEEP_RANGES, "X|tojson"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_what_is_written_stays_a_range(expression, spelling):
    text = "\n \u3000" + "reasoning\n" * 200 + "é </think>\n\n" + 'print("x")\n' * 200 + "\t\r\n"
    request = Request([says("user", text), says("assistant", text)], spelling)
    rendering = template_for(expression).render(request, None, {"case": True}, body=request.body)
    assert rendering.spans(request.body).size > 4000
    assert sum(len(section.literals) for section in rendering.sections) < 150


def test_a_client_cannot_forge_a_placeholder():
    request = Request([says("user", "secret " * 20)])
    forged = request[:][0]["content"]
    assert len(forged) < 30
    with pytest.raises(msgspec.DecodeError):
        Request([says("user", forged)], "ascii")
    # Arguments are JSON inside JSON. They stay the text that they are.
    arguments = json.dumps({"a": forged})
    request = Request([says("user", "secret " * 20), calls(arguments)])
    prompt = outcome(ChatTemplate(template_of("qwen2_5"), {}), request, request.body)
    assert prompt.count(b"secret") == 20
    assert json.dumps(arguments).encode() in prompt


def test_strings_from_elsewhere_are_plain_text():
    data = json.dumps(["a" * 200, "b" * 200, 7]).encode()
    before, after, number = msgspec.json.decode(data, type=list[msgspec.Raw])
    body = Body(data, Body.offset(data, after))
    assert body.text(after) != body.resolve(body.text(after)) == "b" * 200
    assert (body.text(before), body.text(after.copy())) == ("a" * 200, "b" * 200)
    with pytest.raises(msgspec.ValidationError):
        body.text(number)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_invalid_utf8_is_refused_whether_or_not_the_template_looks(kind):
    data = kind(b'["' + b"a" * 100 + b'\xff"]')
    body = Body(data)
    messages = [says("user", body.text(msgspec.json.decode(data, type=list[msgspec.Raw])[0])), ASK]
    assert "not valid JSON" in outcome(template_for("X|length"), messages, body)
    with pytest.raises(InputError):
        outcome(template_for("X"), messages, body)
