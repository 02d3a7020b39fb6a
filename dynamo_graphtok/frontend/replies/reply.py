"""One reply: ids in, OpenAI chunks out. Nothing here waits."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from .output import Output, Parser
from .stops import StoppingDecoder

_FINISH_REASONS = {"eos": "stop", "cancelled": "stop"}


class Reply:
    """`boundary_ids` are the tokens at which reasoning can begin or end."""

    def __init__(
        self,
        request: dict[str, Any],
        request_id: str,
        prompt_tokens: int,
        decoder: StoppingDecoder,
        parser: Parser,
        output: Output,
        boundary_ids: frozenset[int],
    ) -> None:
        self._decoder = decoder
        self._parser = parser
        self._output = output
        self._boundary_ids = boundary_ids
        self._prompt_tokens = prompt_tokens
        self._header = {
            "id": f"chatcmpl-{request_id}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": request["model"],
        }
        self._streamed = bool(request.get("stream"))
        options = request.get("stream_options") or {}
        self._ends_with_usage = self._streamed and bool(options.get("include_usage"))
        self._always_has_usage = self._ends_with_usage and bool(options.get("continuous_usage_stats"))
        self._names_stop = "stop_reason" in ((request.get("nvext") or {}).get("extra_fields") or ())
        self._one_call = request.get("parallel_tool_calls") is False
        self._call_count = 0
        self._tokens_reported = 0
        self._reasoning_tokens = 0
        self._started = False
        self.has_shown = False  # whether a chunk has carried text or a call

    @property
    def stopped(self) -> bool:
        return self._decoder.stopped

    @property
    def has_output(self) -> bool:
        output = self._output
        return bool(output.content or output.reasoning or output.calls)

    def feed(self, ids: Sequence[int], text: str = "") -> None:
        """Go token by token only where usage needs the exact place: at a stop, or an edge of reasoning."""
        decoder = self._decoder
        if decoder.may_stop(ids) or not self._boundary_ids.isdisjoint(ids):
            for token in ids:
                self._parse(decoder.step(token), 1)
                if decoder.stopped:
                    return
        else:
            self._parse(decoder.feed(ids), len(ids))
        if text:
            self._parse(text, 0)

    def next_chunk(self, worker_usage: dict[str, Any]) -> dict[str, Any] | None:
        """What there is to send. An unstreamed reply sends only its first chunk, for Dynamo's metrics."""
        if self._started and not (self._streamed and self.has_output):
            return None
        return self._chunk(self._delta(), None, worker_usage)

    def last_chunks(
        self, finish_reason: str | None, stop_reason: Any, worker_usage: dict[str, Any]
    ) -> list[dict[str, Any]]:
        self._parser.feed(self._decoder.finish())
        self._parser.finish()
        delta = self._delta()
        if self.stopped:
            finish_reason, stop_reason = "stop", self._decoder.stop_reason or stop_reason
        elif finish_reason in _FINISH_REASONS:
            finish_reason = _FINISH_REASONS[finish_reason]
        if finish_reason == "stop" and self._call_count:
            finish_reason = "tool_calls"
        chunk = self._chunk(delta, finish_reason, worker_usage)
        usage = self._usage(worker_usage)
        chunk["llm_metrics"]["cached_tokens"] = usage.get("prompt_tokens_details", {}).get("cached_tokens")
        if self._names_stop and stop_reason is not None:
            chunk["nvext"] = {"stop_reason": stop_reason}
        if self._ends_with_usage:
            return [chunk, {**self._header, "choices": [], "usage": usage}]
        if not self._streamed:
            chunk["usage"] = usage
        return [chunk]

    def _parse(self, text: str, tokens: int) -> None:
        pieces = len(self._output.reasoning)
        self._parser.feed(text)
        if self._output.is_reasoning or len(self._output.reasoning) > pieces:
            self._reasoning_tokens += tokens

    def _delta(self) -> dict[str, Any]:
        output = self._output
        delta: dict[str, Any] = {}
        if output.reasoning:
            delta["reasoning_content"] = "".join(output.reasoning)
            output.reasoning.clear()
        if output.content:
            delta["content"] = "".join(output.content)
            output.content.clear()
        for call in output.calls:
            if not (self._one_call and self._call_count):
                entry = {"index": self._call_count, "id": f"call-{uuid.uuid4()}", "type": "function"}
                delta.setdefault("tool_calls", []).append({**entry, "function": call._asdict()})
                self._call_count += 1
        output.calls.clear()
        self.has_shown = self.has_shown or bool(delta) or not self._streamed
        if not self._started:
            self._started, delta["role"] = True, "assistant"
        return delta

    def _chunk(
        self, delta: dict[str, Any], finish_reason: str | None, worker_usage: dict[str, Any]
    ) -> dict[str, Any]:
        tokens = self._decoder.token_count
        chunk = {
            **self._header,
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
            # Dynamo takes this off the chunk, for its own histograms.
            "llm_metrics": {
                "input_tokens": self._prompt_tokens,
                "output_tokens": tokens,
                "chunk_tokens": tokens - self._tokens_reported,
            },
        }
        self._tokens_reported = tokens
        if self._always_has_usage:
            chunk["usage"] = self._usage(worker_usage)
        return chunk

    def _usage(self, worker_usage: dict[str, Any]) -> dict[str, Any]:
        prompt_tokens, tokens = (
            worker_usage.get("prompt_tokens", self._prompt_tokens),
            self._decoder.token_count,
        )
        usage = {
            **worker_usage,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
        }
        details = usage.get("completion_tokens_details", {})
        if self._boundary_ids and not details.get("reasoning_tokens"):
            usage["completion_tokens_details"] = {**details, "reasoning_tokens": self._reasoning_tokens}
        return usage
