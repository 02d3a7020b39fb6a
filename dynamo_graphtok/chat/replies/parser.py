"""Parse a reply that has reasoning first, and then an answer with tool calls in it.

Every character ends up in reasoning, content or a call, or is markup in the place where its format puts it.
"""

import functools
import re
from typing import NamedTuple

from .calls import Attempt, CallFormat, OfferedTools
from .formats import ReasoningFormat, ToolFormat
from .json_calls import GuidedFormat
from .markers import SPACE, Marker, Markers, Pattern
from .output import CALLS, CONTENT, REASONING, Output
from .scanner import Scanner, Step

_OPENING_BACKTICK = re.compile(r"(?<![\w`.>)\]])`\Z")
_CODE_SPAN_END = Markers(backtick="`", line="\n")
_JSON_START = Markers(
    json=[(SPACE, "{", SPACE, Pattern('["}]')), (SPACE, "[", SPACE, Pattern(r'[\[\]{"\d-]'))]
)
_GUIDED_START = Markers(calls=(SPACE, Pattern(r"[\[{]")))
_NOTHING = Markers()
_SEPARATORS = " \t\r\n;"  # Llama puts semicolons between calls


class Grammar:
    """The markers of one model's replies, with or without tool calls. Replies share it."""

    def __init__(
        self, tools: ToolFormat, reasoning: ReasoningFormat | None, framing: tuple[str, ...]
    ) -> None:
        self.reasoning = reasoning
        self.variants = {f"call{number}": form for number, form in enumerate(tools.variants)}
        bare = {kind: form.openings() for kind, form in self.variants.items() if form.is_bare}
        marked = {kind: form.openings() for kind, form in self.variants.items() if not form.is_bare}
        self.in_answer = Markers(framing=[*framing], **marked, **bare)
        self.after_failure = Markers(framing=[*framing], **marked) if marked else self.in_answer
        closing: list[Marker] = [reasoning.closing, *framing[:1]] if reasoning else []
        self.reasoning_end = Markers(closing=closing)
        self.in_reasoning = Markers(closing=closing, **marked)


class Expected(NamedTuple):
    """What one request lets its reply hold."""

    tools: OfferedTools
    guided_calls: GuidedFormat | None  # the calls that the worker was made to write as JSON
    guided_content: bool  # whether it was made to write the content as JSON


