"""`graphtok encode`: print, count or save the token ids of a file."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.text import MAX_TEXT_BYTES, Ids, check_size, invalid_utf8, join_ids

from .shared_flags import add_model

SUMMARY = "print, count or save the ids of a file"
PART_BYTES = 4 << 20  # progress is shown after each part
_IDS_PER_PRINT = 1 << 16
_QUIET_SECONDS = 0.5  # a shorter step shows no progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, several=False)
    add = parser.add_argument
    add("file", metavar="FILE", help="UTF-8 text, taken as it is; - for standard input")
    add("--no-special-tokens", dest="special_tokens", action="store_false", help="add no BOS or EOS")
    add("--count", action="store_true", help="print the number of ids instead")
    add("--out", type=Path, metavar="FILE.npy", help="save the ids as a numpy array of uint32 instead")


def run(args: argparse.Namespace) -> int:
    if args.out and (args.out.suffix != ".npy" or args.out.is_dir() or not args.out.parent.is_dir()):
        raise InputError(f"cannot write {args.out}: name a .npy file in a folder that exists")
    with open(sys.stdin.fileno() if args.file == "-" else args.file, "rb", closefd=args.file != "-") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    check_size(len(data))
    with Tokenizer.from_pretrained(args.model, args.device, cache_bytes=0) as tokenizer:
        ids = _encode(tokenizer, data, args.special_tokens)
    if args.out:
        np.save(args.out, ids)
    if args.count:
        print(len(ids))
    elif not args.out:
        _print(ids)
    return 0


def _progress(total: int, unit: str, hidden: bool = False) -> tqdm:
    """Make a progress bar, which appears on standard error if that is a terminal."""
    return tqdm(
        total=total, unit=unit, unit_scale=True, delay=_QUIET_SECONDS, leave=False, disable=hidden or None
    )


def _encode(tokenizer: Tokenizer, data: bytes, special_tokens: bool) -> Ids:
    """Encode a large text in parts between safe cuts, which give the ids of the whole."""
    cuts = tokenizer.cuts
    if cuts is None or len(data) <= PART_BYTES:
        return tokenizer.encode(data, special_tokens)

    def encode(part: memoryview) -> Ids:
        return tokenizer.encode(part, False)

    def parts() -> Iterator[Ids]:
        with _progress(len(data), "B") as progress:
            for index, part in enumerate(cuts.parts(data, PART_BYTES)):
                yield cuts.encode_rest(encode, part) if index else encode(part)
                progress.update(len(part))

    try:
        return join_ids(list(parts()), *(tokenizer.model.special_ids if special_tokens else ()))
    except InputError:
        raise invalid_utf8(data) from None


def _print(ids: Ids) -> None:
    with _progress(len(ids), " ids", hidden=sys.stdout.isatty()) as progress:
        for start in range(0, len(ids), _IDS_PER_PRINT):
            some = ids[start : start + _IDS_PER_PRINT].tolist()
            print(" " * bool(start) + " ".join(map(str, some)), end="")
            progress.update(len(some))
    print(flush=True)
