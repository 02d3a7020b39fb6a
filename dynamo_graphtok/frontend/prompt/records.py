"""A turn as the history stores it, in a form that any of the pod's replicas can continue.

Most of a turn is its plan's literal text: the template's markup and the short messages. That is compressed
in frames of a fixed size, and the rest after the last frame is left as it is, so most turns compress nothing.
Rendered tools are only named, since each replica renders them for itself.
"""

import re
from array import array
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import zstandard
from msgspec import Struct

from dynamo_graphtok.chat.rendering import Rendering
from dynamo_graphtok.chat.rendering.compiler.template import TemplateOutput
from dynamo_graphtok.chat.rendering.dynamo.sanitizer import Marked
from dynamo_graphtok.chat.rendering.ranges.body import MARK, SharedText
from dynamo_graphtok.chat.rendering.resume.loops import LoopTrace
from dynamo_graphtok.tokenizer.cache.memo import Bookmark
from dynamo_graphtok.tokenizer.cache.overlap import common_start
from dynamo_graphtok.tokenizer.spans import Section

from .transcript import Outline

_FRAME_BYTES = 16 << 10
# Few and long matches: a third larger than at level 1, and read in half the time.
_QUICK = zstandard.ZstdCompressionParameters.from_level(
    -1, source_size=_FRAME_BYTES, min_match=7, write_content_size=True
)
_COMPRESSOR, _DECOMPRESSOR = zstandard.ZstdCompressor(compression_params=_QUICK), zstandard.ZstdDecompressor()
_NOT_RENDERED = Section(b"", b"", -1, 0)  # tools that this replica lacks. No section counts as equal to it.
_pickled_texts = re.compile(MARK.encode(errors="surrogatepass") + rb"(-[0-9]+)").findall


class _PackedSection(Struct, array_like=True, gc=False):
    frames: list[bytes]
    rest: bytes
    table: bytes
    size: int
    reach: int


class PackedOutline(Struct, array_like=True, gc=False):
    arrays: list[bytes]
    added_tools: list[tuple[int, bytes]]
    left_out_files: list[tuple[int, str]]
    first_media: list[int]

    @classmethod
    def of(cls, outline: Outline) -> "PackedOutline":
        return cls([each.tobytes() for each in outline[:4]], *outline[4:])

    def unpacked(self) -> Outline:
        starts, ends, first_elements, first_messages = [array("I", each) for each in self.arrays]
        notes = self.added_tools, self.left_out_files, self.first_media
        return Outline(starts, ends, first_elements, first_messages, *notes)


class PackedRendering(Struct, array_like=True, gc=False):
    template: bytes
    origins: bytes
    traces: Mapping[int, LoopTrace]
    marked: Marked

    @classmethod
    def of(cls, rendering: Rendering) -> "PackedRendering":
        origins = array("Q", rendering.origins).tobytes()
        return cls(rendering.template, origins, rendering.output.traces, rendering.marked)

    def unpacked(self, sections: list[Section], texts: Mapping[int, SharedText]) -> Rendering:
        """Return the rendering, less the loops that need tools which are not among `texts`."""
        traces = {number: each for number, each in self.traces.items() if _has_all(each, sections, texts)}
        output = TemplateOutput(sections, traces)
        return Rendering(self.template, array("Q", self.origins), output, self.marked)


def _has_all(trace: LoopTrace, sections: list[Section], texts: Mapping[int, SharedText]) -> bool:
    if not trace.checkpoints:
        return True
    written = sections[trace.first_section :][: trace.checkpoints[-1].sections + 1]
    pickles = {each.state for each in trace.checkpoints}.union(*map(dict.values, trace.lists))
    named = _pickled_texts(b"\0".join(pickles))
    return _NOT_RENDERED not in written and all(int(number) in texts for number in named)


class StoredIds(Struct, array_like=True, gc=False):
    """What goes with a turn's ids, which are stored apart. Only the CPU engine has a use for them."""

    tokenizer: str
    seal: bytes  # random, and stored after the ids, since another turn's may have replaced them
    bookmarks: list[list[Bookmark]]


class StoredTurn(Struct, array_like=True, gc=False):
    """A completion's prompt has no outline and no rendering."""

    sections: list[_PackedSection | str]  # or the number of one of the tools' texts
    length: int  # of its text in the body
    owner: bytes = b""  # a digest of what must be equal, besides the text, for a request to continue it
    outline: PackedOutline | None = None
    rendering: PackedRendering | None = None
    ids: StoredIds | None = None
    digests: list[bytes] = []  # those by which it is found
    last_marks: dict[int, bytes] = {}  # the digests at further positions, up to its end


class StoredPlan(NamedTuple):
    """A stored turn's sections, unpacked and packed. For the event loop's thread."""

    sections: list[Section]
    packed: list[_PackedSection | str]

    @classmethod
    def of(cls, turn: StoredTurn | None, texts: Mapping[int, SharedText]) -> "StoredPlan":
        packed = turn.sections if turn else []
        return cls([_unpacked(each, texts) for each in packed], packed)

    def next(
        self, sections: Sequence[Section], texts: Mapping[int, SharedText]
    ) -> list[_PackedSection | str]:
        """Pack the sections of the turn that follows."""
        names = {id(text.section): str(number) for number, text in texts.items()}
        earlier = chain(zip(self.sections, self.packed, strict=True), repeat((_NOT_RENDERED, "")))
        return [names.get(id(new)) or _packed(new, *old) for new, old in zip(sections, earlier, strict=False)]


def _unpacked(packed: _PackedSection | str, texts: Mapping[int, SharedText]) -> Section:
    if isinstance(packed, str):
        return text.section if (text := texts.get(int(packed))) else _NOT_RENDERED
    literals = b"".join([*map(_DECOMPRESSOR.decompress, packed.frames), packed.rest])
    return Section(literals, packed.table, packed.size, packed.reach)


def _packed(section: Section, old: Section, old_packed: _PackedSection | str) -> _PackedSection:
    text, frames = section.literals, []
    starts = range(0, len(text) - _FRAME_BYTES + 1, _FRAME_BYTES)
    if starts and not isinstance(old_packed, str):
        frames = old_packed.frames[: common_start(old.literals, text) // _FRAME_BYTES]
    frames += [_COMPRESSOR.compress(text[start : start + _FRAME_BYTES]) for start in starts[len(frames) :]]
    rest = text[len(frames) * _FRAME_BYTES :]
    return _PackedSection(frames, rest, section.table, section.size, section.reach)
