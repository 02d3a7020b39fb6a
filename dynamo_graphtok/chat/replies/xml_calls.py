"""Tool calls whose arguments are bare text between tags: Qwen's, GLM's, DeepSeek's and others'.

    <function=edit>
    <parameter=line>
    3
    </parameter>
    </function>

Nothing in a value is escaped, so a tag counts as markup only where the tags around it agree. `</parameter>`
ends a value if another parameter or the end of the call follows it. Anywhere else it is part of the value.
"""

import contextlib
import functools
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from .attempt import Attempt
from .bare_values import BareValue
from .calls import SectionFormat
from .json_calls import read_arguments
from .literals import Malformed, Write, from_json, to_json
from .markers import END, SPACE, Field, Marker, Markers, fields, sequence
from .output import Call
from .scanner import Step
from .schemas import Schema

TAG_NAME = Field(r"[^<>\n]{1,256}+")


class _Piece(NamedTuple):
    """An opening tag of a parameter, and the text up to the next one."""

    tag: str
    is_certain: bool  # false if no closing tag precedes it, so that it may be part of a value
    text: list[str]


@dataclass(frozen=True, kw_only=True)
class TagFormat(SectionFormat):
    """A flat list of parameters, typed by the tool's schema or by their own tags."""

    call_end: str
    parameter: Marker  # its fields are the key and then, if the tag gives one, the type
    parameter_end: str
    near_misses: tuple[Marker, ...] = ()  # misspellings of `parameter`, read where only a tag can stand
    string_type: str = ""  # the type that a tag gives to raw text; any other holds JSON
    untyped: Set[str] = frozenset()  # the types to try for a parameter whose schema names none
    own_lines: bool = False  # whether the format puts a newline on each side of a value
    json_tags: tuple[str, str] = ("", "")  # around arguments that come as one JSON object

    def read_call(self, attempt: Attempt, head: tuple[str, ...], in_section: bool) -> Step[Call]:
        name = self.name(head)
        kind = yield from attempt.expect(self._first)
        if kind == "json":
            attempt.scanner.unread("{")
            call = yield from read_arguments(attempt, name)
            yield from attempt.expect(self._after_json)
            return call
        if kind == "end":
            if not (in_section or name in attempt.tools):
                raise Malformed
            return Call(name, "{}")
        attempt.begin(name)
        scanner, markers = attempt.scanner, self._in_value[in_section]
        members = _TagMembers(self, attempt.write, Schema(attempt.tools.schemas.get(name)), scanner.marker)
        while kind := (yield from scanner.until(markers, members.add)):
            marker = scanner.marker
            if kind == "example":  # a whole call that the value quotes
                members.add(marker)
                yield from scanner.until(self._call_end, members.add)
                members.add(scanner.marker)
                if (yield from scanner.take(self._section_end)):
                    members.add(scanner.marker)
            elif kind in ("next", "maybe_next"):
                members.add_tag(marker, is_certain=kind == "next")
            elif kind == "unclosed" and scanner.at_limit:
                break
            else:
                _, found, following = marker.partition(self.call_end)
                scanner.unread(following if found else marker.removeprefix(self.parameter_end))
                members.close(has_closing_tag=kind == "end")
                return Call(name, attempt.drafted() + "}")
        members.cut()
        raise Malformed

    def head(self, tag: str) -> tuple[str, ...]:
        """Return the key in a parameter's tag, and then any type."""
        key, *given_type = fields(self._parameters, tag)
        return self.name((key,)), *given_type

    def value(self, write: Write, schema: Schema, given_type: str = "") -> BareValue:
        if not given_type:
            return BareValue(write, schema.types() or {"string", *self.untyped}, self.own_lines)
        if given_type == self.string_type:
            return BareValue(write, {"string"}, self.own_lines)
        return BareValue(write, {"array", "object"}, self.own_lines, _json_or_text)

    @functools.cached_property
    def _parameters(self) -> list[Marker]:
        return [self.parameter, *self.near_misses]

    @functools.cached_property
    def _first(self) -> Markers:
        return Markers(
            parameter=[sequence(SPACE, each) for each in self._parameters],
            end=(SPACE, self.call_end),
            json=(SPACE, self.json_tags[0], "{"),
        )

    @functools.cached_property
    def _after_json(self) -> Markers:
        return Markers(end=(SPACE, self.json_tags[1], SPACE, self.call_end))

    @functools.cached_property
    def _call_end(self) -> Markers:
        return Markers(end=self.call_end)

    @functools.cached_property
    def _section_end(self) -> Markers:
        return Markers(end=[(SPACE, self.section[1])] if self.section else [])

    @functools.cached_property
    def _in_value(self) -> dict[bool, Markers]:
        """The markers that can end a value, outside a section and inside one."""
        closed: Marker = (self.parameter_end, SPACE, self.call_end)
        opening, closing = self.section or (self.call, "")
        # Without the value's closing tag, only the end of the reply or more calls show that this is markup.
        endings: list[Marker] = [self.call_end]
        if closing:
            endings += [sequence(self.call_end, SPACE, closing), closing]
        unclosed: list[Marker] = [
            sequence(ending, SPACE, after) for ending in endings for after in (END, opening)
        ]
        in_section: list[Marker] = [
            sequence(closed, SPACE, after) for after in (closing, self.call, opening, END)
        ]
        return {
            bool(is_inside): Markers(
                next=[sequence(self.parameter_end, SPACE, each) for each in self._parameters],
                end=[*in_section, (self.parameter_end, SPACE, closing)] if is_inside else closed,
                unclosed=unclosed,
                example=sequence(self.call, SPACE, self.parameter),
                maybe_next=self.parameter,
            )
            for is_inside in (False, True)
        }


