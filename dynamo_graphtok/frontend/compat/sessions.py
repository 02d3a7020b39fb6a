"""The agent session that Dynamo reads from a request's headers and passes to the worker."""

from typing import Any

from multidict import CIMultiDictProxy

from .switches import is_true

# The headers that name a session and its parent, in Dynamo's order of preference.
_SESSIONS = (
    ("x-dynamo-session-id", "x-dynamo-parent-session-id"),
    ("x-claude-code-session-id", "x-claude-code-parent-agent-id"),
    ("thread-id", "x-codex-parent-thread-id"),
    ("x-session-id", "x-parent-session-id"),
)
_COPIED_PREFIXES = ("x-claude-code-", "x-codex-")
_COPIED = ("thread-id", "x-openai-subagent", "x-openai-memgen-request", "x-session-id", "x-parent-session-id")
_FALSE = ("0", "false", "off", "no")
_MAX_COPIED_BYTES, _MAX_COPIED_VALUES = 16 << 10, 64


def agent_context(headers: CIMultiDictProxy[str]) -> dict[str, Any] | None:
    """Return the worker request's `agent_context`, or None if the headers name no session.

    Like Dynamo, this passes over the values that are not ASCII or that do not fit its limits.
    """

    def value(name: str) -> str:
        return text.strip() if (text := headers.get(name, "")).isascii() else ""

    header, parent_header = next((pair for pair in _SESSIONS if value(pair[0])), ("", ""))
    if not header:
        return None
    session, parent = value(header), value(parent_header)
    if header == "x-claude-code-session-id":
        root, session = session, value("x-claude-code-agent-id") or session
        parent = "" if session == root else root if parent in ("", session) else parent
    names = (*_COPIED, "session-id") if value("thread-id") else _COPIED
    agent_headers: dict[str, list[str]] = {}
    room, count = _MAX_COPIED_BYTES, 0
    for name, text in headers.items():
        is_wanted = (name := name.lower()) in names or name.startswith(_COPIED_PREFIXES)
        if is_wanted and text.isascii() and len(name + text) <= room and count < _MAX_COPIED_VALUES:
            agent_headers.setdefault(name, []).append(text)
            room, count = room - len(name + text), count + 1
    final = value("x-dynamo-session-final").lower()
    return {
        "session_id": session,
        "parent_session_id": parent if parent not in ("", session) else None,
        "session_final": False if final in _FALSE else is_true(final) or None,
        "agent_headers": agent_headers,
    }


def input_trigger(role: str) -> str:
    """Return Dynamo's name for what prompted a turn, given the role of its last message."""
    return {"user": "user_message", "tool": "tool_result"}.get(role, "other")
