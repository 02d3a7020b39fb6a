"""Stock Dynamo is the oracle for prompts, wherever it loses nothing."""

import itertools
import random

import jinja2
import pytest

from dynamo_graphtok.chat.outcomes import HandOver
from dynamo_graphtok.chat.rendering import ChatTemplate, builtin_template
from dynamo_graphtok.chat.rendering.dynamo.layouts import patched
from dynamo_graphtok.local import Model
from tests.chat.rendering.cases import (
    ANSWER,
    ASK,
    CONVERSATIONS,
    TEMPLATES,
    TOOLS,
    calls,
    parts,
    result,
    says,
    template_of,
)
from tests.chat.rendering.expressions import DATA, NOT_REPRODUCED, SNIPPETS, TEMPLATE
from tests.chat.rendering.sample import SAMPLE, chosen
from tests.chat.rendering.stock import TOKENS, marked, missing, our_prompt, stock_prompts, write_tokenizer
from tests.support.templates import trl_templates

FAMILIES = ["smollm2", "llama3_1", "qwen2_5", "qwen3", "deepseek_v3", "gemma3"]
DEEPSEEK = ["deepseek_v32", "deepseek_v4", "deepseek_v41"]
# The least of MiniMax M2's and of Gemma 4's first template that Dynamo recognizes and patches.
PATCHED = {
    "minimax": "<minimax:tool_call>{% for m in messages %}{{ m.content }}{% endfor %}"
    "{%- if add_generation_prompt -%}\n{{- ']~b]ai' ~ '\\n' ~ '<think>' ~ '\\n' }}\n{%- endif -%}\n",
    "gemma": "{% for message in messages %}{{ message.content }}"
    "{%- if message.get('reasoning') and loop.index0 > "
    "ns_turn.last_user_idx and message.get('tool_calls') -%}\n        {{- '<|channel>thought\\n' + "
    "message['reasoning'] + '\\n<channel|>'}}\n    {%- endif -%}{% if message.tool_calls %}"
    "{%- for tool_call in message['tool_calls'] -%}\n                    "
    "{%- set function = tool_call['function'] -%}<|tool_call>call:{{ function.name }}"
    "{{- '}<tool_call|>' -}}\n                {%- endfor -%}{% endif %}{% endfor %}",
}
STRICT = (
    "{% for m in messages %}{% if not loop.first and m.role in ('system', loop.previtem.role) %}"
    "{{ raise_exception('order') }}{% endif %}{{ m.role }} {{ m.name }}:{{ m.content }}|{% endfor %}"
)
THINKING = [
    {},
    {"thinking": False},
    {"enable_thinking": False},
    {"thinking": True},
    {"thinking_mode": "chat"},
]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A function from a request to our prompt and stock's, each None for a refusal."""
    folder = write_tokenizer(tmp_path_factory.mktemp("bytes"))
    sources = {family: template_of(family) for family in FAMILIES}
    sources |= {**TEMPLATES, **PATCHED, "expressions": TEMPLATE, "strict": STRICT}
    sources |= {f"trl-{entry}": chosen(trl_templates(), entry)[1].replace("\r", "") for entry in SAMPLE}
    served = [Model(name, folder, chat_template=source) for name, source in sources.items()]
    served += [Model(name, folder, chat_template="unused", config={"model_type": name}) for name in DEEPSEEK]
    sources |= {name: builtin_template(name, name) for name in DEEPSEEK}
    templates = {name: ChatTemplate(source, TOKENS) for name, source in sources.items()}
    with stock_prompts(served) as stock:
        yield lambda model, *request, **fields: (
            our_prompt(templates[model], *request, **fields),
            stock(model, *request, **fields),
        )


def check(both, model, messages, *rest, **fields):
    """The prompts are the same, or ours has content that stock's lacks. The result says if stock has one."""
    messages, marks = marked(messages)
    ours, theirs = both(model, messages, *rest, **fields)
    if model == "deepseek_v32" and ours and theirs:  # stock leaves an empty thought open
        ours, theirs = ours.replace("</think>", ""), theirs.replace("</think>", "")
    if ours is None or (theirs is not None and not missing(marks, ours) < missing(marks, theirs)):
        assert ours == theirs
    return theirs is not None


