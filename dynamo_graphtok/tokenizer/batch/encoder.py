"""Send a batch to the GPU or across the cores, a group of texts at a time."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any

import numpy as np

from dynamo_graphtok.errors import Declined, DeviceError, InputError

from ..dispatcher import Dispatcher
from ..model import TokenizerModel
from ..monitor import Monitor
from ..reference import Reference, SpecialIds
from ..stats import Encoded, Route
from ..text import Flat, Text, as_str, flatten, surround, without_special_ids
from .columns import ListColumn, TextColumn
from .joiner import CORES, IdJoiner, start_task

# The threads, and the sizes of groups, by engine. fastokens spreads each group over the cores itself, so a
# few threads are enough to keep those busy while Python makes the next group's strings.
_CPU_SHARES = {"cpu": (min(3, CORES), (512 << 10, 2 << 20)), "reference": (CORES, (8 << 10, 64 << 10))}
_CPU_GROUP_TEXTS = 4096


def encode_batch(
    model: TokenizerModel,
    engines: Dispatcher,
    monitor: Monitor,
    texts: Any,
    special: SpecialIds,
    add_special_tokens: bool,
) -> Any:
    """Encode Python's texts into a list of arrays, or an Arrow array into an Arrow array."""
    start, column = perf_counter(), _column_of(texts)
    column.check_sizes()
    joiner = IdJoiner(column)
    try:
        if model.spec is None:
            _encode_uncovered(model.reference, column, add_special_tokens, joiner)
        else:
            _encode(engines, column, special, joiner)
    except (InputError, UnicodeError):
        column.check_utf8(joiner.texts)
        raise
    flat = joiner.result()
    _record(monitor, column, flat, joiner.routes, special, perf_counter() - start)
    return column.wrap(flat)


def _column_of(texts: Any) -> TextColumn:
    pyarrow = sys.modules.get("pyarrow")  # whoever has an Arrow array has imported it
    if pyarrow and isinstance(texts, pyarrow.Array | pyarrow.ChunkedArray):
        from .arrow import ArrowColumn

        return ArrowColumn(texts)
    if pyarrow and isinstance(texts, pyarrow.Table | pyarrow.RecordBatch):
        raise TypeError('texts must be one column of a table, such as table["text"]')
    if isinstance(texts, Text):
        raise TypeError("texts must be a list of texts: use encode for one")
    return ListColumn(texts)


def _encode(engines: Dispatcher, column: TextColumn, special: SpecialIds, joiner: IdJoiner) -> None:
    def on_cpu(group: range) -> Flat:
        return surround(engines.cpu.encode_many(column.texts(group)), *special)

    def instead_of_gpu(group: range, error: Declined | DeviceError) -> tuple[Flat, Route]:
        reason = engines.reason_for(error)
        if len(group) == 1 and reason == "too_long":
            ids, route = engines.encode(column.text(group.start), *special)
            return (ids, np.array([0, len(ids)])), route
        return on_cpu(group), Route(engines.cpu.name, "batch" if isinstance(error, Declined) else reason)

    gpu, reason = engines.gpu_for(int(column.offsets[-1]))
    if gpu is not None:
        try:
            return gpu.encode_batch(column, special, joiner, instead_of_gpu)
        except (Declined, DeviceError) as error:
            reason = engines.reason_for(error)
    _across_cores(column, on_cpu, Route(engines.cpu.name, reason), joiner)


def _encode_uncovered(
    reference: Reference, column: TextColumn, add_special_tokens: bool, joiner: IdJoiner
) -> None:
    def encode(group: range) -> Flat:
        return flatten([reference.encode(as_str(text), add_special_tokens) for text in column.texts(group)])

    _across_cores(column, encode, Route("reference", "uncovered"), joiner)


def _across_cores(
    column: TextColumn, encode: Callable[[range], Flat], route: Route, joiner: IdJoiner
) -> None:
    threads, group_bytes = _CPU_SHARES[route.engine]
    groups = column.groups(group_bytes, _CPU_GROUP_TEXTS)
    running: collections.deque[Future[Flat]] = collections.deque()
    for group in groups:
        running.append(start_task(threads if len(groups) > 1 else 0, encode, group))
        if len(running) > 2 * threads:
            joiner.append(running.popleft().result(), route)
    while running:
        joiner.append(running.popleft().result(), route)


def _record(
    monitor: Monitor,
    column: TextColumn,
    flat: Flat,
    routes: list[tuple[range, Route]],
    special: SpecialIds,
    seconds: float,
) -> None:
    """Count the texts, offer one to the verifier, and tell the observers of each."""
    ids, offsets = flat
    verifier = monitor.verifier
    sample = verifier.verified % max(len(column), 1) if verifier else -1
    for group, route in routes:
        monitor.count(route, len(group))
        if verifier and sample in group:
            data, own = column.text(sample), ids[offsets[sample] : offsets[sample + 1]]
            verifier.offer(data, len(data), without_special_ids(own, *special), route.engine)
        for index in group if monitor.observers else ():
            size, tokens = column.size(range(index, index + 1)), int(offsets[index + 1] - offsets[index])
            monitor.notify(Encoded(*route, size, tokens, seconds / len(column)))
