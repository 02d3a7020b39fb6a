"""The one store of conversations. It holds no request's text, only what lets the next turn skip work.

A client resends its conversation on every turn, so a conversation is found by keyed digests of the start of
its list of messages. They are taken at a few positions, close together near the end and sparse before it:

    turn 1   |-------|-------|---|---|-|-|-|.
    turn 2   |-------|-------|-------|---|---|-|-|-|.
                                         ^ the last position that both have

The further a turn has grown, the earlier that position is, so the work that is redone is in proportion to
what is new. An edit or a moved `cache_control` mark costs only what follows the last position before it.
The key is a secret of this process, so no client can make two texts collide.

Most of an entry is its plan's literal text: the template's markup and the short messages. When the store is
full, that text is compressed in the older entries before any is evicted, and up to three times as many fit.
"""

import functools
import secrets
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import zstandard
from blake3 import blake3

from dynamo_graphtok.chat.rendering import Rendering, Tools

from ..apis.base import Toolset
from ..compat.guidance import TagMemo
from .transcript import Outline

_DIGEST_BYTES = 16
_MARKS_PER_SPACING = 4
_FINEST_SPACING_BITS = range(4, 13)  # from 16 bytes in a short conversation to 4 KiB in a long one
_SPACINGS_IN_A_SHORT_ONE = 7
_BYTES_PER_MARK = 160  # a digest, and its places in the index and in its conversation
_BYTES_PER_ENTRY = 800
_SUPERSEDED = 0.75  # a conversation is replaced by a turn that shares more of it than this
_LEFT_UNPACKED = 1 / 8  # of the conversations in a full store: the latest, whose turns come soonest
_COMPRESSOR, _DECOMPRESSOR = zstandard.ZstdCompressor(1), zstandard.ZstdDecompressor()


class Match(NamedTuple):
    """What a search found."""

    marks: list[tuple[int, bytes]]  # the searched text's positions, with their digests
    earlier: "StoredTurn | None" = None
    length: int = 0  # the bytes that the text is known to share with `earlier`


@dataclass(eq=False, slots=True)
class StoredTurn:
    owner: Hashable  # what must be equal, besides the text, for a request to continue it
    outline: Outline
    rendering: Rendering
    memo: Any  # its ids, for the CPU engine. The GPU needs none.
    digests: tuple[bytes, ...] = ()
    nbytes: int = 0
    is_packed: bool = False

    def unpacked(self) -> Rendering:
        """Return the rendering, for the next turn to resume."""
        return self.rendering.with_literals(_DECOMPRESSOR.decompress) if self.is_packed else self.rendering


@dataclass(eq=False, slots=True)
class SharedTools:
    """Parsed tools, for every conversation that sends the same ones."""

    digest: bytes
    toolset: Toolset
    rendered: Tools
    tag: TagMemo
    nbytes: int = 0


