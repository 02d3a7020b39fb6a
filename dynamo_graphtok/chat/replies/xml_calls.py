"""Tool calls whose arguments are bare text between tags: Qwen's, GLM's, MiniMax's, DeepSeek's, Kimi K3's.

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
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .calls import Attempt, Malformed, SectionFormat
from .literals import JSON, from_json, to_json
from .markers import END, SPACE, Field, Marker, Markers, fields, sequence
from .output import Call
from .scanner import Step
from .schemas import Schema, typed

TAG_NAME = Field(r"[^<>\n]{1,256}+")
_MAX_DEPTH = 100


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
    string_type: str = ""  # the type that a tag gives to raw text; any other holds JSON
    untyped: Set[str] = frozenset()  # the types to try for a parameter whose schema names none
    own_lines: bool = False  # whether the format puts a newline on each side of a value
    json_tags: tuple[str, str] = ("", "")  # around arguments that come as one JSON object

    def read_call(self, attempt: Attempt, head: tuple[str, ...], in_section: bool) -> Step[Call]:
        name = self.name(head)
        kind = yield from attempt.expect(self._first)
        if kind == "json":
            attempt.scanner.unread("{")
            arguments = yield from JSON.read(attempt.scanner)
            from_json(arguments)
            yield from attempt.expect(self._after_json)
            return Call(name, arguments)
        if kind == "end":
            if not (in_section or name in attempt.tools):
                raise Malformed
            return Call(name, "{}")
        schema = Schema(attempt.tools.schemas.get(name))
        pieces, is_closed = yield from self._read_pieces(attempt, in_section)
        # A repeated key is written twice, as it would be in JSON, so that neither value is lost here.
        members = [
            f"{to_json(key)}:{to_json(self._value(text, schema.member(key), *given_type))}"
            for (key, *given_type), text in self._parameters(pieces, is_closed, schema.keys())
        ]
        return Call(name, "{" + ",".join(members) + "}")

    def _read_pieces(self, attempt: Attempt, in_section: bool) -> Step[tuple[list[_Piece], bool]]:
        """Read to the end of the call. Also tell whether the last value had its closing tag."""
        scanner, markers = attempt.scanner, self._in_value[in_section]
        pieces = [_Piece(scanner.marker, True, [])]
        while kind := (yield from scanner.until(markers, pieces[-1].text.append)):
            marker = scanner.marker
            if kind == "example":  # a whole call that the value quotes
                pieces[-1].text.append(marker)
                yield from scanner.until(self._call_end, pieces[-1].text.append)
                pieces[-1].text.append(scanner.marker)
                if (yield from scanner.take(self._section_end)):
                    pieces[-1].text.append(scanner.marker)
            elif kind in ("next", "maybe_next"):
                pieces.append(_Piece(marker, kind == "next", []))
            elif kind == "unclosed" and scanner.at_limit:
                break
            else:
                _, found, following = marker.partition(self.call_end)
                scanner.unread(following if found else marker.removeprefix(self.parameter_end))
                return pieces, kind == "end"
        raise Malformed

    def _parameters(
        self, pieces: list[_Piece], is_closed: bool, declared: set[str]
    ) -> Iterator[tuple[tuple[str, ...], str]]:
        """Yield each parameter's fields and text.

        A tag that no closing tag precedes begins a parameter only if it names one that the call lacks.
        """
        heads = [self._head(piece.tag) for piece in pieces]
        given = {head[0] for head, piece in zip(heads, pieces, strict=True) if piece.is_certain}
        head, parts = heads[0], ["".join(pieces[0].text)]
        for next_head, piece in zip(heads[1:], pieces[1:], strict=True):
            key, text = next_head[0], "".join(piece.text)
            in_place = not (self.own_lines and parts[0].startswith("\n")) or parts[-1].endswith("\n")
            if piece.is_certain or (in_place and key not in given and (key in declared or not declared)):
                yield head, self._text(parts, piece.is_certain)
                head, parts = next_head, [text]
                given.add(key)
            else:
                parts += piece.tag, text
        yield head, self._text(parts, is_closed)

    def _head(self, tag: str) -> tuple[str, ...]:
        key, *given_type = fields(self.parameter, tag)
        return self.name((key,)), *given_type

    def _text(self, parts: list[str], is_closed: bool) -> str:
        text = "".join(parts).removeprefix("\n" if self.own_lines else "")
        return text.removesuffix("\n") if self.own_lines or not is_closed else text

    def _value(self, text: str, schema: Schema, given_type: str = "") -> Any:
        if not given_type:
            types = schema.types()
            return typed(text, types or {"string", *self.untyped})
        if given_type != self.string_type:
            with contextlib.suppress(Malformed):
                return from_json(text)
        return text

    @functools.cached_property
    def _first(self) -> Markers:
        return Markers(
            parameter=sequence(SPACE, self.parameter),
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
                next=sequence(self.parameter_end, SPACE, self.parameter),
                end=[*in_section, (self.parameter_end, SPACE, closing)] if is_inside else closed,
                unclosed=unclosed,
                example=sequence(self.call, SPACE, self.parameter),
                maybe_next=self.parameter,
            )
            for is_inside in (False, True)
        }


@dataclass
class _Element:
    name: str
    text: list[str] = field(default_factory=list)
    children: list["_Element"] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TreeFormat(SectionFormat):
    """Nested elements named by their keys, as MiniMax M3 writes. A special token precedes each tag."""

    prefix: str
    call_name: str  # the name of a call's element

    def read_call(self, attempt: Attempt, head: tuple[str, ...], in_section: bool) -> Step[Call]:
        scanner, path = attempt.scanner, [root := _Element(self.call_name)]
        while path:
            kind = yield from scanner.until(self._tags, path[-1].text.append)
            name = scanner.marker[len(self.prefix) + 1 : -1]
            if kind == "open" and len(path) < _MAX_DEPTH:
                path[-1].children.append(child := _Element(name))
                path.append(child)
            elif kind != "close" or path.pop().name != name[1:]:
                raise Malformed
        return Call(head[0], to_json(self._members(root, Schema(attempt.tools.schemas.get(head[0])))))

    def _members(self, element: _Element, schema: Schema) -> dict[str, Any]:
        if "".join(element.text).strip():
            raise Malformed  # text beside elements has no place in JSON
        members: dict[str, list[Any]] = {}
        for child in element.children:
            members.setdefault(child.name, []).append(self._value(child, schema.member(child.name)))
        return {key: values[0] if len(values) == 1 else values for key, values in members.items()}

    def _value(self, element: _Element, schema: Schema) -> Any:
        types, text = schema.types(), "".join(element.text)
        if not element.children:
            if text.strip() or "string" in types or types.isdisjoint(("array", "object")):
                return typed(text, types or {"string"})
            return [] if "array" in types else {}
        may_be_list = "array" in types or "object" not in types
        if may_be_list and not text.strip() and all(child.name == "item" for child in element.children):
            item = schema.item()
            return [self._value(child, item) for child in element.children]
        return self._members(element, schema)

    @functools.cached_property
    def _tags(self) -> Markers:
        return Markers(close=(self.prefix, "</", TAG_NAME, ">"), open=(self.prefix, "<", TAG_NAME, ">"))
