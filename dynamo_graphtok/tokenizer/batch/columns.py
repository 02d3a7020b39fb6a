"""The texts of a batch, read as if they lay end to end in one buffer."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dynamo_graphtok.errors import InputError

from ..text import MAX_TEXT_BYTES, Flat, Ids, Offsets, Text, invalid_utf8, offsets_of, to_utf8, unflatten

_JOINED_BYTES = 256 << 10  # so that they are still in the CPU's cache when they are copied


class BadText(InputError):
    """One text of a batch cannot be encoded."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"text {self.index}: {self.problem}"


class TextColumn(abc.ABC):
    """Texts whose UTF-8 has not been checked yet. A *group* is a `range` of them.

    Attributes:
        offsets: Where each text starts, in bytes, and where the last one ends.
    """

    offsets: Offsets

    @abc.abstractmethod
    def read(self, group: range) -> Iterable[bytes | memoryview]:
        """Return a few buffers that hold the group's bytes in order."""

    @abc.abstractmethod
    def texts(self, group: range) -> Sequence[str | bytes]:
        """Return each text of the group, for a CPU engine. It may raise `InputError` for invalid UTF-8."""

    @abc.abstractmethod
    def wrap(self, flat: Flat) -> Any:
        """Give the texts' ids the form that the caller expects."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def size(self, group: range) -> int:
        return int(self.offsets[group.stop] - self.offsets[group.start])

    def text(self, index: int) -> bytes:
        return b"".join(self.read(range(index, index + 1)))

    def groups(self, sizes: tuple[int, int], most_texts: int, bytes_per_text: int = 0) -> list[range]:
        """Divide the texts into groups. A text that is too long for its group stands alone.

        A group's limit goes from the first of `sizes`, in bytes, at either end of the batch to the second in
        its middle. So the stages of a pipeline soon all have work, and they finish together.
        """
        least, most = sizes
        weights = self.offsets + bytes_per_text * np.arange(len(self.offsets))
        edges, total = [0], int(weights[-1])
        while (first := edges[-1]) < len(self):
            done = int(weights[first])
            limit = min(least + done // 2, max((total - done) // 2, least), most)
            end = int(weights.searchsorted(done + limit, "right")) - 1
            edges.append(max(min(end, first + most_texts), first + 1))
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def check_sizes(self) -> None:
        """Raise `BadText` for the first text that is over the limit."""
        if self.offsets[-1] > MAX_TEXT_BYTES:
            for index in np.flatnonzero(np.diff(self.offsets) > MAX_TEXT_BYTES)[:1].tolist():
                raise BadText(self.row(index), f"the text is over the limit of {MAX_TEXT_BYTES >> 20} MiB")

    def check_utf8(self, first: int) -> None:
        """Raise `BadText` for the first text, from `first` on, that is not UTF-8."""
        for index in range(first, len(self)):
            try:
                (data := self.text(index)).decode()
            except UnicodeDecodeError:
                raise BadText(self.row(index), str(invalid_utf8(data))) from None

    def row(self, index: int) -> int:
        """The place of a text in what the caller gave."""
        return index


class ListColumn(TextColumn):
    """Python's strings and bytes. They are joined a few at a time, as they are read."""

    def __init__(self, texts: Iterable[Text]) -> None:
        self._texts: list[Any] = list(texts)
        # Each text's UTF-8. An ASCII `str` is its own, so if all are strings, a character stands for a byte.
        self._utf8: list[Any]
        self._are_strings = (kinds := set(map(type, self._texts))) == {str}
        if self._are_strings:
            self._utf8 = [
                text if text.isascii() else _converted(index, text).decode("latin-1")
                for index, text in enumerate(self._texts)
            ]
        elif kinds == {bytes}:
            self._utf8 = self._texts
        else:
            self._utf8 = self._texts = list(itertools.starmap(_converted, enumerate(self._texts)))
        self.offsets = offsets_of(self._utf8)

    def read(self, group: range) -> Iterator[bytes]:
        step = max(len(group) * _JOINED_BYTES // max(self.size(group), _JOINED_BYTES), 1)
        for first in group[::step]:
            texts = self._utf8[first : min(first + step, group.stop)]
            yield "".join(texts).encode("latin-1") if self._are_strings else b"".join(texts)

    def texts(self, group: range) -> Sequence[str | bytes]:
        return self._texts[group.start : group.stop]

    def wrap(self, flat: Flat) -> list[Ids]:
        return unflatten(flat)


def _converted(index: int, text: Text) -> bytes:
    try:
        return to_utf8(text)
    except InputError as error:
        raise BadText(index, str(error)) from None
    except TypeError as error:
        raise TypeError(f"text {index}: {error}") from None
