"""Parse a reply that is made of messages, in which each one's header says what it is. This is gpt-oss's:

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
"""

import contextlib
import functools
import re
from dataclasses import dataclass

from .attempt import Attempt
from .formats import ToolFormat
from .json_calls import NAME, OBJECT, read_arguments
from .literals import Malformed
from .markers import END, SPACE, Marker, Markers, sequence
from .output import CONTENT, REASONING, Call, Output
from .parser import Expected, Grammar, ReplyParser
from .scanner import Scanner, Step

_FUNCTION = re.compile(r"\Afunctions[./:]")
_FUSED_WORDS = re.compile(r"(?:commentary|analysis|json)+\Z")  # the rest of a header, with no token before it


@dataclass(frozen=True, eq=False, kw_only=True)
class ChannelFormat:
    """The tokens around one family's messages, and what their headers mean."""

    starts: tuple[str, ...]  # begin a header
    bodies: tuple[str, ...]  # end it
    ends: tuple[str, ...]  # end a message
    header_tokens: tuple[str, ...] = ()  # may also stand in a header
    first: tuple[Marker, ...]  # begin a header whose start was the end of the prompt
    next: tuple[Marker, ...]  # begin a header even though the last message has no end
    markup: re.Pattern[str]  # all that a header holds, but for its last token
    reasoning: re.Pattern[str]  # in the header of reasoning
    recipient: re.Pattern[str]  # in the header of a message to a tool

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.starts + self.bodies + self.ends + self.header_tokens

    @functools.cached_property
    def header_start(self) -> Markers:
        return Markers(header=[sequence(SPACE, each) for each in (*self.tokens, *self.first)])

    @functools.cached_property
    def header_end(self) -> Markers:
        return Markers(body=[*self.bodies], end=[*self.ends])

    @functools.cached_property
    def _message_ends(self) -> list[Marker]:
        """A message ends only where the next begins or the reply ends. Elsewhere, its end is text."""
        return [(end, SPACE, after) for end in self.ends for after in (*self.starts, *self.ends, END)]

    @functools.cached_property
    def body_end(self) -> Markers:
        return Markers(end=[*self._message_ends, *self.next])

    @functools.cached_property
    def preamble_end(self) -> Markers:
        return Markers(end=[*self._message_ends, *self.next, *self.starts])

    @functools.cached_property
    def call_end(self) -> Markers:
        return Markers(end=[*self.ends])


_HARMONY = ChannelFormat(
    starts=("<|start|>", "<|channel|>"),
    bodies=("<|message|>",),
    ends=("<|end|>", "<|call|>", "<|return|>"),
    header_tokens=("<|constrain|>",),
    first=("to=",),
    next=("<|start|>assistant<|channel|>",),
    markup=re.compile(
        r"(?:\s*(?:<\|(?:start|channel|constrain)\|>\s*(?:analysis|commentary|final|\w*)|to=[^\s<{]*|json))*\s*"
    ),
    reasoning=re.compile(r"<\|channel\|>\s*analysis(?!.*<\|channel\|>\s*final)", re.DOTALL),
    recipient=re.compile(r"\bto=(?!(?:assistant|user|all)(?![^\s<]))([^\s<]+)"),
)
_MUSE = ChannelFormat(
    starts=("<|start|>",),
    bodies=("<|message|>",),
    ends=("<|eom|>", "<|eot|>"),
    first=("to=",),
    next=("<|start|>assistant to=", ("to=", NAME, "<|message|>")),
    markup=re.compile(r"(?:\s*(?:<\|start\|>\w*|to=[^\s<]*))*\s*"),
    reasoning=re.compile(r"\bto=self\b"),
    recipient=re.compile(r"\bto=(?!(?:self|user|commentary)(?![^\s<]))([^\s<]+)"),
)
_INKLING_CALL = "<|content_invoke_tool_json|>"
_INKLING = ChannelFormat(
    starts=("<|message_model|>",),
    bodies=("<|content_thinking|>", "<|content_text|>", _INKLING_CALL),
    ends=("<|end_message|>", "<|content_model_end_sampling|>"),
    first=((NAME, _INKLING_CALL),),
    next=("<|message_model|><|content_",),
    markup=re.compile(r"\s*(?:<\|message_model\|>)*"),
    reasoning=re.compile(r"<\|content_thinking\|>"),
    recipient=re.compile(f"({re.escape(_INKLING_CALL)})"),
)
CHANNEL_FORMATS: dict[str | None, ChannelFormat] = {
    "harmony": _HARMONY,
    "gpt_oss": _HARMONY,
    "muse": _MUSE,
    "muse_glimmer": _MUSE,
    "inkling": _INKLING,
}


