"""Read a corpus in bounded memory: one field of a Parquet or JSON Lines file, a few megabytes at a time."""

from __future__ import annotations

import bz2
import codecs
import functools
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import msgspec

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.tokenizer.text import MAX_TEXT_BYTES, invalid_utf8, to_utf8

if TYPE_CHECKING:
    import pyarrow as pa

SECTION_BYTES = 16 << 20
_SECTION_ROWS = 1 << 16
_LONGEST_LINE = 2 * MAX_TEXT_BYTES  # escapes make a text's JSON longer than the text
_PARQUET_MAGIC = b"PAR1"
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson|jsonlines)(\.(gz|bz2|xz|zst|zstd))?$", re.IGNORECASE)
_TWO_OBJECTS = re.compile(rb"\s*+(\{[^\n]*+)\n\s*+(\{[^\n]*+)")


class Documents(NamedTuple):
    """Neighbouring documents of one file."""

    read: Callable[[], pa.Array | pa.ChunkedArray]  # may be called on another thread, while the file is open
    place: Callable[[int], str]  # names one of them by its index, such as "a.jsonl, line 3"
    position: int  # about how many of the file's bytes end with them


def structure_of(name: str, data: bytes = b"") -> str | None:
    """Name the format of a file that holds records, going by its name or its content. None is plain text."""
    if name.lower().endswith(".parquet") or (data.startswith(_PARQUET_MAGIC) and b"\0" in data):
        return "Parquet"
    if _JSON_NAME.search(name):
        return "JSON"
    lines = _TWO_OBJECTS.match(data.removeprefix(codecs.BOM_UTF8))
    try:
        return "JSON Lines" if lines and [json.loads(line) for line in lines.groups()] else None
    except (ValueError, RecursionError):
        return None


def read_documents(name: str, file: io.BufferedReader, field: str) -> Iterator[Documents]:
    """Yield the documents of an open file. Raises `InputError`, which names the place, for a bad one."""
    is_parquet = file.peek().startswith(_PARQUET_MAGIC)
    return _from_parquet(name, file, field) if is_parquet else _from_json_lines(name, file, field)


def _from_parquet(name: str, file: io.BufferedReader, field: str) -> Iterator[Documents]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from dynamo_graphtok.tokenizer.batch.arrow import holds_text

    def checked(read: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return read(*arguments)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {name} as Parquet: {error}") from None

    if not file.seekable():
        raise InputError(f"{name}: Parquet cannot be read from a pipe, so name the file")
    source = pa.OSFile(f"/dev/fd/{file.fileno()}")
    reader = functools.partial(pq.ParquetFile, source, buffer_size=1 << 20, pre_buffer=False)
    whole = checked(reader)
    metadata, schema = whole.metadata, whole.schema_arrow
    if field not in schema.names:
        raise InputError(f"{name} has no column {field!r}: it has {', '.join(schema.names)}")
    if not holds_text(kind := schema.field(field).type):
        raise InputError(f"{name}: the column {field!r} holds {kind}, not text")
    column = [leaf.path for leaf in whole.schema].index(field)

    def read_groups(groups: range) -> pa.ChunkedArray:
        return reader(metadata=metadata).read_row_groups(groups, [field], use_threads=False)[field]

    def sections() -> Iterator[tuple[int, Callable[[], Any]]]:
        """Small row groups are read whole, which several threads can do at once. A large one is streamed."""
        first = rows = size = 0
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            own_rows, own_size = group.num_rows, group.column(column).total_uncompressed_size
            rows, size = rows + own_rows, size + own_size
            is_large = own_size > 2 * SECTION_BYTES or own_rows > _SECTION_ROWS
            if is_large:
                if index > first:
                    yield rows - own_rows, functools.partial(checked, read_groups, range(first, index))
                step = min(max(own_rows * SECTION_BYTES // max(own_size, 1), 1), _SECTION_ROWS)
                batches = whole.iter_batches(step, [index], [field], use_threads=False)
                while (batch := checked(next, batches, None)) is not None:
                    yield len(batch), functools.partial(batch.column, field)
            elif size >= SECTION_BYTES or rows >= _SECTION_ROWS or index + 1 == metadata.num_row_groups:
                yield rows, functools.partial(checked, read_groups, range(first, index + 1))
            else:
                continue
            first, rows, size = index + 1, 0, 0

    done, file_size = 0, os.fstat(file.fileno()).st_size
    for rows, read in sections():
        place = functools.partial(lambda first, index: f"{name}, row {first + index + 1}", done)
        done += rows
        yield Documents(read, place, file_size * done // max(metadata.num_rows, 1))


def _decompressed(file: io.BufferedReader) -> BinaryIO:
    import pyarrow as pa

    openers: dict[bytes, Callable[[Any], Any]] = {
        b"\x1f\x8b": gzip.open,
        b"BZh": bz2.open,
        b"\xfd7zXZ": lzma.open,
        b"\x28\xb5\x2f\xfd": lambda file: io.BufferedReader(pa.CompressedInputStream(file, "zstd")),
    }
    return next((opener(file) for magic, opener in openers.items() if file.peek().startswith(magic)), file)


def _text_of(line: bytes, field: str) -> bytes | None:
    """Return the field of one line's object, as UTF-8."""
    if len(line) > _LONGEST_LINE:
        raise InputError(f"the line is over the limit of {_LONGEST_LINE >> 20} MiB")
    try:
        row = msgspec.json.decode(line)
    except (ValueError, RecursionError):
        row = _parse_leniently(line)
    if not isinstance(row, dict):
        raise InputError(f"expected a JSON object on each line, not {json.dumps(row)[:40]}")
    if field not in row:
        raise InputError(f"no field {field!r}: it has {', '.join(itertools.islice(row, 20)) or 'none'}")
    if not isinstance(text := row[field], str | None):
        raise InputError(f"the field {field!r} holds {json.dumps(text)[:40]}, not text")
    return None if text is None else to_utf8(text)


def _parse_leniently(line: bytes) -> Any:
    """Python's own parser takes what Python writes, such as NaN, and says more clearly what is wrong."""
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError("the file is UTF-16: save it as UTF-8")
    try:
        return json.loads(line.decode())
    except UnicodeDecodeError:
        raise invalid_utf8(line) from None
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        if line.lstrip().startswith(b"["):
            problem = "this starts an array: convert it with jq -c '.[]'"
        elif b"}\r{" in line:
            problem = "these lines end in CR: save them with LF"
        raise InputError(f"expected a JSON object on each line ({problem})") from None


def _from_json_lines(name: str, file: io.BufferedReader, field: str) -> Iterator[Documents]:
    import pyarrow as pa

    def section() -> Documents:
        place = functools.partial(lambda numbers, index: f"{name}, line {numbers[index]}", numbers)
        position = file.tell() if file.seekable() else read
        return Documents(functools.partial(pa.array, texts, pa.large_binary()), place, position)

    texts: list[bytes | None] = []
    numbers: list[int] = []
    number = read = section_start = 0
    stream = _decompressed(file)
    try:
        while line := stream.readline(_LONGEST_LINE + 1):
            number, read = number + 1, read + len(line)
            line = line.removeprefix(codecs.BOM_UTF8)  # joined files have one at each joint
            if line and not line.isspace():
                texts.append(_text_of(line, field))
                numbers.append(number)
            if read - section_start >= SECTION_BYTES or len(texts) >= _SECTION_ROWS:
                yield section()
                texts, numbers, section_start = [], [], read
    except InputError as error:
        raise InputError(f"{name}, line {number}: {error}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"cannot read {name} after line {number}: {error}") from None
    yield section()
