"""The adapters of Messages and Responses by themselves, on what stock Dynamo drops or refuses."""

import base64
import json

import msgspec
import orjson
import pytest

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.frontend.apis.chat import CHAT
from dynamo_graphtok.frontend.apis.conversion import arguments_object
from dynamo_graphtok.frontend.apis.messages import MESSAGES
from dynamo_graphtok.frontend.apis.responses import RESPONSES
from dynamo_graphtok.frontend.apis.responses.encrypted import packed
from dynamo_graphtok.frontend.compat.switches import Switches
from tests.frontend.apis import agent_cases as cases
from tests.frontend.apis.agent_cases import ASK, call, function, namespace, result, text, turn, use

SWITCHES = Switches(strip_anthropic_preamble=True)
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


def decoded(api, elements, **fields):
    return api.decode(json.dumps({"model": "m", "max_tokens": 1, api.list_name: elements, **fields}).encode())


def groups(request, start=0, end=None):
    elements = [memoryview(element) for element in request.elements[start:end]]
    read = msgspec.json.Decoder(str).decode
    return list(request.groups(elements, read, request.read_tools(), SWITCHES, opening=not start))


def messages(api, elements, **fields):
    return [message for _, converted in groups(decoded(api, elements, **fields)) for message in converted]


def prelude(api, elements=(ASK,), **fields):
    request = decoded(api, elements, **fields)
    return request.prelude(request.read_tools(), SWITCHES)


@pytest.mark.parametrize(("api", "elements"), [(MESSAGES, cases.AGENT_TURNS), (RESPONSES, cases.AGENT_ITEMS)])
def test_each_group_converts_alone_as_it_does_among_the_others(api, elements):
    request, start = decoded(api, elements, system="s", instructions="s"), 0
    for group in groups(request):
        assert groups(request, start, start + group[0]) == [group]
        start += group[0]
    assert start == len(elements)


def test_cache_marks_and_the_billing_line_change_nothing():
    marked = json.dumps(cases.AGENT_TURNS).replace(
        '{"type"', '{"cache_control": {"type": "ephemeral"}, "type"'
    )
    assert messages(MESSAGES, json.loads(marked)) == messages(MESSAGES, cases.AGENT_TURNS)
    billed = [text("x-anthropic-billing-header: 1"), text("Be brief.", **cases.MARK)]
    assert prelude(MESSAGES, system=billed) == prelude(MESSAGES, system="Be brief.")


def test_the_prelude_covers_all_that_messages_take_from_outside_the_list():
    assert len({prelude(MESSAGES, system=system) for system in (None, "", "a")}) == 3
    preludes = [
        prelude(RESPONSES),
        prelude(RESPONSES, "a"),
        prelude(RESPONSES, instructions=""),
        prelude(RESPONSES, instructions="a"),
        prelude(RESPONSES, tools=[namespace("fs", function())]),
        prelude(RESPONSES, tools=[namespace("fs", function()), function()]),
    ]
    assert len(set(preludes)) == len(preludes)


def test_a_past_input_keeps_its_numbers():
    (message,) = messages(MESSAGES, [turn("assistant", use(input={"n": 2**70, "x": 0.1 + 0.2}))])
    assert message["tool_calls"][0]["function"]["arguments"] == {"n": 2**70, "x": 0.1 + 0.2}


@pytest.mark.parametrize(
    ("written", "sent"),
    [('{\n "a": 1.50\n}', b'{"a":1.50}'), ("[1]", b'{"input":"[1]"}'), ('{"a', b'{"input":"{\\"a"}')],
)
def test_a_calls_arguments_are_always_an_object_on_one_line(written, sent):
    assert orjson.dumps(arguments_object(written)) == sent


def test_a_hosted_tools_result_stays_in_the_conversation():
    page = {"type": "web_search_result", "title": "Tides", "encrypted_content": "AAAA"}
    blocks = [use(type="server_tool_use"), result([page], type="web_search_tool_result"), text("At noon.")]
    calling, found, answer = messages(MESSAGES, [turn("assistant", *blocks)])
    assert calling["tool_calls"][0]["id"] == found["tool_call_id"] == "c1"
    assert json.loads(found["content"]) == [{"type": "web_search_result", "title": "Tides"}]
    assert answer == {"role": "assistant", "content": "At noon."}