class ReplyParser:
    """Parses one reply from `scanner` into `output`."""

    def __init__(self, scanner: Scanner, output: Output, expected: Expected) -> None:
        self._scanner = scanner
        self._output = output
        self._expected = expected
        self._reason = functools.partial(output.add, REASONING)
        self._gap: list[str] | None = None  # what has followed the last call, while it is only separators
        self._has_spoken = False

    def parse(self, grammar: Grammar, in_reasoning: bool) -> Step[None]:
        """Parse the whole reply. `in_reasoning` says that it begins as reasoning, with no tag."""
        if grammar.reasoning and grammar.reasoning.prefix:
            self._output.add(CONTENT, grammar.reasoning.prefix)
        elif grammar.reasoning and (yield from self._opens_reasoning(grammar.reasoning, in_reasoning)):
            yield from self._reasoning(grammar)
        self._output.is_settled = True
        if (yield from self._is_json_content()):
            yield from self._scanner.until(_NOTHING, self._say)
        else:
            yield from self._guided_calls()
            yield from self._answer(grammar)

    def _opens_reasoning(self, reasoning: ReasoningFormat, in_reasoning: bool) -> Step[bool]:
        scanner = self._scanner
        if kind := (yield from scanner.take(reasoning.first_tags[in_reasoning])):
            if space := scanner.marker[: -len(scanner.marker.lstrip())]:
                self._output.add(CONTENT, space)
            return kind == "opening"
        # A worker that applies its JSON schema from the first token leaves no room for reasoning.
        is_guided = self._expected.guided_calls or self._expected.guided_content
        return in_reasoning and not (is_guided and (yield from self._sees_json()))

    def _reasoning(self, grammar: Grammar) -> Step[None]:
        """Read to the closing tag. Calls before it are drafts, unless the model ends without closing."""
        scanner, output = self._scanner, self._output
        while (kind := (yield from scanner.until(grammar.in_reasoning, self._reason))) not in ("closing", ""):
            tokens = output.reasoning_tokens
            attempt = yield from self._attempt(grammar.variants[kind], grammar.in_reasoning)
            if not attempt.calls:
                # The attempt may have run over the closing tag, or into it.
                closing = grammar.reasoning_end.growing.search(attempt.rest, 1)
                end = closing.start() if closing else len(attempt.rest)
                self._reason(attempt.rest[:end])
                scanner.unread(attempt.rest[end:])
                output.cut_short = attempt.failed and scanner.ended and not (closing and closing.lastindex)
                continue
            scanner.unread(attempt.rest)
            held = attempt.markup
            if (yield from scanner.until(grammar.reasoning_end, held.append)) or scanner.at_limit:
                self._reason("".join(held))
            else:
                scanner.unread("".join(held))
                output.reasoning_tokens = tokens
            return

    def _answer(self, grammar: Grammar) -> Step[None]:
        scanner, markers = self._scanner, grammar.in_answer
        while kind := (yield from scanner.until(markers, self._say)):
            if kind == "framing":
                continue
            form = grammar.variants[kind]
            attempt = yield from self._attempt(form, markers)
            self._report(attempt, form)
            if attempt.failed and not form.is_bare:
                markers = grammar.after_failure  # JSON in the rest of a broken call is not a call of its own

    def _attempt(self, form: CallFormat, markers: Markers) -> Step[Attempt]:
        """Read the calls that begin at the last marker, unless it opens a span of inline code."""
        scanner = self._scanner
        attempt = Attempt(scanner, self._expected.tools, opens_answer=not self._has_spoken)
        if _OPENING_BACKTICK.search(scanner.before_marker()) and not scanner.marker[0].isspace():
            scanner.record(scanner.marker)
            is_code = (yield from scanner.until(_CODE_SPAN_END)) == "backtick"
            if is_code:
                attempt.rest = scanner.recorded()
                return attempt
            scanner.unread(scanner.recorded())
            yield from scanner.take(markers)
        yield from attempt.run(form)
        return attempt

    def _sees_json(self) -> Step[bool]:
        if found := (yield from self._scanner.take(_JSON_START)):
            self._scanner.unread(self._scanner.marker)
        return bool(found)

    def _is_json_content(self) -> Step[bool]:
        """Tell whether the answer is the JSON of a `response_format`, in which nothing is markup."""
        return self._expected.guided_content and (yield from self._sees_json())

    def _guided_calls(self) -> Step[None]:
        """Read the JSON of a forced `tool_choice`, if it is next. Some workers ignore the schema."""
        if (form := self._expected.guided_calls) and (yield from self._scanner.take(_GUIDED_START)):
            self._output.is_reasoning = False
            attempt = Attempt(self._scanner, self._expected.tools, opens_answer=True)
            yield from attempt.run(form)
            self._report(attempt, form)

    def _report(self, attempt: Attempt, form: CallFormat) -> None:
        if attempt.calls:
            if self._gap and not form.is_bare:
                self._output.add(CONTENT, "".join(self._gap))
            self._gap = []
            for call in attempt.calls:
                self._output.add(CALLS, call)
        if attempt.rest:
            self._output.cut_short |= attempt.failed and self._scanner.ended
            self._say(attempt.rest)

    def _say(self, text: str) -> None:
        """Add content, but for the separators that trail a reply's last call."""
        if self._gap is not None:
            self._gap.append(text)
            if not text.strip(_SEPARATORS):
                return
            text, self._gap = "".join(self._gap), None
        self._has_spoken = self._has_spoken or not text.isspace()
        self._output.add(CONTENT, text)