@pytest.mark.parametrize("model", [*FAMILIES, *TEMPLATES, *PATCHED, *DEEPSEEK])
def test_conversations(both, model):
    assert (
        sum(check(both, model, each, tools) for each in CONVERSATIONS.values() for tools in (None, TOOLS))
        > 15
    )


@pytest.mark.parametrize("entry", SAMPLE)
def test_published_templates(both, entry):
    name, source = chosen(trl_templates(), entry)
    # Stock ignores the options of `tojson`, and some templates need every tool to have parameters.
    conversations = CONVERSATIONS.items() if "separators" not in source else [("", [ASK, ANSWER, ASK])]
    if (
        "reasoning_content" not in source
    ):  # stock writes tags around it even if the template has a field for it
        conversations = [(name, each) for name, each in conversations if "reasoning" not in name]
    offers = (None, [TOOLS[0], *TOOLS[2:]]) if "separators" not in source else (None,)
    assert sum(check(both, f"trl-{entry}", each, tools) for _, each in conversations for tools in offers), (
        name
    )


@pytest.mark.parametrize("snippet", [each for each in SNIPPETS if each not in NOT_REPRODUCED])
def test_template_language(both, snippet):
    ours, theirs = both("expressions", [ASK], None, {"case": SNIPPETS.index(snippet), "d": DATA})
    assert ours == theirs


@pytest.mark.parametrize("snippet", [*NOT_REPRODUCED, "{{ '\\x41' }}"])
def test_the_rest_of_the_language_means_what_it_does_to_jinja2(snippet):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}{% if d %}" + snippet + "{% endif %}"
    prompt = ChatTemplate(source, {}).render([ASK], None, {"d": DATA}).prompt
    assert prompt.decode() == jinja2.Template(source).render(messages=[ASK], d=DATA)


def test_what_fails_in_both_dialects_is_left_to_stock():
    with pytest.raises(HandOver):
        ChatTemplate("{% if d %}{{ d.u < 1 }}{% endif %}", {}).render([ASK], None, {"d": DATA})


def test_joined_messages(both):
    contents = ["a", "", parts("b", "c")]
    for chosen_contents in itertools.product(contents, repeat=3):
        messages = [
            says(role, content, name=role)
            for role, content in zip(("user", "system", "user"), chosen_contents, strict=True)
        ]
        ours, theirs = both("strict", messages)
        assert ours == theirs is not None


@pytest.mark.parametrize("model", [*PATCHED, *DEEPSEEK])
def test_switches_for_thinking(both, model):
    assert model not in PATCHED or patched(PATCHED[model]) != PATCHED[model]
    efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max", 7]
    more = [{"reasoning_effort": effort} for effort in efforts] * (model in DEEPSEEK)
    for arguments in [*THINKING, *more, {"drop_thinking": False}]:
        ours, theirs = both(model, CONVERSATIONS["reasoning"], None, arguments)
        assert ours == theirs or (ours and theirs is None)  # an effort that stock rejects


@pytest.mark.parametrize("model", DEEPSEEK)
def test_deepseek_in_any_order(both, model):
    rng, served = random.Random(model), 0
    schema = {"strict": True, "schema": {"type": "object"}, "description": "d", "name": "n"}
    formats = [None, None, {"type": "json_object"}, {"json_schema": schema, "type": "json_schema"}]
    numbers = (7,) * 6 if model == "deepseek_v32" else (0, 0, 1, 1, 2, 7)  # stock sorts results only on V4
    pool = [
        *(
            says(role, content)
            for role in ("system", "developer", "user")
            for content in ("a", parts("b", "c"))
        ),
        *(says("assistant", "d", **more) for more in ({}, {"reasoning_content": "e"})),
        *(calls(*['{"a": [1.5], "b": "é"}'] * count, reasoning_content="f") for count in (1, 2, 3)),
        *(result(parts("g", "h"), number) for number in numbers),
    ]
    for _ in range(120):
        request = rng.choices(pool, k=rng.randrange(1, 9)), rng.choice([None, TOOLS]), rng.choice(THINKING)
        if not any(
            "tool_calls" in one and "tool_calls" in other for one, other in itertools.pairwise(request[0])
        ):
            served += check(both, model, *request, response_format=rng.choice(formats))  # we may join those
    assert served > 80
