"""A long call leaves while the model writes it, in every format, and is marked if it does not end well."""

import json
import random

import pytest

from dynamo_graphtok.chat.replies import CALLS, CallState
from dynamo_graphtok.chat.replies.output import LONG_ARGUMENTS
from tests.chat.replies.test_round_trips import MENTIONS, TOOLS, some_reply, some_text
from tests.chat.replies.writers import FAMILIES, Read, byte_format, read

CODE = "def é(a):\n    return \"<b>\\n\" + '&amp;'\n" * 120
NAMED = {"type": "function", "function": {"name": "save"}}
SHORT = "fs-edit", {"line": 1}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def streamed(family, text, **request):
    """The pieces of calls that have left once `text` is read, before the reply ends."""
    reader = byte_format(family.calls, family.reasoning).start(
        tools=TOOLS, template_arguments=family.arguments, **request
    )
    pieces, data = [], list(text.encode())
    for at in range(0, len(data), 50):
        reader.feed(data[at : at + 50])
        pieces += [call for kind, calls in reader.take() if kind == CALLS for call in calls]
    return pieces


@each_family
@pytest.mark.parametrize(
    "arguments", [{"line": 3, "text": CODE + "END"}, {"tags": ["a", CODE + "END"]}], ids=list
)
def test_arguments_leave_as_they_are_written(family, arguments):
    text = family.write("Hm.", "", [SHORT, ("save", arguments)])
    first, *pieces = streamed(family, text.partition("END")[0] + "END")
    assert (first.name, first.state) == (SHORT[0], CallState.WHOLE)
    assert [piece.is_first for piece in pieces] == [True] + [False] * (len(pieces) - 1)
    assert {(piece.name, piece.state) for piece in pieces} == {("save", CallState.OPEN)}
    assert len(pieces[0].arguments) < 1.3 * LONG_ARGUMENTS
    closing = '"]}' if "tags" in arguments else '"}'
    assert json.loads("".join(piece.arguments for piece in pieces) + closing) == arguments


@pytest.mark.parametrize(
    ("choice", "opening"), [(NAMED, ""), ("required", '[{"name": "save", "parameters": ')], ids=str
)
def test_a_forced_call_streams_too(choice, opening):
    arguments = json.dumps({"text": CODE})[:-2]
    pieces = streamed(FAMILIES["qwen3"], opening + arguments, guided_json=True, tool_choice=choice)
    assert "".join(piece.arguments for piece in pieces) == arguments


@each_family
def test_long_calls_come_back_whole(family):
    rng = random.Random(family.calls)
    for _ in range(8):
        reply = some_reply(rng, family)
        for _, arguments in reply.calls:
            long = "".join(some_text(rng, MENTIONS) for _ in range(90))
            arguments |= rng.choice([{"text": long}, {"tags": ["a", long]}, {"place": {"name": long}}])
        text = family.write(*reply[:3])
        for step in (None, rng.choice([3, 7, 40])):
            assert read(family, text, step=step, tools=TOOLS) == reply, text


@each_family
def test_a_long_call_that_is_cut_is_broken_and_loses_nothing(family):
    arguments = {"text": "a" * LONG_ARGUMENTS + "FIRST\n", "line": 12, "tags": ["SECOND"]}
    text = family.write("", "", [("save", arguments), SHORT])
    for end in range(text.index("FIRST") + 5, len(text) + 1, 3):
        got = read(family, text[:end], at_limit=True, tools=TOOLS)
        assert read(family, text[:end], step=211, at_limit=True, tools=TOOLS) == got
        assert all(repr(got).count(word) == text[:end].count(word) for word in ("FIRST", "SECOND"))
        if got.broken:
            assert got.cut_short and not got.calls
            with pytest.raises(json.JSONDecodeError):
                json.loads(got.broken[0][1])
        else:
            assert got.calls[0] == ("save", arguments)


@pytest.mark.parametrize("ending", ['"}}, "line": 3}', '"}, "line": 3}', '" <b>"}}', '"}, "arguments": {}}'])
def test_a_long_call_that_breaks_is_never_valid_json(ending):
    text = '<tool_call>\n{"name": "save", "arguments": {"text": "' + "a" * 2000 + ending + "\n</tool_call>"
    got = read(FAMILIES["qwen3"], text, tools=TOOLS)
    assert (got.calls, [(name, each.strip()) for name, each in got.broken]) == (
        [],
        [("save", '{"text": "' + "a" * 2000 + '"')],
    )
    assert got.content.endswith(ending[4:] + "\n</tool_call>")


@pytest.mark.parametrize("around", [("So:\n```json\n", "\n```"), ('{"example": ', "}")])
def test_a_long_bare_call_that_is_quoted_stays_text(around):
    family = FAMILIES["llama 3"]
    text = family.write_calls([("save", {"text": CODE})]).join(around)
    assert read(family, text, step=9, tools=TOOLS) == Read("", text, [])


@pytest.mark.parametrize(
    "literal", [r"'''a\x41\101\u00e9\d\'" + "\\\n\"\n%s'''", r'r"\n\"%s"', '["%s", None,],']
)
def test_pythons_literals_stream_as_python_reads_them(literal):
    long, short = (
        read(FAMILIES["llama 4"], f"[save(free={literal % value})]", step=5, tools=TOOLS)
        for value in ("z" * 2000, "z")
    )
    assert long.calls and repr(long).replace("z" * 2000, "z") == repr(short)


def test_only_the_first_call_streams_when_parallel_calls_are_off():
    family, call = FAMILIES["qwen3"], ("save", {"text": CODE})
    text = family.write_calls([call, call])[:-100]
    got = read(family, text, step=99, tools=TOOLS, parallel_tool_calls=False)
    assert (got.calls, got.broken) == ([call], ())
