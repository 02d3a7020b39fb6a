"""`graphtok encode`: print, count or save the token ids of texts or of a corpus."""

import argparse
import collections
import contextlib
import io
import os
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.inputs.documents import Documents, read_documents, structure_of
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.batch.columns import BadText
from dynamo_graphtok.tokenizer.text import MAX_TEXT_BYTES, Ids, check_size, invalid_utf8, join_ids

from .id_outputs import OUTPUTS, EncodedDocuments, print_ids
from .shared_flags import add_model

SUMMARY = "print, count or save the ids of text files or a corpus"
PART_BYTES = 4 << 20  # of a text file; progress is shown after each part
_QUIET_SECONDS = 0.5  # a shorter run shows no progress
_READERS = min(6, os.cpu_count() or 1)  # threads that read and encode while this one writes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, several=False)
    add, how = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("files", nargs="+", metavar="FILE", help="UTF-8 text, Parquet or JSON Lines; - for standard input")
    how("--field", metavar="NAME", help="the column of Parquet, or the key of JSON Lines, that has the text")
    how("--raw", action="store_true", help="take each file as one text, even if it is JSON")
    add("--no-special-tokens", dest="special_tokens", action="store_false", help="add no BOS or EOS")
    add("--split-special-tokens", action="store_true", help="encode special tokens in the text as text")
    add("--count", action="store_true", help="print the number of ids instead")
    add("--out", type=Path, metavar="FILE", help="save the ids as .npy or .parquet instead")


def run(args: argparse.Namespace) -> int:
    sizes = [_check_input(name, args) for name in args.files]
    count = 0
    with contextlib.ExitStack() as stack:
        write = stack.enter_context(OUTPUTS[_check_output(args)](args.out)) if args.out else None
        write = write or (None if args.count else print_ids)
        tokenizer = Tokenizer.from_pretrained(
            args.model, args.device, split_special_tokens=args.split_special_tokens, cache_bytes=0
        )
        stack.enter_context(tokenizer)
        hidden = write is print_ids and sys.stdout.isatty()
        progress = stack.enter_context(_progress(sum(sizes) if all(sizes) else None, hidden))
        encode = _encode_text if args.field is None else _encode_field
        for name in args.files:
            with (
                open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file,
                contextlib.closing(encode(tokenizer, name, file, args, progress)) as sections,
            ):
                for documents in sections:
                    count += len(documents.flat[0])
                    if write:
                        write(documents)
    if args.count:
        print(count)
    return 0


def _check_input(name: str, args: argparse.Namespace) -> int:
    """Refuse a missing or structured file before the work starts. Returns its size, or 0 for a pipe."""
    size = 0 if name == "-" else os.stat(name).st_size
    if args.field is None and not args.raw:
        _refuse_records(name, structure_of(name))
    return size


def _refuse_records(name: str, structure: str | None) -> None:
    if structure:
        raw = "" if structure == "Parquet" else ", or pass --raw to encode the file as one text"
        raise InputError(f"{name} is {structure}: name the text's field with --field{raw}")


def _check_output(args: argparse.Namespace) -> str:
    out: Path = args.out
    if out.suffix not in OUTPUTS or out.is_dir() or not out.parent.is_dir():
        raise InputError(f"cannot write {out}: name a .npy or .parquet file in a folder that exists")
    if out.exists() and any(name != "-" and out.samefile(name) for name in args.files):
        raise InputError(f"cannot write {out}: it is also an input")
    return out.suffix


def _progress(total: int | None, hidden: bool) -> tqdm:
    """Make a progress bar, which appears on standard error if that is a terminal."""
    return tqdm(
        total=total, unit="B", unit_scale=True, delay=_QUIET_SECONDS, leave=False, disable=hidden or None
    )


def _encode_text(
    tokenizer: Tokenizer, name: str, file: io.BufferedReader, args: argparse.Namespace, progress: tqdm
) -> Generator[EncodedDocuments, None, None]:
    """Encode a whole file as one document."""
    data = file.read(MAX_TEXT_BYTES + 1)
    if not args.raw:
        _refuse_records(name, structure_of(name, data))
    try:
        check_size(len(data))
        ids = _in_parts(tokenizer, data, args.special_tokens, progress)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    yield EncodedDocuments((ids, np.array([0, len(ids)])))


def _in_parts(tokenizer: Tokenizer, data: bytes, special_tokens: bool, progress: tqdm) -> Ids:
    """Encode a large text in parts between safe cuts, which give the ids of the whole."""
    cuts = tokenizer.cuts
    if cuts is None or len(data) <= PART_BYTES:
        progress.update(len(data))
        return tokenizer.encode(data, special_tokens)

    def encode(part: memoryview) -> Ids:
        return tokenizer.encode(part, False)

    def parts() -> Iterator[Ids]:
        for index, part in enumerate(cuts.parts(data, PART_BYTES)):
            yield cuts.encode_rest(encode, part) if index else encode(part)
            progress.update(len(part))

    try:
        return join_ids(list(parts()), *(tokenizer.model.special_ids if special_tokens else ()))
    except InputError:
        raise invalid_utf8(data) from None


def _encode_field(
    tokenizer: Tokenizer, name: str, file: io.BufferedReader, args: argparse.Namespace, progress: tqdm
) -> Generator[EncodedDocuments, None, None]:
    """Encode each record of a file as a document. Threads work a few sections ahead of the caller."""
    from dynamo_graphtok.tokenizer.batch.arrow import flat_ids

    def encode(documents: Documents) -> tuple[EncodedDocuments, int]:
        try:
            lists = tokenizer.encode_batch(documents.read(), args.special_tokens)
        except BadText as error:
            raise InputError(f"{documents.place(error.index)}: {error.problem}") from None
        return EncodedDocuments(flat_ids(lists), lists), documents.position

    def oldest() -> EncodedDocuments:
        encoded, position = running.popleft().result()
        progress.update(start + position - progress.n)
        return encoded

    start = progress.n
    running: collections.deque[Future[tuple[EncodedDocuments, int]]] = collections.deque()
    with ThreadPoolExecutor(_READERS) as threads:
        for documents in read_documents(name, file, args.field):
            running.append(threads.submit(encode, documents))
            if len(running) > _READERS:
                yield oldest()
        while running:
            yield oldest()