def _compressed(text: bytes) -> bytes:
    return bytes(memoryview(_COMPRESSOR.compress(text)))  # the result itself keeps room for the whole text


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
    """Evicts the least recently used. For the event loop's thread.

    Args:
        capacity: The bytes for conversations and their tools.
        memo_capacity: The bytes for their ids, which a conversation can lose and still be continued.
    """

    def __init__(self, capacity: int, memo_capacity: int) -> None:
        self.capacity, self.memo_capacity = capacity, memo_capacity
        self.size = self.memo_size = self.conversations = 0
        self._secret = secrets.token_bytes(blake3.key_size)
        self._index: dict[bytes, StoredTurn] = {}
        self._tools: dict[bytes, SharedTools] = {}
        self._by_age: OrderedDict[StoredTurn | SharedTools, None] = OrderedDict()
        self._memos: OrderedDict[StoredTurn, int] = OrderedDict()
        self._packable: OrderedDict[StoredTurn, None] = OrderedDict()  # with no memo, which shares the text

    def key(self, namespace: Hashable) -> bytes:
        """Derive the key of a namespace's digests. Nothing is ever found under another key."""
        return blake3(ascii(namespace).encode(), key=self._secret).digest()

    def find(self, key: bytes, text: memoryview) -> Match:
        """Search for the conversation that `text`, a body from its first message on, shares most with."""
        hasher, done, marks = blake3(key=key), 0, []
        for position in _positions(len(text)) if self.capacity else ():
            hasher.update(text[done:position])
            marks.append((position, hasher.digest(_DIGEST_BYTES)))
            done = position
        for position, digest in reversed(marks):
            if earlier := self._index.get(digest):
                return Match(marks, earlier, position)
        return Match(marks)

    def digest(self, key: bytes, text: bytes | memoryview) -> bytes:
        return blake3(text, key=key).digest(_DIGEST_BYTES)

    def find_tools(self, digest: bytes) -> SharedTools | None:
        return self._tools.get(digest)

    def add(self, conversation: StoredTurn, match: Match, tools: Iterable[SharedTools]) -> None:
        """Keep the turn for which `match` was found."""
        earlier, ends = match.earlier, conversation.outline.ends
        if (
            earlier is not None
            and earlier in self._by_age
            and match.length > _SUPERSEDED * earlier.outline.ends[-1]
        ):
            self._discard(earlier)
        digests = tuple([digest for position, digest in match.marks if ends and position <= ends[-1]])
        size = conversation.outline.nbytes + conversation.rendering.nbytes + _BYTES_PER_MARK * len(digests)
        conversation.digests, conversation.nbytes = digests, size + _BYTES_PER_ENTRY
        if digests and conversation.nbytes <= self.capacity:
            if (repeated := self._index.get(digests[-1])) and repeated.digests[-1] == digests[-1]:
                self._discard(repeated)
            self._index.update(dict.fromkeys(digests, conversation))
            self._by_age[conversation] = None
            self.size += conversation.nbytes
            self.conversations += 1
            self._keep_memo(conversation)
        for each in tools:
            self._keep_tools(each)
        while self.size > self.capacity:
            if len(self._packable) > max(1, _LEFT_UNPACKED * self.conversations):
                self._pack(self._packable.popitem(last=False)[0])
            else:
                self._discard(next(iter(self._by_age)))

    def _pack(self, conversation: StoredTurn) -> None:
        packed = conversation.rendering.with_literals(_compressed)
        saved = conversation.rendering.nbytes - packed.nbytes
        conversation.rendering, conversation.is_packed = packed, True
        conversation.nbytes -= saved
        self.size -= saved

    def _keep_tools(self, tools: SharedTools) -> None:
        """Make them younger than every conversation that holds their rendered text, so that they go last."""
        if tools in self._by_age:
            self.size -= tools.nbytes
        tools.nbytes = tools.rendered.nbytes + tools.toolset.nbytes + tools.tag.nbytes + _BYTES_PER_ENTRY
        self.size += tools.nbytes
        self._tools[tools.digest] = tools
        self._by_age[tools] = None
        self._by_age.move_to_end(tools)

    def _keep_memo(self, conversation: StoredTurn) -> None:
        if conversation.memo is None:
            self._packable[conversation] = None
            return
        self._memos[conversation] = size = conversation.memo.nbytes
        self.memo_size += size
        while self.memo_size > self.memo_capacity:
            oldest, size = self._memos.popitem(last=False)
            oldest.memo = None
            self._packable[oldest] = None
            self.memo_size -= size

    def _discard(self, entry: StoredTurn | SharedTools) -> None:
        del self._by_age[entry]
        self.size -= entry.nbytes
        if isinstance(entry, SharedTools):
            if self._tools.get(entry.digest) is entry:
                del self._tools[entry.digest]
            return
        self.conversations -= 1
        self.memo_size -= self._memos.pop(entry, 0)
        self._packable.pop(entry, None)
        for digest in entry.digests:
            if self._index.get(digest) is entry:
                del self._index[digest]
