"""Describe what a load test sends, and the form in which one request reaches the sender."""

import random
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from .distributions import COLD_SHARE

NEXT_TURN, REWIND, COLD_START, COMPACTION = "next turn", "rewind", "cold start", "compaction"
_Choice = TypeVar("_Choice")


class Traffic(msgspec.Struct, frozen=True):
    """The traffic flags, as docs/load.md describes them. Results store this record."""

    model: str
    tokenizer: str
    context_tokens: int | str  # or "tracelab"
    conversations: int | None  # None: as many as each rate implies
    max_context_tokens: int = 1_000_000
    cold_share: float = COLD_SHARE
    output_tokens: int | None = None
    tools: bool = True
    affinity: str = "sticky"
    requests: str | None = None
    as_recorded: bool = False
    corpus: str | None = None
    extra_body: dict[str, Any] = {}
    seed: int = 0
    api: str = "chat"  # or a mix in equal parts, such as "chat+messages"
    transcripts: str | None = None

    @property
    def apis(self) -> list[str]:
        return self.api.split("+")


class AgentRequest(NamedTuple):
    conversation: int
    kind: str
    api: str
    session: bytes  # for the API's session headers
    pieces: list[bytes | memoryview]  # the body, in parts that need not be joined


class RequestSource(Protocol):
    """Conversations by number. Each one is created when it is first asked for."""

    def current(self, slot: int) -> AgentRequest:
        """Return the conversation as it stands, to make it known to the server."""

    def advance(self, slot: int, cold_share: float, mean_reply: bool = False) -> AgentRequest:
        """Return its next step, which is one that the server has not seen in `cold_share` of all calls.

        With `mean_reply` it asks for the mean length of a reply, so that a short run reaches a steady load.
        """


def new_session(rng: random.Random) -> bytes:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4)).encode()


def pick_evenly(choices: Sequence[_Choice], slot: int, irrational: float) -> _Choice:
    """Pick by conversation number, so that any evenly spaced set of numbers gets every choice equally often.

    Two properties that are picked with different `irrational` steps are independent.
    """
    return choices[int((0.5 + slot * irrational) % 1 * len(choices))]
