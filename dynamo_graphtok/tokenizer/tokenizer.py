"""The public Tokenizer: sends each text to the cache or to an engine, and records what happened."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dynamo_graphtok.errors import InputError

from . import files, processes
from .batch.encoder import encode_batch
from .cache.encoder import CachingEncoder
from .cache.memo import Memo
from .cache.repair import MIN_TEXT_BYTES, ConversationCache
from .cuts import Cuts
from .detokenizer import Detokenizer
from .dispatcher import Dispatcher, OpenGpu
from .gpu import opening
from .model import TokenizerModel
from .monitor import Monitor
from .options import Options
from .reference import SpecialIds, SpecialUse, TiktokenReference, load_files, load_ranks
from .span_encoder import EncodedSpans, Outcome, SpanEncoder
from .spans import Spans
from .stats import Encoded, Route, Stats
from .text import ID_BYTES, MAX_TEXT_BYTES, Ids, Text, invalid_utf8, join_ids, to_utf8, without_special_ids
from .verifier.sample import Recompute
from .verifier.shadow import StartChild, start_own_child

if TYPE_CHECKING:
    import pyarrow
    import tiktoken
    import torch

__all__ = ["MAX_TEXT_BYTES", "Encoded", "Options", "Stats", "Tokenizer"]

_NO_SPECIAL_IDS: SpecialIds = ((), ())
_PLAIN = (str, bytes)
_UNCOVERED = Route("reference", "uncovered")


class Tokenizer(Detokenizer):
    """An exact tokenizer that runs on the GPU or the CPU. Every method is safe to call from many threads.

    It can be pickled, so it works in process pools and data loaders. A forked child encodes on the CPU.

    Example:
        >>> tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
        >>> tokenizer.encode("Hello world")
        array([15496,   995], dtype=uint32)
    """

    def __init__(
        self,
        model: TokenizerModel,
        options: Options,
        *,
        open_gpu: OpenGpu = opening.open_gpu,
        start_verifier: StartChild = start_own_child,
    ) -> None:
        self.model, self.reference, self._options = model, model.reference, options
        self.engines = Dispatcher(model, options, open_gpu)
        self._spans = SpanEncoder(self.engines, model)
        self._cached = self._new_cache()
        self._monitor = Monitor(model, self.engines, options.verify_share, self._drop_cache, start_verifier)
        self.observers = self._monitor.observers  # each is called with every text's `Encoded`, on its thread
        self._special_ids_if = (_NO_SPECIAL_IDS, model.special_ids)  # by `add_special_tokens`
        self._short = self._short_length()
        self.key = processes.register(self)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        device: str = Options.device,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        split_special_tokens: bool = False,
        gpu_min_bytes: int | None = Options.gpu_min_bytes,
        gpu_memory_bytes: int = Options.gpu_memory_bytes,
        cache_bytes: int = Options.cache_bytes,
        verify_share: float = Options.verify_share,
    ) -> Tokenizer:
        """Load a model's tokenizer.

        Args:
            name_or_folder: A model on the Hugging Face hub, a folder, or a tokenizer.json.
            device: "auto" uses GPU 0 if it can, unless an engine in another process is on it. The others
                are "cpu", "cuda" and "cuda:N".
            revision: The hub model's branch, tag or commit.
            token: The hub's access token. The default is the one that the user is logged in with.
            split_special_tokens: Encode special tokens that a text holds as ordinary text, as a corpus needs.
            gpu_min_bytes: Shorter texts stay on the CPU. The default is the measured crossover.
            gpu_memory_bytes: The cap on GPU memory, beyond the CUDA context.
            cache_bytes: The cap on the conversation cache. 0 turns it off.
            verify_share: The share of one core for checking live ids against the reference.

        Raises:
            TokenizerFileError: The files are missing or broken.
            DeviceError: A GPU was asked for and cannot be used.

        Example:
            >>> tokenizer = Tokenizer.from_pretrained("Qwen/Qwen3-8B", "cpu", revision="main")
        """
        options = Options(device, gpu_min_bytes, gpu_memory_bytes, cache_bytes, verify_share)
        if device != "cpu":
            opening.wake_gpu(options)
        found = files.locate(name_or_folder, revision, token)
        return cls(TokenizerModel(load_files(found, bool(split_special_tokens))), options)

    @classmethod
    def from_tiktoken(
        cls,
        encoding_or_file: tiktoken.Encoding | str | os.PathLike[str],
        device: str = Options.device,
        *,
        pattern: str | None = None,
        special_tokens: Mapping[str, int] | None = None,
        split_special_tokens: bool = False,
        **settings: Any,
    ) -> Tokenizer:
        """Load a tiktoken vocabulary. By default its special tokens are recognised in every text.

        Args:
            encoding_or_file: A `tiktoken.Encoding`, or the path of a ranks file.
            device, split_special_tokens: As for `from_pretrained`, whose other `settings` apply too.
            pattern: For a ranks file, the regex that splits text before merging.
            special_tokens: For a ranks file, each special token's id.

        Raises:
            ValueError: A file has no pattern, or an `Encoding` was given one.
            TokenizerFileError: The file is missing or broken.
            DeviceError: A GPU was asked for and cannot be used.

        Example:
            >>> tokenizer = Tokenizer.from_tiktoken(tiktoken.get_encoding("o200k_base"))
        """
        options, use = Options(device, **settings), SpecialUse(bool(split_special_tokens))
        if isinstance(encoding_or_file, str | os.PathLike):
            if pattern is None:
                raise ValueError("a ranks file does not say how to split text: give its pattern")
            return cls(
                TokenizerModel(load_ranks(encoding_or_file, pattern, special_tokens or {}, use)), options
            )
        if pattern is not None or special_tokens is not None:
            raise ValueError("an Encoding has its own pattern and special tokens")
        return cls(TokenizerModel(TiktokenReference(encoding_or_file, use)), options)

    def encode(
        self, text: Text, add_special_tokens: bool = True, *, namespace: str = "", cache: bool = True
    ) -> Ids:
        """Encode text into token ids.

        Args:
            text: A `str` or UTF-8 bytes. It is never cleaned.
            add_special_tokens: Add the ids that the model puts around a text, such as a start token.
            namespace: Texts in different namespaces share no entry of the conversation cache.
            cache: False neither reads nor fills that cache.

        Returns:
            A numpy uint32 array that the caller owns.

        Raises:
            InputError: The text has invalid UTF-8 or a lone surrogate, or is over 256 MiB.
            TypeError: It is not text, or a second text was given.

        Example:
            >>> tokenizer.encode(b"Hello world").tolist()
            [15496, 995]
        """
        is_bool = type(add_special_tokens) is bool
        special = (
            self._special_ids_if[add_special_tokens] if is_bool else self._special_ids(add_special_tokens)
        )
        if type(text) in _PLAIN and len(text) < self._short and not self.observers:
            # The general path would take twice as long as the encode itself.
            engines = self.engines
            cpu = engines.cpu
            try:
                ids = cpu.encode_str(text) if isinstance(text, str) else cpu.encode(bytes(text))
            except UnicodeError:
                raise invalid_utf8(to_utf8(text)) from None
            self._monitor.encodes[cpu.name, engines.no_gpu.reason or "short"] += 1
            return join_ids([ids], *special) if special[0] or special[1] else ids
        start = perf_counter()
        cached = self._cached if cache else None
        if (
            type(text) is str
            and self._gpu_converts(text, cached)
            and (result := self.engines.encode_str(text, *special))
        ):
            self._record(text, *result, special, start)
            return result[0]
        data = text if type(text) is bytes and len(text) <= MAX_TEXT_BYTES else to_utf8(text)
        try:
            if self.model.spec is None:
                ids, route = self.reference.encode(data.decode(), add_special_tokens), _UNCOVERED
            elif cached and cached.suits(len(data)):
                ids, route = cached.encode(namespace, data, special)
            else:
                ids, route = self.engines.encode(data, *special)
        except (InputError, UnicodeDecodeError):
            raise invalid_utf8(data) from None
        self._record(data, ids, route, len(data), special, start)
        return ids

    async def encode_async(
        self, text: Text, add_special_tokens: bool = True, *, namespace: str = "", cache: bool = True
    ) -> Ids:
        """`encode` for an event loop. Work of a millisecond or so runs on the loop, and the rest off it.

        Example:
            >>> ids = await tokenizer.encode_async(prompt, namespace=tenant)
        """
        return (await self.encode_reported(text, add_special_tokens, namespace=namespace, cache=cache))[0]

    async def encode_reported(
        self, text: Text, add_special_tokens: bool = True, *, namespace: str = "", cache: bool = True
    ) -> tuple[Ids, Encoded]:
        """`encode_async`, which also returns the `Encoded` record of the engine, the sizes and the time."""
        start = perf_counter()
        special = self._special_ids(add_special_tokens)
        cached = self._cached if cache else None
        if (
            type(text) is str
            and self._gpu_converts(text, cached)
            and (result := await self.engines.encode_str_async(text, *special))
        ):
            ids, route, size = result
            return ids, Encoded(*route, size, len(ids), self._record(text, *result, special, start))
        data = to_utf8(text)
        try:
            if self.model.spec is None:
                call = (self.reference.encode, data.decode(), add_special_tokens)
                quick = self.engines.is_quick(len(data))
                ids, route = call[0](*call[1:]) if quick else await asyncio.to_thread(*call), _UNCOVERED
            elif cached and cached.suits(len(data)):
                ids, route = await cached.encode_async(namespace, data, special)
            else:
                ids, route = await self.engines.encode_async(data, *special)
        except (InputError, UnicodeDecodeError):
            raise invalid_utf8(data) from None
        seconds = self._record(data, ids, route, len(data), special, start)
        return ids, Encoded(*route, len(data), len(ids), seconds)

    def encode_batch(self, texts: Iterable[Text] | pyarrow.Array, add_special_tokens: bool = True) -> Any:
        """Encode many texts: thousands in each replay on the GPU, or across the cores. It skips the cache.

        Args:
            texts: Any iterable of `str` or UTF-8 bytes, or an Arrow array of strings, which may be chunked.
            add_special_tokens: As for `encode`.

        Returns:
            A list with a uint32 array for each text. They are views of one allocation, so copy one to keep
            it alone. An Arrow array gives an Arrow array of `large_list<uint32>`, with the same nulls.

        Raises:
            InputError, TypeError: As for `encode`. The message has the text's index.

        Example:
            >>> tokenizer.encode_batch(["Hello", "Hello world"])
            [array([15496], dtype=uint32), array([15496,   995], dtype=uint32)]
        """
        special = self._special_ids(add_special_tokens)
        return encode_batch(self.model, self.engines, self._monitor, texts, special, bool(add_special_tokens))

    def encode_spans(
        self, spans: Spans, *, earlier: Memo | None = None, known: int = 0, recompute: Recompute | None = None
    ) -> EncodedSpans:
        """Encode a prompt that is given as spans of a request's body. No special ids are added.

        The GPU assembles the text itself. The CPU assembles and encodes only what `earlier` lacks.

        Args:
            spans: The prompt. Its body must not change during the call.
            earlier: The memo of the conversation's last turn.
            known: How many bytes of the body, from the origin on, equal those of that turn's body. This is
                taken on trust: the memo holds no text to compare.
            recompute: A picklable function from the body to the prompt's text, by a plain parse and a full
                render. The shadow verifier's process calls it on sampled requests, to check the spans.

        Returns:
            The ids as bytes of little-endian uint32, the `Encoded` record, and a memo or None.

        Raises:
            InputError: A range is not the inside of a valid JSON string, or the text is over 256 MiB.

        Example:
            >>> ids, _, memo = tokenizer.encode_spans(first_turn)
            >>> ids, _, memo = tokenizer.encode_spans(next_turn, earlier=memo, known=shared_bytes)
        """
        start, size = perf_counter(), spans.size
        outcome = self._spans.encode(spans, size, earlier, known)
        return self._record_spans(spans, size, outcome, recompute, start)

    async def encode_spans_async(
        self, spans: Spans, *, earlier: Memo | None = None, known: int = 0, recompute: Recompute | None = None
    ) -> EncodedSpans:
        """`encode_spans` for an event loop, which goes on with other work during any long encode."""
        start, size = perf_counter(), spans.size
        outcome = await self._spans.encode_async(spans, size, earlier, known)
        return self._record_spans(spans, size, outcome, recompute, start)

    def encode_to_device(self, text: Text, add_special_tokens: bool = True) -> torch.Tensor:
        """Encode text into an int32 CUDA tensor. It needs torch, and skips the cache and the verifier.

        Raises:
            DeviceError: The tokenizer has no GPU.
            InputError: As for `encode`.

        Example:
            >>> logits = model(tokenizer.encode_to_device(prompt)[None])
        """
        start = perf_counter()
        special, data = self._special_ids(add_special_tokens), to_utf8(text)
        try:
            ids, route = self.engines.encode_to_device(data, *special)
        except (InputError, UnicodeDecodeError):
            raise invalid_utf8(data) from None
        self._monitor.count(route)
        self._monitor.notify(Encoded(*route, len(data), len(ids), perf_counter() - start))
        return ids

    @property
    def cuts(self) -> Cuts | None:
        """Finds safe cuts in a text. None when no cut is known to be safe."""
        return self.engines.cuts

    @property
    def trusts_spans(self) -> bool:
        """False once the verifier has found spans that differ from their recomputed text."""
        return self._monitor.trusts_spans

    def stats(self) -> Stats:
        """Report the engine in use, why it is not the GPU, and counts of texts, cache use and checks."""
        engines, memos = self.engines, self._spans
        counts = Counter(
            cache_hits=memos.hits, cache_misses=memos.misses, cache_reused_bytes=memos.reused_bytes
        )
        if self._cached:
            cache, store = self._cached.cache, self._cached.cache.store
            counts.update(cache_hits=cache.hits, cache_misses=cache.misses, cache_evictions=store.evictions)
            counts.update(
                cache_entries=len(store), cache_bytes=store.size, cache_reused_bytes=cache.reused_bytes
            )
        if verifier := self._monitor.verifier:
            counts.update(verified=verifier.verified, verify_skipped=verifier.skipped)
        return Stats(
            engine="gpu" if engines.gpu else engines.cpu.name,
            reason=engines.no_gpu.reason,
            detail=engines.no_gpu.detail,
            encodes=dict(self._monitor.encodes),
            gpu_memory_bytes=engines.gpu_memory_bytes,
            gpu_failures=engines.gpu_failures,
            mismatches=self._monitor.mismatches,
            **counts,
        )

    def close(self) -> None:
        """Free the GPU and the cache, and end the verifier. Later texts are encoded on the CPU."""
        self._monitor.close()
        self._drop_cache()
        self.engines.close()
        processes.forget(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return processes.unpickle, (type(self), self.key, self.reference, self._options)

    def __enter__(self) -> Tokenizer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _special_ids(self, add_special_tokens: bool) -> SpecialIds:
        if add_special_tokens not in (True, False):
            kind = type(add_special_tokens).__name__
            raise TypeError(
                f"add_special_tokens must be a bool, not {kind}: use encode_batch for several texts"
            )
        return self._special_ids_if[bool(add_special_tokens)]

    def _short_length(self) -> int:
        """Return the length under which a text can meet neither the GPU, the cache nor the verifier."""
        if self.model.spec is None or self._monitor.verifier:
            return 0
        size = min(self.engines.gpu_min_bytes, MIN_TEXT_BYTES) if self.engines.gpu else MIN_TEXT_BYTES
        return size // 4  # a character has up to four bytes

    def _gpu_converts(self, text: str, cached: CachingEncoder | None) -> bool:
        """Whether to hand the GPU a `str` as it is. The cache would need its UTF-8."""
        return self.engines.takes_str(len(text)) and not (cached and cached.suits(len(text)))

    def _new_cache(self) -> CachingEncoder | None:
        spec, cuts, capacity = self.model.spec, self.cuts, self._options.cache_bytes
        if not (spec and cuts and capacity):
            return None
        return CachingEncoder(self.engines, ConversationCache(spec, cuts, capacity))

    def _drop_cache(self) -> None:
        if self._cached:
            self._cached.cache.store.close()

    def _record(
        self, text: str | bytes, ids: Ids, route: Route, size: int, special: SpecialIds, start: float
    ) -> float:
        """Record the latency for the repair policy, offer a sample to the verifier, and notify observers."""
        seconds, monitor = perf_counter() - start, self._monitor
        if self._cached:
            self._cached.record(route.engine, size, seconds)
        if monitor.verifier and route.engine != "reference":
            monitor.verifier.offer(text, size, without_special_ids(ids, *special), route.engine)
        monitor.count(route)
        if self.observers:
            monitor.notify(Encoded(*route, size, len(ids), seconds))
        return seconds

    def _record_spans(
        self, spans: Spans, size: int, outcome: Outcome, recompute: Recompute | None, start: float
    ) -> EncodedSpans:
        (ids, route, memo), monitor = outcome, self._monitor
        encoded = Encoded(*route, size, len(ids) // ID_BYTES, perf_counter() - start)
        if monitor.verifier:
            monitor.verifier.offer(spans, size, ids, route.engine, recompute)
        monitor.count(route)
        monitor.notify(encoded)
        return EncodedSpans(ids, encoded, memo)

    def after_fork(self) -> None:
        """Leave the parent's GPU and verifier alone, and replace whatever its other threads had locked."""
        self.engines.after_fork()
        self._monitor.after_fork()
        if self._cached:
            self._cached.cache.after_fork()
