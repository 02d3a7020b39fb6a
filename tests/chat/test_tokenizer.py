"""`ChatTokenizer` gives the ids of transformers' `apply_chat_template`."""

import dataclasses
import datetime
import decimal
import enum
import json
import pickle
import re
import shutil
import subprocess
import sys
import tracemalloc
import uuid
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer

from dynamo_graphtok import ChatTokenizer, InputError, TokenizerFileError, UnsupportedChat
from dynamo_graphtok.chat import tokenizer as chat_module
from tests.chat.rendering.cases import (
    ANSWER,
    ASK,
    CONVERSATIONS,
    SYSTEM,
    TOOLS,
    calls,
    evolving,
    parts,
    result,
    says,
    with_parsed_arguments,
)
from tests.chat.rendering.expressions import DATA, SNIPPETS
from tests.chat.rendering.resume.test_resume import AROUND, SLY
from tests.chat.rendering.sample import SAMPLE, chosen
from tests.support.families import folder
from tests.support.templates import trl_templates

ADDRESS = re.compile(" at 0x[0-9a-f]+")  # in the text of a method or a generator
JINJA_ONLY = [
    "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
    "{% macro m(a=1) %}{{ a is defined }}{% endmacro %}{{ m() }}{{ m(nothing) }}",
    "{{ '<' + '>'|safe }}{{ 7 / 2 }}{{ 2 ** 3 }}{{ 1 < 2 < 3 }}",
    "{{ '%05.1f'|format(2) }}{{ '{:>4}'.format(1) }}",
    "{{ messages }}{{ messages[1:] + messages }}",
    "{{ messages.count(messages[0]) }}{{ messages.first }}{{ tools }}",
    "{{ d.l|batch(3)|list }}{{ 'a b'|title }}{{ d.s|e }}{{ [3, 1]|min }}{{ documents }}{{ pad_token }}",
    "{{ d.l.append(1) }}",
    "{{ d.__class__.__name__ }}",
    "{% for k, v in d.items() %}{{ k }}{% endfor %}{% for pair in d|items %}{{ pair }}{% endfor %}",
    "{% for i in [1] %}{{ d is defined }}{% endfor %}{% set d = 1 %}",
]


@pytest.fixture(scope="module")
def ours():
    with ChatTokenizer.from_pretrained(
        folder("qwen3"), "cpu", verify_share=0, chat_template=trl_templates()["qwen3"]
    ) as chat:
        yield chat


@pytest.fixture(scope="module")
def theirs():
    return AutoTokenizer.from_pretrained(folder("qwen3"), chat_template=trl_templates()["qwen3"])


@pytest.fixture(scope="module")
def same(ours, theirs):
    """Check that both give one prompt, or that both fail. The result says whether there was a prompt."""

    def check(messages, tools=None, **arguments):
        try:
            expected = theirs.apply_chat_template(messages, tools=tools, tokenize=False, **arguments)
        except Exception:
            with pytest.raises(InputError):
                ours.render(messages, tools, **arguments)
            return False
        prompt = ours.render(messages, tools, **arguments).decode()
        assert ADDRESS.sub("", prompt) == ADDRESS.sub("", expected)
        return True

    return check


def test_ids_of_each_turn(ours, theirs):
    for messages in evolving(1, 25, long=True):
        ids = ours.apply_chat_template(messages, TOOLS, True, enable_thinking=False)
        expected = theirs.apply_chat_template(
            messages, TOOLS, add_generation_prompt=True, enable_thinking=False
        )
        assert ids.dtype == np.uint32
        assert ids.tolist() == expected["input_ids"]


@pytest.mark.parametrize("entry", SAMPLE)
def test_published_templates(same, entry):
    _, source = chosen(trl_templates(), entry)
    rendered = 0
    for messages in (
        [says("user", parts("a", "b"))],
        *CONVERSATIONS.values(),
        *evolving(entry, 14),
        *evolving(entry, 6, tools=False),
    ):
        rendered += same(
            with_parsed_arguments(messages), TOOLS, chat_template=source, add_generation_prompt=True
        )
        rendered += same(messages, chat_template=source, bos_token="<s>")
    assert rendered


