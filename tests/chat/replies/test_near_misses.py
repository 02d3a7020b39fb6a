"""Replies that stray from their format, or from what the request asked for, and have one reading."""

import pytest

from tests.chat.replies.cases import hermes
from tests.chat.replies.test_nothing_is_lost import reading
from tests.chat.replies.writers import CHANNELS, FAMILIES, NEXT, Read

REASONERS = [name for name, family in FAMILIES.items() if family.reasoning]
OFF = {"thinking": False, "reasoning_effort": "none"}
ARGUMENTS = '{"path": "it\'s", "line": 3}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "glm 5",
            "<tool_call>edit<arg_key>path</arg_key>it's</arg_value><arg_key>line</arg_key>3</arg_value>",
        ),
        (
            "glm 5",
            "<tool_call>edit<arg_key>path<arg_value>it's</arg_value><arg_key>line<arg_value>3</arg_value>",
        ),
        ("gemma 4", "<|tool_call>call:edit{path:it's,line:3}<tool_call|>"),
        ("gemma 4", '<|tool_call>call:edit{"path": "it\'s", line: 3,}<tool_call|>'),
        (
            "qwen3.5",
            '<function=edit><parameter name="path">it\'s</parameter><parameter=line>3</parameter></function>',
        ),
        ("qwen3", hermes('{"name": "edit", "arguments": {"path": "it\\\'s", "line": 3,},}')),
        ("qwen3", hermes(f'{{"name": "edit", "arguments": {ARGUMENTS}}}}}')),
        ("qwen3", hermes("{'name': 'edit', 'arguments': {'path': \"it's\", 'line': 3}}")),
        ("gpt-oss", f"<|channel|>commentary to=edit<|message|>{ARGUMENTS}<|call|>"),
        ("gpt-oss", f"<|channel|>commentary to=functions.editjson<|message|>{ARGUMENTS}<|call|>"),
        ("gpt-oss", f"<|channel|>commentary to=functions.edit <|constrain|>json{ARGUMENTS}<|call|>"),
        ("inkling", f'edit<|content_invoke_tool_json|>{{"name":"edit","args":{ARGUMENTS}}}<|end_message|>'),
    ],
)
def test_a_call(name, text):
    text += "</tool_call>" * (name == "glm 5")
    assert reading(FAMILIES[name], text) == Read("", "", [("edit", {"path": "it's", "line": 3})])


@pytest.mark.parametrize(
    ("name", "text", "reasoning"),
    [
        ("gpt-oss", f"<|channel|>analysis Hm.{NEXT}<|channel|>final<|message|>Yes.<|return|>", "Hm."),
        ("gpt-oss", f"<|channel|>analysis{NEXT}<|channel|>final Yes.<|return|>", ""),
        ("gpt-oss", "<|channel|>analysis<|start|>assistant<|channel|>final<|message|>Yes.", ""),
        ("gpt-oss", "<|channel|>final to=assistant<|message|>Yes.", ""),
        ("muse", " to=self<|message|>Hm.to=user<|message|>Yes.<|eot|>", "Hm."),
        ("inkling", "<|content_text|>Yes.<|end_message|><|content_model_end_sampling|>", ""),
        ("gemma 4", "Y<|channel>thought\nHm.\n<channel|>es.", "Hm."),
        ("magistral", "Yes.", ""),
    ],
)
def test_an_answer(name, text, reasoning):
    assert reading(FAMILIES[name], text) == Read(reasoning, "Yes.", [])


@pytest.mark.parametrize("name", REASONERS)
@pytest.mark.parametrize("arguments", [{}, OFF], ids=["no switch", "off"])
def test_tags_are_markup_whatever_the_switch_says(name, arguments):
    family = FAMILIES[name]
    opening = family.think[0] or "<think>"
    text = family.write("Hm.", "Yes.", []).removeprefix(opening)
    assert reading(family, opening + text, template_arguments=arguments) == Read("Hm.", "Yes.", [])
    if name not in CHANNELS:
        assert reading(family, text, template_arguments=arguments, prompt_tail=opening) == Read(
            "Hm.", "Yes.", []
        )


@pytest.mark.parametrize("name", REASONERS)
def test_a_continued_message_goes_on_as_it_was(name):
    family = FAMILIES[name]
    assert reading(family, " is Lima.", continued="The capital") == Read("", " is Lima.", [])
    if name not in CHANNELS:
        text = " so." + family.think[1] + "Lima."
        assert reading(family, text, continued=f"{family.think[0] or '<think>'}Hm,") == Read(
            " so.", "Lima.", []
        )


@pytest.mark.parametrize("name", ["nemotron 3", "qwen3", "gpt-oss"])
def test_forced_content_is_the_reasoning_only_if_nothing_else_comes(name):
    family, forced = FAMILIES[name], {"template_arguments": {"force_nonempty_content": True}}
    assert reading(family, family.think[0] + "Hm.", at_limit=True, **forced) == Read("", "Hm.", [])
    assert reading(family, family.write("Hm.", "", []), **forced) == Read("", "Hm.", [])
    for reply in (Read("Hm.", "Yes.", []), Read("Hm.", "", [("now", {})])):
        assert reading(family, family.write(*reply[:3]), **forced) == reply


@pytest.mark.parametrize("name", FAMILIES)
def test_blank_lines_around_calls_are_no_content(name):
    family, call = FAMILIES[name], ("now", {})
    if name not in CHANNELS:
        text = family.write("Hm.", "\n\n", [call]) + "\n" + family.write_calls([call]) + "\n"
        assert reading(family, text)[1:3] == ("", [call, call])
    assert reading(family, family.write("Hm.", " ", [])).content == " "
