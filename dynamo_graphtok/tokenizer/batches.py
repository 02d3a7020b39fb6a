"""Encode a list of texts: many in each replay on the GPU, or across the cores on the CPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dynamo_graphtok.errors import Declined, DeviceError, InputError

from .dispatcher import Dispatcher
from .reference import SpecialIds
from .stats import Route
from .text import Ids, Text, check_size, invalid_utf8, to_utf8

_ALONE_FROM = 64 << 10  # bytes; a text this long is worth a replay of its own


def encode_batch(
    engines: Dispatcher, texts: Sequence[Text], special: SpecialIds
) -> tuple[list[Ids], list[Route]]:
    """Return each text's ids and route. An error names the first text that causes one."""
    try:
        return _encode(engines, texts, special)
    except (InputError, TypeError, UnicodeError):
        name_bad_text(texts)
        raise


def name_bad_text(texts: Sequence[Text]) -> None:
    """Raise the error of the first text that cannot be encoded, with its index."""
    for index, text in enumerate(texts):
        try:
            (data := to_utf8(text)).decode()
        except UnicodeDecodeError:
            raise InputError(f"text {index}: {invalid_utf8(data)}") from None
        except (InputError, TypeError) as error:
            raise type(error)(f"text {index}: {error}") from None


def _encode(engines: Dispatcher, texts: Sequence[Text], special: SpecialIds) -> tuple[list[Ids], list[Route]]:
    lengths = list(map(len, texts))
    check_size(max(lengths))
    gpu, reason = engines.gpu_for(sum(lengths))
    if gpu is None:
        results, route = _on_cpu(engines, texts, special, reason)
        return results, [route] * len(texts)
    try:
        found, reason = gpu.encode_batch(texts, lengths, *special), "batch"
    except (Declined, DeviceError) as error:
        found, reason = [None] * len(texts), engines.reason_for(error)
    routes, left = [Route("gpu", "")] * len(texts), []
    for index in [index for index, ids in enumerate(found) if ids is None]:
        if lengths[index] >= _ALONE_FROM and engines.takes_gpu(lengths[index]):
            found[index], routes[index] = engines.encode(to_utf8(texts[index]), *special)
        else:
            left.append(index)
    results, route = _on_cpu(engines, [texts[index] for index in left], special, reason)
    for index, ids in zip(left, results, strict=True):
        found[index], routes[index] = ids, route
    return found, routes  # type: ignore[return-value]


def _on_cpu(
    engines: Dispatcher, texts: Sequence[Text], special: SpecialIds, reason: str
) -> tuple[list[Ids], Route]:
    cpu = engines.cpu
    results = cpu.encode_many([text if type(text) is str else to_utf8(text) for text in texts])
    if any(special):
        prefix, suffix = (np.array(ids, np.uint32) for ids in special)
        results = [np.concatenate((prefix, ids, suffix)) for ids in results]
    return results, Route(cpu.name, reason)
