"""Tool calls whose arguments are one bracketed value: JSON, or Gemma's or Python's notation."""

import ast
import contextlib
import functools
from dataclasses import dataclass

import msgspec

from .attempt import Attempt
from .calls import CallFormat, SectionFormat
from .literals import (
    JSON,
    PYTHON,
    Bracketed,
    Malformed,
    Syntax,
    from_json,
    from_python,
    parse_python,
    to_json,
)
from .markers import END, SPACE, Field, Marker, Markers, Pattern, fields, sequence
from .output import Call
from .scanner import Step

NAME = Field(r"[\w.:/-]{1,256}+")
OBJECT = Markers(object=(SPACE, "{"))
_BRACKET = Pattern(r"[\[{]")
_LIST = Markers(list="[")
_IN_LIST = Markers(end=(SPACE, Pattern(",?"), SPACE, "]"), more=(SPACE, ","))
_FIRST_KEYS = ("name", "type", "arguments", "parameters")
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
# What shows that a value is part of other JSON, or quoted as code.
_EMBEDDED = Markers(embedded=[(SPACE, Pattern(r"[\]}`]")), (SPACE, ",", SPACE, '"')])


def _member(key: str, *value: str) -> tuple[str, ...]:
    return (SPACE, f'"{key}"', SPACE, ":", SPACE, *value)


_NAME_MEMBER = _member("name", '"', NAME, '"', SPACE, ",")


@dataclass(frozen=True)
class Envelopes:
    """Reads `{"name": ..., "arguments": ...}`, or a list of them. The arguments stay as they were written."""

    keys: tuple[str, ...] = ("arguments", "parameters")
    is_bare: bool = False

    def read(self, attempt: Attempt) -> Step[None]:
        """Read from the bracket at the cursor, and leave the calls for the caller to accept."""
        if not (yield from attempt.scanner.take(_LIST)):
            yield from self._read_one(attempt)
            return
        try:
            yield from self._read_one(attempt)
            while (yield from attempt.expect(_IN_LIST)) == "more":
                attempt.accept_if_streamed()
                yield from self._read_one(attempt)
        except Malformed:
            yield from JSON.read(attempt.scanner, depth=1)  # the rest of the list holds no call of its own
            raise

    def _read_one(self, attempt: Attempt) -> Step[None]:
        scanner = attempt.scanner
        kind = yield from attempt.expect(self._opening)
        head = scanner.marker[:-1]
        if kind == "arguments":
            scanner.unread("{")
            (name,) = fields(_NAME_MEMBER, head)
            if name in attempt.tools or not self.is_bare:
                attempt.begin(name)
            head += (yield from JSON.read(scanner, attempt.write)).json
            text = head + (yield from JSON.read(scanner, depth=1)).json
        else:
            scanner.unread(scanner.marker.lstrip())
            text = (yield from (PYTHON if kind == "python" else JSON).read(scanner)).json
        attempt.hold(self._call(attempt, text))

    def _call(self, attempt: Attempt, text: str) -> Call:
        try:
            envelope = _MEMBERS.decode(text)
        except (ValueError, RecursionError):
            raise Malformed from None
        name, given_id = (from_json(bytes(envelope.get(key, b"0")).decode()) for key in ("name", "id"))
        if not isinstance(name, str) or not name:
            raise Malformed
        arguments = next((bytes(envelope[key]).decode() for key in self.keys if key in envelope), "")
        others = envelope.keys() - {"name", "type", "id", *self.keys}
        # A call would lose arguments that stand beside the name, or turn other JSON into an action.
        if others and (
            self.is_bare or not arguments or not others.isdisjoint(attempt.tools.properties(name))
        ):
            raise Malformed
        if self.is_bare and name not in attempt.tools and not (arguments and attempt.opens_answer):
            raise Malformed
        if arguments.startswith('"{'):  # as OpenAI's API spells them, in a string
            with contextlib.suppress(Malformed):
                from_json(inner := from_json(arguments))
                arguments = inner
        return Call(name, arguments or "{}", given_id if _is_mistrals(given_id) else None)

    @functools.cached_property
    def _opening(self) -> Markers:
        """Only arguments that follow the name can stream."""
        heads = [_NAME_MEMBER, _member("type", '"function"', SPACE, ",", *_NAME_MEMBER)]
        return Markers(
            arguments=[(SPACE, "{", *head, *_member(key, "{")) for head in heads for key in self.keys],
            python=(SPACE, "{", SPACE, "'"),
            other=(SPACE, "{"),
        )


def _is_mistrals(given_id: object) -> bool:
    """Tell whether an id has the form that Mistral's templates show again. Other models repeat theirs."""
    return isinstance(given_id, str) and len(given_id) == 9 and given_id.isalnum()


_MARKED, _BARE = Envelopes(), Envelopes(is_bare=True)


