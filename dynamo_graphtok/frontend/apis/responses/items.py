"""The input items of a Responses request, as the messages of chat completions."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import AUDIO, IMAGE

from ..base import Message, ReadText
from ..conversion import (
    Content,
    as_parts,
    assistant_message,
    missing,
    past_call,
    text_or_parts,
    tool_message,
)
from ..documents import InputFile, file_text
from ..raw_json import NULL, QUOTE
from .encrypted import unpacked
from .tools import SEARCH, Origins, describe_found

Group = tuple[int, list[Message]]

_TEXT_PARTS = frozenset({"input_text", "output_text", "reasoning_text", "summary_text", "text"})
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")


class RefersToStore(Refusal):
    """The request names a stored response or item, which must be put into its input before it is read."""

    def __init__(self) -> None:
        super().__init__(400, "A reference must be an object whose 'id' is a string.", param="input")


class _ItemPart(InputFile, kw_only=True, gc=False):
    type: str
    text: Raw = NULL
    refusal: Raw = NULL


class _Item(Struct, gc=False):
    """An item of any type. Other fields, such as `status`, do not reach the prompt."""

    id: Raw = NULL
    type: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Raw = NULL
    summary: list[_ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: Raw = NULL
    input: str | None = None
    output: Raw = NULL
    tools: Raw = NULL


_item = msgspec.json.Decoder(_Item).decode
_parts = msgspec.json.Decoder(list[_ItemPart]).decode
_object = msgspec.json.Decoder(dict[str, Any]).decode


def read_items(
    elements: Sequence[memoryview],
    text: ReadText,
    origins: Origins,
    added_tools: list[bytes],
    files: list[str],
) -> Iterator[Group]:
    """Convert items. A run of the assistant's reasoning, text and calls is one message, and so one group."""
    count = 0
    content: list[str] = []
    thoughts: list[str] = []
    reasoning: list[str] = []
    calls: list[dict[str, Any]] = []
    for item in map(_item, elements):
        if not (kind := item.type) or kind == "item_reference":
            if is_reference(item):
                raise RefersToStore
            kind = item.type = "message"
        if kind in _CALLS:
            calls.append(_call(item, text, origins))
            reasoning.append("\n".join(thoughts) if thoughts else "")
            thoughts.clear()
        elif kind == "reasoning":
            thoughts += _thoughts(item, text)
        elif kind == "message" and item.role == "assistant":
            content.append(_joined(item.content, text))
        else:
            if count:
                reasoning.append("\n".join(thoughts))
                yield count, [_assistant(content, reasoning, calls)]
                count, content, thoughts, reasoning, calls = 0, [], [], [], []
            if kind in _OUTPUTS:
                if item.call_id is None:
                    raise missing("call_id", f"a '{kind}' item")
                yield 1, [tool_message(item.call_id, _output(item.output, text, files))]
            else:
                yield 1, _other_item(item, text, origins, added_tools, files)
            continue
        count += 1
    if count:
        yield count, [_assistant(content, [*reasoning, "\n".join(thoughts)], calls)]


def is_reference(item: Any) -> bool:
    """Tell an `item_reference`, which need not give its type, from the other items."""
    return item.type == "item_reference" or (item.type is None and item.role is None and item.id != NULL)


def with_opening(groups: Iterator[Group], instructions: str | None) -> Iterator[Group]:
    """Join the instructions and the leading system messages into one, as part of the first group."""
    system = [] if instructions is None else [instructions]
    count, following = 0, []
    for taken, messages in groups:
        count += taken
        if messages and messages[0]["role"] != "system":
            following = messages
            break
        system += [message["content"] for message in messages]
    yield count, [{"role": "system", "content": "\n\n".join(system)}, *following] if system else following
    yield from groups


def _thoughts(item: _Item, text: ReadText) -> list[str]:
    """Return the fullest form of an item's reasoning that can be read."""
    if item.content != NULL and (parts := _parts(item.content)):
        return _texts(parts, text)
    reasoning = unpacked(item.encrypted_content)
    return [reasoning] if reasoning else _texts(item.summary or [], text)


