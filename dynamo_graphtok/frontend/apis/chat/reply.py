"""Chat completions as the client gets them: a stream of chunks, or one whole reply."""

import time
import uuid
from typing import Any

import orjson

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import CALLS, CONTENT, REASONING, Call, Run

from ...compat.switches import Switches
from ..base import Reply
from ..openai_errors import error_object
from ..settings import Settings

_DONE = b"data: [DONE]\n\n"


def _event(data: dict[str, Any], name: bytes = b"") -> bytes:
    return b"%bdata: %b\n\n" % (name and b"event: %b\n" % name, orjson.dumps(data))


def _call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id or f"call-{uuid.uuid4()}", "type": "function", "function": function}


class ChatWriter:
    """The `ReplyWriter` of chat completions. Reasoning, text and calls never share a chunk."""

    streams_overflow = False

    def __init__(self, settings: Settings, reply: Reply, switches: Switches) -> None:
        self._reply, self._switches = reply, switches
        self._header = {
            "id": f"chatcmpl-{reply.id}",
            "created": int(time.time()),
            "model": settings.model,
            "object": "chat.completion.chunk",
        }
        options = settings.stream_options
        self._ends_with_usage = switches.always_usage or bool(options and options.include_usage)
        self._always_has_usage = self._ends_with_usage and bool(options and options.continuous_usage_stats)
        self._names_stop = bool(settings.nvext and "stop_reason" in (settings.nvext.extra_fields or ()))
        self._has_begun = False
        self._call_count = 0
        self._undispatched_reasoning: list[str] = []

    def begin(self) -> bytes:
        return b""

    def write(self, runs: list[Run]) -> bytes:
        return b"".join([self._events(kind, value) for kind, value in runs])

    def keep_alive(self) -> bytes:
        return _event(self._chunk({}, None))

    def end(self, runs: list[Run]) -> bytes:
        kind, value = runs[-1] if runs else (None, None)
        events = self.write(runs[:-1]) + self._events(kind, value, self._reply.finish_reason)
        if self._ends_with_usage:
            events += _event({**self._header, "choices": [], "usage": self._reply.usage()})
        return events + _DONE

    def fail(self, refusal: Refusal) -> bytes:
        """The response's own status is 200 by now, so `code` holds the failure's, as on Dynamo."""
        return _event({"error": error_object(refusal) | {"code": refusal.code or refusal.status}}) + _DONE

    def whole(self, runs: list[Run]) -> bytes:
        def joined(wanted: str) -> str:
            return "".join([value for kind, value in runs if kind == wanted])

        message: dict[str, Any] = {"content": joined(CONTENT) or None, "refusal": None, "role": "assistant"}
        if calls := [_call(call) for kind, calls in runs if kind == CALLS for call in calls]:
            message["tool_calls"] = calls
        if reasoning := joined(REASONING):
            message[self._switches.reasoning_field] = reasoning
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": self._reply.finish_reason,
            "logprobs": None,
        }
        whole = {**self._header, "object": "chat.completion", "choices": [choice]}
        return orjson.dumps(whole | {"usage": self._reply.usage()} | self._extensions())

    def _extensions(self) -> dict[str, Any]:
        if self._names_stop and self._reply.stop_reason is not None:
            return {"nvext": {"stop_reason": self._reply.stop_reason}}
        return {}

    def _events(self, kind: str | None, value: Any, finish_reason: str | None = None) -> bytes:
        """Return the chunk for one run of output or none, after any dispatch events."""
        delta: dict[str, Any] = {}
        if kind == CALLS:
            delta["tool_calls"] = [
                {"index": n, **_call(call)} for n, call in enumerate(value, self._call_count)
            ]
            self._call_count += len(value)
        elif kind is not None:
            delta[self._switches.reasoning_field if kind == REASONING else "content"] = value
        events = b""
        if self._switches.tool_dispatch:
            for call in delta.get("tool_calls", ()):
                events += _event({"choice_index": 0, "tool_call": call}, b"tool_call_dispatch")
        if self._switches.reasoning_dispatch:
            if kind == REASONING:
                self._undispatched_reasoning.append(value)
            if self._undispatched_reasoning and (kind != REASONING or finish_reason):
                reasoning, self._undispatched_reasoning = "".join(self._undispatched_reasoning), []
                events += _event({"index": 0, "reasoning_content": reasoning}, b"reasoning_dispatch")
        return events + _event(self._chunk(delta, finish_reason))

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        if not self._has_begun:
            self._has_begun, delta["role"] = True, "assistant"
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, "logprobs": None}
        chunk = {**self._header, "choices": [choice]}
        if self._always_has_usage:
            chunk["usage"] = self._reply.usage()
        return chunk | self._extensions() if finish_reason else chunk
