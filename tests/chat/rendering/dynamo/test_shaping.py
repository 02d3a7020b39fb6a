"""Tool steps, efforts and continued messages, against published templates under transformers."""

import functools
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from dynamo_graphtok.chat.call_ids import carrying
from dynamo_graphtok.chat.rendering import ChatTemplate, builtin_template
from tests.chat.rendering.bodies import Request, common
from tests.chat.rendering.cases import ANSWER, ASK, SYSTEM, TEMPLATES, calls, parts, result, says, tool
from tests.chat.rendering.sample import CURRENT
from tests.chat.rendering.stock import TOKENS
from tests.support.templates import trl_templates

TOOLS = [tool("edit", description="Edit.", parameters={"type": "object", "properties": {}})]
LONG = "It goes on " * 20


def source(name):
    return TEMPLATES.get(name) or builtin_template(name, name) or trl_templates()[name]


@functools.cache
def compiled(name):
    return ChatTemplate(source(name), TOKENS)


def ours(name, messages, arguments=None, **options):
    return compiled(name).render(messages, TOOLS, arguments or {}, **options).prompt.decode()


def theirs(name, messages, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options, **TOKENS, **options}
    return render_jinja_template([messages], TOOLS, chat_template=source(name), **options)[0][0]


def step(*made, **more):
    """A message with calls, each given as its id and its tool's name."""
    tool_calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": {"a": id}}}
        for id, name in made
    ]
    return says("assistant", "", tool_calls=tool_calls) | more


def answer(id, text=None):
    return says("tool", text or f"for {id}", tool_call_id=id)


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "glm5_3_v2", "mistral_large_4_v2"])
def test_results_follow_the_order_of_their_calls(name):
    calling = step(("a", "edit"), ("b", "edit"), ("c", "edit"))
    wanted = theirs(name, [ASK, calling, *map(answer, "abc"), ASK])
    assert ours(name, [ASK, calling, *map(answer, "cab"), ASK]) == wanted
    if name != "glm5_3_v2":  # which finds a result's call by itself
        assert ours(name, [ASK, calling, answer("c"), ASK, *map(answer, "ba")]) == wanted


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "kimi_like"])
def test_calls_in_several_messages_are_one_step_if_their_results_mingle(name):
    apart = [step(("a", "note"), reasoning_content="One."), step(("b", "peek"), reasoning_content="Two.")]
    whole = step(("a", "note"), ("b", "peek"), reasoning_content=["One.", "Two.", ""])
    if name == "kimi_like":
        whole["reasoning_content"] = "One.\nTwo."
    assert ours(name, [ASK, *apart, *map(answer, "ba")]) == ours(name, [ASK, whole, *map(answer, "ba")])


def test_a_result_is_not_taken_for_that_of_an_unanswered_call():
    calling = step(("a", "edit"), ("b", "edit"), ("c", "edit"))
    wanted = [ASK, calling, answer("a", "[This call has no result.]"), answer("b")]
    assert ours("qwen3", [ASK, calling, answer("b")]) == theirs("qwen3", wanted)


@pytest.mark.parametrize("ids", ["xx", "ab"])
def test_results_that_ids_do_not_tell_apart_keep_their_order(ids):
    messages = [ASK, step(*((id, "edit") for id in ids)), answer("x", "one"), answer("x", "two")]
    assert ours("qwen3", messages) == theirs("qwen3", messages)


def test_gpt_oss_gets_one_call_at_a_time_with_its_reasoning():
    given = step(("a", "note"), ("b", "peek"), content="Looking.", reasoning_content=["One.", "Two.", ""])
    first, second = step(("a", "note"), thinking="One.\nLooking."), step(("b", "peek"), thinking="Two.")
    wanted = theirs("gptoss", [ASK, first, answer("a"), second, answer("b")])
    assert ours("gptoss", [ASK, given, answer("b"), answer("a")]) == wanted
    assert '<|start|>functions.peek to=assistant<|channel|>commentary<|message|>"for b"' in wanted


def test_gpt_oss_reads_back_a_message_to_its_own_tool():
    written = " to=python<|channel|>analysis<|message|>print(1)"
    assert written in ours("gptoss", [ASK, says("assistant", written), ASK])


@pytest.mark.parametrize("name", ["llama3_1", "deepseek_r1_distill"])
def test_a_text_and_a_call_that_hide_each_other_are_both_shown(name):
    prompt = ours(name, [ASK, step(("a", "note"), content="Looking."), answer("a")])
    assert prompt.index("Looking.") < prompt.index("note") < prompt.rindex("for a")