@dataclass(frozen=True)
class EnvelopeFormat(CallFormat):
    """A marker, and then JSON with the name and the arguments: `<tool_call>{"name": ...}</tool_call>`."""

    opening: str
    closing: str = ""
    must_close: bool = False  # unless the reply ends there, or the next call begins
    lead: str = ""
    envelopes: Envelopes = _MARKED

    def openings(self) -> list[Marker]:
        return [(self.opening, SPACE, _BRACKET)]

    def read(self, attempt: Attempt) -> Step[None]:
        scanner = attempt.scanner
        while True:
            scanner.unread(scanner.marker[-1])
            yield from self.envelopes.read(attempt)
            if (kind := (yield from scanner.take(self._after))) != "more":
                break
            attempt.accept_if_streamed("{")
        if kind == "next":
            scanner.unread(scanner.marker)
        elif not kind and self.must_close:
            raise Malformed
        attempt.accept()

    @functools.cached_property
    def _after(self) -> Markers:
        if not self.closing:
            return Markers()
        return Markers(
            end=[(SPACE, Pattern("}?"), SPACE, self.closing), (SPACE, END)],  # models may add a brace
            next=(SPACE, self.opening),
            more=(SPACE, Pattern("[,;]?"), SPACE, "{") if self.must_close else [],
        )


class BareEnvelopeFormat(CallFormat):
    """The same JSON with no marker. It must open as a call does, so that code and other JSON still stream."""

    is_bare = True

    def openings(self) -> list[Marker]:
        objects = [("{", SPACE, f'"{key}"') for key in _FIRST_KEYS]
        return [*objects, *(sequence("[", SPACE, each) for each in objects)]

    def read(self, attempt: Attempt) -> Step[None]:
        scanner = attempt.scanner
        scanner.unread(scanner.marker)
        yield from _BARE.read(attempt)
        if (yield from scanner.take(_EMBEDDED)):
            raise Malformed
        attempt.accept()


@dataclass(frozen=True)
class GuidedFormat(CallFormat):
    """What a worker writes under the JSON schema of a forced `tool_choice`.

    That is a list of envelopes, or, if the choice names a tool, that tool's arguments alone.
    """

    name: str | None

    def openings(self) -> list[Marker]:
        return [(SPACE, _BRACKET)]

    def read(self, attempt: Attempt) -> Step[None]:
        attempt.scanner.unread(attempt.scanner.marker[-1])
        if self.name:
            attempt.hold((yield from read_arguments(attempt, self.name)))
        else:
            yield from _MARKED.read(attempt)
        attempt.accept()


def read_arguments(
    attempt: Attempt, name: str, given_id: str | None = None, syntax: Syntax = JSON
) -> Step[Call]:
    """Read and draft the arguments whose opening bracket is at the cursor."""
    attempt.begin(name, given_id)
    arguments = (yield from syntax.read(attempt.scanner, attempt.write)).json
    from_json(arguments)
    return Call(name, arguments, given_id)


@dataclass(frozen=True, kw_only=True)
class NamedFormat(SectionFormat):
    """The tool's name between markers, and then its arguments as one object.

    A second field in the `call` marker is the call's id.
    """

    end: Marker = ""
    syntax: Syntax = JSON
    id_prefix: str | None = None  # set if the name is written as an id: this, the name, ":" and a number

    def read_call(self, attempt: Attempt, head: tuple[str, ...], in_section: bool) -> Step[Call]:
        yield from attempt.expect(OBJECT)
        attempt.scanner.unread("{")
        given_id = head[-1] if self.id_prefix is not None or len(head) > 1 else None
        call = yield from read_arguments(attempt, self.name(head), given_id, self.syntax)
        if self.end:
            yield from attempt.expect(self._ending)
        return call

    def name(self, head: tuple[str, ...]) -> str:
        if self.id_prefix is None:
            return head[0]
        name, _, number = head[0].rpartition(":")
        return (name if name and number.isdigit() else head[0]).removeprefix(self.id_prefix) or head[0]

    @functools.cached_property
    def _ending(self) -> Markers:
        return Markers(end=[sequence(SPACE, self.end), (SPACE, END)])


class PythonFormat(CallFormat):
    """A Python list of calls with keyword arguments, as Llama 4 writes: `[edit(line=3), now()]`."""

    is_bare = True
    _FIRST = ("[", SPACE, NAME, "(")
    _AFTER = Markers(call=(SPACE, ",", SPACE, NAME, "("), end=(SPACE, Pattern(",?"), SPACE, "]"))
    _CLOSING = Markers(end=(SPACE, "<|python_end|>"), embedded="`")

    def openings(self) -> list[Marker]:
        return [sequence("<|python_start|>", SPACE, self._FIRST), self._FIRST]

    def read(self, attempt: Attempt) -> Step[None]:
        scanner = attempt.scanner
        while True:
            (name,) = fields((NAME, "("), scanner.marker)
            if name in attempt.tools:
                attempt.begin(name)
            elif not attempt.opens_answer:
                raise Malformed
            attempt.write("{")
            arguments = yield from PYTHON.read(scanner, attempt.write, depth=1)
            attempt.hold(Call(name, self._arguments(arguments)))
            if (yield from attempt.expect(self._AFTER)) != "call":
                break
            attempt.accept_if_streamed(scanner.marker)
        if (yield from scanner.take(self._CLOSING)) == "embedded":
            raise Malformed
        attempt.accept()

    @staticmethod
    def _arguments(written: Bracketed) -> str:
        try:
            call = parse_python(f"f({written.source}")
        except Malformed:  # perhaps only for a raw newline in a string
            return to_json(from_json("{" + written.json[:-1] + "}"))
        if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
            raise Malformed
        return to_json({each.arg: from_python(each.value) for each in call.keywords})