def test_added_tools_join_the_requests_and_replace_those_of_their_name():
    newer = function(description="Newer.")
    added = {"type": "additional_tools", "role": "developer", "tools": [newer, namespace("fs", function())]}
    request = decoded(RESPONSES, [added, ASK, added], tools=[function()])
    assert groups(request) == [(2, [ASK]), (1, [])]
    functions = [tool["function"] for tool in request.add_tools(request.read_tools()).functions]
    assert [(f["name"], f.get("description")) for f in functions] == [("read", "Newer."), ("fs__read", None)]


def test_two_tools_never_share_a_name():
    added = {"type": "additional_tools", "tools": [namespace("fs", function())]}
    request = decoded(RESPONSES, [added, ASK], tools=[function("fs__read")])
    groups(request)
    with pytest.raises(Refusal) as refusal:
        request.add_tools(request.read_tools())
    assert "fs__read" in refusal.value.message


@pytest.mark.parametrize(
    ("api", "element", "named"),
    [
        (MESSAGES, turn("assistant", result("a")), "tool_result"),
        (MESSAGES, turn("user", use()), "tool_use"),
        (RESPONSES, {"type": "compaction", "encrypted_content": "AAAA"}, "compaction"),
        (MESSAGES, turn("assistant", IMAGE), "image"),
        (RESPONSES, turn("developer", INPUT_IMAGE), "input_image"),
        (RESPONSES, call(type="local_shell_call"), "local_shell_call"),
        (RESPONSES, turn("system", {"type": "input_file"}), "input_file"),
        (RESPONSES, {"content": "a"}, "role"),
        (RESPONSES, call(call_id=None), "call_id"),
        (RESPONSES, cases.output("a", None), "call_id"),
        (RESPONSES, {"type": "reasoning", "encrypted_content": packed("So.")[:-1]}, "encrypted_content"),
        (MESSAGES, turn("user"), "content"),
        (MESSAGES, turn("user", {"type": "document"}), "source"),
        (MESSAGES, turn("user", {"type": "hologram"}), "hologram"),
        (MESSAGES, turn("user", result("a", None)), "tool_use_id"),
        (CHAT, {"role": "user"}, "content"),
        (CHAT, {"role": "tool", "content": "a"}, "tool_call_id"),
        (CHAT, {"role": "assistant", "audio": {"id": "a"}}, "audio"),
        (CHAT, turn("system", {"type": "image_url"}), "image_url"),
    ],
)
def test_what_cannot_reach_the_model_is_refused_by_name(api, element, named):
    with pytest.raises(Refusal) as refusal:
        messages(api, [ASK, element])
    assert refusal.value.status == 400 and f"'{named}'" in refusal.value.message


def texts(api, elements):
    """The text of the last message, and the files that were left out."""
    request = decoded(api, elements)
    content = groups(request)[-1][1][-1]["content"]
    whole = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    return whole, request.left_out_files


def document(kind, title=None, **source):
    return {"type": "document", "title": title, "source": {"type": kind, **source}}


FOUND = {"type": "search_result", "source": "notes/1", "title": "Gate", "content": [text("a"), text("b")]}
UNREAD_PDF = "(application/pdf) was left out, because this model cannot read it.]"


@pytest.mark.parametrize(
    ("block", "shown", "files"),
    [
        (document("text", "Ferry", data="At nine."), "<document>\nTitle: Ferry\nAt nine.\n</document>", []),
        (document("content", content=[text("a"), text("b")]), "<document>\na\nb\n</document>", []),
        (FOUND, "<search_result>\nTitle: Gate\nSource: notes/1\na\nb\n</search_result>", []),
        *(
            (given, f"<document>\n[A file {UNREAD_PDF}\n</document>", ["application/pdf"])
            for given in (document("base64", media_type="application/pdf", data="JVBE"), document("url"))
        ),
    ],
)
def test_documents_and_search_results_are_text(block, shown, files):
    for element in (turn("user", text("See."), block), turn("user", result([text("See."), block]))):
        assert texts(MESSAGES, [element]) == (f"See.\n{shown}", files)


