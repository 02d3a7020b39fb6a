"""Replies that other servers corrupt, with their right values: the client gets what the model wrote."""

import functools
import json

import pytest

from dynamo_graphtok.chat.replies import CALLS, Call, ReplyFormat, StopConditions
from dynamo_graphtok.tokenizer import reference
from dynamo_graphtok.tokenizer.decoding import Decoder
from tests.chat.replies.cases import BETTER_THAN_STOCK, MODELS, NOW, REPLIES, TOOLS, coder, hermes
from tests.chat.replies.writers import CHANNELS, FAMILIES, Family, Read, byte_format, fold, read
from tests.support.families import CASES, expected, folder
from tests.support.small_tokenizer import write_small_tokenizer

ROWS = [json.loads(line) for line in (CASES / "agent_faults.jsonl").read_text().splitlines()]
QWEN, CODER, GLM = FAMILIES["qwen3"], FAMILIES["qwen3.5"], FAMILIES["glm 5"]
TAGGED = ["qwen3.5", "glm 5", "minimax m2", "minimax m3", "deepseek v4", "kimi k3", "muse"]
NOW_CALL = "now", {}


@functools.cache
def decoder(family):
    return Decoder(reference.load(folder(family)))


def reading(family, text, **request):
    """The reply, which must be the same whole and a byte at a time."""
    request = {"tools": TOOLS, **request}
    whole = read(family, text, **request)
    assert read(family, text, step=1, **request) == whole
    return whole


def tool_with(**properties):
    schema = {
        "type": "object",
        "properties": properties,
        "$defs": {"N": {"type": "integer"}, "Loop": {"$ref": "#/$defs/Loop"}},
    }
    return [{"type": "function", "function": {"name": "edit", "parameters": schema}}]


@pytest.mark.parametrize("row", [row for row in ROWS if "reply" in row], ids=lambda row: row["kind"])
def test_agent_faults(row):
    model, body, right = row["model"], row["body"], row["expect"]
    form, ids = (
        ReplyFormat(decoder(model["family"]), model["calls"], model["reasoning"]),
        expected(model["family"], row["reply"]),
    )
    for pieces in ([ids], [[token] for token in ids]):
        reply = fold(form.start(tools=body.get("tools"), stops=StopConditions(body.get("stop"))), pieces)
        got = reply._asdict() | {"calls": [list(call) for call in reply.calls]}
        got["finish"] = "tool_calls" if reply.calls and not reply.cut_short else "stop"
        assert {key: got[key] for key in right} == right


@pytest.mark.parametrize(("model", "case"), BETTER_THAN_STOCK)
def test_what_stock_loses_is_kept(model, case):
    reply = reading(
        Family(*MODELS[model][1:], None),
        REPLIES[model][case].replace("<|python_tag|>print", "print"),
        parse=str,
    )
    assert reply[:3] == BETTER_THAN_STOCK[model, case]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "3.10", "3.10"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "\n\n  a\n\n", "\n\n  a\n\n"),
        ({"type": "string"}, "", ""),
        ({"enum": ["1", "null"]}, "null", "null"),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": True}, "true", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3.5", 3.5),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"anyOf": [{"$ref": "#/$defs/N"}, {"type": "null"}]}, "4", 4),
        ({"anyOf": [{"$ref": "#/$defs/N"}, {"type": "null"}]}, "None", None),
        ({"allOf": [{"$ref": "#/$defs/N"}]}, "4", 4),
        ({"$ref": "#/$defs/Loop"}, "4", "4"),
        ({"$ref": "#/nowhere/3"}, "4", "4"),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "integer"}, "-0", 0),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "boolean"}, "maybe", "maybe"),
        ({"properties": {}}, "{'a': (1, True), 'b': null}", {"a": [1, True], "b": None}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["qwen3.5", "glm 5", "minimax m2", "minimax m3"])
def test_bare_values_are_typed_by_the_whole_schema(name, schema, text, value):
    family = FAMILIES[name]
    [(_, got)] = read(family, family.write("", "", [("edit", {"a": text})]), tools=tool_with(a=schema)).calls
    assert json.dumps(got) == json.dumps({"a": value})


@pytest.mark.parametrize("number", ["0.12345678901234567890123", "123456789012345678901234567890", "1e999"])
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "llama 4"])
def test_numbers_keep_their_value(name, number):
    family = FAMILIES[name]
    text = family.write("", "", [("edit", {"ratio": 7777})]).replace("7777", number)
    [(_, arguments)] = read(family, text, parse=str, tools=TOOLS).calls
    assert number in arguments.replace("1.0e999", "1e999") and f'"{number}' not in arguments


