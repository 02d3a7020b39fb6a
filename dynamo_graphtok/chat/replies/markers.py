r"""Describe the markup of a format, so that it can be found in text that arrives in pieces.

A marker is a string, or a tuple of strings and patterns. Each is compiled into a regex that also matches
any beginning of the marker at the end of the text, which is what a parser has to wait on:

    "<a>"  ->  <(?:\Z|a(?:\Z|>()))        the empty group takes part only in a whole match
"""

import functools
import re
from collections.abc import Iterator, Sequence


class Pattern(str):
    """A regex as a part of a marker. It is one character class, or a repeat `{m,n}+` of one."""


class Field(Pattern):
    """A pattern whose text `fields` returns, such as a tool's name."""


Marker = str | tuple[str, ...]

SPACE = Pattern(r"\s{0,1024}+")
END = Pattern(r"\Z")  # the end of the reply


def sequence(*markers: Marker) -> tuple[str, ...]:
    """Join markers end to end."""
    return tuple(part for marker in markers for part in ([marker] if isinstance(marker, str) else marker))


def fields(marker: Marker | list[Marker], text: str) -> tuple[str, ...]:
    """Return what the fields matched of a marker in `text`, or of the first of several that is in it."""
    for each in marker if isinstance(marker, list) else [marker]:
        if match := _capturing(each).search(text):
            return match.groups()
    raise AssertionError("the scanner has found this marker in this text")


class Markers:
    """Markers to look for together, by kind. Of two that match at one place, the first given wins."""

    def __init__(self, **kinds: Marker | list[Marker]) -> None:
        listed = [
            (kind, each) for kind, one in kinds.items() for each in (one if isinstance(one, list) else [one])
        ]
        self._atoms = [list(_atoms(marker)) for _, marker in listed]
        for atoms in self._atoms:
            if atoms[-1].endswith("}+"):  # a repeat is not whole until something else follows it
                atoms.append("")
        self.kinds = ["", *(kind for kind, _ in listed)]  # by the number of the group that matched

    @functools.cached_property
    def growing(self) -> re.Pattern[str]:
        """Matches a marker, or a beginning of one that more text could complete."""
        return _either([r"(?:\Z|".join(atoms) + "()" + ")" * (len(atoms) - 1) for atoms in self._atoms])

    @functools.cached_property
    def whole(self) -> re.Pattern[str]:
        """Matches whole markers only, for a reply that has ended."""
        return _either(["".join(atoms) + "()" for atoms in self._atoms])


def _either(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)")


def _atoms(marker: Marker) -> Iterator[str]:
    for part in sequence(marker):
        yield from [part] if isinstance(part, Pattern) else map(re.escape, part)


@functools.cache
def _capturing(marker: Marker) -> re.Pattern[str]:
    parts = sequence(marker)
    return re.compile(
        "".join(f"({part})" if isinstance(part, Field) else "".join(_atoms(part)) for part in parts)
    )
