"""Requests of Messages and Responses, and their replies in a form that two frontends can be compared in."""

import collections
import json
import re

from tests.support.families import CASES

LONG = 'A line with "quotes", a tab\t and Zürich 🙂.\n' * 6  # long enough to stay in the body
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
CLOSED = {**SCHEMA, "required": ["path"], "additionalProperties": False}
ASK = {"role": "user", "content": "Read it."}
MARK = {"cache_control": {"type": "ephemeral"}}


def client_request(name):
    """The path, headers and body that a real client sent, with text of the recorded lengths."""
    recorded = (CASES / "clients" / f"{name}.json").read_text()
    case = json.loads(re.sub(r"<(\d+) chars>", lambda m: ("Some text. " * 2000)[: int(m[1])], recorded))
    return case["path"], case["headers"], case["body"]


def turn(role, *content):
    return {"role": role, "content": list(content)}


# Messages


def text(value, **fields):
    return {"type": "text", "text": value, **fields}


def thinking(value):
    return {"type": "thinking", "thinking": value, "signature": "s"}


def use(id="c1", **fields):
    return {
        "type": "tool_use",
        "id": id,
        "name": "read",
        "input": {"path": LONG, "é": [1.50, None]},
        **fields,
    }


def result(content, id="c1", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


READ = {"name": "read", "description": "Read a file.", "input_schema": SCHEMA}
AGENT_TURNS = [
    turn("user", text("a"), text(LONG, **MARK)),
    {"role": "system", "content": LONG},
    turn("system", text("s"), text("t")),
    turn("assistant", thinking(LONG), thinking("u"), text("x"), text(LONG), use(), thinking("v"), use("c2")),
    turn("user", text("p"), result([text("a"), text(LONG)], is_error=True), result(None, "c2"), text("q")),
    turn("assistant", thinking(""), {"type": "redacted_thinking", "data": "x"}, use(input={})),
    turn("user", result(LONG, **MARK)),
    turn("assistant", thinking("t"), thinking(""), thinking("u")),
    turn("user", text("")),
    {"role": "assistant", "content": ""},
    ASK,
]
MESSAGE_HISTORIES = [
    {"messages": AGENT_TURNS, "tools": [READ], "system": [text("x"), text(LONG, **MARK)]},
    {"messages": AGENT_TURNS[:5]},
]
MESSAGES = [
    {"system": ""},
    {"system": [text("x-anthropic-billing-header: v=1;"), text("Be brief.")]},
    {"system": "x-anthropic-billing-header: v=1;"},
    {"tools": []},
    {"tools": [{"name": "read", "input_schema": CLOSED, "strict": True, "defer_loading": True, **MARK}]},
    *({"thinking": {"type": mode, "budget_tokens": 1024}} for mode in ("enabled", "adaptive")),
    {"temperature": 0.3, "top_p": 0.7, "top_k": 0, "stop_sequences": ["END"], "metadata": {}, "unknown": 1},
    {"stop_sequences": [], "nvext": {"cache_salt": "a", "agent_hints": {"priority": 2}}},
    *({"tools": [READ], "tool_choice": {"type": mode}} for mode in ("auto", "none")),
]
GUIDED_MESSAGES = [
    {"tools": [READ], "tool_choice": {"type": "any"}},
    {"tools": [READ], "tool_choice": {"type": "tool", "name": "read"}},
    {"tools": [READ], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    {"output_config": {"format": {"type": "json_schema", "schema": CLOSED}}},
]
BAD_MESSAGES = [
    {"messages": []},
    {"messages": [turn("user")]},
    {"messages": [{"role": "tool", "content": "a"}]},
    {"messages": [turn("user", {"type": "text", "text": 5})]},
    {"messages": [ASK, turn("assistant", use(input=[1]))]},
    {"max_tokens": 0},
    {"max_tokens": None},
    {"stop_sequences": [""]},
    {"tools": [{**READ, "name": "a.b"}]},
    {"tools": [{"name": "read"}]},
    {"tools": [READ], "tool_choice": {"type": "tool", "name": "other"}},
    {"tool_choice": {"type": "any"}},
    {"model": "absent"},
]

# Responses


def part(value, kind="input_text"):
    return {"type": kind, "text": value}


def message(role, *content):
    return {"type": "message", **turn(role, *content)}


def reasoning(*content, summary=()):
    summary = [part(each, "summary_text") for each in summary]
    return {"type": "reasoning", "summary": summary, "content": [part(c, "reasoning_text") for c in content]}


def call(id="c1", **fields):
    arguments = json.dumps({"path": LONG})
    return {"type": "function_call", "call_id": id, "name": "read", "arguments": arguments, **fields}


def output(value, id="c1"):
    return {"type": "function_call_output", "call_id": id, "output": value}


def function(name="read", **fields):
    return {"type": "function", "name": name, "parameters": SCHEMA, **fields}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"Tools of {name}.", "tools": list(tools)}


AGENT_ITEMS = [
    message("developer", part("a"), part(LONG)),
    {"role": "system", "content": "c"},
    message("user", part("a"), part(LONG)),
    message("developer", part("d"), part("e")),
    reasoning(summary=["a", "b"]),
    reasoning(LONG, "d", summary=["unused"]),
    message("assistant", part(LONG, "output_text"), {"type": "refusal", "refusal": "r"}),
    {"role": "assistant", "content": "b"},
    call(),
    reasoning("z"),
    call("c2", arguments="{}"),
    output([part("a"), part(LONG)]),
    output([], "c2"),
    {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "q"}},
    call(),
    output(LONG),
    reasoning("x"),
    {"type": "agent_message", "author": "a", "recipient": "b", "content": [part("x"), part("y")]},
    ASK,
]
CLASHING = [function(), namespace("a.b", function()), namespace("c" * 60, function(), function("stat"))]
ECHOED = {
    "metadata": {"a": "b"},
    "service_tier": "flex",
    "prompt_cache_key": "k",
    "prompt_cache_retention": "24h",
    "safety_identifier": "s",
    "truncation": "auto",
    "parallel_tool_calls": False,
    "text": {"verbosity": "low"},
}
RESPONSE_HISTORIES = [
    {"input": AGENT_ITEMS, "tools": [function()], "instructions": LONG},
    {"input": AGENT_ITEMS[2:13]},
    {"input": AGENT_ITEMS[:9]},
    {"input": [ASK, call(namespace="a.b"), output("a"), call(), output("b")], "tools": CLASHING},
]
RESPONSES = [
    {"input": LONG, "instructions": ""},
    {"instructions": LONG, "max_tokens": 30},
    {"tools": []},
    {"tools": [function(parameters=CLOSED, strict=True, description="Read."), function("f", strict=False)]},
    *({"reasoning": {"effort": effort, "summary": "auto"}} for effort in ("none", "high")),
    {"chat_template_kwargs": {"enable_thinking": False}, "unknown": 1},
    {"temperature": 0.25, "top_p": 0.5, "max_output_tokens": 50, "user": "u", **ECHOED},
    {"nvext": {"cache_salt": "a", "agent_hints": {"priority": 2}}},
    *({"tools": [function()], "tool_choice": mode} for mode in ("auto", "none")),
]
GUIDED_RESPONSES = [
    {"tools": [function()], "tool_choice": "required"},
    {"tools": CLASHING, "tool_choice": {"type": "function", "name": "read"}},
    {"tools": CLASHING, "tool_choice": {"type": "function", "name": "stat"}},
    {"text": {"format": {"type": "json_object"}}},
    {"text": {"format": {"type": "json_schema", "name": "n", "schema": CLOSED, "strict": True}}},
]
BAD_RESPONSES = [
    {"input": []},
    {"input": [{"content": "a"}]},
    {"input": [ASK, {"type": "function_call_output", "output": "a"}]},
    {"instructions": 5},
    {"max_output_tokens": 0},
    {"max_output_tokens": 5, "max_tokens": 5},
    {"chat_template_args": {}, "chat_template_kwargs": {}},
    {"tools": [function("a.b")]},
    {"tools": [function()], "tool_choice": {"type": "function", "name": "other"}},
    {"tool_choice": "required"},
    {"model": "absent"},
]

