"""Spell an argument that the model writes as bare text in JSON, while it arrives if it is long."""

import re
from collections.abc import Callable, Set
from typing import Any

from .literals import Write, escaped, to_json
from .output import LONG_ARGUMENTS
from .schemas import typed

_JSON_START = re.compile(r'\s*(?:\[\s*)*(?:\{\s*"|\[\s*["\d-])')
_NUMBER_START = re.compile(r"[\d.eE+-]+")


class BareValue:
    """One value, which `convert` gives one of its `types` once it has ended.

    A long value cannot wait for that. If its start shows that it is a string, or JSON where no string is
    allowed, it is written as it comes. `own_lines` says that the format puts a newline on each side of it.
    """

    def __init__(
        self,
        write: Write,
        types: Set[str],
        own_lines: bool = False,
        convert: Callable[[str, Set[str]], Any] = typed,
    ) -> None:
        self._write, self._types, self._own_lines, self._convert = write, types, own_lines, convert
        self._parts: list[str] = []
        self._size = 0
        self._first = self._last = ""  # characters
        self._respell: Callable[[str], str] | None = None  # set once it is written as it comes

    @property
    def may_end(self) -> bool:
        """Whether a tag could stand here. After a value that began on its own line, so must the tag."""
        return not (self._own_lines and self._first == "\n") or self._last == "\n"

    def add(self, text: str) -> None:
        if not text:
            return
        is_first, was_short, held_newline = not self._first, self._size <= LONG_ARGUMENTS, self._last == "\n"
        self._first, self._last = self._first or text[0], text[-1]
        self._parts.append(text := text.removeprefix("\n") if is_first and self._own_lines else text)
        self._size += len(text)
        if self._respell:
            self._write(self._respell(("\n" * held_newline + text).removesuffix("\n")))
        elif was_short and self._size > LONG_ARGUMENTS:
            text = self.text()
            if respell := self._spelling(text[:LONG_ARGUMENTS]):
                self._respell = respell
                self._write(self._quote() + respell(text.removesuffix("\n")))

    def text(self) -> str:
        return "".join(self._parts)

    def close(self, has_closing_tag: bool = True) -> Any:
        """Write the rest, and return the value. Before another tag than its own, a newline is markup."""
        keeps_newline = has_closing_tag and not self._own_lines
        text = self.text() if keeps_newline else self.text().removesuffix("\n")
        value = self._convert(text, self._types)
        if self._respell:
            self._write(self._respell("\n" * (keeps_newline and self._last == "\n")) + self._quote())
        else:
            self._write(to_json(value))
        return value

    def cut(self) -> None:
        """Write the rest of a value that will not end."""
        if self._respell:
            self._write(self._respell("\n" * (self._last == "\n")))
        else:
            self._write('"' + escaped(self.text()))

    def _quote(self) -> str:
        return '"' if self._respell is escaped else ""

    def _spelling(self, start: str) -> Callable[[str], str] | None:
        may_be_json = not self._types.isdisjoint(("array", "object"))
        if "string" not in self._types:
            return str if may_be_json and _JSON_START.match(start) else None
        may_be_other = (may_be_json and start.lstrip()[:1] in "[{") or _NUMBER_START.fullmatch(start)
        return None if may_be_other and len(self._types) > 1 else escaped
