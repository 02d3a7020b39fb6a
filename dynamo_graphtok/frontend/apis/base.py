"""What an API's adapter gives the server: a request in chat completions' terms, and a writer of replies.

    body --Api.decode--> ApiRequest --settings, tools, groups--> prompt --> worker
    client <--bytes-- ReplyWriter <--runs of reasoning, content and calls-- Reply

An adapter raises `Refusal`, or one of msgspec's errors, for a request that is not valid.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec import MsgspecError, Raw

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import ReplyReader, Run

from ..compat.card import Card
from ..compat.switches import Switches
from .settings import NvExt, Settings
from .token_log import TokenLog

UNREADABLE = (MsgspecError, UnicodeError, RecursionError)  # what msgspec raises for a body

Message = dict[str, Any]  # as Dynamo shows it to a template, with the keys in Dynamo's order
ReadText = Callable[[Raw], str]


class UnknownModel(Refusal):
    """No worker serves the model that a request names."""

    def __init__(self, name: str) -> None:
        super().__init__(404, "Model not found", code="model_not_found", param="model")
        self.name = name


def unreadable(error: Exception, place: str = "") -> Refusal:
    """Word one of `UNREADABLE` for the client. `place` is the field that was being read, if it is known."""
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    return Refusal(400, f"{place or 'The request'} is not valid: {cause}", param=place or None)


class Toolset(NamedTuple):
    """A request's tools. Requests with the same tools share one, so it is never modified."""

    functions: list[dict[str, Any]]  # as chat completions give them
    left_out: tuple[str, ...] = ()  # the types of hosted tools, which no worker can run
    origins: Any = None  # what the adapter's writer needs to name a call as the client named the tool
    nbytes: int = 0  # the memory that `origins` holds


@dataclass(slots=True)
class Reply:
    """The state of one reply, or of one of its choices, which the server keeps current and a writer reads."""

    id: str
    prompt_tokens: int
    reader: ReplyReader
    log: TokenLog | None = None  # if the request asks for more than the text
    extra_fields: Sequence[str] = ()  # those of `nvext` that it asks for
    worker_usage: dict[str, Any] = field(default_factory=dict)
    finish_reason: str | None = None  # "stop", "length", "tool_calls" or "content_filter", once it has ended
    worker_finish_reason: str | None = None  # Dynamo's own word for it, such as "eos"
    stop_reason: str | int | None = None

    def usage(self) -> dict[str, Any]:
        """Return the usage so far, as chat completions give it."""
        prompt_tokens = self.worker_usage.get("prompt_tokens", self.prompt_tokens)
        tokens = self.reader.token_count
        usage = {
            **self.worker_usage,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
        }
        details = usage.get("completion_tokens_details", {})
        if self.reader.reasoning_tokens is not None and not details.get("reasoning_tokens"):
            usage["completion_tokens_details"] = {**details, "reasoning_tokens": self.reader.reasoning_tokens}
        return usage

    def extensions(self, *, is_last: bool) -> dict[str, Any]:
        """Return what is new of the `nvext` that Dynamo adds to a reply."""
        known: dict[str, Any] = {}
        nvext: dict[str, Any] = {}
        if is_last:
            known = {"stop_reason": self.stop_reason, "detailed_finish_reason": self.worker_finish_reason}
        if log := self.log:
            nvext, log.routing = log.routing, {}
            known["completion_token_ids"] = log.take_ids(self.reader.token_count, "nvext") or None
            if is_last:
                known |= {name: log.engine_data.get(name) for name in ("prompt_logprobs", "routed_experts")}
                known |= {"prompt_token_ids": log.prompt, "engine_data": log.engine_data or None}
        return nvext | {name: known[name] for name in self.extra_fields if known.get(name) is not None}


class ReplyWriter(Protocol):
    """Writes one reply. A stream is `begin`, any `write`s, then `end` or `fail`; otherwise `whole` alone.

    Where an API has several choices, `write` also takes the number of one, and `end` and `whole` take the
    runs of each. A writer lives as long as the reply, so it must hold no `Raw`: that would keep the body.
    """

    streams_overflow: bool  # whether a stream reports an overflow of the context as an event, with a 200

    def begin(self) -> bytes:
        """Return the events that precede the first token."""

    def write(self, runs: list[Run]) -> bytes:
        """Return the events for new output. `runs` is not empty."""

    def keep_alive(self) -> bytes:
        """Return an event that adds nothing to the reply. Some clients' idle timers ignore comments."""

    def end(self, runs: list[Run]) -> bytes:
        """Return the events for the last output, which may be none, and those that close the stream."""

    def fail(self, refusal: Refusal) -> bytes:
        """Return the events that end the stream with an error."""

    def whole(self, runs: list[Run]) -> bytes:
        """Return the JSON of a reply that is not streamed."""


class ApiRequest(Protocol):
    """A body's top level. Its list of messages is split into elements, but they are not parsed."""

    model: str
    stream: bool | None
    cache_salt: str | None
    nvext: NvExt | None

    @property
    def added_tools(self) -> list[bytes]:
        """The JSON of tools that elements define. `groups` appends each before it yields that group."""

    @property
    def left_out_files(self) -> list[str]:
        """The media types of the files that no worker can read, which `groups` appends likewise."""

    @property
    def elements(self) -> list[Raw]:
        """The list's elements. Those that an earlier turn had may have been cut from the body."""

    @property
    def raw_tools(self) -> Raw:
        """The JSON of the tools, or an empty `Raw`."""

    def prelude(self, tools: Toolset, switches: Switches) -> bytes:
        """Return what the messages depend on outside the list, such as the JSON of a system prompt."""

    def groups(
        self,
        elements: Sequence[memoryview],
        text: ReadText,
        tools: Toolset,
        switches: Switches,
        *,
        opening: bool,
    ) -> Iterator[tuple[int, list[Message]]]:
        """Convert `elements` to messages, in the smallest groups that convert independently.

        Yields how many elements each group takes, and its messages. `elements` begin and end at the edges of
        groups. With `opening` they are the list's first, and the first group has the prelude's messages.

        `text` reads a JSON string inside an element. For a long one it returns a stand-in, which may be
        joined to other strings but not looked into.
        """

    def read_tools(self) -> Toolset:
        """Parse `raw_tools`. The result is cached under those bytes, so it must depend on nothing else."""

    def add_tools(self, tools: Toolset) -> Toolset:
        """Return `tools` with `added_tools`. The result is cached under the bytes of both."""

    def settings(self, tools: Toolset, card: Card, switches: Switches) -> Settings:
        """Return the settings, as stock Dynamo converts them."""

    def input_trigger(self, last: Message) -> str:
        """Return Dynamo's name for what prompted this turn. `last` is the last converted message."""

    def writer(
        self, settings: Settings, tools: Toolset, replies: Sequence[Reply], switches: Switches
    ) -> ReplyWriter: ...


class Api(NamedTuple):
    """One API, or a route that only counts the tokens of its requests."""

    name: str  # the `endpoint` label in Dynamo's metrics
    list_name: str  # the field that holds the conversation
    request_type: Any  # a msgspec struct type that is an `ApiRequest`
    error: Callable[[Refusal], dict[str, Any]]  # the JSON of an error response
    lookback: int = 0  # 1 if the element after a group decides where that group ends
    # How clients begin an element, and nothing inside one.
    element_opening: re.Pattern[bytes] = re.compile(rb'\{"role"')

    def decode(self, body: bytes) -> ApiRequest:
        return _decoder(self.request_type)(body)


@functools.cache
def _decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(kind).decode
