"""Messages and Responses through real Dynamo: stock is the oracle, and the official SDKs read the replies."""

import json

import anthropic
import openai
import pytest

from dynamo_graphtok.local import Cluster, Model, Script
from tests.frontend.apis import agent_cases as cases
from tests.frontend.apis.agent_cases import ASK, READ, comparable, function, namespace, result, text, turn
from tests.support.families import expected, folder, reference
from tests.support.pair import ANTHROPIC, CHAT, QUIET, RESPONSES, Pair, ask

# It shows all that a template is given, reasoning_content included.
ECHO = (
    "{# reasoning_content #}{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}\n{% endfor %}"
    "{{ enable_thinking }}|{{ thinking }}|{{ thinking_mode }}|{{ reasoning_effort }}"
)
BASE = {
    ANTHROPIC: {"model": "qwen3", "max_tokens": 200, "messages": [ASK]},
    RESPONSES: {"model": "qwen3", "input": [ASK], "store": False},
}
WITH_TOOLS = {
    ANTHROPIC: {"tools": [READ]},
    RESPONSES: {"tools": [function(), namespace("fs", function("stat"))], "reasoning": {"summary": "auto"}},
}
LEFT_OUT = "x-graphtok-tools-left-out"
each_api = pytest.mark.parametrize("path", [ANTHROPIC, RESPONSES])
each_way = pytest.mark.parametrize("stream", [True, False])


def written(name="read", **arguments):
    arguments = json.dumps(arguments or {"path": "é.txt"}, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(scope="module")
def cluster_pair():
    parsers = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    models = [
        Model("qwen3", folder("qwen3"), structural_tag={"scope": "always"}, **parsers),
        Model("echo", folder("smollm2"), chat_template=ECHO, tool_call_parser="hermes"),
        Model(
            "switches", folder("smollm2"), chat_template=ECHO.rpartition("%}")[2] + "|{{ preserve_thinking }}"
        ),
    ]
    with Cluster({**QUIET, "DYN_STRIP_ANTHROPIC_PREAMBLE": "1"}) as cluster:
        yield Pair(cluster, models)


@pytest.fixture
def pair(cluster_pair):
    cluster_pair.worker.play(Script([1000]))
    return cluster_pair


def play(pair, reply, **options):
    pair.worker.play(Script(expected("qwen3", reply), **{"tokens_per_chunk": 1, **options}))


def same_reply(pair, path, body):
    ours, theirs = (ask(port, path, {**BASE[path], **body}) for port in (pair.ours, pair.stock))
    assert ours.status == theirs.status, ours.text
    assert comparable(ours.text) == comparable(theirs.text)
    return ours


def prompt(pair, path, body):
    answer, (request,) = pair.sent(pair.ours, path, {**BASE[path], **body})
    assert (answer.status, answer.handover) == (200, None)
    return reference("qwen3").decode(request["token_ids"], skip_special_tokens=False)


@pytest.mark.parametrize(
    ("model", "path", "bodies"),
    [
        ("echo", ANTHROPIC, cases.MESSAGES),
        ("echo", RESPONSES, cases.RESPONSES),
        ("qwen3", ANTHROPIC, cases.MESSAGES),
        ("qwen3", RESPONSES, cases.RESPONSES),
    ],
)
def test_the_worker_gets_what_stock_sends(pair, model, path, bodies):
    for body in bodies:
        pair.same({**BASE[path], **body, "model": model}, path, {"x-dynamo-session-id": "s"})


def same_but_for_line_breaks(pair, path, body, headers=(), for_stock=None):
    """Stock lets neighbouring texts run together."""
    answer, ours = pair.sent(pair.ours, path, {**body, "model": "echo"}, headers)
    _, theirs = pair.sent(pair.stock, path, {**(for_stock or body), "model": "echo"}, headers)
    for (request,) in (ours, theirs):
        request["token_ids"] = reference("smollm2").decode(request["token_ids"]).replace("\\n", "")
    assert (ours, answer.handover) == (theirs, None)
    return answer


@pytest.mark.parametrize(
    ("path", "bodies"), [(ANTHROPIC, cases.MESSAGE_HISTORIES), (RESPONSES, cases.RESPONSE_HISTORIES)]
)
def test_histories_convert_as_on_stock(pair, path, bodies):
    for body in bodies:
        same_but_for_line_breaks(pair, path, {**BASE[path], **body}, {"x-dynamo-session-id": "s"})


@pytest.mark.parametrize("model", ["qwen3", "echo"])
@pytest.mark.parametrize(
    ("path", "bodies"), [(ANTHROPIC, cases.GUIDED_MESSAGES), (RESPONSES, cases.GUIDED_RESPONSES)]
)
def test_forced_calls_and_structured_output(pair, model, path, bodies):
    for body in bodies:
        pair.same({**BASE[path], **body, "model": model}, path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"conversation": "conv_1"}, "stores no conversations"), ({"background": True}, "in the background")],
)
def test_what_responses_lacks_is_refused(pair, fields, cause):
    answer = ask(pair.ours, RESPONSES, BASE[RESPONSES] | fields)
    assert answer.status == 400 and cause in answer.text