@pytest.mark.parametrize(
    "value", ["[" * 100_000, "9" * 10_000, "'\\ud800'", '"\\ud800"', "{1, 2j}", "1e999x"], ids=len
)
def test_values_that_json_cannot_hold_stay_text(value):
    [(_, arguments)] = read(CODER, coder("edit", line=value, ratio=value, options=value), tools=TOOLS).calls
    assert arguments == dict.fromkeys(["line", "ratio", "options"], value)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("minimax m3", "gemma 4")])
def test_an_argument_may_quote_a_whole_call(name):
    family = FAMILIES[name]
    example = family.write_calls([("edit", {"path": "inner", "line": 1})])
    call = "edit", {"note": f"For example:\n{example}\nAnd so on.", "line": 2}
    assert reading(family, family.write("", "", [call])) == Read("", "", [call])
    cut = family.write("", "", [call]).partition("And so on")[0]
    assert reading(family, cut)[2:4] == ([], True)


@pytest.mark.parametrize(
    "ending", ["</function>\n</tool_call>", "</parameter>\n</function>", "\n</parameter>\n"]
)
def test_a_value_may_hold_closing_tags(ending):
    call = "edit", {"path": f"It ends with\n{ending}\nas shown.", "line": 2}
    assert reading(CODER, CODER.write_calls([call])).calls == [call]


@pytest.mark.parametrize("name", [name for name in TAGGED if name != "minimax m3"])
def test_a_missing_closing_tag_does_not_merge_parameters(name):
    family, call = FAMILIES[name], ("edit", {"path": "a", "line": 3})
    closing = next(
        tag
        for tag in (
            "</parameter>",
            "</atem:parameter>",
            "</arg_value>",
            "</｜DSML｜parameter>",
            "<|close|>argument<|sep|>",
        )
        if tag in family.write_calls([call])
    )
    text = family.write("", "", [call]).replace("\n" + closing, closing)
    assert reading(family, text.replace(closing, "", 1)).calls == [call]
    assert reading(family, text.replace(closing, "")).calls == [call]
    assert reading(family, text.replace(closing, ""), at_limit=True)[2:4] == ([], True)


def test_a_value_may_mention_a_parameter():
    call = "edit", {"note": "Use <parameter=line> or\n<parameter=path>\nhere.", "path": "a"}
    assert reading(CODER, CODER.write_calls([call])).calls == [call]


@pytest.mark.parametrize(
    "name", [name for name, family in FAMILIES.items() if family.reasoning and name not in CHANNELS]
)
def test_a_call_in_reasoning_is_a_draft_unless_the_reasoning_never_closes(name):
    family, call = FAMILIES[name], ("edit", {"path": "a"})
    written = family.write_calls([call]).lstrip()
    thought = f"{family.think[0]}Go.{written}"
    assert reading(family, thought) == Read("Go.", "", [call])
    assert reading(family, thought + " Or", at_limit=True) == Read(f"Go.{written} Or", "", [])
    assert reading(family, f"{thought}{family.think[1]}No.") == Read(f"Go.{written}", "No.", [])
    half = written.partition("path")[0] + 'path"' if "path" in written else written
    assert reading(family, f"{family.think[0]}{half}{family.think[1]}{written}") == Read(half, "", [call])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (QWEN, f"Write `<tool_call>{NOW}</tool_call>` to call."),
        (QWEN, f"Write `{NOW}` to call."),
        (QWEN, f"So:\n```json\n{NOW}\n```"),
        (QWEN, f'{{"example": {NOW}, "more": 1}}'),
        (QWEN, '{"name": "edit", "description": "Change a file", "parameters": {"type": "object"}}'),
        (QWEN, hermes('{"name": "edit", "path": "beside the name"}')),
        (QWEN, hermes('{"name": "edit", "arguments": {"line": 1}, "path": "beside the arguments"}')),
        (QWEN, hermes('{"name": "edit", "arguments": {"line": 1}}, "path": "closed too soon"}')),
        (QWEN, hermes(f'{{"name": "edit", "arguments": {{"a": <b>, "tags": {NOW} oops')),
        (QWEN, "Reasoning is set in <think> tags, and ends at </think>."),
        (CODER, "Write `<tool_call><function=now></function></tool_call>` to call."),
        (CODER, "Write <function=NAME><parameter=KEY>value</parameter></function> to call."),
        (GLM, "Write <tool_call>name</tool_call>, or <tool_call>now and then."),
        (FAMILIES["phi-4"], "import functools\nfunctools[0]"),
        (FAMILIES["llama 4"], "x = [edit(i) for i in y] + [f(a=1)]"),
        (FAMILIES["gemma 4"], "I call:now{} and <|tool_call> you."),
        (FAMILIES["gpt-oss"], "No header, and <|end|> in it."),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else value.calls,
)
def test_what_is_no_call_stays_text(family, text):
    assert reading(family, text)[:3] == ("", text, [])


