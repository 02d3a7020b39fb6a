"""What a client sent reaches the prompt, also where stock Dynamo drops or changes it."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import ChatTemplate
from tests.chat.rendering.bodies import Request
from tests.chat.rendering.cases import (
    ANSWER,
    ASK,
    CONVERSATIONS,
    SYSTEM,
    TEMPLATES,
    TOOLS,
    calls,
    result,
    says,
    template_of,
    with_parsed_arguments,
)
from tests.chat.rendering.sample import SAMPLE, chosen
from tests.chat.rendering.stock import TOKENS, marked, missing, our_prompt
from tests.support.families import CASES
from tests.support.templates import trl_templates

FAULTS = [json.loads(line) for line in (CASES / "agent_faults.jsonl").read_text().splitlines()]
PROMPTS = {
    case["kind"]: case
    for case in FAULTS
    if "path" not in case and {"prompt", "prompt_has"} & case["expect"].keys()
}


def prompt(source, messages, tools=None, **arguments):
    template = ChatTemplate(source, {"bos_token": "<｜begin▁of▁sentence｜>"})
    return template.render(messages, tools, arguments).prompt.decode()


@pytest.mark.parametrize("case", PROMPTS.values(), ids=PROMPTS)
def test_reported_faults(case):
    source = case["model"].get("template") or template_of(case["model"]["family"])
    text = prompt(source, case["body"]["messages"], case["body"].get("tools"))
    assert all(part in text for part in case["expect"].get("prompt_has", []))
    assert text == case["expect"].get("prompt", text)


@pytest.mark.parametrize("entry", SAMPLE)
def test_no_message_or_call_is_dropped_that_transformers_shows(entry):
    _, source = chosen(trl_templates(), entry)
    template, tools, compared = ChatTemplate(source, TOKENS), TOOLS[:1], 0
    without_text = [[ASK, calls("{}", content=nothing), result("ok"), ANSWER, ASK] for nothing in (None, [])]
    for messages, marks in map(marked, [*CONVERSATIONS.values(), *without_text]):
        ours = our_prompt(template, messages, tools)
        for given in (messages, with_parsed_arguments(messages)):
            try:
                (theirs,), _ = render_jinja_template(
                    [given], tools, chat_template=source, add_generation_prompt=True, **TOKENS
                )
            except Exception:
                continue
            if ours is not None:  # a refusal loses nothing silently
                assert missing(marks, ours)[0] <= missing(marks, theirs)[0], messages
                compared += 1
    assert compared


@pytest.mark.parametrize("family", ["qwen3", "smollm2", "deepseek_v3", "qwen2_5"])
@pytest.mark.parametrize("nothing", [None, "", []])
@pytest.mark.parametrize("more", [{}, {"reasoning_content": "Hm."}])
def test_a_call_without_text_is_kept(family, nothing, more):
    text = prompt(
        template_of(family), [ASK, calls('{"path": "a.py"}', content=nothing, **more), result("ok")]
    )
    assert "None" not in text
    assert "[]" not in text
    assert ("a.py" in text) == (family != "smollm2")  # whose template knows no calls


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "deepseek_v3", "gemma3"])
@pytest.mark.parametrize("before", [[], [SYSTEM], [SYSTEM, ASK, ANSWER]], ids=["first", "second", "late"])
def test_developer_is_system_where_the_template_does_not_know_it(family, before):
    developer, system = (
        prompt(template_of(family), [*before, says(role, "In Welsh."), ASK])
        for role in ("developer", "system")
    )
    assert developer == system
    assert "In Welsh." in developer


def test_a_late_system_message_that_the_template_would_drop_becomes_the_users():
    source = (
        "{% for m in messages if m.role != 'system' or m == messages[0] %}"
        "{{ m.role }}:{{ m.content }} {% endfor %}"
    )
    messages = [SYSTEM, says("system", "A"), ASK, ANSWER, says("system", "B")]
    assert prompt(source, messages) == "system:Be brief.\n\nA user:Fix it. assistant:Done. user:B "


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("arguments", ["", " \n", None, {}])
def test_no_arguments_are_an_empty_object(family, arguments):
    assert '"arguments": {}}' in prompt(template_of(family), [ASK, calls(arguments), result("ok")])


@pytest.mark.parametrize(
    "options",
    [{"ensure_ascii": True}, {"sort_keys": True, "indent": 1}, {"separators": (",", ":")}, {"indent": "\t"}],
)
def test_tojson_obeys_its_arguments(options):
    value = {"é": [1e-7, 10**30, None], "a": {"z": 0.9238795325112867, "b": "ü"}}
    source = "{{ value|tojson(" + ", ".join(f"{name}={given!r}" for name, given in options.items()) + ") }}"
    assert prompt(source, [ASK], value=value) == json.dumps(value, **{"ensure_ascii": False, **options})


def test_numbers_in_arguments_keep_their_value():
    numbers = "[0.1234567890123456, 123456.78901234567, 5e-324, -123456789012345678901234567890, 1e+22]"
    assert numbers in prompt(TEMPLATES["everything"], [ASK, calls(f'{{"n": {numbers}}}')])


def test_a_template_saved_on_windows_gives_the_same_prompt():
    source = TEMPLATES["channels"]
    assert prompt(source.replace("\n", "\r\n"), [SYSTEM, ASK], TOOLS) == prompt(source, [SYSTEM, ASK], TOOLS)


def test_nul_is_kept():
    assert "a\0b" in prompt(template_of("qwen3"), [says("user", "a\0b")])


def test_many_messages_are_joined_in_one_pass():
    request, template = Request([says("user", "x" * 1000)] * 5000), ChatTemplate(template_of("gemma3"), {})
    rendering = template.render(request, None, {}, body=request.body)
    assert b"\n\n".join([b"x" * 1000] * 5000) in rendering.spans(request.body).text()
    assert rendering.output.nbytes < 100_000  # no text was copied


def test_a_lone_surrogate_is_refused():
    with pytest.raises(Refusal) as refusal:
        prompt(template_of("qwen3"), [says("user", "\ud8001\ud800")])
    assert "lone surrogate" in refusal.value.message
