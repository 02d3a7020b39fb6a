"""Reads users' text and JSON Lines files, and writes results so that a kill never leaves half a file."""

import gzip
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from .errors import SizingError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}


def lines(path: Path) -> Iterator[str]:
    try:
        with _OPENERS.get(path.suffix, open)(path, "rt", encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError:
        raise SizingError(f"{path} is not UTF-8 text: save it with the encoding UTF-8") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise SizingError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def json_objects(path: Path, text_lines: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, with its place for error messages."""
    for number, line in enumerate(text_lines, 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            row = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            raise SizingError(f"{place}: expected one JSON object a line ({error.msg})") from None
        if not isinstance(row, dict):
            raise SizingError(f"{place}: expected one JSON object a line, not a {type(row).__name__}")
        yield place, row


def write_json(path: Path, value: Any) -> None:
    staged = path.with_name(path.name + ".partial")
    staged.write_bytes(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY) + b"\n")
    staged.replace(path)
