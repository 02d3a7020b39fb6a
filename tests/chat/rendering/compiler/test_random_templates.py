"""Random templates, which tangle loops, searches, namespaces and macros, render as Jinja2 renders them."""

import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from dynamo_graphtok import ChatTokenizer
from dynamo_graphtok.chat.rendering import ChatTemplate, Tools
from tests.chat.rendering.bodies import Request, common
from tests.chat.rendering.cases import says, tool

TOOLS = [tool("now", description="d" * 600)]
VISITED = [
    *["messages"] * 4,
    *("rest", "own", "messages[:-1]", "messages[::-1]", "rest[::-1]"),
    "messages + [{'role': 'end', 'content': ''}]",
]
SEARCH = (
    "{% set i = messages|length - 1 - loop.index0 %}"
    "{% if ns.on and TEST %}{% set ns.on = false %}{% set ns.a = i %}{% endif %}"
)
LOOK_AHEAD = (
    "{% for j in range(loop.index, messages|length) %}{% if ns.on and messages[j].role == 'user' %}"
    "{% set ns.on = false %}{{ j }}{% endif %}{% endfor %}"
)


class TemplateWriter:
    """Writes a random template. `inside` says whether `m` and `loop` exist."""

    def __init__(self, rng):
        self.rng, self.pick, self.calls = rng, lambda *options: rng.choice(options), []

    def number(self, inside):
        options = ["0", "2", "ns.a", "ns.b", "other.a", "x", "messages|length", "rest|length"]
        options += ["loop.index0", "loop.index0", "loop.index", "loop.revindex0", "i"] * inside
        return self.pick(*options, f"({self.pick(*options)} {self.pick('+', '-')} {self.pick(*options)})")

    def message(self, inside):
        near = ["messages[loop.index0 + 1]", "messages[loop.index0 - 1]", "loop.nextitem", "loop.previtem"]
        return self.pick(
            "messages[0]", "messages[-1]", *["m", "m", f"({self.pick(*near)} or m)"] * 3 * inside
        )

    def test(self, inside):
        simple = [
            f"{self.message(inside)}.role == '{self.pick('user', 'tool')}'",
            f"{self.number(inside)} {self.pick('<', '>', '==', '>=')} {self.number(inside)}",
            self.pick("ns.on", "not ns.on", "other.on", *["loop.last", "loop.first"] * inside),
        ]
        return self.pick(*simple, f"{self.pick(*simple)} {self.pick('and', 'or')} {self.pick(*simple)}")

    def statement(self, inside, depth):
        number, text = self.number(inside), f"{self.message(inside)}.content"
        assignment = self.pick(
            *(f"{name} = {number}" for name in ("ns.a", "ns.b", "other.a", "x")),
            *(f"{name} = {text}" for name in ("ns.text", "text")),
            f"ns.on = {self.pick('true', 'false')}",
            f"ns.own = ns.own + [{self.message(inside)}]",
        )
        kind = self.rng.random()
        if kind < 0.25:
            return "{{ " + self.pick(number, text, f"{text}|trim", "ns.text", "text", *self.calls) + " }};"
        if kind < 0.55 or depth > 2:
            return "{% set " + assignment + " %}"
        if kind < 0.8:
            body = self.pick(
                self.block(inside, depth + 1), *["{% break %}", "{% continue %}"][: inside * (kind < 0.6) * 2]
            )
            return "{% if " + self.test(inside) + " %}" + body + "{% endif %}"
        if kind < 0.88:
            more = self.pick(
                "", "{{ x }}", "{{ text }}", "{% set ns.b = ns.b + 1 %}", "{% set other.a = 3 %}"
            )
            return "{% for each in tools %}{{ each|tojson }}" + more + "{% endfor %}"
        return LOOK_AHEAD if inside else self.loop(depth + 1)

    def block(self, inside, depth):
        return "".join(self.statement(inside, depth) for _ in range(self.pick(1, 1, 2, 3)))

    def loop(self, depth):
        body = (
            self.block(True, depth)
            if self.rng.random() < 0.7
            else SEARCH.replace("TEST", f"({self.test(True)})")
        )
        return "{% for m in " + self.pick(*VISITED) + " %}" + body + "{% endfor %}"

    def template(self):
        source = (
            "{% set ns = namespace(a="
            + self.pick("0", "messages|length")
            + ", b=0, on=true, text='', own=[]) %}"
        )
        source += "{% set other = " + self.pick("ns", "namespace(a=1, on=false)") + " %}"
        source += "{% set x, i, text = 0, 0, '' %}{% set rest = messages[1:] %}{% set own = ns.own %}"
        source += "{% macro helper(x) %}" + self.block(False, 2) + "{% endmacro %}"
        self.calls = ["helper(1)", "helper(x)"]
        for _ in range(self.pick(2, 3, 5)):
            source += self.pick(
                self.loop(0), self.loop(0), self.statement(False, 0), "{% set own = ns.own %}"
            )
        return source + "{{ [ns.a, ns.b, other.a, ns.own|length] }}{{ ns.text }}"


@pytest.mark.parametrize("seed", range(60))
def test_each_turn_in_both_dialects(seed):
    rng = random.Random(seed)
    source = TemplateWriter(rng).template()
    chat, template, tools = ChatTokenizer(None, source), ChatTemplate(source, {}), Tools(TOOLS)
    messages, earlier = [], None
    for _ in range(8):
        kept = messages[: len(messages) - rng.choice([0, 0, 0, 1, 4])]
        added = [
            says(rng.choice(["user", "assistant", "tool"]), rng.choice("ab ") * rng.choice([1, 100]))
            for _ in range(rng.choice([2, 2, 3, 12]))
        ]
        shared, messages = common(messages, kept + added), kept + added
        (expected,), _ = render_jinja_template([messages], TOOLS, chat_template=source)
        assert chat.render(messages, TOOLS).decode() == expected, source
        request = Request(messages, padding=rng.randrange(9))
        earlier = template.render(request, tools, {}, body=request.body, earlier=earlier, shared=shared)
        assert earlier.spans(request.body).text() == template.render(messages, TOOLS, {}).prompt, source
