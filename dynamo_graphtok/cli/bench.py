"""`graphtok bench`: time this tokenizer beside its peers."""

import argparse
from pathlib import Path

from dynamo_graphtok.bench.corpora import NAMES
from dynamo_graphtok.inputs.values import count, non_negative

from .shared_flags import add_model

SUMMARY = "time this tokenizer beside the others installed"
WRONG_IDS = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, several=True)
    add = parser.add_argument
    add("--corpus", nargs="+", choices=NAMES, help="the kinds of text (all but documents, or only --files)")
    add("--files", nargs="+", type=Path, default=[], metavar="FILE", help="your own files or folders")
    add("--requests", type=Path, metavar="FILE", help="time the frontend's step on the longest chat request")
    add("--tokens", nargs="+", type=count, metavar="N", help="the sizes (100 1k 10k 121k 1M)")
    add("--engines", nargs="+", default=["*"], metavar="NAME", help="names, or patterns: 'graphtok*' (all)")
    add("--samples", type=count, default=200, metavar="N", help="the most texts for one figure (200)")
    add("--seconds", type=non_negative, default=0.25, help="stop timing a figure after this long (0.25)")
    add("--conversations", type=count, default=1000, metavar="N", help="cached in the append case (1000)")
    add("--tokenizers-1", type=Path, metavar="DIR", help="also time the tokenizers 1.x installed there")
    add("--json", type=Path, metavar="FILE", help="write the results")
    add("--plot", type=Path, metavar="FILE", help="draw them, as .png or .svg; needs matplotlib")


def run(args: argparse.Namespace) -> int:
    from dynamo_graphtok.bench.command import bench

    return 0 if bench(args) else WRONG_IDS
