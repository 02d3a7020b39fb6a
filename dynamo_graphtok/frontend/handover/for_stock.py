"""Take out of a request what stock Dynamo refuses from coding agents, before it is handed over.

Without this, one file would end a Codex session, which always offers `web_search`, or a Claude Code session
that has searched for a tool.
"""

import re
from collections.abc import Callable

import msgspec
from msgspec import Raw, Struct

from ..apis.base import UNREADABLE, Api
from ..apis.messages import MESSAGES
from ..apis.messages.blocks import with_references_as_text
from ..apis.raw_json import NULL, raw_fields
from ..apis.responses import RESPONSES
from ..apis.responses.tools import CUSTOM, FUNCTION, SEARCH

Rewritten = tuple[bytes, tuple[str, ...]]  # a body, and the types of the hosted tools that it lost

_NO_CONTENT = re.compile(rb'"content"\s*:\s*(?:null|\[\])')
_ASSISTANT, _NOTHING = Raw(b'"assistant"'), (NULL, Raw(b"[]"))


class _ToolKind(Struct):
    type: str | None = None
    execution: str | None = None


_list = msgspec.json.Decoder(list[Raw] | None).decode
_objects = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_kind = msgspec.json.Decoder(_ToolKind).decode


def for_stock(api: Api, body: bytes) -> Rewritten:
    """Return the body to hand over. One that cannot be read stays as it is, and stock words the error."""
    rewrite = {MESSAGES.name: _messages_for_stock, RESPONSES.name: _responses_for_stock}.get(
        api.name, _chat_for_stock
    )
    try:
        return rewrite(body)
    except UNREADABLE:
        return body, ()


def _chat_for_stock(body: bytes) -> Rewritten:
    """Put "" for an assistant's null or [] content, on which many templates fail."""
    if not _NO_CONTENT.search(body):
        return body, ()
    fields = raw_fields(body)
    messages = _objects(fields.get("messages", b"[]"))
    empty = [each for each in messages if each.get("role") == _ASSISTANT and each.get("content") in _NOTHING]
    if not empty:
        return body, ()
    for message in empty:
        message["content"] = Raw(b'""')
    fields["messages"] = Raw(msgspec.json.encode(messages))
    return msgspec.json.encode(fields), ()


def _messages_for_stock(body: bytes) -> Rewritten:
    """Leave out the server tools of a Messages request, and turn its tool references into text."""
    fields = raw_fields(body)
    left_out = _leave_out(fields, lambda tool: tool.type not in (None, "custom"))
    if has_references := b'"tool_reference"' in body:
        turns = [with_references_as_text(turn) for turn in _list(fields.get("messages", b"null")) or ()]
        fields["messages"] = Raw(msgspec.json.encode(turns))
    return msgspec.json.encode(fields) if left_out or has_references else body, left_out


def _responses_for_stock(body: bytes) -> Rewritten:
    """Leave out the hosted tools of a Responses request."""

    def is_hosted(tool: _ToolKind) -> bool:
        return (
            tool.execution != "client"
            if tool.type == SEARCH
            else tool.type not in (FUNCTION, CUSTOM, "namespace")
        )

    fields = raw_fields(body)
    left_out = _leave_out(fields, is_hosted)
    return msgspec.json.encode(fields) if left_out else body, left_out


def _leave_out(fields: dict[str, Raw], is_hosted: Callable[[_ToolKind], bool]) -> tuple[str, ...]:
    """Remove the hosted tools, unless there are no others: stock then refuses the request."""
    kept = []
    left_out: dict[str, None] = {}
    for tool in _list(fields.get("tools", b"null")) or ():
        if (kind := _kind(tool)).type and is_hosted(kind):
            left_out[kind.type] = None
        else:
            kept.append(tool)
    if not (kept and left_out):
        return ()
    fields["tools"] = Raw(msgspec.json.encode(kept))
    return tuple(left_out)
