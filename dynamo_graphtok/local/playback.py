"""Cut a scripted reply into chunks, and send each when it is due."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from .models import Script

Chunk = dict[str, Any]
_LONGEST_WAIT_MS = 100  # a long delay is waited out in steps, so that a cancellation is noticed


def stream_interval(script: Script, request: dict[str, Any]) -> int:
    """Return the tokens a chunk for this request.

    `dynamo.vllm` lays `extra_args.sampling_options` over the request's sampling options. vLLM refuses an
    interval below 1, and otherwise takes the larger of the request's and the engine's.
    """
    passed_on = (request.get("extra_args") or {}).get("sampling_options") or {}
    asked = passed_on.get("stream_interval", request["sampling_options"].get("stream_interval"))
    if asked is None or not script.obeys_interval:
        return script.tokens_per_chunk
    if asked < 1:
        raise ValueError(f"stream_interval must be at least 1, got {asked}.")
    return max(asked, script.tokens_per_chunk)


def make_chunks(script: Script, interval: int, prompt_tokens: int, max_tokens: int | None) -> list[Chunk]:
    """Cut the reply into its first token alone, then `interval` tokens at a time, as vLLM does."""
    ids = script.ids[:max_tokens]
    is_cut = len(ids) < len(script.ids)
    if 0 < len(script.ending) < len(ids):
        ids, is_cut = [*ids[: -len(script.ending)], *script.ending], False
    chunks: list[Chunk] = [{"token_ids": ids[:1]}]
    chunks += [{"token_ids": ids[start : start + interval]} for start in range(1, len(ids), interval)]
    if script.error is not None:
        return chunks if ids else []
    if script.finish_reason is not None:
        usage: dict[str, Any] = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": len(ids),
            "total_tokens": prompt_tokens + len(ids),
        }
        if script.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": script.cached_tokens}
        reason = "length" if is_cut else script.finish_reason
        chunks[-1].update(finish_reason=reason, completion_usage=usage)
    return chunks


def as_requested(chunks: list[Chunk], request: dict[str, Any], prompt: Sequence[int]) -> list[Chunk]:
    """Add the logprobs and the choices that a request asks for, as vLLM does. All choices say the same."""
    wanted = request.get("output_options") or {}
    if (count := wanted.get("logprobs")) is not None:
        for chunk in chunks:
            chunk["log_probs"] = [*map(made_up_logprob, chunk["token_ids"])]
            chunk["top_logprobs"] = [_candidates(token, count) for token in chunk["token_ids"]]
    if (count := wanted.get("prompt_logprobs")) is not None and chunks:
        places = [
            {str(each.pop("token_id")): each for each in _candidates(token, count)} for token in prompt[1:]
        ]
        chunks[-1]["engine_data"] = {"prompt_logprobs": [None, *places]}
    if (choices := request["sampling_options"].get("n") or 1) == 1:
        return chunks
    return [chunk | {"index": index} for chunk in chunks for index in range(choices)]


def made_up_logprob(token: int) -> float:
    return -2 - token % 64 / 8


def _candidates(token: int, count: int) -> list[dict[str, Any]]:
    """List the token, and then `count` others that were likelier."""
    others = [{"token_id": token + rank, "rank": rank, "logprob": -rank / 16} for rank in range(1, count + 1)]
    return [{"token_id": token, "rank": count + 1, "logprob": made_up_logprob(token)}, *others]


class Pacer:
    """Runs the callbacks that are due in one millisecond from one timer.

    That costs far less than a sleeping task for each reply, and a millisecond is all that uvloop resolves.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: dict[int, list[Callable[[int], None]]] = {}

    def now_ms(self) -> int:
        return round(self._loop.time() * 1000)

    def call_at(self, due_ms: int, callback: Callable[[int], None]) -> None:
        """Call `callback` with the time, at `due_ms` or as soon as possible after it."""
        if due_ms not in self._due:
            self._due[due_ms] = []
            self._loop.call_at(due_ms / 1000, self._run, due_ms)
        self._due[due_ms].append(callback)

    def _run(self, due_ms: int) -> None:
        now_ms = max(due_ms, self.now_ms())
        for callback in self._due.pop(due_ms):
            callback(now_ms)


class Playback:
    """One reply in progress. It passes each chunk to `send`, and calls `on_end` once it ends or stops."""

    def __init__(
        self,
        pacer: Pacer,
        script: Script,
        chunks: list[Chunk],
        send: Callable[[Chunk], None],
        is_stopped: Callable[[], bool],
        on_end: Callable[[], None],
    ) -> None:
        self._pacer, self._script, self._chunks = pacer, script, chunks
        self._send, self._is_stopped, self._on_end = send, is_stopped, on_end
        self._sent = 0
        now_ms = pacer.now_ms()
        self._due_ms = now_ms + 1000 * script.first_delay
        self._advance(now_ms)

    @property
    def finished(self) -> bool:
        return self._sent == len(self._chunks)

    @property
    def tokens_sent(self) -> int:
        return sum(len(chunk["token_ids"]) for chunk in self._chunks[: self._sent])

    def stop(self) -> None:
        self._is_stopped = lambda: True

    def _advance(self, now_ms: int) -> None:
        chunks, script = self._chunks, self._script
        while self._sent < len(chunks) and not self._is_stopped():
            if (due_ms := round(self._due_ms)) > now_ms:
                return self._pacer.call_at(min(due_ms, now_ms + _LONGEST_WAIT_MS), self._advance)
            try:
                self._send(chunks[self._sent])
            except RuntimeError:  # the frontend has closed the stream
                break
            self._sent += 1
            delay_ms = 1000 * script.chunk_delay
            if script.obeys_interval and self._sent < len(chunks):  # a chunk leaves with its last token
                delay_ms *= len(chunks[self._sent]["token_ids"]) / script.tokens_per_chunk
            self._due_ms += delay_ms
        self._on_end()
