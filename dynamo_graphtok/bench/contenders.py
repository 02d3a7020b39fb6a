"""The engines that are timed. Each peer is called in its fastest way, never for a Python list."""

from __future__ import annotations

import fnmatch
import hashlib
import importlib.util
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.model import TokenizerModel
from dynamo_graphtok.tokenizer.reference import HuggingFaceReference
from dynamo_graphtok.tokenizer.spec import Spec
from dynamo_graphtok.tokenizer.text import Ids
from dynamo_graphtok.tokenizer.tokenizer import Options

from .corpora import BATCHES

REFERENCE = "tokenizers"
REPAIR = "graphtok-repair"
TOKENIZERS_1 = "tokenizers-1"


class OtherCall(NamedTuple):
    """An engine's call for batches or for decoding."""

    run: Callable[[Any], Any]
    ids: Callable[[Any], Ids]  # the ids of a whole batch, or the UTF-8 of a decoded text, for the check
    takes_list: bool = False  # turning an array of ids into a list is then not timed
    gather: Callable[[list[Any]], Any] = list  # makes the batch that it takes, which is not timed


def _decoding(run: Callable[[Any], str], takes_list: bool = False) -> OtherCall:
    return OtherCall(run, lambda text: np.frombuffer(text.encode(), np.uint8).astype(np.uint32), takes_list)


def _joined(encodings: list[Any]) -> Ids:
    return np.concatenate([np.array(encoding.ids, np.uint32) for encoding in encodings])


@dataclass(frozen=True)
class BenchEngine:
    name: str
    encode: Callable[[Any], Any]  # the call that is timed
    takes_str: bool  # decoding the text to a `str` is then not timed
    ids: Callable[[Any], Ids] = np.asarray  # the ids in its result, for the check
    tokenizer: Tokenizer | None = None  # ours only: to tell which engine really ran
    batch: OtherCall | None = None
    decode: OtherCall | None = None
    takes_list: bool = False
    gather: Callable[[list[Any]], Any] = list

    def for_corpus(self, corpus: str) -> BenchEngine | None:
        """Return the engine with the call that this corpus times, or None if it has no such call."""
        if corpus not in (*BATCHES, "decode"):
            return self
        other = self.batch if corpus in BATCHES else self.decode
        return other and replace(
            self, encode=other.run, ids=other.ids, takes_list=other.takes_list, gather=other.gather
        )

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("graphtok")


def _as_arrow(texts: list[bytes]) -> Any:
    import pyarrow as pa

    return pa.array(texts, pa.large_binary()).view(pa.large_string())


def _as_awkward(texts: list[bytes]) -> Any:
    import awkward

    return awkward.from_arrow(_as_arrow(texts), generate_bitmasks=False)


def of_tokenizer(name: str, tokenizer: Tokenizer, takes_str: bool = False) -> BenchEngine:
    batch = OtherCall(lambda texts: tokenizer.encode_batch(texts, False), np.concatenate)
    if not takes_str:
        batch = OtherCall(batch.run, lambda lists: lists.values.to_numpy(), gather=_as_arrow)
    return BenchEngine(
        name,
        lambda text: tokenizer.encode(text, False),
        takes_str,
        tokenizer=tokenizer,
        batch=batch,
        decode=_decoding(lambda ids: tokenizer.decode(ids, False)) if name == "graphtok-cpu" else None,
    )


def ours(best: Tokenizer, wanted: Callable[[str], bool]) -> list[BenchEngine]:
    """List our engines that are wanted. `best` has no cache, and uses the GPU for every text if it can."""
    model, on_cpu = best.model, Options("cpu", cache_bytes=0)
    if gpu := best.engines.gpu:
        found = [
            of_tokenizer("graphtok-gpu", best),
            of_tokenizer("graphtok-gpu-str", best, takes_str=True),
            BenchEngine("graphtok-gpu-unfused", cast(Any, gpu).encode_unfused, takes_str=False),
            of_tokenizer("graphtok-cpu", Tokenizer(model, on_cpu)),
        ]
    else:
        found = [of_tokenizer("graphtok-cpu", best)]
    if wanted("graphtok-cpu-str"):  # with a CPU engine of its own, which has not seen the words
        found.append(
            of_tokenizer("graphtok-cpu-str", Tokenizer(TokenizerModel(model.reference), on_cpu), True)
        )
    return [contender for contender in found if wanted(contender.name)]


