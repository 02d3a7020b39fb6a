"""Count what a Tokenizer encodes, tell its observers, and have its ids checked against the reference."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable

from .dispatcher import Dispatcher
from .model import TokenizerModel
from .stats import Encoded, Route
from .text import first_difference
from .verifier.shadow import StartChild, Verifier

log = logging.getLogger(__name__)


class Monitor:
    """Holds the counts and the verifier. It calls `on_wrong_ids` once the reference has had to take over."""

    def __init__(
        self,
        model: TokenizerModel,
        engines: Dispatcher,
        share: float,
        on_wrong_ids: Callable[[], None],
        start_child: StartChild,
    ) -> None:
        self._model, self._engines, self._on_wrong_ids = model, engines, on_wrong_ids
        # Texts by (engine, reason). It needs no lock: CPython switches threads only at calls and loops.
        self.encodes: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.observers: list[Callable[[Encoded], None]] = []
        self.mismatches = 0
        self.trusts_spans = True
        self.verifier: Verifier | None = None
        if share and model.cuts and self._passes_self_test():
            self.verifier = Verifier(
                model.reference, share, self._distrust_engines, self._distrust_spans, start_child
            )

    def count(self, route: Route, texts: int = 1) -> None:
        self.encodes[route.engine, route.reason] += texts

    def notify(self, encoded: Encoded) -> None:
        for observer in self.observers:
            observer(encoded)

    def close(self) -> None:
        if self.verifier:
            self.verifier.close()

    def after_fork(self) -> None:
        """In a forked child: the verifier's thread is gone, and its process is the parent's."""
        if self.verifier:
            self.verifier.disown()
            self.verifier = None

    def _passes_self_test(self) -> bool:
        """Check the GPU on the probes that the CPU engine passed when the model loaded."""
        for data, expected in self._model.probes:
            ids = self._engines.try_gpu(data)
            if ids is not None and (place := first_difference(ids, expected)) is not None:
                self._distrust_engines(f"gpu engine, token {place} of {len(ids)}, in the self-test")
                return False
        return True

    def _distrust_engines(self, place: str) -> None:
        """After one wrong id, nothing but the reference is used: no GPU, no cuts, no cached ids."""
        detail = f"ids differed from the reference's ({place})"
        log.error("%s: %s, so the reference takes over", self._model.reference.name, detail)
        self._engines.use_only_reference(detail)
        self._on_wrong_ids()
        self.mismatches += 1
        self.close()

    def _distrust_spans(self, place: str) -> None:
        """The engines are not at fault when the caller's spans describe the wrong text."""
        log.error("%s: spans differed from the recomputed text (%s)", self._model.reference.name, place)
        self.trusts_spans = False
        self.mismatches += 1
