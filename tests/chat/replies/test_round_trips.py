"""Properties of every format: what was written comes back, wherever it is cut, in linear time."""

import random
import sys

import pytest

from tests.chat.replies.writers import FAMILIES, M3, Read, byte_format, fold, read

PROPERTIES = {
    "path": {"type": "string"},
    "text": {"type": "string"},
    "line": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "limit": {"type": ["integer", "null"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {"$ref": "#/$defs/Place"},
}
PLACE = {"type": "object", "properties": {"name": {"type": "string"}, "floor": {"type": "integer"}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Place": PLACE}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("save", "fs-edit")
]
WORDS = [
    "a",
    " b",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "é",
    "日本",
    "🙂",
    "&amp;",
    "&lt;",
    '"',
    "'",
    "\\",
    "\\n",
    "{",
    "}",
    "[",
    "]",
]
WORDS += [
    "<",
    ">",
    "</",
    "null",
    "3.10",
    "true",
    "007",
    ",",
    ":",
    ";",
    " `x` ",
    "```",
    "(",
    "=",
    "\r\n",
    "\x07",
]
# Markup of many formats, each with a word after it, as it is when text mentions it.
MENTIONS = [
    "<tool_call>",
    "</tool_call>",
    "<function=NAME>",
    "</function>",
    "</parameter>",
    "<parameter=KEY>",
]
MENTIONS += [
    "</arg_value>",
    "<arg_key>",
    "</invoke>",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    "functools",
]
MENTIONS += [
    "</｜DSML｜parameter>",
    "<｜DSML｜tool_calls>",
    "<｜tool▁call▁end｜>",
    "<|tool_call_end|>",
    "<tool_call|>",
]
MENTIONS += ["[TOOL_CALLS]", "<|close|>argument<|sep|>", "<|end|>", "<|call|>", "<|tool_call>", "</TOOLCALL>"]
THINK_TAGS = ["<think>", "</think>", "[/THINK]", "<channel|>"]


def some_text(rng, mentions):
    parts = (
        rng.choice(mentions) + " is" if rng.random() < 0.2 else rng.choice(WORDS)
        for _ in range(rng.randrange(9))
    )
    return "".join(parts)


def some_reply(rng, family):
    def text():
        return some_text(rng, MENTIONS + THINK_TAGS)

    def call():
        values = {
            "path": text(),
            "text": text(),
            "line": rng.choice([0, -7, 10**30]),
            "ratio": rng.choice([0.1, -2.5e-07, 0.9238795325112867, 3]),
            "force": rng.random() < 0.5,
            "limit": rng.choice([None, 5]),
            "tags": [text() for _ in range(rng.randrange(3))],
            "place": {"name": text(), "floor": 2},
        }
        return rng.choice(["save", "fs-edit"]), dict(rng.sample(sorted(values.items()), rng.randrange(5)))

    reasoning = "So" + some_text(rng, MENTIONS) if family.reasoning else ""
    return Read(reasoning, rng.choice(["", f"Yes{text()}."]), [call() for _ in range(rng.randrange(3))])


@pytest.mark.parametrize("name", FAMILIES)
def test_what_was_written_comes_back(name):
    family, rng = FAMILIES[name], random.Random(name)
    for _ in range(80):
        reply = some_reply(rng, family)
        text = family.write(*reply[:3])
        for step in (None, rng.choice([1, 2, 7, 40])):
            assert read(family, text, step=step, tools=TOOLS) == reply, text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_cut_short_keeps_its_text_and_only_whole_calls(name):
    family = FAMILIES[name]
    calls = [
        ("save", {"path": "FIRST", "line": 12}),
        ("save", {"text": "SECOND\n</tool_call> x", "line": 34}),
    ]
    text = family.write("THOUGHT", "WORDS", calls)
    for end in range(len(text) + 1):
        got = read(family, text[:end], at_limit=True, tools=TOOLS)
        assert got.calls == calls[: len(got.calls)], text[:end]
        assert all(
            repr(got).count(word) == text[:end].count(word)
            for word in ("THOUGHT", "WORDS", "FIRST", "SECOND")
        )
        if text[:end].endswith("SECOND"):
            assert got.cut_short
    assert got.calls == calls


@pytest.mark.parametrize("name", FAMILIES)
def test_broken_replies_do_not_depend_on_the_cuts(name):
    family, rng = FAMILIES[name], random.Random(name)
    texts = [family.write(*some_reply(rng, family)[:3]) for _ in range(20)]
    for _ in range(30):
        parts = rng.choices(texts, k=3)
        text = "".join(
            part[rng.choice([0, rng.randrange(len(part) + 1)]) :][: rng.randrange(400)] for part in parts
        )
        data, results = list(text.encode()), []
        request = {"tools": TOOLS, "template_arguments": family.arguments}
        request |= rng.choice(
            [{}, {}, {"guided_json": True}, {"guided_json": True, "tool_choice": "required"}]
        )
        for step in (len(data) + 1, 1, 13):
            reader = byte_format(family.calls, family.reasoning).start(**request)
            reply = fold(reader, [data[at : at + step] for at in range(0, len(data), step)], parse=str)
            results.append((reply, reader.reasoning_tokens, reader.token_count))
        assert results[0] == results[1] == results[2], text


def lines_run(family, text):
    """Lines of Python executed, which unlike time is the same on every run."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        read(family, text, step=50, parse=str, tools=TOOLS)
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm 5", "minimax m3", "gemma 4", "llama 4", "gpt-oss"])
def test_work_is_linear_in_unfinished_calls(name):
    family = FAMILIES[name]
    call = family.write_calls([("save", {"text": "VALUE"})])
    start = call.partition("VALUE")[0]
    for before in ("", family.think[0]):
        for piece in (start, f" `{start}\n", call, start + M3):
            lines_run(family, before + piece)
            assert lines_run(family, before + piece * 32) < 4.5 * lines_run(family, before + piece * 8)