@pytest.mark.parametrize(
    ("path", "name", "elements"),
    [(ANTHROPIC, "messages", cases.AGENT_TURNS), (RESPONSES, "input", cases.AGENT_ITEMS)],
)
def test_a_conversation_that_grows_and_shrinks(pair, path, name, elements):
    for count in [*range(1, len(elements) + 1), 6, 2]:
        body = {**WITH_TOOLS[path], "model": "echo", name: elements[:count]}
        resumed, alone = (
            prompt(pair, path, {**body, "cache_salt": salt}) for salt in ("growing", str(count))
        )
        assert resumed == alone


@pytest.mark.parametrize(
    ("path", "bodies"), [(ANTHROPIC, cases.BAD_MESSAGES), (RESPONSES, cases.BAD_RESPONSES)]
)
def test_bad_requests_get_stocks_errors(pair, path, bodies):
    for body in bodies:
        ours, theirs = (ask(port, path, {**BASE[path], **body}) for port in (pair.ours, pair.stock))
        assert ours.status == theirs.status >= 400
        assert json.loads(ours.text)["error"]["message"]


@each_way
def test_responses_echo_the_request(pair, stream):
    for body in cases.RESPONSES + cases.GUIDED_RESPONSES[-2:]:
        assert same_reply(pair, RESPONSES, {**body, "stream": stream}).status == 200


@each_api
@each_way
@pytest.mark.parametrize(
    ("reply", "options"),
    [
        ('Plain "text" 🙂\n', {"cached_tokens": 3}),
        ("So", {"cached_tokens": 0, "finish_reason": "length"}),
        (written("stat"), {}),
        ("So", {"finish_reason": "content_filter"}),
    ],
)
def test_the_client_gets_what_stock_sends(pair, path, stream, reply, options):
    play(pair, reply, **options)
    answer = same_reply(pair, path, {**WITH_TOOLS[path], "stream": stream})
    assert answer.handover is None
    assert answer.status == 200


@each_way
def test_stop_sequences(pair, stream):
    play(pair, "<think>Hm.</think>One END two")
    assert (
        'stop_sequence":"END'
        in same_reply(pair, ANTHROPIC, {"stop_sequences": ["END"], "stream": stream}).text
    )


def test_claude_code(pair):
    path, headers, body = cases.client_request("claude_code")
    same_but_for_line_breaks(pair, path, {**body, "output_config": None}, headers)
    # Stock refuses a turn of reasoning and calls alone, because Qwen3's template needs a text.
    thought = body["messages"][2]["content"][0]["thinking"]
    assert f"<think>\n{thought}\n</think>\n\n<tool_call>" in prompt(pair, ANTHROPIC, body)


def test_codex_is_served_without_its_hosted_tool(pair):
    path, headers, body = cases.client_request("codex")
    answer = same_but_for_line_breaks(pair, path, body, headers, {**body, "tools": body["tools"][:-1]})
    assert answer.headers[LEFT_OUT] == "web_search"


@pytest.mark.parametrize(
    ("client", "route"),
    [
        ("claude_code", "count_tokens"),
        ("claude_code_count_tokens", "count_tokens"),
        ("codex", "input_tokens"),
    ],
)
def test_counts_are_exact(pair, client, route):
    path, headers, body = cases.client_request(client)
    path = RESPONSES if path == RESPONSES else ANTHROPIC
    _, (request,) = pair.sent(pair.ours, path, {"max_tokens": 1, **body}, headers)
    body.pop("max_tokens", None)
    answer, got = pair.sent(pair.ours, f"{path}/{route}", body, headers)
    assert (json.loads(answer.text)["input_tokens"], got) == (len(request["token_ids"]), [])


