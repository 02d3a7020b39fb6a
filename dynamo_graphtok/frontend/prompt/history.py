"""The pod's one store of conversations, which holds what lets any replica skip work on the next turn.

A client resends its conversation on every turn, so a conversation is found by keyed digests of the start of
its list of messages. They are taken at a few positions, close together near the end and sparse before it:

    turn 1   |-------|-------|---|---|-|-|-|.
    turn 2   |-------|-------|-------|---|---|-|-|-|.
                                         ^ the last position that both have

The further a turn has grown, or the more fields follow its list, the earlier that position is. So a stored
turn also has digests at its own last positions, and the text is then compared with those. An edit or a moved
`cache_control` mark costs only what follows the last position before it. The digests' key is a secret of the
pod, so no client can make two texts collide.

The history lies in two `SharedRing`s. In one, each digest names a conversation, and each conversation has its
last turn (`records.py`). The other has the conversations' ids. Parsed tools are Python's objects, so each
replica has its own.
"""

import functools
import os
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blake3 import blake3
from msgspec import msgpack

from dynamo_graphtok.chat.rendering import Tools
from dynamo_graphtok.tokenizer.cache.memo import Memo
from dynamo_graphtok.tokenizer.cuts import Cuts
from dynamo_graphtok.tokenizer.spans import Section

from ..apis.base import Toolset
from ..compat.guidance import TagMemo
from ..stored.ring import SharedRing
from .history_memory import TOOLS_SHARE, history_memory, ring_sizes
from .records import StoredIds, StoredTurn

_DIGEST_BYTES = 16
_MARKS_PER_SPACING = 4
_FINEST_SPACING_BITS = range(4, 11)  # from 16 bytes in a short conversation to 1 KiB in a long one
_SPACINGS_IN_A_SHORT_ONE = 7
_BYTES_PER_TOOLSET = 800
_SUPERSEDED = 0.75  # a conversation is replaced by a turn that shares more of it than this
_READ_PER_SHARED_BYTE, _ALWAYS_READ_BYTES = 16, 16 << 10  # a larger turn costs more to read than it spares
_encode, _decode = msgpack.Encoder().encode, msgpack.Decoder(StoredTurn).decode


class Mark(NamedTuple):
    position: int
    digest: bytes  # of the text before that position
    hasher: blake3  # which has read that far


class Match(NamedTuple):
    """What a search found."""

    text: memoryview = memoryview(b"")
    marks: Sequence[Mark] = ()
    earlier: StoredTurn | None = None
    length: int = 0  # the bytes that the text is known to share with `earlier`
    conversation: bytes = b""  # the key that `earlier` is stored under


@dataclass(eq=False, slots=True)
class SharedTools:
    """Parsed tools, for every conversation that sends the same ones."""

    digest: bytes
    toolset: Toolset
    rendered: Tools
    tag: TagMemo
    nbytes: int = 0


def _marks(text: memoryview, start: Mark, positions: Iterable[int]) -> Iterator[Mark]:
    """Read on from `start`, and yield a mark at each of the later positions."""
    done, _, hasher = start
    for position in positions:
        if done < position <= len(text):
            hasher, done = hasher.copy().update(text[done:position]), position
            yield Mark(position, hasher.digest(_DIGEST_BYTES), hasher)


def _positions(length: int) -> list[int]:
    """The last few multiples of each power of two, up to `length`."""
    top = length.bit_length()
    finest = min(max(top - _SPACINGS_IN_A_SHORT_ONE, _FINEST_SPACING_BITS[0]), _FINEST_SPACING_BITS[-1])
    return _multiples(length >> finest << finest, finest)