def test_arguments_of_any_depth_arrive_whole():
    """Whether they make a call depends on how deep this release of Python can parse."""
    arguments = "[" * 5000 + "]" * 5000
    text = hermes(f'{{"name": "edit", "arguments": {arguments}}}')
    assert reading(QWEN, text, parse=str)[:3] in (("", text, []), ("", "", [("edit", arguments)]))


@pytest.mark.parametrize("before", ["I edit `a.py`", "The ` sign", "A lone `", "See <tool_call> and "])
def test_backticks_and_mentions_do_not_hide_a_call(before):
    assert reading(GLM, before + GLM.write_calls([NOW_CALL])) == Read("", before, [NOW_CALL])


def test_a_broken_call_does_not_take_the_next_with_it():
    broken = hermes('{"name": "edit", "arguments": {"line": 1}')
    assert reading(QWEN, f"{broken}\n{hermes(NOW)}") == Read("", broken, [NOW_CALL])


def test_text_streams_past_a_mention():
    reader = byte_format("qwen3_coder", "qwen3").start(tools=TOOLS)
    for text in ("<think>", "Use <tool_call> or <function=NAME> so.", "</think>", "Use <tool_call> so."):
        reader.feed(list(text.encode()))
        assert [run for _, run in reader.take()] == [text] * (not text.endswith("think>"))


def test_a_prompt_that_closes_the_reasoning_leaves_an_answer():
    assert reading(FAMILIES["nemotron 3"], "Yes.", prompt_tail="<think></think>\n") == Read("", "Yes.", [])


def test_json_content_is_never_a_call():
    assert reading(QWEN, f"<think>Hm.</think>{NOW}", guided_json=True) == Read("Hm.", NOW, [])


@pytest.mark.parametrize("name", ["qwen3", "nemotron 3", "gpt-oss"])
def test_a_forced_call_is_read_whether_or_not_the_worker_obeys_the_schema(name):
    family = FAMILIES[name]
    forced = {"guided_json": True, "tool_choice": {"type": "function", "function": {"name": "edit"}}}
    call = "edit", {"line": 3}
    assert reading(family, '{"line": 3}', **forced) == Read("", "", [call])
    assert reading(family, family.write("Hm.", '{"line": 3}', []), **forced) == Read("Hm.", "", [call])
    assert reading(family, family.write("Hm.", "", [call]), **forced) == Read("Hm.", "", [call])
    assert reading(family, '{"line": 3', **forced) == Read("", '{"line": 3', [], cut_short=True)


@pytest.mark.parametrize(
    "calls", ['[{"name": "now", "arguments": {}, "id": "a1B2c3D4e"}]', "now[CALL_ID]a1B2c3D4e[ARGS]{}"]
)
def test_mistral_keeps_its_ids(calls):
    reader = byte_format("mistral", None).start(tools=TOOLS)
    reader.feed([], f"[TOOL_CALLS]{calls}")
    reader.finish()
    assert reader.take() == [(CALLS, [Call("now", "{}", "a1B2c3D4e")])]


def test_kimi_keeps_its_ids():
    reader = byte_format("kimi_k2", None).start(tools=TOOLS)
    reader.feed([], FAMILIES["kimi k2"].write_calls([NOW_CALL]))
    assert reader.take() == [(CALLS, [Call("now", "{}", "functions.now:0")])]


@pytest.mark.parametrize("name", ["devstral", "magistral", "gemma 4", "kimi k3"])
def test_markup_is_read_even_when_special_tokens_are_skipped(name, tmp_path):
    family, tokenizer = FAMILIES[name], write_small_tokenizer(tmp_path, entries=600)
    form = ReplyFormat(Decoder(reference.load(tmp_path)), family.calls, family.reasoning)
    reader = form.start(tools=TOOLS, template_arguments=family.arguments, skip_special_tokens=True)
    ids = tokenizer.encode(family.write("Hm.", "a<|im_start|>b", [NOW_CALL])).ids
    assert fold(reader, [ids])[1:3] == ("ab", [NOW_CALL])


@pytest.mark.parametrize("step", [1, 2, 5, 100])
def test_a_stop_string_is_found_wherever_the_ids_are_cut(step):
    ids = expected("smollm2", "EN END🙂 END🧑‍🚀 more")
    reader = ReplyFormat(decoder("smollm2")).start(stops=StopConditions(["absent", "END🧑"]))
    assert fold(reader, [ids[at : at + step] for at in range(0, len(ids), step)]).content == "EN END🙂 "
    assert (reader.stop_reason, reader.token_count) == ("END🧑", len(expected("smollm2", "EN END🙂 END🧑")))