@pytest.mark.parametrize(
    ("path", "hosted", "choice"),
    [
        (ANTHROPIC, {"type": "web_search_20250305", "name": "search"}, {"type": "tool", "name": "search"}),
        (RESPONSES, {"type": "web_search"}, {"type": "web_search"}),
    ],
)
def test_a_hosted_tool_is_left_out_unless_it_is_needed(pair, path, hosted, choice):
    tools = [*WITH_TOOLS[path]["tools"], hosted]
    assert prompt(pair, path, {"tools": tools}) == prompt(pair, path, {"tools": tools[:-1]})
    assert ask(pair.ours, path, {**BASE[path], "tools": tools}).headers[LEFT_OUT] == hosted["type"]
    for body in ({"tools": [hosted]}, {"tools": tools, "tool_choice": choice}):
        answer = ask(pair.ours, path, {**BASE[path], **body})
        assert answer.status == 400 and f"hosted tool '{hosted['type']}'" in answer.text


KEEP_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [
        (ANTHROPIC, {"output_config": {"effort": "low"}}, "|||low|"),
        (
            ANTHROPIC,
            {"output_config": {"effort": "low"}, "thinking": {"type": "disabled"}},
            "False|False|disabled|none|",
        ),
        (ANTHROPIC, {"context_management": KEEP_ALL}, "||||True"),
        (RESPONSES, {"reasoning": {"context": "all_turns"}}, "||||True"),
        (CHAT, {"chat_template_kwargs": {"thinking_mode": "chat"}}, "False|False|disabled||"),
    ],
)
def test_switches_for_thinking_reach_the_template(pair, path, body, ending):
    body = {**BASE.get(path, BASE[ANTHROPIC]), **body, "model": "switches"}
    answer, (request,) = pair.sent(pair.ours, path, body)
    assert (reference("smollm2").decode(request["token_ids"]), answer.handover) == (ending, None)


@pytest.mark.parametrize(
    ("path", "final", "fields"),
    [
        (ANTHROPIC, turn("assistant", cases.thinking("Hm."), text("It is")), {}),
        (CHAT, {"role": "assistant", "content": "It is"}, {"continue_final_message": True}),
        (CHAT, {"role": "assistant", "content": "It is", "partial": True}, {}),
    ],
)
def test_a_final_message_is_continued(pair, path, final, fields):
    answer, (request,) = pair.sent(pair.ours, path, {**BASE[ANTHROPIC], "messages": [ASK, final], **fields})
    assert reference("qwen3").decode(request["token_ids"], False).endswith("</think>\n\nIt is")
    assert answer.handover is None


PDF = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"}


@pytest.mark.parametrize(
    ("path", "name", "file"),
    [
        (ANTHROPIC, "messages", {"type": "image", "source": {"type": "url", "url": "a.png"}}),
        (RESPONSES, "input", {"type": "input_image", "image_url": "a.png"}),
        (CHAT, "messages", {"type": "image_url", "image_url": {"url": "a.png"}}),
        (ANTHROPIC, "messages", {"type": "document", "source": {"type": "url", "url": "a.pdf"}}),
        (RESPONSES, "input", {"type": "input_file", **PDF}),
        (CHAT, "messages", {"type": "file", "file": PDF}),
    ],
)
def test_a_file_that_no_worker_can_read_is_named_on_every_turn(pair, path, name, file):
    def header(elements):
        answer, (request,) = pair.sent(pair.ours, path, {"model": "qwen3", "max_tokens": 9, name: elements})
        named = answer.headers["x-graphtok-files-left-out"]
        assert (f"({named}) was left out" in reference("qwen3").decode(request["token_ids"])) == bool(named)
        assert (answer.handover, request.get("multi_modal_data")) == (None, None)
        return named

    kind = "image" if "image" in file["type"] else "application/pdf"
    more = [{"role": "assistant", "content": cases.LONG}, ASK] * 4
    for count in (0, 1, 2):
        assert header([ASK, *more, turn("user", file), *more * count]) == kind
    assert header([ASK, *more]) is None


def anthropic_reply(pair, stream, **request):
    with anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{pair.ours}", api_key="none", max_retries=0
    ) as client:
        if not stream:
            return client.messages.create(model="qwen3", max_tokens=200, **request)
        with client.messages.stream(model="qwen3", max_tokens=200, **request) as events:
            return events.get_final_message()


def openai_reply(pair, stream, **request):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{pair.ours}/v1", api_key="none", max_retries=0) as client:
        if not stream:
            return client.responses.create(model="qwen3", **request)
        with client.responses.stream(model="qwen3", **request) as events:
            return events.get_final_response()


