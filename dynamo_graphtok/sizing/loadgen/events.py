"""Read a streamed reply of any of the three APIs: its first token, its errors and its end."""

from collections import deque
from typing import Any

import orjson

_TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls", "function_call", "refusal")
_BLOCK_FIELDS = ("text", "thinking", "partial_json")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_FAILURES = ("error", "response.failed")
_PROMPT_TOKENS = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_ENDING_EVENTS = 4  # the finish reason and the usage are among this many last events


class RequestFailed(Exception):
    """The message is the cause, short enough to count failures by."""


class ReplyEvents:
    """Splits a server-sent event stream into events, and parses only those that can matter.

    Those are the events up to the first token, any that mentions an error, and the last few.
    """

    def __init__(self) -> None:
        self.has_token = False
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self._pending = bytearray()
        self._after_cr = self._has_data = self._ended = False
        self._latest: deque[bytearray] = deque(maxlen=_ENDING_EVENTS)

    def feed(self, data: bytes | bytearray) -> None:
        """Take the next bytes of the stream. Raises `RequestFailed` if they complete an error."""
        if not data:
            return
        # A line may end in CR, LF or both, and a read may end between the two.
        after_cr, self._after_cr = self._after_cr, data.endswith(b"\r")
        data = data.removeprefix(b"\n") if after_cr else data
        old_size = len(self._pending)
        self._pending += data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
        if self._pending.find(b"\n\n", max(0, old_size - 1)) < 0:
            return
        needs_reading = not self.has_token or b"error" in self._pending
        *events, self._pending = self._pending.split(b"\n\n")
        self._latest += events
        for event in events if needs_reading else ():
            if not self.has_token or b"error" in event:
                self._read(event)

    def finish(self) -> None:
        """Check the end of the stream. Raises `RequestFailed` unless it held a whole reply with a token."""
        for event in [*self._latest, self._pending]:
            self._read(event)
        if not self._has_data:
            text = b" ".join([*self._latest, self._pending])
            raise RequestFailed(f"the reply is not an event stream: {excerpt(text)}")
        if not self.has_token:
            raise RequestFailed("the reply ended without a token")
        if not self._ended:
            raise RequestFailed("the stream ended before the reply did")

    def _read(self, event: bytearray) -> None:
        fields = [line.partition(b":") for line in event.removeprefix(b"\xef\xbb\xbf").split(b"\n")]
        data = b"\n".join(value for name, _, value in fields if name == b"data").strip()
        if any(name == b"event" and value.strip() == b"error" for name, _, value in fields):
            raise RequestFailed(f"error event in the stream: {excerpt(data)}")
        self._has_data |= bool(data)
        if data == b"[DONE]":
            self._ended = True
        elif data:
            try:
                self._interpret(orjson.loads(data), data)
            except (orjson.JSONDecodeError, AttributeError, TypeError, ValueError):
                raise RequestFailed(f"not a reply's event: {excerpt(data)}") from None

    def _interpret(self, event: dict[str, Any], data: bytes) -> None:
        kind, choices = event.get("type") or "", event.get("choices") or []
        reasons = [choice.get("finish_reason") for choice in choices]
        if event.get("error") or kind in _FAILURES or "error" in reasons:
            cause = (event.get("response") or {}).get("error")
            raise RequestFailed(f"error in the stream: {excerpt(orjson.dumps(cause) if cause else data)}")
        self._ended |= kind in _LAST_EVENTS or any(reasons)
        self.has_token |= (
            any((choice.get("delta") or {}).get(name) for choice in choices for name in _TOKEN_FIELDS)
            or (
                kind == "content_block_delta"
                and any((event.get("delta") or {}).get(n) for n in _BLOCK_FIELDS)
            )
            or (kind.startswith("response.") and kind.endswith(".delta") and bool(event.get("delta")))
            or (event.get("content_block") or event.get("item") or {}).get("type")
            in ("tool_use", "function_call")
        )
        usage = (event.get("response") or event.get("message") or event).get("usage") or {}
        self.prompt_tokens = sum(usage.get(name) or 0 for name in _PROMPT_TOKENS) or self.prompt_tokens
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        if (cached := details.get("cached_tokens", usage.get("cache_read_input_tokens"))) is not None:
            self.cached_tokens = int(cached)


def excerpt(data: bytes | bytearray) -> str:
    """Return the start of a server's text as one printable line."""
    text = " ".join(data[:200].decode(errors="replace").split())
    return "".join(character for character in text if character.isprintable())
