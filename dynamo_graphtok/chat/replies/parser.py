"""Parse a reply that has reasoning first, and then an answer with tool calls in it.

Every character ends up in reasoning, content or a call, or is markup in the place where its format puts it.
"""

import functools
import re
from typing import NamedTuple

from .attempt import Attempt, OfferedTools
from .calls import CallFormat
from .formats import ToolFormat
from .json_calls import GuidedFormat
from .markers import SPACE, Marker, Markers, Pattern, sequence
from .output import CALLS, CONTENT, REASONING, Call, CallState, Output
from .reasoning import ReasoningFormat
from .scanner import Scanner, Step

_OPENING_BACKTICK = re.compile(r"(?<![\w`.>)\]])`\Z")
_CODE_SPAN_END = Markers(backtick="`", line="\n")
_JSON_START = Markers(
    json=[(SPACE, "{", SPACE, Pattern('["}]')), (SPACE, "[", SPACE, Pattern(r'[\[\]{"\d-]'))]
)
_GUIDED_START = Markers(calls=(SPACE, Pattern(r"[\[{]")))
_NOTHING = Markers()
_NEWLINES = Markers(newlines=Pattern(r"\n{1,2}+"))
_SPACES = " \t\r\n"
_SEPARATORS = _SPACES + ";"  # Llama puts semicolons between calls


