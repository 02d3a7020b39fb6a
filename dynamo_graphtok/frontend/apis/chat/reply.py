"""Chat completions as the client gets them: a stream of chunks, or one whole reply."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dynamo_graphtok.chat.replies import CALLS, CONTENT, REASONING, Call, CallState, Run

from ...compat.switches import Switches
from ..base import Reply
from ..choices import ChoicesWriter, data_event
from ..settings import Settings


def _call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id or f"call-{uuid.uuid4()}", "type": "function", "function": function}


@dataclass(slots=True)
class _ChatProgress:
    """How far one choice has been streamed."""

    has_begun: bool = False
    call_count: int = 0
    undispatched_call: list[dict[str, Any]] = field(default_factory=list)  # its deltas so far
    undispatched_reasoning: list[str] = field(default_factory=list)

    def delta_of(self, call: Call) -> dict[str, Any]:
        """Only a call's first piece has its id and its name."""
        self.call_count += call.is_first
        fields = _call(call) if call.is_first else {"function": {"arguments": call.arguments}}
        return {"index": self.call_count - 1, **fields}

    def whole_call(self, call: Call, delta: dict[str, Any]) -> dict[str, Any] | None:
        """Take in a piece and its delta. Return the call if that has made it whole."""
        if call.is_first:
            self.undispatched_call = []
        self.undispatched_call.append(delta)
        if call.state is not CallState.WHOLE:
            return None
        arguments = "".join([each["function"]["arguments"] for each in self.undispatched_call])
        return self.undispatched_call[0] | {"function": {"name": call.name, "arguments": arguments}}


class ChatWriter(ChoicesWriter):
    """The `ReplyWriter` of chat completions. Reasoning, text and calls never share a chunk."""

    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(self, settings: Settings, replies: Sequence[Reply], switches: Switches) -> None:
        super().__init__(settings, replies, switches)
        self._progress = [_ChatProgress() for _ in replies]
        self._owes_prompt_ids = settings.return_token_ids

    def write(self, runs: list[Run], choice: int = 0) -> bytes:
        return b"".join([self._events(choice, kind, value) for kind, value in runs])

    def keep_alive(self) -> bytes:
        return self._events(0, None, None)

    def _last_events(self, runs: list[Run], choice: int) -> bytes:
        kind, value = runs[-1] if runs else (None, None)
        finish_reason = self._replies[choice].finish_reason
        return self.write(runs[:-1], choice) + self._events(choice, kind, value, finish_reason)

    def _whole_choice(self, runs: list[Run], choice: int) -> dict[str, Any]:
        def joined(wanted: str) -> str:
            return "".join([value for kind, value in runs if kind == wanted])

        message: dict[str, Any] = {"content": joined(CONTENT) or None, "refusal": None, "role": "assistant"}
        if calls := [_call(call) for kind, calls in runs if kind == CALLS for call in calls]:
            message["tool_calls"] = calls
        if reasoning := joined(REASONING):
            message[self._switches.reasoning_field] = reasoning
        return self._choice(choice, "message", message, self._replies[choice].finish_reason)

    def _choice(
        self, index: int, key: str, value: dict[str, Any], finish_reason: str | None
    ) -> dict[str, Any]:
        """The logprobs and the ids are those of all tokens so far, reasoning and markup included."""
        choice: dict[str, Any] = {
            "index": index,
            key: value,
            "finish_reason": finish_reason,
            "logprobs": None,
        }
        if log := (reply := self._replies[index]).log:
            count = reply.reader.token_count
            if scored := log.take_scored(count):
                entries = [log.entry(each, token_id=each.token) for each in scored]
                choice["logprobs"] = {"content": entries, "refusal": None}
            if self._returns_ids:
                choice["token_ids"] = log.take_ids(count, "token_ids")
        return choice

    def _top_level(self, index: int, *, is_last: bool) -> dict[str, Any]:
        fields = super()._top_level(index, is_last=is_last)
        if log := self._replies[index].log:
            if self._owes_prompt_ids:
                self._owes_prompt_ids, fields["prompt_token_ids"] = False, log.prompt
            if is_last and not index and "prompt_logprobs" in log.engine_data:
                fields["prompt_logprobs"] = log.engine_data["prompt_logprobs"]
        return fields

    def _events(self, index: int, kind: str | None, value: Any, finish_reason: str | None = None) -> bytes:
        """Return the chunk for one run of output or none, after any dispatch events."""
        progress, events = self._progress[index], b""
        delta: dict[str, Any] = {}
        if kind == CALLS:
            delta["tool_calls"] = [progress.delta_of(call) for call in value]
            if self._switches.tool_dispatch:
                for call in filter(None, map(progress.whole_call, value, delta["tool_calls"])):
                    events += data_event({"choice_index": index, "tool_call": call}, b"tool_call_dispatch")
        elif kind is not None:
            delta[self._switches.reasoning_field if kind == REASONING else "content"] = value
        if self._switches.reasoning_dispatch:
            if kind == REASONING:
                progress.undispatched_reasoning.append(value)
            if progress.undispatched_reasoning and (kind not in (REASONING, None) or finish_reason):
                reasoning, progress.undispatched_reasoning = "".join(progress.undispatched_reasoning), []
                events += data_event({"index": index, "reasoning_content": reasoning}, b"reasoning_dispatch")
        if not progress.has_begun:
            progress.has_begun, delta["role"] = True, "assistant"
        return events + self._chunk(index, self._choice(index, "delta", delta, finish_reason))
