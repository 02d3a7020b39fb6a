"""One try at reading tool calls, which decides when the client gets them.

A short call is held until it is known to be whole, and is text if it is not. A long one cannot wait, since it
may take minutes to write. So a format drafts each call's arguments as it reads them, and once the draft is
long it leaves in pieces. The last bracket always waits, so that a call which then breaks is not valid JSON.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .literals import Malformed, from_json
from .markers import Markers
from .output import LONG_ARGUMENTS, Call, CallState
from .scanner import Scanner, Step


class OfferedTools:
    """The request's tools by name. Most replies call none, so the index is built on first use."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self._tools = tools

    @functools.cached_property
    def schemas(self) -> dict[str, Any]:
        return {tool["function"]["name"]: tool["function"].get("parameters") for tool in self._tools}

    def __contains__(self, name: str) -> bool:
        return name in self.schemas

    def properties(self, name: str) -> Mapping[str, Any]:
        """Return the parameters that a tool declares at the top of its schema."""
        schema = self.schemas.get(name)
        declared = schema.get("properties") if isinstance(schema, dict) else None
        return declared if isinstance(declared, dict) else {}


class Attempt:
    """Reads calls from the marker that the scanner has just read, and gives them to `send`.

    For each call, a format calls `begin`, `write` and `hold`. It then calls `accept` for all that it holds.

    Attributes:
        opens_answer: Whether only white space precedes that marker in the answer.
        has_calls: Whether any call was accepted.
        markup: The text that those were read from, if none was streamed.
        rest: The text read after them that is in no call.
        failed: Whether a call began, and then broke off or broke the format.
    """

    def __init__(
        self,
        scanner: Scanner,
        tools: OfferedTools,
        send: Callable[[Call], None] | None,
        *,
        opens_answer: bool = True,
        may_stream: bool = True,
    ) -> None:
        self.scanner, self.tools, self.opens_answer = scanner, tools, opens_answer
        self._send, self._may_stream = send or (lambda _: None), may_stream
        self._held: list[Call] = []
        self._drafting: Call | None = None
        self._draft: list[str] = []
        self._draft_size = 0
        self._streamed: Call | None = None  # the call that has begun to leave, until it is accepted
        self.markup: list[str] = []
        self.rest = ""
        self.has_calls = self.failed = False

    def run(self, steps: Step[None], marker: str | None = None) -> Step[None]:
        """Run a format's steps. They have read the scanner's last marker, or else `marker`."""
        self.scanner.record(self.scanner.marker if marker is None else marker)
        try:
            yield from steps
        except Malformed:
            self.rest, self.failed = self.scanner.recorded(), True
            if self._streamed:
                self._send(self._streamed._replace(state=CallState.BROKEN))
        else:
            self.markup.append(self.scanner.recorded())

    def expect(self, markers: Markers) -> Step[str]:
        """Read the marker that must come next, and return its kind."""
        if not (kind := (yield from self.scanner.take(markers))):
            raise Malformed
        return kind

    @property
    def is_streaming(self) -> bool:
        return self._streamed is not None

    def begin(self, name: str, given_id: str | None = None) -> None:
        """Begin a draft. A call that has none is held however long it is."""
        self._drafting, self._draft, self._draft_size = Call(name, "", given_id, True, CallState.OPEN), [], 0

    def write(self, text: str) -> None:
        """Add JSON to the draft. It must stand for all of the arguments that the scanner has read."""
        if self._drafting is None:
            return
        self._draft.append(text)
        self._draft_size += len(text)
        if streamed := self._streamed:
            self._send(Call(streamed.name, text, streamed.id, False, CallState.OPEN))
        elif self._draft_size > LONG_ARGUMENTS and self._may_stream:
            self.accept()
            self._send(self._drafting._replace(arguments=self.drafted()))
            self._streamed = self._drafting._replace(is_first=False)
        else:
            return
        self.scanner.recorded()  # that text has left as arguments, so it must not come again as content
        self.scanner.record()

    def drafted(self) -> str:
        return "".join(self._draft)

    def hold(self, call: Call) -> None:
        """Take a whole call, of which all but the last bracket may have left already."""
        if self._streamed:
            last = call.arguments[-1]
            if call.name != self._streamed.name or from_json(self.drafted() + last) != from_json(
                call.arguments
            ):
                raise Malformed
            call = self._streamed._replace(arguments=last, state=CallState.WHOLE)
        self._held.append(call)
        self._drafting = None

    def accept(self, marker: str = "") -> None:
        """Send the calls that are held, whatever follows them. `marker` was read last, and is not theirs."""
        for call in self._held:
            self.has_calls = True
            self._send(call)
        self._held, self._streamed = [], None
        self.markup.append(self.scanner.recorded())
        self.scanner.record(marker)

    def accept_if_streamed(self, marker: str = "") -> None:
        """Call this between the calls of a list, which otherwise stand or fall together."""
        if self._streamed:
            self.accept(marker)