def reference(model: TokenizerModel) -> BenchEngine:
    library: Any = model.reference.library

    def encode(text: str) -> Any:
        return library.encode_batch_fast([text], add_special_tokens=False)

    batch = OtherCall(lambda texts: library.encode_batch_fast(texts, add_special_tokens=False), _joined)
    decode = _decoding(lambda ids: library.decode(ids, False), takes_list=True)
    return BenchEngine(REFERENCE, encode, True, _joined, batch=batch, decode=decode)


def tokenizers_1(folder: Path, source: bytes) -> BenchEngine:
    """Load tokenizers 1.x from the folder that pip installed it to, beside the 0.x that is the reference."""
    path = next(iter(sorted(folder.glob("tokenizers/tokenizers.*.so"))), None)
    spec = path and importlib.util.spec_from_file_location("graphtok_peer.tokenizers", path)
    if not spec or not spec.loader:
        raise ValueError(
            f"it is not in {folder}: run pip install --no-deps --target {folder} 'tokenizers>=1'"
        )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    library = module.Tokenizer.from_str(source.decode()).compile()
    plain = {"add_special_tokens": False, "padding": None, "truncation": None}
    return BenchEngine(
        TOKENIZERS_1,
        lambda text: library.encode(text, **plain),
        True,
        lambda encoding: _joined([encoding]),
        batch=OtherCall(lambda texts: library.encode_batch(texts, **plain), _joined),
        decode=_decoding(lambda ids: library.decode(ids, False)),
    )


def _tiktoken(name: str, model: TokenizerModel, source: bytes) -> BenchEngine:
    import tiktoken

    spec = model.spec
    if spec is None or len(spec.splits) != 1 or spec.prefix or spec.strips:
        raise ValueError("it cannot express this pipeline")
    special = {token.text.decode(): token.id for token in spec.added}
    encoding = tiktoken.Encoding(
        name, pat_str=spec.splits[0].pattern, mergeable_ranks=dict(spec.vocab), special_tokens=special
    )
    allowed = set(special)
    return BenchEngine(
        name,
        lambda text: encoding.encode_to_numpy(text, allowed_special=allowed, disallowed_special=()),
        True,
    )


def _gigatoken(name: str, model: TokenizerModel, source: bytes) -> BenchEngine:
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_json(source)
    if name == "gigatoken":
        decode = _decoding(lambda ids: tokenizer.decode(ids).decode(errors="replace"))
        return BenchEngine(name, tokenizer.encode, False, decode=decode)
    # Only its batch calls spread one text over the cores. This one returns numpy arrays.
    return BenchEngine(
        name,
        lambda data: tokenizer.encode_batch_padded([data], 0),
        False,
        lambda result: result[0][0],
        batch=OtherCall(tokenizer.encode_batch, lambda rows: rows.layout.content.data, gather=_as_awkward),
    )


def _fastokens(name: str, model: TokenizerModel, source: bytes) -> BenchEngine:
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(source.decode())
    batch = OtherCall(tokenizer.encode_batch_flat, lambda result: np.frombuffer(result[0], "<u4"))
    decode = _decoding(lambda ids: tokenizer.decode(ids, False), takes_list=True)
    return BenchEngine(
        name, lambda text: tokenizer.encode_batch_flat([text]), True, batch.ids, batch=batch, decode=decode
    )


def toktier_kind(spec: Spec | None, one_at_a_time: list[int]) -> str:
    """Choose TokTier's encoder: "graph", or "fused" (the same kernels, no graph) where capture would stall.

    It captures its graph on a buffer full of "a". If the merge of "a" with "a" is among the ranks that it
    applies `one_at_a_time`, that takes quadratic time on one GPU thread.
    """
    if spec is None:
        return "fused"
    left, right, _, rank = spec.merges.T
    letter = spec.vocab.get(b"a", -1)
    return "fused" if np.isin(rank[(left == letter) & (right == letter)], one_at_a_time).any() else "graph"


