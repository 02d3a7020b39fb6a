"""A turn that reuses the last one must give the prompt that it would have given alone."""

import gc
import random
import tracemalloc

import pytest

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.chat.rendering import ChatTemplate, Tools, builtin_template
from tests.chat.rendering.bodies import SPELLINGS, Request, common
from tests.chat.rendering.cases import (
    ANSWER,
    ASK,
    SYSTEM,
    TEMPLATES,
    TOOLS,
    calls,
    evolving,
    result,
    says,
    template_of,
)
from tests.chat.rendering.sample import CURRENT, SAMPLE, chosen
from tests.support.templates import trl_templates

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# Loop bodies that depend on more than their own message.
SLY = [
    "{{ messages|length }}",
    "{{ loop.length }}",
    "{{ loop.last }}",
    "{{ loop.nextitem|tojson }}",
    "{{ messages[loop.index0 + 3]|tojson }}",
    "{{ messages[loop.index0 - 1].role }}",
    "{{ most[loop.index0]|tojson }}",
    "{{ recent[0].content }}",
    "{% for other in messages[loop.index:] %}{{ other.role[0] }}{% endfor %}",
    "{{ count() }}",
    "{{ last_role }}{{ mood }}",
    "{% set ns.total = ns.total + 1 %}{% if ns.total > 9 and m.role == 'user' %}{% break %}{% endif %}",
    "{{ bump() }}",
    "{% set alias = ns %}{% set alias.total = alias.total + 1 %}",
    "{% if loop.index is even %}{% set messages = [] %}{% endif %}{{ messages|length }}",
    "{{ loop.index0 > found.at }}{{ loop.index == found.at }}{{ messages[-1].role == 'tool' }}",
    "{% set i = loop.index0 %}{{ i >= messages|length - 2 }}"
    "{% for x in [1, 2] %}{{ loop.index > found.at }}{% endfor %}",
    "{% if loop.index > 4 %}{{ found.text }}{% endif %}",
    "{% if m.role == 'user' %}{% set ns.late = loop.index0 %}{% set found.text = m.content %}{% endif %}",
    "{% if loop.index0 == found.at %}{% set found.at = found.at + 2 %}!{% endif %}",
    "{% for j in range(loop.index, messages|length) %}{% if messages[j].role == 'user' %}{{ j }}{% break %}"
    "{% endif %}{% endfor %}",
    "{{ messages[:loop.index][-2]|tojson }}{{ messages[loop.index:loop.index + 2]|length }}",
    "{% if m.role == 'user' %}{% for t in tools %}{% set ns.total = ns.total + 1 %}{{ t|tojson }}{% endfor %}"
    "{% endif %}",
    "{% if m.role == 'none' %}{% set ns.late = found.late %}{% endif %}",
    "{% if loop.index % 7 == 0 %}{{ listed }}{% endif %}",
]
AROUND = (
    "{% set ns = namespace(total=0, late=messages|length) %}{% set last_role = messages[-1].role %}"
    "{% set most, recent = 0, 0 %}{% set most = messages[:-2] %}{% set recent = messages[-3:] %}"
    "{% macro size() %}{{ messages|length }}{% endmacro %}{% macro count() %}{{ size() }}{% endmacro %}"
    "{% macro bump() %}{% set ns.total = ns.total + 2 %}{% endmacro %}{{ last_role }}"
    "{% set listed = tools|tojson %}{% set found = namespace(at=-1, text='') %}"
    "{% for m in messages|reverse %}{% if found.at < 0 and m.role == 'user'"
    " and '<think>' in m.content|tojson %}"
    "{% set found.text = m.content %}"
    "{% set found.at = loop.revindex0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{{ m.content }}BODY{% endfor %}{{ [ns.total, ns.late] }}{{ found.text }}"
    "{% for m in messages[1:] %}{{ m.role }}{{ ns.total }}{% endfor %}"
)
DERIVING = (
    "{% set ns = namespace(own=[], run=[]) %}{% for m in messages + [{'role': 'end'}] %}"
    "{% if ns.run and m.role != ns.run[0].role %}"
    "{% set ns.own = ns.own + [{'role': ns.run[0].role, "
    "'text': ns.run|map(attribute='content')|map('tojson')|join}] %}"
    "{% set ns.run = [] %}{% endif %}{% set ns.run = ns.run + [m] %}{% endfor %}{% set own = ns.own %}USE"
)
DERIVED = [
    "{{ own[0].role }}{% for m in own %}{{ m.text }}{{ loop.last }}{% endfor %}",
    "{{ own[own|length // 2].text }}",
    "{% for m in own %}{{ m.role }}{{ messages[loop.index0 + 4]|tojson }}{% endfor %}",
    "{% if mood is float %}{% set own = messages %}{% endif %}{% for m in own %}{{ m.role }}{% endfor %}",
    "{% set ns.own = [] %}{% for m in own %}{% set ns.own = ns.own + [m.role] %}{% endfor %}{{ ns.own }}",
]