def test_template_language(same):
    snippets = [*SNIPPETS, *JINJA_ONLY]
    assert sum(same([ASK, ANSWER], chat_template=each, d=DATA) for each in snippets) > 140


@pytest.mark.parametrize("body", SLY)
def test_templates_that_look_around(same, body):
    source = AROUND.replace("BODY", body).replace("|tojson", "|string")
    assert all(same(messages, TOOLS, chat_template=source, mood=1) for messages in evolving(body, 20))


def test_the_caller_may_change_its_messages(same):
    arguments = {"a": 1, "b": 2}
    messages, tools = (
        [dict(SYSTEM), dict(ASK), calls(arguments), *[result("ok")] * 20],
        json.loads(json.dumps(TOOLS)),
    )
    changes = [
        lambda: messages.append(says("user", "More.")),
        lambda: messages[1].update(content="Other."),
        lambda: arguments.update(a=True),
        lambda: arguments.update(a=1.0),
        lambda: arguments.update(b=10**30),
        lambda: arguments.update(a=arguments.pop("a")),
        lambda: tools[0]["function"].update(name="renamed"),
        lambda: messages.pop(3),
    ]
    for change in changes:
        assert same(messages, tools)
        change()
        assert same(messages, tools)


def _moved_to_end(key):
    ordered = OrderedDict(a=1, b=2)
    ordered.move_to_end(key)
    return ordered


_Colour = enum.Enum("Colour", {"red": "red"})
_Private = dataclasses.make_dataclass("Private", ["a", "_b"])
LOOKALIKES = [
    [[1], (1,), {1}, frozenset({1}), np.array([1])],
    [uuid.UUID(int=1), str(uuid.UUID(int=1))],
    [_moved_to_end("a"), _moved_to_end("b")],
    [datetime.date(2020, 1, 1), "2020-01-01"],
    [decimal.Decimal(1), "1", 1, 1.0, True, {1: 0}, {True: 0}],
    [_Colour.red, "red", b"red", bytearray(b"red"), memoryview(b"red")],
    [np.int64(0), np.float64(0), np.bool_(False), bytes(8), -0.0],
    [_Private(1, 2), _Private(1, 3), {"a": 1}],
]


@pytest.mark.parametrize("values", LOOKALIKES, ids=lambda values: type(values[0]).__name__)
def test_values_that_render_differently_are_never_taken_as_equal(same, values):
    source = "{{ tools }}{% for m in messages %}{{ m }}{% endfor %}"
    for value in [*values, *values[::2], *values[::-1]]:
        assert same([says("user", "Hi", extra=value), *[ANSWER] * 20], chat_template=source)
        assert same([ASK], [{"default": value}], chat_template=source)


def test_objects_as_messages_and_functions_as_tools(same):
    @dataclasses.dataclass
    class Said:
        role: str
        content: str
        tool_calls: None = None

    def add(a: int) -> int:
        """Add one.

        Args:
            a: A number.
        """

    role = enum.StrEnum("Role", ["user"]).user
    assert same([Said(role, "Hi"), calls({"n": np.int64(3), "x": np.float64(0.5), "o": object()})], [add])


def test_a_next_turn_reads_few_old_messages_and_only_in_its_namespace(ours, monkeypatch):
    read, original = [], chat_module.shown_message
    monkeypatch.setattr(chat_module, "shown_message", lambda each: read.append(each) or original(each))
    messages, step = [SYSTEM, ASK], [calls({}), result("ok")]
    for more, namespace, counts in (
        (200, "a", [402]),
        (1, "a", range(2, 9)),
        (1, "b", [406]),
        (1, "a", range(4, 11)),
    ):
        read.clear()
        messages += step * more
        ours.apply_chat_template(messages, TOOLS, namespace=namespace)
        assert len(read) in counts


