"""Divide the history's memory. The supervisor allocates it, and loads none of a replica's modules."""

from ..stored.ring import ring_memory

TOOLS_SHARE = 4  # a replica keeps this part of its capacity for its own parsed tools


def ring_sizes(capacity: int, memo_capacity: int, replicas: int) -> tuple[int, int]:
    """Return the bytes for turns and for ids, if each replica adds these capacities."""
    return (capacity - capacity // TOOLS_SHARE) * replicas, memo_capacity * replicas


def history_memory(capacity: int, memo_capacity: int, replicas: int) -> list[int]:
    """Return the descriptors of an empty history."""
    return [*map(ring_memory, ring_sizes(capacity, memo_capacity, replicas))]