@functools.lru_cache(4096)
def _multiples(length: int, finest: int) -> list[int]:
    steps = [1 << bits for bits in range(finest, length.bit_length())]
    multiples = {(length // step - back) * step for step in steps for back in range(_MARKS_PER_SPACING)}
    return sorted(position for position in multiples if position > 0)


class History:
    """One replica's access to the history. Searches may run on any thread, and the rest on the event loop's.

    While a stopped replica holds a ring's lock, nothing is found in that ring and nothing is added to it.

    Args:
        capacity: The bytes that this replica adds for conversations and their tools.
        memo_capacity: The same for their ids, which a conversation can lose and still be continued.
        memory: The pod's `history_memory`. Without it, the history is this object's alone.
        replicas: How many share that memory.
    """

    def __init__(
        self, capacity: int, memo_capacity: int, memory: Sequence[int] = (), replicas: int = 1
    ) -> None:
        if not memory:
            for descriptor in (memory := history_memory(capacity, memo_capacity, replicas)):
                weakref.finalize(self, os.close, descriptor)
        self._capacity, self._memo_capacity, self._replicas = capacity, memo_capacity, replicas
        self._turns, self._ids = map(SharedRing, memory)
        self._tools: OrderedDict[bytes, SharedTools] = OrderedDict()  # the least recently used first
        self._tools_size = 0

    @property
    def size(self) -> int:
        return self._turns.nbytes + self._tools_size

    @property
    def memo_size(self) -> int:
        return self._ids.nbytes

    @property
    def conversations(self) -> int:
        return self._turns.count

    def shrink(self, capacity: int, memo_capacity: int) -> None:
        """Lower the capacities, on any thread. The first replica to do so empties the history."""
        self._capacity = min(self._capacity, capacity)
        sizes = ring_sizes(capacity, memo_capacity, self._replicas)
        for ring, size in zip((self._turns, self._ids), sizes, strict=True):
            with ring.briefly_locked() as has_lock:
                if has_lock:
                    ring.shrink(size)

    def key(self, namespace: Hashable) -> bytes:
        """Derive the key of a namespace's digests. Nothing is ever found under another key."""
        return blake3(ascii(namespace).encode(), key=self._turns.secret).digest()

    def digest(self, key: bytes, text: bytes | memoryview) -> bytes:
        return blake3(text, key=key).digest(_DIGEST_BYTES)

    def find(self, key: bytes, text: memoryview) -> Match:
        """Search for the conversation that `text`, a body from its first message on, shares most with."""
        marks = [
            *_marks(text, Mark(0, b"", blake3(key=key)), _positions(len(text)) if self._capacity else ())
        ]
        untried = reversed(marks)
        while found := self._first_stored(untried):
            shared, conversation, data = found
            if shared.digest in (earlier := _decode(data)).digests:  # or else it has been edited since
                for mark in _marks(text, shared, earlier.last_marks):
                    if mark.digest != earlier.last_marks[mark.position]:
                        break
                    shared = mark
                return Match(text, marks, earlier, shared.position, conversation)
        return Match(text, marks)

    def _first_stored(self, marks: Iterator[Mark]) -> tuple[Mark, bytes, bytes] | None:
        """Return the first mark that names a conversation, with that conversation's key and last turn."""
        with (ring := self._turns).briefly_locked() as has_lock:
            for mark in marks if has_lock else ():
                most_bytes = _READ_PER_SHARED_BYTE * mark.position + _ALWAYS_READ_BYTES
                if (conversation := ring.read(mark.digest)) and (data := ring.read(conversation, most_bytes)):
                    return mark, conversation, data
        return None

    def memo(
        self, match: Match, sections: Sequence[Section], tokenizer: str, cuts: Cuts | None
    ) -> Memo | None:
        """Return the ids of the turn that was found, whose `sections` these are, if `tokenizer` made them."""
        if not (cuts and match.earlier and (kept := match.earlier.ids) and kept.tokenizer == tokenizer):
            return None
        with self._ids.briefly_locked() as has_lock:
            ids = self._ids.read(match.conversation) if has_lock else b""
        return Memo(ids, tuple(sections), kept.bookmarks, False, cuts) if ids.endswith(kept.seal) else None

    def add(self, match: Match, turn: StoredTurn, memo: Memo | None, tokenizer: str) -> None:
        """Keep the turn for which `match` was found, and the ids that `tokenizer` made of it."""
        if not (marks := [mark for mark in match.marks if mark.position <= turn.length]):
            return
        last_marks = _marks(match.text, marks[-1], [*_positions(turn.length), turn.length])
        turn.digests = [mark.digest for mark in marks]
        turn.last_marks = {mark.position: mark.digest for mark in last_marks}
        earlier, conversation = match.earlier, match.conversation
        if not earlier or match.length <= _SUPERSEDED * earlier.length:
            conversation = os.urandom(_DIGEST_BYTES)
        if memo and self._memo_capacity:
            turn.ids = StoredIds(tokenizer, os.urandom(_DIGEST_BYTES), memo.bookmarks)
            with self._ids.briefly_locked() as has_lock:
                if has_lock:
                    is_there = earlier and earlier.ids and self._ids.ends_with(conversation, earlier.ids.seal)
                    same = memo.kept_bytes if is_there else 0
                    self._ids.replace(conversation, memo.ids, turn.ids.seal, grows=True, same=same)
        try:
            data = _encode(turn)
        except OverflowError:  # a loop compared its index with a huge number of the client's
            return
        with self._turns.briefly_locked() as has_lock:
            if has_lock:
                stays = self._turns.replace(conversation, data, grows=True)
                written = earlier.digests[:-1] if earlier and stays else ()  # since it was put in that place
                for digest in {*turn.digests}.difference(written):
                    self._turns.replace(digest, conversation)

    def find_tools(self, digest: bytes) -> SharedTools | None:
        return self._tools.get(digest)

    def keep_tools(self, used: Iterable[SharedTools]) -> None:
        for tools in used:
            if old := self._tools.get(tools.digest):
                self._tools_size -= old.nbytes
            tools.nbytes = (
                tools.rendered.nbytes + tools.toolset.nbytes + tools.tag.nbytes + _BYTES_PER_TOOLSET
            )
            self._tools_size += tools.nbytes
            self._tools[tools.digest] = tools
            self._tools.move_to_end(tools.digest)
        while self._tools_size > self._capacity // TOOLS_SHARE:
            self._tools_size -= self._tools.popitem(last=False)[1].nbytes
