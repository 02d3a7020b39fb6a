"""What the parsers produce: runs of reasoning, content and tool calls."""

import enum
from typing import Any, NamedTuple

# The kinds of output, by their keys in a chat completion's delta.
REASONING, CONTENT, CALLS = "reasoning_content", "content", "tool_calls"

Run = tuple[str, Any]  # a kind, and its text or its list of calls


# A call is held back until it is known to be whole, or until its arguments pass this many characters.
LONG_ARGUMENTS = 1024


class CallState(enum.Enum):
    OPEN = enum.auto()  # more of its arguments will follow
    WHOLE = enum.auto()
    BROKEN = enum.auto()  # it was cut short or broke its format, so its arguments lack their end


class Call(NamedTuple):
    """One tool call, or one piece of a long one. Nothing comes between a call's pieces."""

    name: str
    arguments: str  # JSON text, or the next piece of it
    id: str | None = None  # set if the model wrote one, as Kimi does; it expects to see it again
    is_first: bool = True
    state: CallState = CallState.WHOLE


class Output:
    """Collects what a reply has produced and the reader has not yet taken, in order.

    Attributes:
        is_reasoning: Whether the tokens that arrive now count as reasoning.
        is_settled: Whether no more reasoning can come.
        waits_for: If set, `is_reasoning` cannot change before this character comes.
        cut_short: Whether the reply ended inside a tool call.
    """

    def __init__(self) -> None:
        self.runs: list[tuple[str, list[Any]]] = []
        self.reasoning_tokens = 0
        self.is_reasoning = False
        self.is_settled = False
        self.waits_for = ""
        self.cut_short = False

    def add(self, kind: str, item: str | Call) -> None:
        self.is_reasoning = kind is REASONING
        runs = self.runs
        if runs and runs[-1][0] is kind:
            runs[-1][1].append(item)
        else:
            runs.append((kind, [item]))

    def add_uncounted(self, kind: str, item: str | Call) -> None:
        """Add what the chunking could move to another token, and so must not change `is_reasoning`."""
        was_reasoning = self.is_reasoning
        self.add(kind, item)
        self.is_reasoning = was_reasoning


def joined_calls(pieces: list[Call]) -> list[Call]:
    """Join the pieces that belong to one call."""
    if len(pieces) == 1:
        return pieces
    groups: list[list[Call]] = []
    for piece in pieces:
        if piece.is_first or not groups:
            groups.append([])
        groups[-1].append(piece)
    return [
        group[0]._replace(arguments="".join([piece.arguments for piece in group]), state=group[-1].state)
        for group in groups
    ]
