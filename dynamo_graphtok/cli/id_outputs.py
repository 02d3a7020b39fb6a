"""Where `graphtok encode` puts ids. A file gets its name only once it is whole."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dynamo_graphtok.tokenizer.text import Flat, unflatten

PARQUET_COLUMN = "input_ids"
_IDS_PER_PRINT = 1 << 16
_NPY_HEADER_BYTES = 128  # numpy pads the header of any one-dimensional array to this


class EncodedDocuments(NamedTuple):
    flat: Flat
    lists: Any = None  # the same as an Arrow array, which also knows the nulls


Write = Callable[[EncodedDocuments], None]


def offsets_path(path: Path) -> Path:
    return path.with_suffix(".offsets.npy")


def print_ids(documents: EncodedDocuments) -> None:
    for ids in unflatten(documents.flat):
        for start in range(0, len(ids), _IDS_PER_PRINT):
            some = ids[start : start + _IDS_PER_PRINT].tolist()
            sys.stdout.write(" " * bool(start) + " ".join(map(str, some)))
        sys.stdout.write("\n")
    sys.stdout.flush()


@contextlib.contextmanager
def _whole_files(*paths: Path) -> Iterator[list[BinaryIO]]:
    """Write files under other names, and rename them at the end. The first exists only beside the rest."""
    paths = tuple(path.resolve() for path in paths)
    partials = [path.with_name(f"{path.name}.{os.getpid()}.partial") for path in paths]
    try:
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(partial.open("wb")) for partial in partials]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        if len(paths) > 1:
            paths[0].unlink(missing_ok=True)
        for partial, path in zip(partials[::-1], paths[::-1], strict=True):
            partial.replace(path)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)


def _write_npy_header(file: BinaryIO, kind: str) -> None:
    """Until this is called, the file starts with zeros and numpy refuses it."""
    length = (file.tell() - _NPY_HEADER_BYTES) // np.dtype(kind).itemsize
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": (length,)})
    assert file.tell() == _NPY_HEADER_BYTES


@contextlib.contextmanager
def npy_output(path: Path) -> Iterator[Write]:
    """All ids in one array, and beside it the offset of each document and of the end."""
    with _whole_files(path, offsets_path(path)) as (id_file, offset_file):
        count = 0

        def write(documents: EncodedDocuments) -> None:
            nonlocal count
            ids, offsets = documents.flat
            id_file.write(ids.data)
            offset_file.write((offsets[1:] + count).data)
            count += len(ids)

        id_file.write(bytes(_NPY_HEADER_BYTES))
        offset_file.write(bytes(_NPY_HEADER_BYTES) + np.int64(0).tobytes())
        yield write
        _write_npy_header(id_file, "<u4")
        _write_npy_header(offset_file, "<i8")


@contextlib.contextmanager
def parquet_output(path: Path) -> Iterator[Write]:
    """A row for each document, in one column."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from dynamo_graphtok.tokenizer.batch.arrow import ID_LISTS, id_lists

    schema = pa.schema({PARQUET_COLUMN: ID_LISTS})
    settings = {"use_dictionary": False, "write_statistics": False}
    with _whole_files(path) as (file,), pq.ParquetWriter(file, schema, **settings) as writer:

        def write(documents: EncodedDocuments) -> None:
            lists = id_lists(documents.flat) if documents.lists is None else documents.lists
            if len(lists):
                writer.write_table(pa.Table.from_arrays([lists], schema=schema))

        yield write


OUTPUTS = {".npy": npy_output, ".parquet": parquet_output}
