"""Keep what a statement makes of the tools with the tools, so that it runs once for all requests."""

from collections.abc import Sequence
from typing import Any

from ..dynamo.operators import Namespace, joined
from ..ranges.body import RANGE
from .conversation import Messages
from .fingerprints import Cells, Inputs, Opaque, fingerprint, flattened
from .loops import Run


class ToolsMemo:
    """One run of a statement that reads the tools. The template runs it only if the result `is_missing`."""

    def __init__(self, run: Run, number: int, inputs: Inputs, cells: Cells) -> None:
        self._run, self._key = run, None
        self._cells = [(space, name) for space, name, _ in cells if type(space) is Namespace]
        self._result: Any = None
        if tools := run.tools:
            # A field that may be left as it was counts as read.
            values = [*flattened(inputs), *[space.get(name, ()) for space, name in self._cells]]
            if any(value is tools.shown for value in values) and Messages not in map(type, values):
                try:
                    self._key = (run.key, number, fingerprint(values))
                except Opaque:
                    self._key = None
                self._result = tools.results.get(self._key)
        self.is_missing = self._result is None

    def store(self, pieces: list[str], variables: tuple[Any, ...]) -> None:
        """Take what the statement wrote, and the variables that it set."""
        tools, text = self._run.tools, joined(pieces)
        fields = {index: space[name] for index, (space, name) in enumerate(self._cells) if name in space}
        self._result = text, variables, fields
        if tools and self._key and not tools.is_full and _can_keep([text, *variables, *fields.values()]):
            share = tools.share if self._run.key[1] else _unchanged
            fields = {index: share(value) for index, value in fields.items()}
            self._result = share(text), tuple(map(share, variables)), fields
            tools.remember(self._key, self._result)
        else:
            self._key = None

    def replay(self, output: list[str]) -> Sequence[Any]:
        """Write the statement's text, set the fields that it set, and return its variables."""
        text, variables, fields = self._result
        output.append(text)
        for index, value in fields.items():
            space, name = self._cells[index]
            space[name] = value
        if self._key is None:
            return variables
        return [Namespace(value) if type(value) is Namespace else value for value in variables]


def _unchanged(value: Any) -> Any:
    return value


def _can_keep(values: list[Any]) -> bool:
    """Whether these values have no part in the request under way, and no namespace with a second name."""
    spaces = [id(value) for value in values if type(value) is Namespace]
    plain = [dict(value) if type(value) is Namespace else value for value in values]
    try:
        fingerprint([plain])
    except Opaque:
        return False
    return len(spaces) == len(set(spaces)) and not _has_range(plain)


def _has_range(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_range, value.values() if isinstance(value, dict) else value))
    return type(value) is str and RANGE.search(value) is not None
