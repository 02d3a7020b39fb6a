"""Host memory that kernels read and write directly, and the lending of it to callers as results."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from ..text import Ids
from .device import Device

_blocks: weakref.WeakValueDictionary[int, Pinned] = weakref.WeakValueDictionary()


class Pinned:
    """A block of pinned memory. The pages are the process's, so a result in them outlives the device."""

    def __init__(self, device: Device, size: int) -> None:
        self.pages = pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        # After a fork, a write could move this process to a copy of a page, which the GPU would not see.
        pages.madvise(mmap.MADV_DONTFORK)
        self.bytes = memoryview(pages)
        self.ids: Ids = np.frombuffer(pages, np.uint32)
        self.host_address: int = self.ids.ctypes.data
        self.address = device.pin(self.ids)
        self.lent = self.inherited = False
        _blocks[id(self)] = self


def _live_blocks() -> list[Pinned]:
    return [block for reference in _blocks.valuerefs() if (block := reference())]


def _before_fork() -> None:
    """Let the child inherit the results that callers hold. The GPU never writes to those blocks again."""
    for block in _live_blocks():
        if block.lent:
            block.inherited = True
            block.pages.madvise(mmap.MADV_DOFORK)


def _in_forked_child() -> None:
    """Leak the other blocks: their pages are gone, and unmapping them would hit whatever is there now."""
    for block in _live_blocks():
        if not block.inherited:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(block))
    _blocks.clear()


os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)


class OutputBlocks:
    """The blocks that slots of one capacity write ids to. Each is pinned when it is first needed."""

    def __init__(self, device: Device, size: int) -> None:
        self._device, self._size = device, size
        self._spare: list[Pinned] = []
        self._permits: list[None] = []  # one for each further block that may be lent

    def allow_loan(self) -> None:
        self._permits.append(None)

    def take(self) -> Pinned:
        try:
            return self._spare.pop()
        except IndexError:
            return Pinned(self._device, self._size)

    def put(self, block: Pinned) -> None:
        self._spare.append(block)

    def lend(self, block: Pinned) -> Ids | None:
        """Wrap a block in an array, or return None if callers hold too many blocks already."""
        try:
            self._permits.pop()
        except IndexError:
            return None
        return np.asarray(_Loan(block, self))


class _Loan:
    """The base of an array that the kernels wrote in place. It returns the block once all views are gone."""

    __slots__ = ("__array_interface__", "_block", "_owner")

    def __init__(self, block: Pinned, owner: OutputBlocks) -> None:
        self._block, self._owner = block, owner
        block.lent = True
        self.__array_interface__: dict[str, Any] = {
            "data": (block.host_address, False),
            "shape": block.ids.shape,
            "typestr": "<u4",
            "version": 3,
        }

    def __del__(self) -> None:
        self._block.lent = False
        if not self._block.inherited:
            self._owner.put(self._block)
            self._owner.allow_loan()
