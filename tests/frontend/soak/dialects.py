"""Write a conversation as each API's request, and read that API's reply from its events or its one body."""

import collections
import dataclasses
import json

from tests.chat.rendering.cases import says
from tests.frontend.soak.conversations import Reply
from tests.support.pair import ANTHROPIC, CHAT, RESPONSES

COMPLETIONS = "/v1/completions"
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
_TOOL = {"name": "write", "parameters": _SCHEMA}


@dataclasses.dataclass
class Choice:
    text: str = ""
    arguments: list[str] = dataclasses.field(default_factory=list)  # in the pieces in which they came
    call_id: str = "call"
    logprobs: int = 0
    is_finished: bool = False

    @property
    def reply(self):
        return Reply(self.text, json.loads("".join(self.arguments) or '{"text": null}')["text"])


class Received:
    def __init__(self):
        self.choices = collections.defaultdict(Choice)
        self.prompt_tokens = self.response_id = None


def _arguments(reply):
    return json.dumps({"text": reply.written})


def chat_request(conversation):
    messages = [says("system", conversation.manual), says("user", conversation.question)]
    for reply, heard, call_id in conversation.exchanges:
        messages += [said := says("assistant", reply.text), answer := says("user", heard)]
        if reply.written:
            function = {"name": "write", "arguments": _arguments(reply)}
            said["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
            answer |= {"role": "tool", "tool_call_id": call_id}
    return {"messages": messages, "tools": [{"type": "function", "function": _TOOL}]}


def messages_request(conversation):
    messages = [says("user", conversation.question)]
    for reply, heard, call_id in conversation.exchanges:
        said = [{"type": "text", "text": reply.text}]
        if reply.written:
            said.append(
                {"type": "tool_use", "id": call_id, "name": "write", "input": {"text": reply.written}}
            )
            heard = [{"type": "tool_result", "tool_use_id": call_id, "content": heard}]
        messages += [says("assistant", said), says("user", heard)]
    tools = [{"name": "write", "input_schema": _SCHEMA}]
    return {"system": conversation.manual, "messages": messages, "tools": tools}


def responses_request(conversation, previous=None):
    """`previous` is the id of the stored response that gave the conversation's last reply."""
    items = [says("user", conversation.question)]
    for reply, heard, call_id in conversation.exchanges:
        items.append(says("assistant", reply.text))
        if reply.written:
            call = {"call_id": call_id, "name": "write", "arguments": _arguments(reply)}
            items.append({"type": "function_call", **call})
            items.append({"type": "function_call_output", "call_id": call_id, "output": heard})
        else:
            items.append(says("user", heard))
    fields = {"input": items[-1:], "previous_response_id": previous} if previous else {"input": items}
    return {"instructions": conversation.manual, "tools": [{"type": "function", **_TOOL}], **fields}


def _read_choices(event, received):
    if event.get("usage"):
        received.prompt_tokens = event["usage"]["prompt_tokens"]
    for given in event["choices"]:
        choice, logprobs = received.choices[given["index"]], given.get("logprobs") or {}
        message = given.get("delta") or given.get("message") or {"content": given.get("text")}
        choice.text += message.get("content") or ""
        for call in message.get("tool_calls") or ():
            choice.arguments.append(call["function"].get("arguments", ""))
            choice.call_id = call.get("id") or choice.call_id
        choice.logprobs += len(logprobs.get("content") or logprobs.get("tokens") or ())
        choice.is_finished |= given.get("finish_reason") in ("stop", "tool_calls")


def _read_message(event, received):
    choice, message, delta = received.choices[0], event.get("message", event), event.get("delta", {})
    if "content" in message:
        received.prompt_tokens = message["usage"]["input_tokens"]
        received.prompt_tokens += message["usage"].get("cache_read_input_tokens") or 0
    for block in message.get("content") or [event.get("content_block", delta)]:
        choice.text += block.get("text", "")
        choice.arguments.append(
            json.dumps(block["input"]) if block.get("input") else block.get("partial_json", "")
        )
        choice.call_id = block.get("id", choice.call_id)
    choice.is_finished |= (delta or message).get("stop_reason") in ("end_turn", "tool_use")


def _read_response(event, received):
    choice, response = received.choices[0], event.get("response", event)
    if event.get("type") == "response.output_text.delta":
        choice.text += event["delta"]
    elif event.get("type") == "response.function_call_arguments.delta":
        choice.arguments.append(event["delta"])
    elif response.get("status") == "completed":
        whole = Choice(is_finished=True)
        for item in response["output"]:
            whole.text += "".join(part["text"] for part in item.get("content", ()))
            whole.arguments.append(item.get("arguments", ""))
            whole.call_id = item.get("call_id", whole.call_id)
        assert response is event or choice.reply == whole.reply
        whole.arguments = choice.arguments or whole.arguments
        received.choices[0], received.response_id = whole, response["id"]
        received.prompt_tokens = response["usage"]["input_tokens"]


_READERS = {
    CHAT: _read_choices,
    COMPLETIONS: _read_choices,
    ANTHROPIC: _read_message,
    RESPONSES: _read_response,
}


def read(path, page, is_stream):
    """Return what a reply with status 200 says, or None if it ends with an error."""
    pieces = [line[6:] for line in page.split(b"\n") if line.startswith(b"data: {")] if is_stream else [page]
    received = Received()
    for event in map(json.loads, pieces):
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            return None
        _READERS[path](event, received)
    return received