def _json_or_text(text: str, _types: Set[str]) -> Any:
    with contextlib.suppress(Malformed):
        return from_json(text)
    return text


class _TagMembers:
    """Writes a call's parameters as the members of a JSON object, as soon as each is certain.

    A tag that no closing tag precedes begins a parameter only if it names one that the call lacks. That is
    known at the call's end, so all that follows such a tag waits. A repeated key is written twice, as it
    would be in JSON, so that neither value is lost here.
    """

    def __init__(self, form: TagFormat, write: Write, schema: Schema, first_tag: str) -> None:
        self._form, self._write, self._schema = form, write, schema
        self._given: set[str] = set()
        self._waiting: list[_Piece] = []
        self._open("{", first_tag)

    def add(self, text: str) -> None:
        if self._waiting:
            self._waiting[-1].text.append(text)
        else:
            self._value.add(text)

    def add_tag(self, tag: str, *, is_certain: bool) -> None:
        if self._waiting or (not is_certain and self._may_begin(tag)):
            self._waiting.append(_Piece(tag, is_certain, []))
        else:
            self._place(tag, is_certain)

    def close(self, *, has_closing_tag: bool) -> None:
        self._release()
        self._value.close(has_closing_tag)

    def cut(self) -> None:
        self._release()
        self._value.cut()

    def _release(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._given.update(self._form.head(piece.tag)[0] for piece in waiting if piece.is_certain)
        for piece in waiting:
            self._place(piece.tag, piece.is_certain)
            self._value.add("".join(piece.text))

    def _place(self, tag: str, is_certain: bool) -> None:
        if is_certain or self._may_begin(tag):
            self._value.close(is_certain)
            self._open(",", tag)
        else:
            self._value.add(tag)

    def _may_begin(self, tag: str) -> bool:
        key, declared = self._form.head(tag)[0], self._schema.keys()
        return self._value.may_end and key not in self._given and (key in declared or not declared)

    def _open(self, separator: str, tag: str) -> None:
        key, *given_type = self._form.head(tag)
        self._given.add(key)
        self._write(f"{separator}{to_json(key)}:")
        self._value = self._form.value(self._write, self._schema.member(key), *given_type)
