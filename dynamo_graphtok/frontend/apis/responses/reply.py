"""Responses as the client gets them: a stream of events, or one whole response."""

import contextlib
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import msgspec
import orjson

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import CALLS, CONTENT, REASONING, Call, Run

from ...compat.overflow import ContextOverflow
from ..base import Reply
from ..conversion import DONE, arguments_object, event, new_id
from .tools import CUSTOM, FUNCTION, SEARCH, Origin, Origins

Item = dict[str, Any]

_COMPLETED, _INCOMPLETE, _IN_PROGRESS = "completed", "incomplete", "in_progress"
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
# By a call's type: the field that streams, and the name of its events.
_STREAMED = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
_TEXT_EVENTS = {REASONING: "response.reasoning_text", CONTENT: "response.output_text"}
_encode = msgspec.json.Encoder().encode


def _part(kind: str, text: str) -> dict[str, Any]:
    if kind == REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "annotations": [], "logprobs": [], "text": text}


def _text_item(kind: str, content: list[dict[str, Any]], status: str) -> Item:
    if kind == REASONING:
        return {"type": "reasoning", "id": new_id("rs"), "summary": [], "content": content, "status": status}
    return {"type": "message", "content": content, "id": new_id("msg"), "role": "assistant", "status": status}


def _free_text(arguments: str) -> str:
    """Return a custom tool's input: the call's only argument, or else everything that the model wrote."""
    with contextlib.suppress(ValueError):
        (value,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
        return value
    return arguments


def _error(refusal: Refusal) -> dict[str, str]:
    """Return a failed response's error. Codex retries any code but `invalid_prompt` and an overflow's."""
    if isinstance(refusal, ContextOverflow):
        message = f"Your input exceeds the context window of this model. {refusal.message}"
        return {"code": "context_length_exceeded", "message": message}
    code = "invalid_prompt" if refusal.status < 499 else "server_error"
    return {"code": "rate_limit_exceeded" if refusal.status == 429 else code, "message": refusal.message}


@dataclass(slots=True)
class _OpenText:
    """A message or reasoning item that is being streamed."""

    item: Item
    place: dict[str, Any]  # the fields by which events name it
    delta: bytes  # its delta event, with blanks for the sequence number and the text
    pieces: list[str] = field(default_factory=list)


class ResponsesWriter:
    """The `ReplyWriter` of Responses.

    Reasoning ends at the first text or call. The one message and the calls stay open until the reply ends.
    `echo` has the fields of the response that repeat the request, but for the tools.
    """

    streams_overflow = True  # as OpenAI does, and only then does Codex compact

    def __init__(
        self, echo: dict[str, Any], origins: Origins, reply: Reply, *, shows_reasoning: bool
    ) -> None:
        self.id = new_id("resp")
        self._echo = _encode({"id": self.id, "created_at": int(time.time()), **echo})[:-1]
        self._origins, self._reply, self._shows_reasoning = origins, reply, shows_reasoning
        self._sequence = 0
        self.output: list[Item] = []
        self._open: dict[str, _OpenText] = {}
        self._calls: list[int] = []  # their indexes in the output

    def begin(self) -> bytes:
        response = self._response(_IN_PROGRESS)
        return b"".join([*self._announce("created", response), *self._announce(_IN_PROGRESS, response)])

    def write(self, runs: list[Run]) -> bytes:
        events = []
        for kind, value in runs:
            if kind != REASONING:
                if REASONING in self._open:
                    events.append(self._close_text(REASONING, _COMPLETED))
            elif not self._shows_reasoning:
                continue
            if kind == CALLS:
                events += map(self._open_call, value)
                continue
            if kind not in self._open:
                events.append(self._open_text(kind))
            text = self._open[kind]
            text.pieces.append(value)
            events.append(text.delta % (self._sequence, orjson.dumps(value)))
            self._sequence += 1
        return b"".join(events)

    def keep_alive(self) -> bytes:
        return b"".join(self._announce(_IN_PROGRESS, self._response(_IN_PROGRESS)))

    def end(self, runs: list[Run]) -> bytes:
        events, status = self.write(runs), self._status()
        events += self._close_text(REASONING, status)
        if status == _COMPLETED:
            events += self._close_calls() + self._close_text(CONTENT, status)
        elif self.output:
            # The last item is the incomplete one, unless the reply ended inside a call, which became text.
            in_text = self._reply.reader.cut_short or self.output[-1]["type"] == "message"
            if not in_text:
                self.output[-1]["status"] = status
            events += self._close_text(CONTENT, status if in_text else _COMPLETED) + self._close_calls()
        return b"".join([events, *self._announce(status, self._response(status)), DONE])

    def fail(self, refusal: Refusal) -> bytes:
        error = _error(refusal)
        events = self._close_text(REASONING, _INCOMPLETE) + self._close_text(CONTENT, _INCOMPLETE)
        events += self._close_calls()
        return b"".join([events, *self._announce("failed", self._response("failed", error)), DONE])

    def whole(self, runs: list[Run]) -> bytes:
        output, status = self.output, self._status()
        reasoning = "".join([value for kind, value in runs if kind == REASONING])
        text = "".join([value for kind, value in runs if kind == CONTENT])
        calls = [self._call_item(call) for kind, calls in runs if kind == CALLS for call in calls]
        if reasoning and self._shows_reasoning:
            output.append(_text_item(REASONING, [_part(REASONING, reasoning)], _COMPLETED))
        output += calls
        if text or not output:
            output.append(_text_item(CONTENT, [_part(CONTENT, text)], _COMPLETED))
        output[-1]["status"] = status
        return b"".join(self._response(status))

    def _event(self, name: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return event(name, sequence_number=self._sequence - 1, **fields)

    def _announce(self, state: str, response: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """Return the pieces of an event that holds the whole response, so that they are copied only once."""
        name = state.encode()
        head = b'event: response.%b\ndata: {"type":"response.%b","sequence_number":%d,"response":'
        self._sequence += 1
        return head % (name, name, self._sequence - 1), *response, b"}\n\n"

    def _status(self) -> str:
        return _INCOMPLETE if self._reply.finish_reason in _INCOMPLETE_REASONS else _COMPLETED

    def _response(self, status: str, error: dict[str, str] | None = None) -> tuple[bytes, ...]:
        reason = _INCOMPLETE_REASONS.get(self._reply.finish_reason or "")
        state = {
            "status": status,
            "completed_at": int(time.time()) if status == _COMPLETED else None,
            "error": error,
            "incomplete_details": {"reason": reason} if status == _INCOMPLETE else None,
            "output": self.output,
            "usage": self._usage() if status in (_COMPLETED, _INCOMPLETE) else None,
        }
        return self._echo, b',"tools":', self._origins.echo, b",", orjson.dumps(state)[1:]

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

    def _open_text(self, kind: str) -> bytes:
        item, index = _text_item(kind, [], _IN_PROGRESS), len(self.output)
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        delta = event(
            f"{_TEXT_EVENTS[kind]}.delta",
            sequence_number=orjson.Fragment(b"%d"),
            **place,
            delta=orjson.Fragment(b"%b"),
            **({"logprobs": []} if kind == CONTENT else {}),
        )
        self.output.append(item)
        self._open[kind] = _OpenText(item, place, delta)
        added = self._event("response.output_item.added", output_index=index, item=item)
        return added + self._event("response.content_part.added", **place, part=_part(kind, ""))

    def _close_text(self, kind: str, status: str) -> bytes:
        if (opened := self._open.pop(kind, None)) is None:
            return b""
        text, item, place = "".join(opened.pieces), opened.item, opened.place
        item |= {"content": [part := _part(kind, text)], "status": status}
        logprobs: dict[str, Any] = {"logprobs": []} if kind == CONTENT else {}
        return (
            self._event(f"{_TEXT_EVENTS[kind]}.done", **place, text=text, **logprobs)
            + self._event("response.content_part.done", **place, part=part)
            + self._event("response.output_item.done", output_index=place["output_index"], item=item)
        )

    def _call_item(self, call: Call) -> Item:
        """Return a finished call, of the type and with the name that the client gave the tool."""
        origin = self._origins.by_function.get(call.name) or Origin(FUNCTION, None, call.name)
        item: Item
        if origin.kind == SEARCH:
            arguments = arguments_object(call.arguments)
            item = {
                "type": "tool_search_call",
                "id": new_id("ts"),
                "execution": "client",
                "arguments": arguments,
            }
        elif origin.kind == CUSTOM:
            item = {"type": "custom_tool_call", "id": new_id("ctc"), "input": _free_text(call.arguments)}
        else:
            item = {"type": "function_call", "id": new_id("fc"), "arguments": call.arguments}
        if origin.kind != SEARCH:
            item["name"] = origin.name
        if origin.namespace is not None:
            item["namespace"] = origin.namespace
        return item | {"call_id": call.id or f"call-{uuid.uuid4()}", "status": _COMPLETED}

    def _open_call(self, call: Call) -> bytes:
        item, index = self._call_item(call), len(self.output)
        self.output.append(item)
        self._calls.append(index)
        begun = {**item, "status": _IN_PROGRESS}
        if item["type"] not in _STREAMED:
            return self._event("response.output_item.added", output_index=index, item=begun)
        key, name = _STREAMED[item["type"]]
        added = self._event("response.output_item.added", output_index=index, item=begun | {key: ""})
        return added + self._event(f"{name}.delta", item_id=item["id"], output_index=index, delta=item[key])

    def _close_calls(self) -> bytes:
        events = []
        for index in self._calls:
            item = self.output[index]
            if item["type"] in _STREAMED:
                key, name = _STREAMED[item["type"]]
                fields = {key: item[key]} | ({"name": item["name"]} if key == "arguments" else {})
                events.append(self._event(f"{name}.done", item_id=item["id"], output_index=index, **fields))
            events.append(self._event("response.output_item.done", output_index=index, item=item))
        return b"".join(events)
