"""Where the load goes, and how its client behaves."""

from collections.abc import Sequence
from typing import NamedTuple


class Target(NamedTuple):
    urls: Sequence[str]  # each replica's chat endpoint
    headers: Sequence[str]
    timeout: float
    # Stock Dynamo leaves Nagle's algorithm on, so a first token can wait 40 ms for a delayed ACK.
    # A comparison spares it that. A test of a user's server acts as ordinary clients do.
    quick_acks: bool = False
