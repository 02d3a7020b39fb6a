"""One message of a Messages request: from its content blocks to the messages of chat completions."""

from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import IMAGE

from ..base import Message, ReadText
from ..conversion import assistant_message, missing, past_call, text_or_parts, tool_message
from ..documents import file_note, framed
from ..raw_json import NULL, QUOTE

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_FOR_ANTHROPIC = ("redacted_thinking", "mcp_tool_listing", "fallback")  # only its servers read these


class _ChangedTool(Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: dict[str, Any] = {}


class _Source(Struct, gc=False):
    type: str
    media_type: str | None = None
    data: Raw = NULL
    content: Raw = NULL


class _Block(Struct, gc=False):
    """A block of any type. Other fields, such as `cache_control`, do not reach the prompt."""

    type: str
    text: Raw = NULL
    thinking: Raw = NULL
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Raw = NULL
    tool_name: str | None = None
    tool: _ChangedTool | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None


class _Turn(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Raw


class _BlocksTurn(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: list[_Block] | str


_blocks_turn = msgspec.json.Decoder(_BlocksTurn).decode
_turn = msgspec.json.Decoder(_Turn).decode
_blocks = msgspec.json.Decoder(list[_Block]).decode
_encode = msgspec.json.Encoder().encode


def read_turn(
    element: memoryview, text: ReadText, added_tools: list[bytes], files: list[str]
) -> list[Message]:
    """Convert one message. Tools that it defines are noted in `added_tools`, and unread files in `files`."""
    if element[-2:-1] == b"]":  # it ends in a list, most likely the blocks: read them in one pass
        whole = _blocks_turn(element)
        role, blocks = whole.role, whole.content
    else:
        turn = _turn(element)
        role, content = turn.role, turn.content
        blocks = text(content) if memoryview(content)[0] == QUOTE else _blocks(content)
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    if role == "assistant":
        return _assistant_turn(blocks, text)
    if not blocks:
        raise Refusal(400, f"The 'content' of a {role} message must have at least one block.")
    if role == "user":
        return _user_turn(blocks, text, added_tools, files)
    lines = [text(b.text) if b.type == "text" else _tool_change(b, role, added_tools) for b in blocks]
    return [{"role": role, "content": "\n".join(lines)}]


def is_prefill(element: Raw) -> bool:
    """Tell whether a final message is the beginning of the reply."""
    if _turn(element).role != "assistant":
        return False
    blocks = _blocks_turn(element).content
    kinds = [] if isinstance(blocks, str) else [block.type for block in blocks]
    return not kinds or not ("tool_use" in kinds or kinds[-1].endswith(("tool_use", "tool_result")))


def has_tool_result(element: Raw) -> bool:
    blocks = _blocks_turn(element).content
    return isinstance(blocks, list) and any(block.type == "tool_result" for block in blocks)


def with_references_as_text(element: Raw) -> Any:
    """Return a message in which the tool references inside tool results are text blocks."""
    if b'"tool_reference"' not in bytes(element):
        return element
    turn = msgspec.json.decode(element)
    for block in _listed(turn):
        for inner in _listed(block):
            if isinstance(inner, dict) and inner.get("type") == "tool_reference":
                inner.update(type="text", text=_availability(inner.pop("tool_name", ""), "now"))
    return turn


def _listed(parent: Any) -> list[Any]:
    content = parent.get("content") if isinstance(parent, dict) else None
    return content if isinstance(content, list) else []


def _user_turn(
    blocks: list[_Block], text: ReadText, added_tools: list[bytes], files: list[str]
) -> list[Message]:
    messages: list[Message] = []
    parts: list[Any] = []
    for block in blocks:
        if block.type == "tool_result":
            if parts:
                messages.append({"role": "user", "content": text_or_parts(parts)})
                parts = []
            if (call_id := block.tool_use_id) is None:
                raise missing("tool_use_id", "a 'tool_result' block")
            given = block.content
            is_text = memoryview(given)[0] == QUOTE
            content = text(given) if is_text else text_or_parts(_pieces(given, text, files, "tool result"))
            messages.append({"role": "tool", "content": content, "tool_call_id": call_id})
        elif block.type == "text":
            parts.append(text(block.text))
        elif block.tool:
            parts.append(_tool_change(block, "user", added_tools))
        else:
            parts += _attachment(block, text, files, "user message")
    if parts:
        messages.append({"role": "user", "content": text_or_parts(parts)})
    return messages


def _pieces(content: Raw, text: ReadText, files: list[str], place: str) -> list[Any]:
    """Return the texts and images in the content of a tool result, a document or a search result."""
    if memoryview(content)[0] == QUOTE:
        return [text(content)]
    pieces: list[Any] = []
    for block in () if content == NULL else _blocks(content):
        if block.type == "text":
            pieces.append(text(block.text))
        elif place == "tool result" or (block.type, place) == ("image", "document"):
            pieces += _attachment(block, text, files, place)
        else:
            raise _unexpected(block, place)
    return pieces


def _attachment(block: _Block, text: ReadText, files: list[str], place: str) -> list[Any]:
    """Return the pieces for a block that is not plain text."""
    match block.type, block.source:
        case "image", _:
            return [IMAGE]
        case "tool_reference", _ if block.tool_name:
            return [_availability(block.tool_name, "now")]
        case "search_result", str(source):
            pieces = _pieces(block.content, text, files, "search result")
            return framed("search_result", pieces, title=block.title, source=source)
        case "document", _Source(type="text", data=data):
            pieces = [text(data)]
        case "document", _Source(type="content", content=content):
            pieces = _pieces(content, text, files, "document")
        case "document", _Source(type=kind, media_type=media_type):
            pieces = [file_note(None, "application/pdf" if kind == "url" else media_type, files)]
        case "container_upload", _:
            return [file_note(None, None, files)]
        case (("document" | "search_result"), _):
            raise missing("source", f"a '{block.type}' block")
        case _:
            raise _unexpected(block, place)
    return framed("document", pieces, title=block.title, context=block.context)


def _assistant_turn(blocks: list[_Block], text: ReadText) -> list[Message]:
    """A hosted tool's result lies inside the turn that called it, so it splits that turn in two."""
    messages: list[Message] = []
    parts: list[str] = []
    thoughts: list[str] = []
    reasoning: list[str] = []
    calls: list[dict[str, Any]] = []
    for block in blocks:
        kind = block.type
        if kind == "text":
            parts.append(text(block.text))
        elif kind in _CALLS:
            if block.id is None or block.name is None:
                raise missing("id" if block.id is None else "name", f"a '{kind}' block")
            calls.append(past_call(block.id, block.name, block.input or {}))
            reasoning.append("\n".join(thoughts) if thoughts else "")
            thoughts.clear()
        elif kind == "thinking":
            if (thought := text(block.thinking)) or thoughts:
                thoughts.append(thought)
        elif kind.endswith("_tool_result"):
            if parts or thoughts or calls:
                messages.append(assistant_message("\n".join(parts), [*reasoning, "\n".join(thoughts)], calls))
                parts, thoughts, reasoning, calls = [], [], [], []
            result = _readable(msgspec.json.decode(block.content))
            content = result if isinstance(result, str) else _encode(result).decode()
            if block.tool_use_id is None:
                raise missing("tool_use_id", f"a '{kind}' block")
            messages.append(tool_message(block.tool_use_id, content))
        elif kind not in _FOR_ANTHROPIC:
            raise _unexpected(block, "assistant message")
    if parts or thoughts or calls or not messages:
        reasoning.append("\n".join(thoughts))
        messages.append(assistant_message("\n".join(parts), reasoning, calls))
    return messages


def _readable(value: Any) -> Any:
    """Return a hosted tool's result without its cache marks and its encrypted fields."""
    if isinstance(value, list):
        return [*map(_readable, value)]
    if not isinstance(value, dict):
        return value
    return {k: _readable(v) for k, v in value.items() if not k.startswith(("encrypted_", "cache_control"))}


def _tool_change(block: _Block, role: str, added_tools: list[bytes]) -> str:
    if block.type not in ("tool_addition", "tool_removal") or block.tool is None:
        raise _unexpected(block, f"{role} message")
    definition = block.tool.definition
    if definition:
        definition.pop("cache_control", None)
        added_tools.append(_encode([definition]))
    if not (name := block.tool.name or definition.get("name")):
        raise missing("name", f"the tool of a '{block.type}' block")
    return _availability(name, "now" if block.type == "tool_addition" else "no longer")


def _availability(name: str, when: str) -> str:
    return f"The tool {name} is {when} available."


def _unexpected(block: _Block, place: str) -> Refusal:
    return Refusal(400, f"A '{block.type}' block cannot be read in this {place}.")