@pytest.mark.parametrize("entry", SAMPLE)
def test_a_final_message_is_continued(same, entry):
    source, served = chosen(trl_templates(), entry)[1], 0
    for final, field in (
        *((says("assistant", text), True) for text in ("It is", "It is \n", "", parts("a", "b "), None)),
        (says("assistant", "<think>So</think>It"), True),
        (says("assistant", "", reasoning_content="So "), "reasoning_content"),
        (says("assistant", "", reasoning="So"), "thinking"),
    ):
        for continued in (field, field, False):
            served += same([ASK, ANSWER, ASK, final], chat_template=source, continue_final_message=continued)
    assert served > 5
    assert not same([ASK, ANSWER], continue_final_message=True, add_generation_prompt=True)


def test_threads(ours, theirs):
    turns = [messages for seed in range(4) for messages in evolving(seed, 20)]
    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(lambda messages: ours.render(messages, TOOLS).decode(), turns))
    assert prompts == [theirs.apply_chat_template(messages, TOOLS, tokenize=False) for messages in turns]


@pytest.mark.parametrize("with_tools", [False, True])
def test_the_cap_bounds_real_memory(ours, with_tools):
    chat = ChatTokenizer(ours.tokenizer, trl_templates()["qwen3"], history_bytes=2 << 20)
    chat.render([ASK])
    tracemalloc.start()
    for number in range(30):
        text = f"{number} 🙂" + "x" * 50_000
        tools = [{"type": "function", "function": {"name": text}}] if with_tools else None
        chat.render([says("user", text), ANSWER], tools)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 << 20 < held < 1.2 * (2 << 20)


def test_errors(ours):
    with pytest.raises(InputError, match="Not so") as error:
        ours.render([ASK], chat_template="{{ raise_exception('Not so') }}")
    assert not isinstance(error.value, UnsupportedChat)
    for messages, cause in (
        ([], "at least one"),
        ("Hi", "a list"),
        (["Hi"], "must be a dict"),
        ([says("user", "\ud8001\ud800")], "surrogate"),
    ):
        with pytest.raises(InputError, match=cause):
            ours.apply_chat_template(messages)
    for option, cause in (
        ({"return_tensors": "pt"}, "return_tensors"),
        ({"chat_template": "{% filter upper %}a{% endfilter %}"}, "FilterBlock"),
        ({"chat_template": "{{ 1 + 'a' }}"}, "unsupported operand"),
    ):
        with pytest.raises(UnsupportedChat, match=cause):
            ours.apply_chat_template([ASK], **option)
    assert len(ours.apply_chat_template([ASK], tokenize=True, return_dict=False)) > 3


def test_template_files_and_named_templates(tmp_path):
    with pytest.raises(TokenizerFileError, match="no chat template"):
        ChatTokenizer.from_pretrained(folder("gpt2"))
    with pytest.raises(TokenizerFileError, match="no folder"):
        ChatTokenizer.from_pretrained(tmp_path / "missing")
    shutil.copytree(folder("smollm2"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ eos_token }}\r\nplain\r\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools|length }} tools")
    with ChatTokenizer.from_pretrained(tmp_path, "cpu", verify_share=0) as chat:
        assert (chat.render([ASK]), chat.render([ASK], TOOLS)) == (b"<|im_end|>\nplain", b"4 tools")
        assert chat.render([ASK], TOOLS, chat_template="default", eos_token="!") == b"!\nplain"
        copy = pickle.loads(pickle.dumps(chat))
        assert copy.apply_chat_template([ASK]).tolist() == chat.apply_chat_template([ASK]).tolist()


def test_importing_the_package_loads_no_jinja():
    code = "import sys, dynamo_graphtok; assert 'jinja2' not in sys.modules; dynamo_graphtok.ChatTokenizer"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'transformers' not in sys.modules"], check=True)