@each_way
def test_anthropics_sdk_reads_a_turn_and_sends_it_back(pair, stream):
    play(pair, f"<think>Hm.</think>Reading.{written()}")
    reply = anthropic_reply(pair, stream, messages=[ASK], tools=[READ])
    blocks = {block.type: block for block in reply.content}
    assert (blocks["thinking"].thinking, blocks["text"].text) == ("Hm.", "Reading.")
    assert (blocks["tool_use"].name, blocks["tool_use"].input) == ("read", {"path": "é.txt"})
    assert reply.stop_reason == "tool_use"
    answer = turn("user", result("contents", blocks["tool_use"].id))
    messages = [ASK, turn("assistant", *(block.to_dict() for block in reply.content)), answer]
    seen = prompt(pair, ANTHROPIC, {"messages": messages, "tools": [READ]})
    assert f"Hm.\n</think>\n\nReading.\n{written()}" in seen and "contents" in seen


@each_way
def test_openais_sdk_reads_a_turn_and_sends_it_back(pair, stream):
    patch = '*** Begin Patch\n+    say("é")\n'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    tools = [namespace("fs", function()), {"type": "custom", "name": "apply_patch", "format": grammar}]
    calls = [written(), written("apply_patch", input=patch)]
    play(pair, f"<think>Hm.</think>Reading.{''.join(calls)}")
    reply = openai_reply(pair, stream, input=[ASK], tools=tools, reasoning={"summary": "auto"})
    items = {item.type: item for item in reply.output}
    read, patching = items["function_call"], items["custom_tool_call"]
    assert (items["reasoning"].content[0].text, reply.output_text) == ("Hm.", "Reading.")
    assert (read.namespace, read.name, json.loads(read.arguments)) == ("fs", "read", {"path": "é.txt"})
    assert (patching.name, patching.input) == ("apply_patch", patch)
    outputs = [
        cases.output("contents", read.call_id),
        {"type": "custom_tool_call_output", "call_id": patching.call_id, "output": "patched"},
    ]
    history = [ASK, *(item.to_dict(warnings=False) for item in reply.output), *outputs]
    seen = prompt(pair, RESPONSES, {"input": history, "tools": tools})
    assert "Hm.\n</think>\n\nReading.\n" + "\n".join(calls) in seen
    assert all(piece in seen for piece in ("start: hunk+", "contents", "patched"))


@each_way
def test_a_forced_custom_tool(pair, stream):
    play(pair, written("sketch", input="a\n  b"))
    choice = {"type": "custom", "name": "sketch"}
    (call,) = openai_reply(pair, stream, input="Draw.", tools=[choice, function()], tool_choice=choice).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "sketch", "a\n  b")


@each_way
def test_tools_that_a_search_found_can_be_called_in_later_turns(pair, stream):
    tools = [
        {
            "type": "tool_search",
            "execution": "client",
            "description": "Find tools.",
            "parameters": cases.SCHEMA,
        }
    ]
    play(pair, written("tool_search", path="calendar"))
    (search,) = openai_reply(pair, stream, input=[ASK], tools=tools).output
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"path": "calendar"},
    )
    found = [namespace("calendar", function("book", description="Book a room.", defer_loading=True))]
    history = [
        ASK,
        search.to_dict(),
        {"type": "tool_search_output", "call_id": search.call_id, "tools": found},
    ]
    play(pair, written("calendar__book"))
    for _ in range(4):  # the later ones skip the search's items
        pair.worker.forget()
        (booking,) = openai_reply(pair, stream, input=history, tools=tools).output
        assert (booking.namespace, booking.name) == ("calendar", "book")
        (request,) = pair.worker.requests()
        assert "Book a room." in reference("qwen3").decode(request["token_ids"])
        assert "calendar__book" in json.dumps(request["sampling_options"])  # the grammar allows the call
        history += [booking.to_dict(warnings=False), cases.output("booked", booking.call_id)]


def test_tool_references_and_additions_reach_the_prompt(pair):
    found = [text("Found one."), {"type": "tool_reference", "tool_name": "read"}]
    definition = {
        "type": "tool_definition",
        "definition": {**READ, "name": "stat", "description": "Size it."},
    }
    addition = turn("system", {"type": "tool_addition", "tool": definition})
    messages = [ASK, turn("assistant", cases.use()), turn("user", result(found)), addition]
    seen = prompt(pair, ANTHROPIC, {"messages": messages, "tools": [READ]})
    wanted = ("Found one.\nThe tool read is now available.", "The tool stat is now available.", "Size it.")
    assert all(piece in seen for piece in wanted)