def check_evolving(source, seeds, steps, calls=True, tools=None):
    """Compare each turn, rendered from its body and the last turn, with a plain parse and a full render."""
    template, served, kept_tools = ChatTemplate(source, TOKENS), 0, tools and Tools(tools)
    for seed in range(seeds):
        rng, spelling, earlier, before = random.Random(seed), [*SPELLINGS][seed % 4], None, []
        for step, messages in enumerate(evolving(seed, steps, tools=calls, long=True)):
            arguments = {"mood": [1, 1.0, True][step // 5 % 3]}
            request = Request(messages, spelling, padding=rng.randrange(50))
            shared = max(common(before, messages) - rng.choice([0, 0, 0, 1, 3, 20]), 0)
            reuse = {"body": request.body, "earlier": earlier, "shared": shared}
            try:
                alone = template.render(messages, tools, arguments).prompt
            except (Refusal, HandOver) as error:
                with pytest.raises(type(error)):
                    template.render(request, kept_tools, arguments, **reuse)
            else:
                earlier, before = template.render(request, kept_tools, arguments, **reuse), messages
                assert earlier.spans(request.body).text() == alone
                served += 1
    return served


@pytest.mark.parametrize("family", ["smollm2", "llama3_1", "qwen2_5", "qwen3", "deepseek_v3", "gemma3"])
def test_families(family):
    assert check_evolving(template_of(family), 4, 40, calls=family != "gemma3", tools=TOOLS * 3) > 30


@pytest.mark.parametrize(
    "source", [*TEMPLATES.values(), *(AROUND.replace("BODY", body) for body in SLY)], ids=[*TEMPLATES, *SLY]
)
def test_templates_that_look_around(source):
    assert check_evolving(source, 2, 36, tools=TOOLS * 3) > 30


@pytest.mark.parametrize("entry", SAMPLE)
def test_published_templates(entry):
    name, source = chosen(trl_templates(), entry)
    served = check_evolving(source, 1, 24, tools=[TOOLS[0]] * 3) + check_evolving(source, 1, 8, calls=False)
    assert served or name.startswith(("gemma", "llava_next", "mistral_v3")), (
        name
    )  # which refuse a system message


@pytest.mark.parametrize("model", ["deepseek_v32", "deepseek_v4", "deepseek_v41"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["", "tools"])
def test_builtin_templates(model, tools):
    assert check_evolving(builtin_template(model, ""), 2, 30, tools=tools) == 60


@pytest.mark.parametrize("use", DERIVED)
def test_lists_that_a_template_derives(use):
    assert check_evolving(DERIVING.replace("USE", use), 2, 40) == 80


def next_turn(source, before, after, tools=None):
    """The second rendering, and how many of the shared messages it parsed."""
    template, first, second = ChatTemplate(source, TOKENS), Request(before), Request(after, padding=7)
    earlier, shared = template.render(first, tools, {}, body=first.body), common(before, after)
    rendering = template.render(second, tools, {}, body=second.body, earlier=earlier, shared=shared)
    assert rendering.spans(second.body).text() == template.render(after, tools, {}).prompt
    return rendering, second.parsed - (len(after) - shared)


STEP = [calls("{}", content="Looking. " * 20, reasoning_content="Hm. " * 40), result("ok " * 500)]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3", "llama3_1", "channels", "xml_calls"])
def test_a_next_turn_reads_few_old_messages(name):
    before = [SYSTEM, ASK, *STEP * 400]
    assert next_turn(TEMPLATES.get(name) or template_of(name), before, [*before, *STEP])[1] <= 6


@pytest.mark.parametrize("name", [*CURRENT, "olmo3_instruct", "deepseek_v32", "deepseek_v4", "kimi_k3"])
def test_todays_models_resume(name):
    before = [SYSTEM, ASK, *STEP * 100]
    source = builtin_template(name, "") or trl_templates()[name]
    assert next_turn(source, before, [*before, *STEP], Tools(TOOLS[:1]))[1] <= 6


@pytest.mark.parametrize("name", ["qwen3", "channels"])
def test_a_new_question_redoes_only_the_last_one(name):
    before = [SYSTEM, *[ASK, *STEP * 10, ANSWER] * 30, ASK, *STEP * 10]
    assert next_turn(TEMPLATES.get(name) or template_of(name), before, [*before, ANSWER, ASK])[1] <= 27


def test_an_edit_far_back_resumes_near_it():
    before = [SYSTEM, ASK, *STEP * 400]
    assert next_turn(template_of("qwen3"), before, [*before[:500], *STEP[:1], result("other")])[1] <= 70


def test_tools_are_rendered_once_and_held_once():
    tools, template = Tools(TOOLS * 100), ChatTemplate(template_of("qwen3"), TOKENS)
    empty = tools.nbytes
    requests = [Request([says("user", text)]) for text in "ab"]
    first, second = (template.render(request, tools, {}, body=request.body) for request in requests)
    largest = [max(rendering.sections, key=lambda section: section.size) for rendering in (first, second)]
    assert largest[0] is largest[1]
    assert tools.nbytes > empty + largest[0].size > 50_000
    assert second.output.nbytes - largest[1].size < 4000


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3", "xml_calls"])
def test_nbytes_is_the_real_memory(name):
    template, messages = (
        ChatTemplate(TEMPLATES.get(name) or template_of(name), TOKENS),
        [SYSTEM, ASK, *STEP * 75],
    )
    request = Request(messages)
    parsed = request[:]
    template.render(parsed, None, {}, body=request.body)
    gc.collect()
    objects = len(gc.get_objects())
    tracemalloc.start()
    kept = [template.render(parsed, None, {}, body=request.body).output for _ in range(60)]
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held == pytest.approx(len(kept) * kept[0].nbytes, rel=0.15)
    assert kept[0].nbytes < request.body.view.nbytes / 4
    assert len(gc.get_objects()) - objects < len(kept) * 20