class Grammar:
    """The markers of one model's replies, with or without tool calls. Replies share it.

    `ends` end the answer, in a reply that is made of several messages.
    """

    def __init__(
        self,
        tools: ToolFormat,
        reasoning: ReasoningFormat | None,
        framing: tuple[str, ...],
        ends: tuple[Marker, ...] = (),
    ) -> None:
        self.reasoning = reasoning
        self.variants = {f"call{number}": form for number, form in enumerate(tools.variants)}
        bare = {kind: form.openings() for kind, form in self.variants.items() if form.is_bare}
        marked = {kind: form.openings() for kind, form in self.variants.items() if not form.is_bare}
        others: dict[str, list[Marker]] = {"framing": [*framing], "end": [*ends]}
        if reasoning and reasoning.recurs:
            others["thought"] = [reasoning.opening + reasoning.label]
        for kind, openings in marked.items():
            lead = self.variants[kind].lead
            others[kind] = [sequence(lead, each) for each in openings if lead] + openings
        self.in_answer = Markers(**others, **bare)
        self.after_failure = Markers(**others) if marked else self.in_answer
        closing: list[Marker] = [*reasoning.closings, *framing[:1]] if reasoning else []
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
        self._gap: list[str] | None = None  # separators, which are dropped if they stand next to a call
        self._has_called = False
        self._last_words = ""  # the last piece of content that is not blank
        self._backticks = 0

    def parse(self, grammar: Grammar, in_reasoning: bool, *, continues: bool = False) -> Step[None]:
        """Parse the whole reply.

        Args:
            in_reasoning: Whether it begins as reasoning, with no tag.
            continues: Whether it continues a message, and so does not begin with the format's markup.
        """
        scanner, reasoning = self._scanner, grammar.reasoning
        has_reasoned = in_reasoning
        if reasoning and reasoning.prefix:
            if not continues:
                self._output.add(CONTENT, reasoning.prefix)
        elif reasoning:
            if not continues:
                in_reasoning, has_reasoned = yield from self._opens_reasoning(reasoning, in_reasoning)
            if in_reasoning:
                yield from self._reasoning(grammar)
        self._output.is_settled = True
        if has_reasoned and reasoning and reasoning.is_padded:
            yield from scanner.take(_NEWLINES)
        if (yield from self._is_json_content()):
            yield from scanner.until(_NOTHING, self._say)
            return
        if grammar.variants and not continues:
            self._gap = []
        yield from self._guided_calls()
        yield from self._answer(grammar)
        if self._gap and not self._has_called:
            self._output.add(CONTENT, "".join(self._gap))

    def _opens_reasoning(self, reasoning: ReasoningFormat, in_reasoning: bool) -> Step[tuple[bool, bool]]:
        """Read any first tag. Tell whether reasoning follows, and whether there is any, even an empty one."""
        scanner = self._scanner
        if kind := (yield from scanner.take(reasoning.first_tags[in_reasoning])):
            if kind == "opening" and (space := scanner.marker[: -len(scanner.marker.lstrip())]):
                self._output.add(CONTENT, space)
            return kind == "opening", True
        # A worker that applies its JSON schema from the first token leaves no room for reasoning.
        is_guided = self._expected.guided_calls or self._expected.guided_content
        is_open = in_reasoning and not (is_guided and (yield from self._sees_json()))
        return is_open, is_open

    def _reasoning(self, grammar: Grammar) -> Step[None]:
        """Read to the closing tag. Calls before it are drafts, unless the model ends without closing."""
        scanner, output = self._scanner, self._output
        while (kind := (yield from scanner.until(grammar.in_reasoning, self._reason))) not in ("closing", ""):
            tokens = output.reasoning_tokens
            attempt = yield from self._attempt(grammar.variants[kind], grammar.in_reasoning, is_draft=True)
            if not attempt.has_calls:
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
        say = self._say if grammar.variants else functools.partial(self._output.add, CONTENT)
        while (kind := (yield from scanner.until(markers, say))) not in ("end", ""):
            if kind == "thought":
                yield from scanner.until(
                    grammar.reasoning_end, functools.partial(self._output.add_uncounted, REASONING)
                )
            elif kind != "framing":
                form = grammar.variants[kind]
                attempt = yield from self._attempt(form, markers)
                self._report(attempt)
                if attempt.failed and not form.is_bare:
                    markers = grammar.after_failure  # JSON in the rest of a broken call is no call of its own

    def _attempt(self, form: CallFormat, markers: Markers, *, is_draft: bool = False) -> Step[Attempt]:
        """Read the calls that begin at the last marker, unless it opens a span of inline code."""
        scanner = self._scanner
        # A bare call inside a code fence or other JSON is text, which only its end can confirm.
        may_be_quoted = form.is_bare and (self._backticks % 2 or self._last_words.rstrip()[-1:] in (*":,[",))
        attempt = Attempt(
            scanner,
            self._expected.tools,
            None if is_draft else self._send,
            opens_answer=not self._last_words,
            may_stream=not (is_draft or may_be_quoted),
        )
        if _OPENING_BACKTICK.search(scanner.before_marker()) and not scanner.marker[0].isspace():
            scanner.record(scanner.marker)
            is_code = (yield from scanner.until(_CODE_SPAN_END)) == "backtick"
            if is_code:
                attempt.rest = scanner.recorded()
                return attempt
            scanner.unread(scanner.recorded())
            yield from scanner.take(markers)
        yield from attempt.run(form.read(attempt))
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
            attempt = Attempt(self._scanner, self._expected.tools, self._send)
            yield from attempt.run(form.read(attempt))
            self._report(attempt)

    def _send(self, call: Call) -> None:
        self._gap, self._has_called = [], True
        if call.state is CallState.OPEN:
            self._output.add_uncounted(CALLS, call)
        else:
            self._output.add(CALLS, call)

    def _report(self, attempt: Attempt) -> None:
        """Pass on the text that an attempt read and did not make a call of."""
        self._output.cut_short |= attempt.failed and self._scanner.ended
        if attempt.rest:
            self._say(attempt.rest)

    def _say(self, text: str) -> None:
        """Add content, but for separators that only lead up to a call, or trail one."""
        if self._gap is not None:
            self._gap.append(text)
            if not text.strip(_SEPARATORS if self._has_called else _SPACES):
                return
            text, self._gap = "".join(self._gap), None
        if not text.isspace():
            self._last_words = text
            self._backticks += text.count("`")
        self._output.add(CONTENT, text)
