"""Encode spans: in one replay on the GPU, or on the CPU with the help of the last turn's memo."""

from __future__ import annotations

import asyncio
import functools
from typing import TYPE_CHECKING, NamedTuple

from dynamo_graphtok.errors import Declined, DeviceError, InputError

from .cache.memo import Memo, SpanRepair
from .cache.repair import MIN_TEXT_BYTES
from .dispatcher import Dispatcher
from .model import TokenizerModel
from .spans import Spans
from .stats import REPAIRED, Encoded, Route
from .text import check_size, invalid_utf8

if TYPE_CHECKING:
    from .gpu.marks import MarkPatcher

_QUICK_MARKS = 32  # the text after one may take milliseconds to patch, so more are left to a thread


class EncodedSpans(NamedTuple):
    """The result of `Tokenizer.encode_spans`."""

    ids: bytes  # little-endian uint32, as Dynamo takes them
    encoded: Encoded
    memo: Memo | None  # for the conversation's next turn; None when it would not help


Outcome = tuple[bytes, Route, Memo | None]


class SpanEncoder:
    """Chooses the engine for spans. A conversation whose memo covers most of it stays on the CPU."""

    def __init__(self, engines: Dispatcher, model: TokenizerModel) -> None:
        self._engines, self._model = engines, model
        self.hits = self.misses = self.reused_bytes = 0  # of memos; threads may lose a count

    def encode(self, spans: Spans, size: int, earlier: Memo | None, known: int) -> Outcome:
        repair = self._plan(spans, size, earlier, known)
        gpu, reason = self._engines.gpu_for(size)
        if gpu is not None and not (repair and 2 * repair.kept > size):
            try:
                ids, bucket = gpu.encode_spans(spans)
                return (
                    self._patcher.patched(ids, spans) if spans.marked else ids,
                    Route("gpu", "", bucket),
                    None,
                )
            except (Declined, DeviceError, InputError) as error:
                reason = self._reason(error)
        return self._on_cpu(spans, size, repair, reason)

    async def encode_async(self, spans: Spans, size: int, earlier: Memo | None, known: int) -> Outcome:
        repair = self._plan(spans, size, earlier, known)
        gpu, reason = self._engines.gpu_for(size)
        if gpu is not None and not (repair and 2 * repair.kept > size):
            try:
                ids, bucket = await gpu.encode_spans_async(spans)
                if spans.marked and spans.count_marks() > _QUICK_MARKS:
                    ids = await asyncio.to_thread(self._patcher.patched, ids, spans)
                elif spans.marked:
                    ids = self._patcher.patched(ids, spans)
                return ids, Route("gpu", "", bucket), None
            except (Declined, DeviceError, InputError) as error:
                reason = self._reason(error)
        if size - (repair.kept if repair else 0) <= self._engines.cpu.quick_bytes:
            return self._on_cpu(spans, size, repair, reason)
        return await asyncio.to_thread(self._on_cpu, spans, size, repair, reason)

    @functools.cached_property
    def _patcher(self) -> MarkPatcher:
        from .gpu.marks import MarkPatcher

        return MarkPatcher(self._model, lambda text: self._engines.cpu.encode(text))

    def _plan(self, spans: Spans, size: int, earlier: Memo | None, known: int) -> SpanRepair | None:
        check_size(size)
        cuts = self._engines.cuts
        return SpanRepair(spans, cuts, earlier, known) if earlier is not None and cuts else None

    def _reason(self, error: Declined | DeviceError | InputError) -> str:
        """The GPU does not say where input is invalid, so the CPU takes that too and raises the error."""
        return "invalid" if isinstance(error, InputError) else self._engines.reason_for(error)

    def _on_cpu(self, spans: Spans, size: int, repair: SpanRepair | None, reason: str) -> Outcome:
        cpu, cuts = self._engines.cpu, self._engines.cuts
        encode = functools.partial(self._model.spellings.encode, cpu.encode) if spans.marked else cpu.encode
        try:
            if cuts is None or size < MIN_TEXT_BYTES:
                return encode(spans.text()).tobytes(), Route(cpu.name, reason), None
            repair = repair or SpanRepair(spans, cuts, None, 0)
            memo = repair.run(encode)
        except UnicodeDecodeError:
            raise invalid_utf8(spans.text()) from None
        if not repair.kept:
            self.misses += 1
            return memo.ids, Route(cpu.name, reason), memo
        self.hits += 1
        self.reused_bytes += repair.kept
        return memo.ids, REPAIRED, memo