def _toktier_engine(store: Any, family: str, spec: Spec | None) -> Callable[[str], Ids]:
    """Return TokTier's fastest GPU call, which gives an array and does not search for added tokens."""
    from toktier.config import Config
    from toktier.engine.gpu import GpuEngine
    from toktier.kernels.bpe_tables import BpeTableStore

    engine = GpuEngine.from_store(store, [family], delivery="prebuilt")
    # By default a family may take its tables from the file of another, which is not at hand.
    engine = replace(engine, bpe_tables=BpeTableStore(engine.artifacts, Config.resolve().cache_dir))
    kind = toktier_kind(spec, engine.bpe_tables.unsafe_ranks(family))
    return engine.encoder(family, kind=kind).encode_np


def _toktier(name: str, model: TokenizerModel, source: bytes) -> BenchEngine:
    import toktier
    from toktier.artifacts import ArtifactManifest, ArtifactStore, LocalDirectorySource
    from toktier.artifacts.tables import ARTIFACT_MANIFEST

    listed, digest = ArtifactManifest.load(ARTIFACT_MANIFEST), hashlib.sha256(source).hexdigest()
    for entry in map(listed.get, listed.families()):
        if files := tuple(file for file in entry.files if file.sha256 == digest):
            break
    else:
        raise ValueError("it lists no family with this tokenizer.json")
    with tempfile.TemporaryDirectory() as folder:  # hand it the file, so that it needs no hub
        Path(folder, files[0].name).write_bytes(source)
        manifest = ArtifactManifest({entry.family: replace(entry, files=files, local_dir=folder)})
        store = ArtifactStore(manifest, source=LocalDirectorySource())
        if name == "toktier-gpu":
            return BenchEngine(name, _toktier_engine(store, entry.family, model.spec), True)
        store.ensure(entry.family)
        tokenizer = toktier.load(entry.family, manifest=manifest, device="cpu")
    return BenchEngine(
        name, lambda text: tokenizer.encode(text, lookup="off"), True, lambda result: np.array(result.ids)
    )


PEERS = {
    "tiktoken": _tiktoken,
    "gigatoken": _gigatoken,
    "gigatoken-parallel": _gigatoken,
    "fastokens": _fastokens,
    "toktier": _toktier,
    "toktier-gpu": _toktier,
}
OURS = (
    "graphtok-gpu",
    "graphtok-gpu-str",
    "graphtok-gpu-unfused",
    "graphtok-cpu",
    "graphtok-cpu-str",
    REPAIR,
)
NAMES = (*OURS, REFERENCE, *PEERS, TOKENIZERS_1)


def matching(patterns: list[str]) -> set[str]:
    return {name for pattern in patterns for name in fnmatch.filter(NAMES, pattern)}


def peers(
    model: TokenizerModel, wanted: Callable[[str], bool], tokenizers_1_folder: Path | None
) -> tuple[list[BenchEngine], dict[str, str]]:
    """Load the wanted peers. Returns those that loaded, and the reason for each that did not."""
    assert isinstance(model.reference, HuggingFaceReference)
    names = list(filter(wanted, PEERS))
    absent = {name: "not installed" for name in names if not importlib.util.find_spec(name.split("-")[0])}
    with ThreadPoolExecutor() as pool:
        loads = {
            name: pool.submit(PEERS[name], name, model, model.reference.source)
            for name in names
            if name not in absent
        }
        if wanted(TOKENIZERS_1) and tokenizers_1_folder:
            loads[TOKENIZERS_1] = pool.submit(tokenizers_1, tokenizers_1_folder, model.reference.source)
    absent |= {name: first_line(error) for name, load in loads.items() if (error := load.exception())}
    return [load.result() for name, load in loads.items() if name not in absent], absent


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
