"""Responses as the client gets them: a stream of events, or one whole response."""

import functools
import time
from typing import Any

import msgspec
import orjson

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import CALLS, REASONING, Call, CallState, Run

from ...compat.overflow import ContextOverflow
from ..base import Reply
from ..blanks import BlankFilter
from ..conversion import DONE, dumps, event, new_id
from .output_items import (
    COMPLETED,
    IN_PROGRESS,
    INCOMPLETE,
    MessageItem,
    OutputItem,
    ReasoningItem,
    call_item,
)
from .text_logprobs import TextLogprobs
from .tools import Origins

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_encode = msgspec.json.Encoder().encode


def _error(refusal: Refusal) -> dict[str, str]:
    """Return a failed response's error. Codex retries any code but `invalid_prompt` and an overflow's."""
    if isinstance(refusal, ContextOverflow):
        message = f"Your input exceeds the context window of this model. {refusal.message}"
        return {"code": "context_length_exceeded", "message": message}
    code = "invalid_prompt" if refusal.status < 499 else "server_error"
    return {"code": "rate_limit_exceeded" if refusal.status == 429 else code, "message": refusal.message}


class ResponsesWriter:
    """The `ReplyWriter` of Responses. One item is open at a time, in the model's order.

    Args:
        echo: The fields of the response that repeat the request, but for the tools.
        has_summary: Whether the request asks to see the reasoning.
        is_encrypted: Whether it asks for the reasoning's `encrypted_content`.

    Attributes:
        id: The response's.
        output: Its items so far.
    """

    streams_overflow = True  # as OpenAI does, and only then does Codex compact

    def __init__(
        self, echo: dict[str, Any], origins: Origins, reply: Reply, *, has_summary: bool, is_encrypted: bool
    ) -> None:
        self.id = new_id("resp")
        self.output: list[dict[str, Any]] = []
        self._echo = _encode({"id": self.id, "created_at": int(time.time()), **echo})[:-1]
        self._origins, self._reply, self._without_blanks = origins, reply, BlankFilter()
        self._reasoning = functools.partial(ReasoningItem, has_summary=has_summary, is_encrypted=is_encrypted)
        self._logprobs = TextLogprobs(reply, reply.log) if reply.log and reply.log.has_logprobs else None
        self._sequence = 0
        self._is_streamed = False
        self._kind = ""  # of the open item
        self._item: OutputItem | None = None
        self._delta = b""  # its delta event, with blanks for the sequence number and the text

    def begin(self) -> bytes:
        self._is_streamed = True
        response = self._response(IN_PROGRESS)
        return b"".join([*self._announce("created", response), *self._announce(IN_PROGRESS, response)])

    def write(self, runs: list[Run]) -> bytes:
        events: list[bytes] = []
        for kind, value in self._without_blanks(runs):
            if kind == CALLS:
                events += map(self._write_call, value)
                continue
            if kind != self._kind:
                events.append(self._open(kind, self._reasoning() if kind == REASONING else MessageItem()))
            events.append(self._add(value))
        return b"".join(events)

    def keep_alive(self) -> bytes:
        return b"".join(self._announce(IN_PROGRESS, self._response(IN_PROGRESS)))

    def end(self, runs: list[Run]) -> bytes:
        status = self._status()
        events = self.write(runs), self._close(status)
        return b"".join([*events, *self._announce(status, self._response(status)), DONE])

    def fail(self, refusal: Refusal) -> bytes:
        events = self._close(INCOMPLETE)
        return b"".join([events, *self._announce("failed", self._response("failed", _error(refusal))), DONE])

    def whole(self, runs: list[Run]) -> bytes:
        self.write(runs)
        self._close(self._status())
        return b"".join(self._response(self._status()))

    def _write_call(self, call: Call) -> bytes:
        events = self._open(CALLS, call_item(call, self._origins)) if call.is_first else b""
        events += self._add(call.arguments)
        if call.state is CallState.OPEN:
            return events
        return events + self._close(COMPLETED if call.state is CallState.WHOLE else INCOMPLETE)

    def _open(self, kind: str, item: OutputItem) -> bytes:
        events = self._close(COMPLETED)
        self._kind, self._item, self._delta = kind, item, b""
        self.output.append(item.fields)
        if not self._is_streamed:
            return b""
        place = self._place(item)
        if item.delta:
            name, fields = item.delta
            blanks = {"sequence_number": orjson.Fragment(b"%d"), "delta": orjson.Fragment(b"%b")}
            self._delta = event(f"response.{name}", **place, **fields, **blanks)
        events += self._event("output_item.added", output_index=place["output_index"], item=item.fields)
        return events + b"".join([self._event(name, **place, **fields) for name, fields in item.opening()])

    def _add(self, text: str) -> bytes:
        assert self._item
        if self._logprobs and isinstance(item := self._item, MessageItem):
            item.logprobs += (logprobs := self._logprobs.entries(item.add(text)))
            fields = {"content_index": 0, "delta": text, "logprobs": logprobs}
            return self._event("output_text.delta", **self._place(item), **fields) if self._delta else b""
        if self._logprobs:
            self._logprobs.skip(text)
        if not ((shown := self._item.add(text)) and self._delta):
            return b""
        self._sequence += 1
        return self._delta % (self._sequence - 1, orjson.dumps(shown))

    def _close(self, status: str) -> bytes:
        """Finish the open item, if there is one."""
        item, self._item, self._kind = self._item, None, ""
        closing = item.finish(status) if item else []
        if not (item and self._is_streamed):
            return b""
        place = self._place(item)
        events = b"".join([self._event(name, **place, **fields) for name, fields in closing])
        return events + self._event("output_item.done", output_index=place["output_index"], item=item.fields)

    def _place(self, item: OutputItem) -> dict[str, Any]:
        """Return the fields by which events name the last item."""
        return {"item_id": item.fields["id"], "output_index": len(self.output) - 1}

    def _event(self, name: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return event(f"response.{name}", sequence_number=self._sequence - 1, **fields)

    def _announce(self, state: str, response: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """Return the pieces of an event that holds the whole response, so that they are copied only once."""
        name = state.encode()
        head = b'event: response.%b\ndata: {"type":"response.%b","sequence_number":%d,"response":'
        self._sequence += 1
        return head % (name, name, self._sequence - 1), *response, b"}\n\n"

    def _status(self) -> str:
        return INCOMPLETE if self._reply.finish_reason in _INCOMPLETE_REASONS else COMPLETED

    def _response(self, status: str, error: dict[str, str] | None = None) -> tuple[bytes, ...]:
        reason = _INCOMPLETE_REASONS.get(self._reply.finish_reason or "")
        state: dict[str, Any] = {
            "status": status,
            "completed_at": int(time.time()) if status == COMPLETED else None,
            "error": error,
            "incomplete_details": {"reason": reason} if status == INCOMPLETE else None,
            "output": self.output,
            "usage": self._usage() if status in (COMPLETED, INCOMPLETE) else None,
        }
        if status in (COMPLETED, INCOMPLETE) and (nvext := self._reply.extensions(is_last=True)):
            state["nvext"] = nvext
        return self._echo, b',"tools":', self._origins.echo, b",", dumps(state)[1:]

    def _usage(self) -> dict[str, Any]:
        usage = self._reply.usage()
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached or 0, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": reasoning or 0},
            "total_tokens": usage["total_tokens"],
        }
