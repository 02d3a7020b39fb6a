"""Carry a Tokenizer into other processes: by a fork, or pickled as its files and options.

A process pool pickles its function's arguments for every task, and loading takes seconds. So each
Tokenizer has a key, and a worker loads it at most once.
"""

from __future__ import annotations

import collections
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Protocol

from .model import TokenizerModel
from .options import Options
from .reference import Reference

Key = tuple[int, str]  # the process that made a Tokenizer, and a unique name


class Portable(Protocol):
    """What this module needs of a Tokenizer."""

    key: Key
    model: TokenizerModel

    def after_fork(self) -> None: ...


_live: weakref.WeakValueDictionary[Key, Portable] = weakref.WeakValueDictionary()
_received: collections.deque[Portable] = collections.deque(maxlen=4)  # kept loaded between tasks
_loading = threading.Lock()


def register(tokenizer: Portable) -> Key:
    """Give a new Tokenizer its key, and have it told when the process forks."""
    key = (os.getpid(), uuid.uuid4().hex)
    _live[key] = tokenizer
    return key


def forget(key: Key) -> None:
    """Stop handing out a Tokenizer that has been closed. It is still told of a fork."""
    if (tokenizer := _live.pop(key, None)) is not None:
        register(tokenizer)


def unpickle(
    kind: Callable[[TokenizerModel, Options], Portable], key: Key, reference: Reference, options: Options
) -> Portable:
    """Return this process's Tokenizer for a key. In the process that made it, return an independent copy."""
    with _loading:
        known = _live.get(key)
        if key[0] == os.getpid():
            return kind(known.model if known else TokenizerModel(reference), options)
        if known is None:
            known = kind(TokenizerModel(reference), options)
            del _live[known.key]
            known.key, _live[key] = key, known
            _received.append(known)
        return known


def _in_forked_child() -> None:
    global _loading
    _loading = threading.Lock()
    for tokenizer in list(_live.values()):
        tokenizer.after_fork()


os.register_at_fork(after_in_child=_in_forked_child)
