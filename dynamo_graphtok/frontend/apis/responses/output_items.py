"""The items of a response's output: reasoning, messages and calls, and the events that stream each."""

import contextlib
import re
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from dynamo_graphtok.chat.replies import Call

from ..conversion import arguments_object, new_id
from .encrypted import packed
from .tools import CUSTOM, FUNCTION, SEARCH, Origin, Origins

Event = tuple[str, dict[str, Any]]  # its name after "response.", and its fields but for those of the item

COMPLETED, INCOMPLETE, IN_PROGRESS = "completed", "incomplete", "in_progress"

_FIRST_STRING = re.compile(r'\s*\{\s*"[^"\\]*"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u(?:[dD][89abAB]\w\w\\u\w{4}|(?![dD][89abAB])\w{4}))*+')
_LONGEST_ESCAPE = len(r"\ud83d\ude42")


class OutputItem:
    """An item while it is written.

    Attributes:
        fields: The item as the response lists it. `finish` fills it.
        delta: The event for each piece of its text, or None if none is sent.
        pieces: What the model has written of it.
    """

    delta: Event | None = None

    def __init__(self, kind: str, prefix: str, **fields: Any) -> None:
        self.fields = {"type": kind, "id": new_id(prefix), **fields, "status": IN_PROGRESS}
        self.pieces: list[str] = []

    def opening(self) -> Iterator[Event]:
        """Yield the events that follow `output_item.added`."""
        yield from ()

    def add(self, text: str) -> str:
        """Take the next piece, and return what a delta shows of it."""
        self.pieces.append(text)
        return text

    def finish(self, status: str) -> list[Event]:
        """Fill the item, and return the events that precede `output_item.done`."""
        self.fields["status"] = status
        return list(self._fill("".join(self.pieces)))

    def _fill(self, text: str) -> Iterator[Event]:
        raise NotImplementedError


def _output_text(text: str, logprobs: list[Any]) -> dict[str, Any]:
    return {"type": "output_text", "annotations": [], "logprobs": logprobs, "text": text}


class MessageItem(OutputItem):
    delta = "output_text.delta", {"content_index": 0, "logprobs": []}

    def __init__(self) -> None:
        super().__init__("message", "msg", role="assistant", content=[])
        self.logprobs: list[Any] = []

    def opening(self) -> Iterator[Event]:
        yield "content_part.added", {"content_index": 0, "part": _output_text("", [])}

    def _fill(self, text: str) -> Iterator[Event]:
        self.fields["content"] = [part := _output_text(text, self.logprobs)]
        yield "output_text.done", {"content_index": 0, "text": text, "logprobs": self.logprobs}
        yield "content_part.done", {"content_index": 0, "part": part}


class ReasoningItem(OutputItem):
    """Reasoning, in a form that the client can send back: as `encrypted_content`, or else as `content`.

    Clients show only a summary, so one that asks for a summary gets all of the reasoning as that.
    """

    def __init__(self, *, has_summary: bool, is_encrypted: bool) -> None:
        super().__init__("reasoning", "rs", summary=[])
        self._is_encrypted = is_encrypted or not has_summary
        self.delta = ("reasoning_summary_text.delta", {"summary_index": 0}) if has_summary else None

    def opening(self) -> Iterator[Event]:
        if self.delta:
            yield (
                "reasoning_summary_part.added",
                {"summary_index": 0, "part": {"type": "summary_text", "text": ""}},
            )

    def _fill(self, text: str) -> Iterator[Event]:
        if self._is_encrypted:
            self.fields["encrypted_content"] = packed(text)
        else:
            self.fields["content"] = [{"type": "reasoning_text", "text": text}]
        if self.delta:
            self.fields["summary"] = [part := {"type": "summary_text", "text": text}]
            yield "reasoning_summary_text.done", {"summary_index": 0, "text": text}
            yield "reasoning_summary_part.done", {"summary_index": 0, "part": part}


class FunctionCallItem(OutputItem):
    delta = "function_call_arguments.delta", {}

    def _fill(self, text: str) -> Iterator[Event]:
        self.fields["arguments"] = text
        yield "function_call_arguments.done", {"arguments": text, "name": self.fields["name"]}


class SearchCallItem(OutputItem):
    def _fill(self, text: str) -> Iterator[Event]:
        self.fields["arguments"] = arguments_object(text)
        yield from ()


class CustomCallItem(OutputItem):
    """Its input is the call's only argument, or else everything that the model wrote."""

    delta = "custom_tool_call_input.delta", {}

    def __init__(self, **fields: Any) -> None:
        super().__init__("custom_tool_call", "ctc", input="", **fields)
        self._shown: list[str] = []
        self._unread: str | None = None  # the end of that argument so far, while the deltas follow it

    def add(self, text: str) -> str:
        self.pieces.append(text)
        if len(self.pieces) == 1 and (head := _FIRST_STRING.match(text)) and _free_text(text) is None:
            self._unread, text = "", text[head.end() :]
        if self._unread is None:
            return ""
        text, self._unread = self._unread + text, None
        body = _WHOLE_CHARACTERS.match(text)
        assert body, "it matches the empty text too"
        try:
            decoded: str = msgspec.json.decode(f'"{body[0]}"')
        except ValueError:
            return ""
        if not (rest := text[body.end() :]).startswith('"') and len(rest) < _LONGEST_ESCAPE:
            self._unread = rest
        self._shown.append(decoded)
        return decoded

    def _fill(self, text: str) -> Iterator[Event]:
        shown = "".join(self._shown)
        if (whole := _free_text(text)) is None:
            whole = text if self._unread is None else shown
        self.fields["input"] = whole
        if whole != shown and whole.startswith(shown):
            yield "custom_tool_call_input.delta", {"delta": whole[len(shown) :]}
        yield "custom_tool_call_input.done", {"input": whole}


def _free_text(arguments: str) -> str | None:
    with contextlib.suppress(ValueError):
        (value,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
        return value
    return None


def call_item(call: Call, origins: Origins) -> OutputItem:
    """Return the item for a call, of the type and with the name that the client gave the tool."""
    origin = origins.by_function.get(call.name) or Origin(FUNCTION, None, call.name)
    fields = {"call_id": call.id or f"call-{uuid.uuid4()}"}
    if origin.namespace is not None:
        fields["namespace"] = origin.namespace
    if origin.kind == SEARCH:
        return SearchCallItem("tool_search_call", "ts", execution="client", arguments={}, **fields)
    if origin.kind == CUSTOM:
        return CustomCallItem(name=origin.name, **fields)
    return FunctionCallItem("function_call", "fc", name=origin.name, arguments="", **fields)
