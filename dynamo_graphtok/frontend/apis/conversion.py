"""What Messages and Responses share: the tools and turns of chat completions, and server-sent events."""

import contextlib
import os
from typing import Any

import msgspec
import orjson

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import IMAGE

from .base import UNREADABLE, Message, Toolset

Content = str | list[dict[str, str]]

NAME_BYTES = 400  # about what the tables of a `Toolset.origins` hold for one name
DONE = b"data: [DONE]\n\n"

_MAX_ADDITIONS = 1024


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None = None
) -> dict[str, Any]:
    """Return a tool as chat completions give it."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {
        "type": "function",
        "function": {key: value for key, value in fields.items() if value is not None},
    }


def named_choice(name: str) -> dict[str, Any]:
    """Return the `tool_choice` of chat completions that forces one function."""
    return {"type": "function", "function": {"name": name}}


def hosted_refusal(kind: str, problem: str) -> Refusal:
    """Refuse a request that depends on a tool which runs on its vendor's servers."""
    return Refusal(400, f"No worker can run the hosted tool '{kind}', and {problem}.")


def require_own_tool(tools: Toolset) -> None:
    """Refuse a request that has no tool once the hosted ones are left out."""
    if tools.left_out and not tools.functions:
        raise hosted_refusal(tools.left_out[0], "the request has no other tool")


def missing(field: str, place: str) -> Refusal:
    return Refusal(400, f"'{field}' is required in {place}.")


def additions_to_apply(added_tools: list[bytes]) -> list[bytes]:
    """Shorten a list of additions in which some repeat.

    Applied in order, the result leaves each tool in the place of its first definition, with its last one.
    """
    first = [*dict.fromkeys(added_tools)]
    if len(first) > _MAX_ADDITIONS:
        raise Refusal(400, f"The conversation adds tools more than {_MAX_ADDITIONS} times.")
    last = [*dict.fromkeys(reversed(added_tools))][::-1]
    return first if first == last else first + last


def latest_definitions(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep one tool of each name: the last, in the place of the first."""
    return [*{tool["function"]["name"]: tool for tool in functions}.values()]


def past_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def as_parts(pieces: list[Any]) -> list[dict[str, str]]:
    """Return texts and media as a list of parts."""
    return [{"type": "text", "text": piece} if type(piece) is str else piece for piece in pieces]


def text_or_parts(pieces: list[Any]) -> Content:
    """Join texts into one, as lines, unless there is an image among them."""
    return as_parts(pieces) if IMAGE in pieces else "\n".join(pieces)


def tool_message(call_id: str, content: Content) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def assistant_message(content: str, reasoning: list[str], calls: list[dict[str, Any]]) -> Message:
    """Return an assistant's turn. `reasoning` has the text before each call, and then that after the last."""
    message: Message = {"role": "assistant", "content": content} if content else {"role": "assistant"}
    if any(reasoning):
        message["reasoning_content"] = reasoning if calls else reasoning[0]
    if calls:
        message["tool_calls"] = calls
    return message


def arguments_object(arguments: str) -> Any:
    """Return a call's arguments for orjson to write as an object on one line. Other text becomes `input`."""
    with contextlib.suppress(*UNREADABLE):
        if (compact := msgspec.json.format(arguments, indent=-1)).startswith("{"):
            return orjson.Fragment(compact)
    return {"input": arguments}


def dumps(value: Any) -> bytes:
    """Return JSON, in which numpy's arrays of ids are lists, and a `Raw` stays as it is."""
    return orjson.dumps(value, _fragment, orjson.OPT_SERIALIZE_NUMPY)


def _fragment(raw: msgspec.Raw) -> orjson.Fragment:
    return orjson.Fragment(bytes(memoryview(raw)))


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(16).hex()}"


def event(name: str, /, **fields: Any) -> bytes:
    """Return a server-sent event whose data has its name as `type`."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), orjson.dumps({"type": name, **fields}))