# Replies

_IDS = re.compile(r"\b(msg|toolu|resp|rs|fc)_[0-9a-f]{32}|(call)-[0-9a-f-]{36}")
_TIMES = re.compile(r'(?<=ted_at":)\d+')
_DELTA_TEXTS = ("text", "thinking", "partial_json")


def comparable(reply):
    """A whole reply or a list of events, with ids numbered, times zeroed and neighbouring deltas joined."""
    numbers = collections.defaultdict(dict)

    def numbered(match):
        kind = match[1] or match[2]
        return f"{kind}{numbers[kind].setdefault(match[0], len(numbers[kind]))}"

    reply = _IDS.sub(numbered, reply)
    reply = _TIMES.sub("0", reply).replace(',"cache_write_tokens":0', "")
    if reply.startswith("{"):
        return json.loads(reply)
    *frames, done, rest = reply.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    events = []
    for number, frame in enumerate(frames):
        name, data = re.fullmatch("event: (.*)\ndata: (.*)", frame).groups()
        event = json.loads(data)
        assert event["type"] == name and event.pop("sequence_number", number) == number
        if name == "message_start":  # stock guesses it
            del event["message"]["usage"]["input_tokens"]
        if name == "content_block_delta":  # the counts depend on how the text was cut
            event["usage"] = sorted(event["usage"].keys() - {"cache_read_input_tokens"})
        if not (events and _join_delta(events[-1], event)):
            events.append(event)
    return events


def _join_delta(earlier, event):
    if "delta" not in event or {**earlier, "delta": None} != {**event, "delta": None}:
        return False
    if isinstance(event["delta"], str):
        earlier["delta"] += event["delta"]
        return True
    key = next((key for key in _DELTA_TEXTS if key in event["delta"]), None)
    if key in earlier["delta"]:
        earlier["delta"][key] += event["delta"][key]
    return key in earlier["delta"]