@functools.cache
def _call_grammar(form: ChannelFormat, calls: ToolFormat) -> Grammar:
    return Grammar(calls, None, (), (*form.ends, *form.next))


class ChannelParser(ReplyParser):
    """Parses one such reply. A message to a tool that is not read as a call stays in the content."""

    def __init__(self, scanner: Scanner, output: Output, expected: Expected, form: ChannelFormat) -> None:
        super().__init__(scanner, output, expected)
        self._form = form

    def parse_messages(self, calls: ToolFormat | None) -> Step[None]:
        """Parse the whole reply. `calls` is None if the request allows none."""
        scanner, output, form, has_reasoned = self._scanner, self._output, self._form, False
        while not scanner.is_exhausted():
            if not (yield from scanner.take(form.header_start)):
                yield from self._content(form.preamble_end)
                continue
            scanner.unread(scanner.marker)
            if (header := (yield from self._header())) is None:
                continue
            if recipient := form.recipient.search(header):
                output.waits_for = ">"
                if form is _HARMONY:
                    yield from self._harmony_call(header, recipient[1], calls is not None)
                else:
                    self._gap, output.is_reasoning = self._gap or [], False
                    yield from self._answer(_call_grammar(form, calls or ToolFormat()))
                    self._step_back()
                output.waits_for = ""
            elif form.reasoning.search(header):
                if has_reasoned:
                    output.add(REASONING, "\n")
                has_reasoned = True
                yield from scanner.until(form.body_end, self._reason)
                self._step_back()
            else:
                yield from self._content(form.body_end)

    def _header(self) -> Step[str | None]:
        """Read a header, or return None if its message has ended too.

        In a header that lacks its last token, what follows the markup is the message's body.
        """
        scanner, form, parts = self._scanner, self._form, list[str]()
        kind = yield from scanner.until(form.header_end, parts.append)
        text = "".join(parts)
        if kind == "body":
            return text + scanner.marker
        markup = form.markup.match(text) if "<|" in text or text.isspace() else None
        header = markup[0] if markup else ""
        if form.recipient.search(header):
            scanner.unread(text[len(header) :] + scanner.marker)
            return header
        if body := text[len(header) :]:
            (self._reason if form.reasoning.search(header) else self._say)(body)
        return None

    def _content(self, ending: Markers) -> Step[None]:
        yield from self._guided_calls()
        yield from self._scanner.until(ending, self._say)
        self._step_back()

    def _step_back(self) -> None:
        """Leave the next message's start, if the last marker holds it, to be read as its header."""
        marker = self._scanner.marker
        self._scanner.unread(marker.partition(">")[2] if marker.startswith(self._form.ends) else marker)

    def _harmony_call(self, header: str, recipient: str, may_call: bool) -> Step[None]:
        tools, name = self._expected.tools, _FUNCTION.sub("", recipient)
        is_function = name != recipient
        if name not in tools and (alone := _FUSED_WORDS.sub("", name)) in tools:
            name = alone
        is_call = may_call and bool(name) and (is_function or name in tools)
        attempt = Attempt(self._scanner, tools, self._send, may_stream=is_call)
        yield from attempt.run(self._harmony_arguments(attempt, name, is_call), "")
        if attempt.failed:
            self._output.cut_short = may_call and not self._scanner.marker
            unsent = "" if attempt.is_streaming else header.removeprefix("<|start|>assistant")
            if text := unsent + attempt.rest:
                self._output.add(CONTENT, text)

    def _harmony_arguments(self, attempt: Attempt, name: str, is_call: bool) -> Step[None]:
        """Read a message to a tool. A short one that is not JSON is a call too, if it has its end."""
        scanner, call, rest = self._scanner, None, list[str]()
        with contextlib.suppress(Malformed):
            if (yield from scanner.take(OBJECT)):
                scanner.unread("{")
                call = yield from read_arguments(attempt, name)
        has_end = yield from scanner.until(self._form.call_end, rest.append)
        if not is_call:
            raise Malformed
        # Engines may swallow <|call|> as an end-of-sequence token, so whole JSON is enough without it.
        if not call or "".join(rest).strip():
            if attempt.is_streaming or not has_end:
                raise Malformed
            call = Call(name, scanner.recorded().removesuffix(scanner.marker).strip() or "{}")
        attempt.hold(call)
        attempt.accept()
