"""The shadow verifier: has another process encode a sample of live texts with the reference."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..reference import Reference
from ..spans import Spans
from ..text import Ids
from .sample import LiveSample, Recompute

log = logging.getLogger(__name__)

MAX_SAMPLE_BYTES = 8 << 20  # the reference needs over a hundred times a text's size in memory
MIN_REST_SECONDS = 0.05  # bounds what sampling costs this process when texts are short
RESTART_SECONDS = 30.0
_disowned: list[Verifier] = []  # in a forked child, where the pipes' locks may be held for good


StartChild = Callable[[], Any]  # returns a `subprocess.Popen`, or something that acts as one


def start_own_child() -> subprocess.Popen[bytes]:
    """Start a process that checks for one verifier alone."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.child"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "PYTHONPATH": os.pathsep.join(sys.path)},
    )


class _Offer(NamedTuple):
    text: str | bytes | Spans
    size: int
    ids: Ids
    engine: str
    recompute: Recompute | None


class Verifier:
    """Checks the first text offered while it is idle, then rests until its CPU time is within `share`.

    Its thread calls `on_wrong_ids` or `on_wrong_spans` with the place of a difference.
    """

    def __init__(
        self,
        reference: Reference,
        share: float,
        on_wrong_ids: Callable[[str], None],
        on_wrong_spans: Callable[[str], None],
        start_child: StartChild,
    ) -> None:
        self._reference, self._start_child = reference, start_child
        self._share = share
        self._on_wrong_ids, self._on_wrong_spans = on_wrong_ids, on_wrong_spans
        self.verified = self.skipped = 0
        self._idle = True
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._samples: queue.SimpleQueue[_Offer | None] = queue.SimpleQueue()
        self._child: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._run, name="graphtok-verifier", daemon=True)
        self._thread.start()

    def offer(
        self,
        text: str | bytes | Spans,
        size: int,
        ids: Ids | bytes,
        engine: str,
        recompute: Recompute | None = None,
    ) -> None:
        """Take a text of `size` bytes and its ids, without special ids, or skip it. Never waits."""
        with self._lock:
            if not self._idle or size > MAX_SAMPLE_BYTES:
                self.skipped += 1
                return
            self._idle = False
        if isinstance(text, Spans):  # the caller may reuse its buffer and its list
            text = text._replace(body=bytes(text.body), sections=tuple(text.sections))
        self._samples.put(_Offer(text, size, np.frombuffer(ids, np.uint32).copy(), engine, recompute))

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._serve()
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                if not self._closed.is_set():
                    log.warning("the verifier's process ended (%r) and will be started again", error)
                self._closed.wait(RESTART_SECONDS)
                self._idle = True

    def _serve(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            child = self._child = self._start_child()
        assert child.stdin is not None and child.stdout is not None
        requests, replies = child.stdin, child.stdout

        def ask(message: object) -> Any:
            pickle.dump(message, requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            return pickle.load(replies)

        try:
            ask(self._reference)
            while offer := self._samples.get():
                seconds = self._check(offer, ask)
                del offer
                self._closed.wait(max(MIN_REST_SECONDS, seconds * (1 / self._share - 1)))
                self._idle = not self._closed.is_set()
        finally:
            child.kill()
            with contextlib.suppress(OSError), child:  # closes the pipes and reaps it
                pass

    def _check(self, offer: _Offer, ask: Callable[[object], Any]) -> float:
        """Have the child check a text, and report what it finds. Returns the child's CPU time."""
        recompute, failure = None, ""
        try:
            recompute = pickle.dumps(offer.recompute) if offer.recompute else None
        except Exception as error:
            failure = type(error).__name__
        verdict, seconds = ask(LiveSample(offer.text, offer.ids, recompute))
        if failure := failure or verdict.failure:
            log.warning("the verifier could not recompute a prompt (%s), so it checked only the ids", failure)
        if verdict.wrong_byte is not None:
            self._on_wrong_spans(f"byte {verdict.wrong_byte} of about {offer.size}")
        if verdict.wrong_token is not None:
            place = f"token {verdict.wrong_token} of {len(offer.ids)}, in {offer.size} bytes"
            self._on_wrong_ids(f"{offer.engine} engine, {place}")
        self.verified += 1
        return seconds

    def disown(self) -> None:
        """In a forked child: let go of the pipes, so that the verifier's process ends with the parent."""
        _disowned.append(self)
        if self._child is not None:
            with open(os.devnull, "r+b") as nowhere:
                for pipe in (self._child.stdin, self._child.stdout):
                    if pipe is not None and not pipe.closed:
                        os.dup2(nowhere.fileno(), pipe.fileno(), inheritable=False)

    def close(self) -> None:
        """End the process and the thread."""
        with self._lock:
            self._closed.set()
            self._idle = False
            if self._child is not None:
                self._child.kill()
        self._samples.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