def _assistant(content: list[str], reasoning: list[str], calls: list[dict[str, Any]]) -> Message:
    message = assistant_message("\n".join(filter(None, content)) if content else "", reasoning, calls)
    return message if calls else {"role": "assistant", "content": "", **message}


def _call(item: _Item, text: ReadText, origins: Origins) -> dict[str, Any]:
    call_id, name = item.call_id, item.name
    arguments: str | dict[str, Any]
    if item.type == "function_call":
        if item.arguments is NULL:
            raise missing("arguments", "a 'function_call' item")
        arguments = text(item.arguments)
    elif item.type == "tool_search_call":
        call_id, name, arguments = call_id or SEARCH, SEARCH, _object(item.arguments)
    elif item.input is None:
        raise missing("input", "a 'custom_tool_call' item")
    else:
        arguments = {"input": item.input}
    if call_id is None or name is None:
        raise missing("call_id" if call_id is None else "name", f"a '{item.type}' item")
    return past_call(call_id, origins.function_name(item.namespace, name), arguments)


def _other_item(
    item: _Item, text: ReadText, origins: Origins, added_tools: list[bytes], files: list[str]
) -> list[Message]:
    kind = item.type
    if kind == "message":
        if item.role is None:
            raise missing("role", "a message")
        if item.role != "user":
            return [{"role": "system", "content": _joined(item.content, text)}]
        return [{"role": "user", "content": _user_content(item.content, text, files)}]
    if kind == "agent_message":  # what one of Codex's agents tells another
        return [{"role": "user", "content": _joined(item.content, text)}]
    if kind == "tool_search_output":
        added_tools.append(bytes(item.tools))
        return [tool_message(item.call_id or SEARCH, describe_found(item.tools, origins))]
    if kind == "additional_tools":
        added_tools.append(bytes(item.tools))
    elif kind != "web_search_call":  # its results stayed with the vendor
        raise Refusal(
            400,
            f"An input item of type '{kind}' cannot be given to the model. "
            "Send the conversation itself, as messages, reasoning, tool calls and their outputs.",
        )
    return []


def _user_content(content: Raw, text: ReadText, files: list[str]) -> Content:
    if memoryview(content)[0] == QUOTE:
        return text(content)
    pieces = _pieces(content, text, files)
    return text_or_parts(pieces) if len(pieces) == 1 else as_parts(pieces)


def _output(content: Raw, text: ReadText, files: list[str]) -> Content:
    return text(content) if memoryview(content)[0] == QUOTE else text_or_parts(_pieces(content, text, files))


def _pieces(content: Raw, text: ReadText, files: list[str]) -> list[Any]:
    """Return the texts and images of a user's message or a tool's output."""
    return [text(p.text) if p.type in _TEXT_PARTS else _attachment(p, text, files) for p in _parts(content)]


def _attachment(part: _ItemPart, text: ReadText, files: list[str]) -> Any:
    if part.type == "input_image":
        return IMAGE
    if part.type == "input_file":
        return file_text(part, files)
    if part.type == "input_audio":
        return AUDIO
    return _refusal(part, text)


def _joined(content: Raw, text: ReadText) -> str:
    if memoryview(content)[0] == QUOTE:
        return text(content)
    if len(parts := _parts(content)) == 1 and parts[0].type in _TEXT_PARTS:
        return text(parts[0].text)
    return "\n".join(_texts(parts, text))


def _texts(parts: list[_ItemPart], text: ReadText) -> list[str]:
    return [text(part.text) if part.type in _TEXT_PARTS else _refusal(part, text) for part in parts]


def _refusal(part: _ItemPart, text: ReadText) -> str:
    if part.type != "refusal":
        raise Refusal(
            400,
            f"A part of type '{part.type}' cannot be read here. Any item may have text, and a user's message "
            "or a tool's output may also have images and files.",
        )
    return text(part.refusal)
