"""What the replies of chat completions and completions share: several choices in one envelope."""

import abc
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import orjson

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import Run

from ..compat.switches import Switches
from .base import Reply
from .conversion import DONE, dumps
from .openai_errors import error_object
from .settings import Settings


def data_event(data: dict[str, Any], name: bytes = b"") -> bytes:
    return b"%bdata: %b\n\n" % (name and b"event: %b\n" % name, dumps(data))


def _add_counts(total: dict[str, Any], usage: dict[str, Any]) -> None:
    for name, value in usage.items():
        if isinstance(value, dict):
            _add_counts(total.setdefault(name, {}), value)
        else:
            total[name] = total.get(name, 0) + value


class ChoicesWriter(abc.ABC):
    """A `ReplyWriter` for `replies`, which has `n` choices for each prompt. A subclass writes a choice."""

    streams_overflow = False
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, settings: Settings, replies: Sequence[Reply], switches: Switches) -> None:
        self._replies, self._switches, self._per_prompt = replies, switches, settings.n or 1
        self._header = {
            "id": f"{self.id_prefix}-{replies[0].id}",
            "created": int(time.time()),
            "model": settings.model,
            "object": self.chunk_object,
        }
        options = settings.stream_options
        self._ends_with_usage = switches.always_usage or bool(options and options.include_usage)
        self._always_has_usage = self._ends_with_usage and bool(options and options.continuous_usage_stats)
        self._returns_ids = settings.return_token_ids
        self._annotations = (settings.nvext and settings.nvext.annotations) or ()

    @abc.abstractmethod
    def write(self, runs: list[Run], choice: int = 0) -> bytes: ...

    @abc.abstractmethod
    def _last_events(self, runs: list[Run], choice: int) -> bytes:
        """Return the events for a choice's last output, which may be none, with its finish reason."""

    @abc.abstractmethod
    def _whole_choice(self, runs: list[Run], choice: int) -> dict[str, Any]: ...

    def begin(self) -> bytes:
        """Return the events that `nvext.annotations` asks for. Dynamo puts their values in comments."""
        events = b""
        if self._annotations and (log := self._replies[0].log):
            for name in dict.fromkeys(self._annotations):
                if name in ("token_ids", "formatted_prompt"):
                    value = dumps(log.prompt).decode() if name == "token_ids" else log.prompt_text()
                    events += b"event: %b\n: %b\n\n" % (name.encode(), dumps(value))
        return events

    def end(self, *runs: list[Run]) -> bytes:
        events = b"".join(map(self._last_events, runs, range(len(runs))))
        if self._ends_with_usage:
            events += data_event({**self._header, "choices": [], "usage": self._usage()})
        return events + DONE

    def fail(self, refusal: Refusal) -> bytes:
        """The response's own status is 200 by now, so `code` holds the failure's, as on Dynamo."""
        return data_event({"error": error_object(refusal) | {"code": refusal.code or refusal.status}}) + DONE

    def whole(self, *runs: list[Run]) -> bytes:
        choices = [orjson.Fragment(dumps(each)) for each in map(self._whole_choice, runs, range(len(runs)))]
        whole = {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}
        return dumps(whole | self._top_level(0, is_last=True))

    def _chunk(self, index: int, choice: dict[str, Any]) -> bytes:
        """Return the event that holds one choice's fields."""
        chunk = {**self._header, "choices": [choice]}
        if self._always_has_usage:
            chunk["usage"] = self._usage()
        is_last = choice["finish_reason"] is not None
        if is_last or self._replies[index].log:
            chunk |= self._top_level(index, is_last=is_last)
        return data_event(chunk)

    def _top_level(self, index: int, *, is_last: bool) -> dict[str, Any]:
        """Return what stands beside the choices in a chunk or a whole reply."""
        nvext = self._replies[index].extensions(is_last=is_last)
        return {"nvext": nvext} if nvext else {}

    def _usage(self) -> dict[str, Any]:
        if len(self._replies) == 1:
            return self._replies[0].usage()
        total: dict[str, Any] = {}
        for index, reply in enumerate(self._replies):
            usage = reply.usage()
            if index % self._per_prompt:  # a prompt counts once
                usage |= {"prompt_tokens": 0, "prompt_tokens_details": {}}
                usage["total_tokens"] = usage["completion_tokens"]
            _add_counts(total, {name: value for name, value in usage.items() if value != {}})
        return total
