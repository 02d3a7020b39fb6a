"""What all formats of tool calls share: how one is described, and how it is read."""

import abc
import functools
from dataclasses import dataclass

from .attempt import Attempt
from .literals import Malformed
from .markers import SPACE, Marker, Markers, fields, sequence
from .output import Call
from .scanner import Step


class CallFormat(abc.ABC):
    """One way of writing tool calls."""

    is_bare = False  # whether it has no markup of its own, and so could be ordinary text
    lead: str = ""  # white space that the template writes between a text and a call, and would write again

    @abc.abstractmethod
    def openings(self) -> list[Marker]:
        """Return the markers at which calls begin. Each goes far enough to rule out a mere mention."""

    @abc.abstractmethod
    def read(self, attempt: Attempt) -> Step[None]:
        """Read calls from one of those markers on, or raise `Malformed`."""


@dataclass(frozen=True, kw_only=True)
class SectionFormat(CallFormat):
    """Calls that each begin with the tool's name, usually gathered between two more markers.

    A call without its section is read too, if it names an offered tool.
    """

    section: tuple[Marker, str] | None = None
    call: Marker  # its first field is the tool's name
    needs_section: bool = False  # for a `call` marker that is too plain to trust alone
    lead: str = ""

    def openings(self) -> list[Marker]:
        if not self.section:
            return [self.call]
        return [sequence(self.section[0], SPACE, self.call)] + [self.call] * (not self.needs_section)

    def read(self, attempt: Attempt) -> Step[None]:
        scanner = attempt.scanner
        in_section = bool(self.section) and not self._alone.whole.match(
            scanner.marker.removeprefix(self.lead)
        )
        while True:
            head = fields(self.call, scanner.marker)
            if self.section and not in_section and self.name(head) not in attempt.tools:
                raise Malformed
            attempt.hold((yield from self.read_call(attempt, head, in_section)))
            attempt.accept()
            if not self.section or (yield from scanner.take(self._after_call)) != "call":
                return

    def name(self, head: tuple[str, ...]) -> str:
        """Return the name in the first of a marker's fields, without any quotes or spaces around it."""
        return head[0].strip().strip("\"'") or head[0]

    @abc.abstractmethod
    def read_call(self, attempt: Attempt, head: tuple[str, ...], in_section: bool) -> Step[Call]:
        """Read and draft the rest of one call. `head` holds the fields of its `call` marker."""

    @functools.cached_property
    def _alone(self) -> Markers:
        return Markers(call=self.call)

    @functools.cached_property
    def _after_call(self) -> Markers:
        assert self.section
        return Markers(call=sequence(SPACE, self.call), end=(SPACE, self.section[1]))
