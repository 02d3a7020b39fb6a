"""What a link and the service say to each other.

Each link is a pair of sockets that keep messages apart. Its first is passed over a channel that both
processes inherit, so no other program can send either side anything to unpickle.

    link -> channel   two descriptors: the link's socket, and a file with the pickled `Spec`
    service -> link   an `Offer`, with the descriptor of the link's arena
    link -> service   (offset, form, size, capacity, units, separators), for an input at `offset` in the arena
    service -> link   (offset, the number of ids), or (offset, an `InputError` or `Declined`)

In place of any answer, the service may send the error with which it ends the link.

The arena is memory that one link shares with the service, which has pinned it. The kernels read an input
there and write its ids over it, so neither process copies anything for the other. An arena is freed only when
its last replay has ended, and a new service makes new ones. So a process that dies cannot touch the ids of
another.
"""

from __future__ import annotations

from typing import NamedTuple

from ...text import ID_BYTES

MESSAGE_BYTES = 1 << 16  # at the most
CELL = 256 << 10  # an arena is handed out in cells; so few that their messages always fit a socket's buffer
# With more requests a second than this, the service gathers them into this many rounds. Replays that start
# together overlap, which halves their time on the GPU, and they interrupt an engine on that GPU only once.
MOST_ROUNDS = 200


class Offer(NamedTuple):
    """The service's engine for a tokenizer."""

    buckets: list[int]
    min_bytes: int
    memory_bytes: int
    timeout: float  # the seconds after which the service takes a replay to have hung


def cells_for(capacity: int) -> int:
    """Return the cells that an input and its ids need. Each byte of text may give an id."""
    return ID_BYTES * capacity // CELL + 1