@pytest.mark.parametrize(
    ("name", "opening", "data", "unread"),
    [
        ("a.txt", "data:text/plain;base64,", "é\r\n".encode(), None),
        ("a.txt", "", "é\r\n".encode("utf-8-sig"), None),
        ("a.csv", "data:text/csv;base64,", "é\r\n".encode("utf-16"), None),
        ("a.txt", "data:text/plain;charset=windows-1252;base64,", "é\r\n".encode("cp1252"), None),
        ("a.pdf", "data:application/pdf;base64,", b"%PDF-1.4", "application/pdf"),
        ("a.pdf", "", b"%PDF-1.4", "application/pdf"),
        ("a.zip", "", b"PK\3\4\0", "application/zip"),
        ("a", "", b"", "application/octet-stream"),
    ],
)
def test_a_file_is_its_text_or_else_a_note(name, opening, data, unread):
    file = {"filename": name, "file_data": opening + base64.encodebytes(data).decode()}
    note = f"[The file {name} ({unread}) was left out, because this model cannot read it.]"
    wanted = (note, [unread]) if unread else (f"<document>\nTitle: {name}\né\r\n\n</document>", [])
    assert texts(CHAT, [turn("user", {"type": "file", "file": file})]) == wanted
    assert texts(RESPONSES, [turn("user", {"type": "input_file", **file})]) == wanted
    assert texts(RESPONSES, [cases.output([{"type": "input_file", **file}])]) == wanted


@pytest.mark.parametrize(
    ("api", "element"),
    [
        *((MESSAGES, turn(role, text("4"), text("9"))) for role in ("system", "user", "assistant")),
        *((RESPONSES, turn(role, text("4"), text("9"))) for role in ("developer", "user", "assistant")),
        (MESSAGES, turn("user", result([text("4"), text("9")]))),
        (RESPONSES, cases.output([text("4"), text("9")])),
    ],
)
def test_texts_do_not_run_together(api, element):
    assert texts(api, [element])[0] == "4\n9"


def test_reasoning_is_read_in_its_fullest_form():
    def read(*content, **fields):
        item = cases.reasoning(*content, summary=["short", "brief"]) | fields
        return messages(RESPONSES, [item])[0]["reasoning_content"]

    assert read("é, in full", encrypted_content=packed("other")) == "é, in full"
    assert read(encrypted_content=packed("é, in full")) == "é, in full"
    assert read(encrypted_content="gAAAAB") == "short\nbrief"


def test_the_older_function_messages_are_calls_and_results():
    called = {"name": "read", "arguments": "{broken"}
    older = [
        {"role": "assistant", "function_call": called},
        {"role": "function", "name": "read", "content": "a"},
    ]
    calling, answer = messages(CHAT, older)
    assert calling["tool_calls"] == [{"id": answer["tool_call_id"], "type": "function", "function": called}]
    assert (answer["role"], answer["content"]) == ("tool", "a")


@pytest.mark.parametrize("api", [MESSAGES, RESPONSES])
def test_a_tool_that_is_redefined_and_restored_is_the_restored_one(api):
    def adding(name, description):
        if api is RESPONSES:
            return {"type": "additional_tools", "tools": [function(name, description=description)]}
        definition = {**cases.READ, "name": name, "description": description}
        return turn(
            "system", {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}
        )

    request = decoded(
        api, [ASK, adding("a", "old"), adding("b", "b"), adding("a", "new"), adding("a", "old")]
    )
    groups(request)
    functions = [tool["function"] for tool in request.add_tools(request.read_tools()).functions]
    assert [(f["name"], f["description"]) for f in functions] == [("a", "old"), ("b", "b")]
