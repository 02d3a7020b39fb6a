"""Load one tokenizer's files into everything that the engines are built from."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import random
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dynamo_graphtok.errors import Uncovered

from . import reference as references
from .cpu import CpuEngine, FastEngine, FastSetup, ReferenceEngine, check_vocabulary, load_fastokens
from .cuts import Cuts
from .decoding import Decoder
from .hard_strings import hard_strings
from .marks import AddedSpellings
from .memory import trim_heap
from .pipeline import Pipeline
from .reference import HuggingFaceReference, Reference, SpecialIds
from .spec import Spec, to_bpe_section
from .text import Ids, first_difference

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would triple the time to parse half a million merges."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class TokenizerModel:
    """One tokenizer, loaded. It never changes, so any number of `Tokenizer`s may share it.

    Attributes:
        reference: The library whose ids are right by definition.
        spec: The tokenizer's description; None if only the reference can run it, and `uncovered` says why.
        cuts: Finds safe cuts, if there is a `spec`.
        special_ids: The ids that go before and after a text.
        cpu_problem: Why fastokens is not used although there is a `spec`, once `cpu` is chosen.
    """

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.spec: Spec | None = None
        self.cuts: Cuts | None = None
        self.special_ids: SpecialIds = ((), ())
        self.uncovered = self.cpu_problem = ""
        self._fastokens: Future[Any] | None = None
        self._cpu: CpuEngine | None = None
        self._choosing = threading.Lock()
        loader = ThreadPoolExecutor(1, "graphtok-fastokens")
        try:
            with _collector_paused():
                # fastokens loads while the vocabulary is parsed, if it can read the file's own.
                if isinstance(reference, HuggingFaceReference):
                    self._start_fastokens(loader, reference.pipeline, reference.bpe_section())
                self.spec, self.special_ids = reference.describe()
                if self._fastokens is None:
                    self._start_fastokens(loader, self.spec, to_bpe_section(self.spec))
            self.cuts = Cuts(self.spec)
            loader.submit(lambda: self.cpu)  # while a GPU is being set up
        except Uncovered as error:
            self.uncovered, self._fastokens = str(error), None
        finally:
            loader.shutdown(wait=False)

    def _start_fastokens(self, loader: ThreadPoolExecutor, pipeline: Pipeline, bpe_section: Any) -> None:
        self._setup = FastSetup(pipeline)
        self._fastokens = loader.submit(load_fastokens, self._setup.file(bpe_section))

    @classmethod
    def load(
        cls,
        name_or_path: str | os.PathLike[str],
        revision: str | None = None,
        token: str | bool | None = None,
    ) -> TokenizerModel:
        """Load a folder, a tokenizer.json or a hub model. See `reference.load`."""
        return cls(references.load(name_or_path, revision, token))

    def __reduce__(self) -> tuple[type[TokenizerModel], tuple[Reference]]:
        return TokenizerModel, (self.reference,)

    @property
    def added_tokens(self) -> list[str]:
        return [token.text.decode() for token in self.spec.added] if self.spec else []

    @functools.cached_property
    def probes(self) -> list[tuple[bytes, Ids]]:
        """Texts with their right ids, for checks at start-up: hard strings, vocabulary, added tokens."""
        rng = random.Random(0)
        texts = list(hard_strings(0, 200, self.added_tokens))
        entries = rng.choices(list(self.spec.vocab), k=2000) if self.spec and self.spec.vocab else []
        texts = [
            *texts[:8],
            "".join(texts).replace("\u017f", "s"),  # which would send it all to the reference
            b"".join(entries).decode(errors="ignore"),
            "a".join(self.reference.added_tokens()),  # with those that are split
        ]
        return [(text.encode(), self.reference.encode(text)) for text in texts]

    @functools.cached_property
    def decoder(self) -> Decoder:
        """Turns ids into text. Its first use builds its tables, in about a third of a second."""
        return Decoder(self.reference)

    @functools.cached_property
    def spellings(self) -> AddedSpellings:
        """Encodes added tokens as ordinary text."""
        return AddedSpellings(self.reference)

    @property
    def is_loading(self) -> bool:
        """Whether fastokens is still being loaded or checked, so that `cpu` would have to wait."""
        return self._fastokens is not None and self._cpu is None

    @property
    def cpu(self) -> CpuEngine:
        """The fastest exact CPU engine. Its first use may wait for fastokens."""
        if self._cpu is None:
            with self._choosing:
                self._cpu = self._cpu or self._choose_cpu()
        return self._cpu

    def _choose_cpu(self) -> CpuEngine:
        """Check fastokens on the probes. If it passes, few texts need the reference, so that is unloaded."""
        if self._fastokens and self.spec and self.cuts:
            probes, *_ = self.probes, self.decoder, self.spellings  # made now, while the reference is loaded
            try:
                check_vocabulary(self.spec)
                engine = FastEngine(self._fastokens.result(), self._setup, self.reference, self.cuts)
                if all(first_difference(engine.encode(data), ids) is None for data, ids in probes):
                    if isinstance(self.reference, HuggingFaceReference):
                        self.reference.unload()
                    trim_heap()
                    return engine
                problem = "its ids differ from the reference's"
            except (ImportError, ValueError) as error:
                problem = str(error)
            self.cpu_problem = problem
            log.warning(
                "%s: the CPU engine is the reference, not fastokens: %s", self.reference.name, problem
            )
        return ReferenceEngine(self.reference)
