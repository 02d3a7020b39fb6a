"""What the parsers write to, and the interface that they share."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text


@dataclass(slots=True)
class Output:
    """What a reply has produced and not yet sent."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    is_reasoning: bool = False  # from the first reasoning up to the answer: what Dynamo counts as reasoning


class Parser(Protocol):
    """Its output depends on the text alone, never on where the text was cut into pieces."""

    def feed(self, text: str) -> None: ...

    def finish(self) -> None: ...


class PlainText:
    def __init__(self, output: Output) -> None:
        self._output = output

    def feed(self, text: str) -> None:
        if text:
            self._output.content.append(text)

    def finish(self) -> None:
        """Nothing is held back."""
