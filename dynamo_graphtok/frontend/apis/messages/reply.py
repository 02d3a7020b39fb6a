"""Messages as the client gets them: a stream of events, one whole message, or an error."""

from collections.abc import Iterator
from typing import Any

import orjson

from dynamo_graphtok.chat.call_ids import carrying
from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import CALLS, CONTENT, REASONING, Call, CallState, Run

from ...compat.overflow import ContextOverflow
from ..base import Reply, UnknownModel
from ..blanks import BlankFilter
from ..conversion import DONE, arguments_object, event, new_id

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    415: "invalid_request_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_EMPTY_BLOCKS = {
    REASONING: {"type": "thinking", "thinking": "", "signature": ""},
    CONTENT: {"type": "text", "text": ""},
}
_DELTAS = {
    REASONING: b'"thinking_delta","thinking"',
    CONTENT: b'"text_delta","text"',
    CALLS: b'"input_json_delta","partial_json"',
}
_SIGNATURE = b'"signature_delta","signature"'
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":%b:%b},"usage":%b}\n\n'
)


def error_body(refusal: Refusal) -> dict[str, Any]:
    """Return the JSON of an error response, as Dynamo gives it on Anthropic's routes."""
    return {"type": "error", "error": _error(refusal)}


def _error(refusal: Refusal) -> dict[str, str]:
    message = refusal.message
    if isinstance(refusal, UnknownModel):
        message = f"Model '{refusal.name}' not found"
    elif isinstance(refusal, ContextOverflow):
        message = _overflow_message(refusal)
    return {"type": _ERROR_TYPES.get(refusal.status, "api_error"), "message": message}


def _overflow_message(overflow: ContextOverflow) -> str:
    """Claude Code reads these words and numbers, and then compacts or lowers `max_tokens`."""
    if not overflow.reply_tokens:
        return f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.limit} maximum"
    return (
        "input length and `max_tokens` exceed context limit: "
        f"{overflow.prompt_tokens} + {overflow.reply_tokens} > {overflow.limit}, "
        "decrease input length or `max_tokens` and try again"
    )


def _tool_use(call: Call, arguments: Any) -> dict[str, Any]:
    return {
        "type": "tool_use",
        "id": new_id("toolu") + carrying(call.id),
        "name": call.name,
        "input": arguments,
    }


class MessagesWriter:
    """The `ReplyWriter` of Messages. One content block is open at a time, in the model's order."""

    streams_overflow = False

    def __init__(self, model: str, reply: Reply) -> None:
        self._model, self._reply = model, reply
        self._index, self._without_blanks = -1, BlankFilter()
        self._open: str | None = None

    def begin(self) -> bytes:
        usage = {
            "input_tokens": self._reply.prompt_tokens,
            "output_tokens": 0,
            "cache_creation_input_tokens": 0,
        }
        return event("message_start", message=self._message([], {"stop_reason": None}) | {"usage": usage})

    def write(self, runs: list[Run]) -> bytes:
        counts = self._usage()
        counts["total_tokens"] = sum(counts.values())
        usage = orjson.dumps(counts)
        events: list[bytes] = []
        for kind, value in self._without_blanks(runs):
            if kind == CALLS:
                for call in value:
                    events += self._write_call(call, usage)
                continue
            if kind != self._open:
                events += self._start(kind, _EMPTY_BLOCKS[kind], usage)
            events.append(self._delta(_DELTAS[kind], value, usage))
        return b"".join(events)

    def keep_alive(self) -> bytes:
        return event("ping")

    def end(self, runs: list[Run]) -> bytes:
        usage = self._usage()
        return b"".join(
            [
                self.write(runs),
                self._stop(orjson.dumps({**usage, "total_tokens": sum(usage.values())})),
                event("message_delta", delta=self._ending(), usage=usage),
                event("message_stop"),
                DONE,
            ]
        )

    def fail(self, refusal: Refusal) -> bytes:
        return event("error", error=_error(refusal)) + DONE

    def whole(self, runs: list[Run]) -> bytes:
        blocks: list[dict[str, Any]] = []
        for kind, value in self._without_blanks(runs):
            if kind == CALLS:
                blocks += [_tool_use(call, arguments_object(call.arguments)) for call in value]
            else:
                blocks.append({**_EMPTY_BLOCKS[kind], _EMPTY_BLOCKS[kind]["type"]: value})
        return orjson.dumps(self._message(blocks, self._ending()))

    def _write_call(self, call: Call, usage: bytes) -> Iterator[bytes]:
        """A broken call's block stays open, since a client may run a call as soon as its block stops."""
        text = call.arguments
        if call.is_first:
            yield from self._start(CALLS, _tool_use(call, {}), usage)
            if call.state is CallState.WHOLE and isinstance(wrapped := arguments_object(text), dict):
                text = orjson.dumps(wrapped).decode()
        if text:
            yield self._delta(_DELTAS[CALLS], text, usage)
        if call.state is CallState.WHOLE:
            yield self._stop(usage)

    def _start(self, kind: str, block: dict[str, Any], usage: bytes) -> tuple[bytes, bytes]:
        stop = self._stop(usage)
        self._index, self._open = self._index + 1, kind
        return stop, event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: bytes, text: str, usage: bytes) -> bytes:
        return _DELTA % (self._index, kind, orjson.dumps(text), usage)

    def _stop(self, usage: bytes) -> bytes:
        """Close the open block, if there is one. Clients need a signature, so thinking gets Dynamo's."""
        kind, self._open = self._open, None
        if kind is None:
            return b""
        signature = self._delta(_SIGNATURE, "erased", usage) if kind == REASONING else b""
        return signature + event("content_block_stop", index=self._index)

    def _message(self, content: list[dict[str, Any]], ending: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self._model,
            "stop_reason": ending["stop_reason"],
            "stop_sequence": ending.get("stop_sequence"),
            "usage": self._usage(),
        }

    def _ending(self) -> dict[str, Any]:
        reply = self._reply
        if reply.finish_reason == "stop" and isinstance(reply.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_reason}
        return {"stop_reason": _STOP_REASONS.get(reply.finish_reason or "")}

    def _usage(self) -> dict[str, int]:
        """Anthropic counts cached tokens apart from `input_tokens`."""
        reply = self._reply
        prompt_tokens = reply.worker_usage.get("prompt_tokens", reply.prompt_tokens)
        usage = {
            "input_tokens": prompt_tokens,
            "output_tokens": reply.reader.token_count,
            "cache_creation_input_tokens": 0,
        }
        details = reply.worker_usage.get("prompt_tokens_details")
        if details and (cached := min(details.get("cached_tokens") or 0, prompt_tokens)):
            usage |= {"input_tokens": prompt_tokens - cached, "cache_read_input_tokens": cached}
        return usage