def test_kimi_gets_its_own_ids_back_and_others_in_their_form():
    carried = f"toolu_{'0' * 32}{carrying('functions.peek:7')}"
    given = [
        ASK,
        step(("x", "note"), (carried, "peek")),
        answer("x"),
        answer(carried),
        step(("x", "note")),
        answer("x"),
    ]
    prompt = ours("kimi_like", given)
    for id in ("functions.note:0", "functions.peek:7", "functions.note:2"):
        assert f"<|tool_call_begin|>{id}<" in prompt and f"Return of {id}:" in prompt


def test_mistral_nemo_takes_any_ids_and_a_text_after_a_result():
    given = [
        SYSTEM,
        ASK,
        step(("call_1", "note"), ("Abc123xyz", "peek")),
        answer("Abc123xyz"),
        answer("call_1"),
    ]
    prompt = ours(
        "mistral_nemo", [*given, says("user", "Mind it."), step(("b", "note")), answer("b"), ANSWER, ASK]
    )
    made = prompt.partition('"id": "')[2][:9]
    assert f'for call_1, "call_id": "{made}"' in prompt and 'for Abc123xyz, "call_id": "Abc123xyz"' in prompt
    assert "[INST]Mind it.[/INST]" in prompt


def test_mistral_reads_back_an_empty_answer():
    assert ours("mistral_large_4_v2", [ASK, says("assistant", ""), ASK]).count("Fix it.") == 2


@pytest.mark.parametrize("name", [*CURRENT, "mistral_nemo", "deepseek_v4", "kimi_like"])
@pytest.mark.parametrize("arguments", ['{"text": "eggs, flo', "[1, eggs", '["eggs"]', '"eggs"'])
def test_arguments_that_are_no_json_object_are_shown(name, arguments):
    assert "eggs" in ours(name, [ASK, calls(arguments), result("Not JSON.")])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6", "gptoss", "gemma4_v10", "glm5"])
def test_a_reminder_in_a_tool_loop_leaves_the_reasoning_in_the_prompt(name):
    loop, keep = (
        [SYSTEM, ASK, calls("{}", reasoning_content="So then."), result("ok")],
        {"preserve_thinking": True},
    )
    prompt = ours(name, [*loop, says("system", "Mind it.")], keep)
    assert "So then." in prompt and "Mind it." in prompt


@pytest.mark.parametrize(
    ("name", "asked", "taken"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "medium", "medium"),
        ("mistral_large_4_v2", "none", "low"),
        ("mistral_large_4_v2", "max", "high"),
        ("mistral_medium_3_5", "low", "high"),
        ("mistral_medium_3_5", "none", "none"),
    ],
)
def test_an_effort_that_a_template_rejects_becomes_the_nearest(name, asked, taken):
    assert ours(name, [ASK], {"reasoning_effort": asked}) == theirs(name, [ASK], reasoning_effort=taken)


@pytest.mark.parametrize("name", [*CURRENT, "gemma3"])
def test_a_final_message_is_continued(name):
    for text in ("It is", "It is \n", "", LONG):
        request = Request(
            messages := [says("user", LONG), says("assistant", LONG), ASK, says("assistant", text)]
        )
        rendering = compiled(name).render(request, TOOLS, {}, body=request.body, continue_final_message=True)
        assert rendering.spans(request.body).text().decode() == theirs(
            name, messages, continue_final_message=True
        )


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "mistral_nemo", "kimi_like"]
)
def test_a_resumed_turn_is_arranged_as_a_new_one(name):
    rng, messages, before, earlier = random.Random(name), [SYSTEM, ASK], [], None
    for _ in range(50):
        ids = rng.sample("abcd", rng.choice([1, 1, 2, 3]))
        calling = step(*((id, "edit") for id in ids), content=rng.choice(["", LONG]), reasoning_content=LONG)
        answers = [answer(id, LONG + id) for id in rng.sample(ids, len(ids))]
        callers = rng.choice([[calling], [calling], [step((id, "edit")) for id in ids]])
        reminder = says(rng.choice(["system", "user"]), rng.choice([LONG, parts("a", "b")]))
        more = rng.choice(
            [[*callers, *answers], [*callers, *answers, reminder], [says("assistant", LONG), ASK]]
        )
        messages = [*(before if rng.random() < 0.1 and before[-1:] == [ASK] else messages), *more]
        for count in sorted(rng.sample(range(len(messages) - len(more), len(messages) + 1), 2)):
            given = messages[:count]
            options = {"continue_final_message": given[-1] == says("assistant", LONG)}
            request, shared = Request(given), max(common(before, given) - rng.choice([0, 0, 1, 5]), 0)
            earlier = compiled(name).render(
                request, TOOLS, {}, body=request.body, earlier=earlier, shared=shared, **options
            )
            assert earlier.spans(request.body).text().decode() == ours(name, given, **options)
            before = given
        messages = messages if len(messages) < 40 else [SYSTEM, ASK]
