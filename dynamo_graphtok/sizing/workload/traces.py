"""Read arrival times from BurstGPT and Mooncake files, request logs, and tables of request counts."""

import csv
import datetime
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.inputs.files import read_lines, read_objects

_MOONCAKE_TICK = 3.0  # its timestamps come in clumps this far apart, give or take a millisecond
_HEADER_LINES = 20  # a spreadsheet may put a title above the header
_TIME_COLUMNS = ("timestamp", "offset_s")
_COUNT_COLUMN = re.compile(r"(n(um)?[ _]?)?(requests|reqs)|(req(uest)?s?[ _]?)?counts?|[rq]ps|rate")
# A Unix time since 2001 tells its own unit: seconds, milliseconds, microseconds or nanoseconds.
_UNIX_SECONDS = 1e9
_LONGEST_SECONDS = 10 * 365 * 86_400

_Row = tuple[str, str, str | None]  # its place, its time, and its count if the file has counts


@dataclass(frozen=True)
class Trace:
    """`counts[i]` requests arrived in the `tick` seconds from `times[i]`. Times rise from 0.

    The tick is 0 for timestamps that are finer than a second.
    """

    name: str
    times: np.ndarray
    counts: np.ndarray
    tick: float


def read(path: Path) -> Trace:
    """Read a trace in a form that docs/load.md lists. Any other raises `InputError`, naming the line."""
    first = next((line.lstrip() for line in read_lines(path) if line.strip()), "")
    try:
        if first.startswith(("{", "[")):
            return _trace(path, _json_rows(path), ",", 1000)
        lines = read_lines(path)
        header_line, delimiter, names = _header(path, lines)
        rows = _table_rows(path, lines, header_line, delimiter, names)
        return _trace(path, rows, ",." if delimiter == ";" else ",", 1)
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}") from None


def _trace(path: Path, rows: Iterator[_Row], grouping: str, per_second: float) -> Trace:
    """Add up rows. `per_second` applies to times that are neither dates nor Unix times."""
    weights: defaultdict[float, float] = defaultdict(float)
    kind, has_counts = "", False
    for place, stamp, count in rows:
        own_kind, time = _time(stamp, f"{place}: timestamp", grouping)
        if own_kind != (kind := kind or own_kind):
            raise InputError(f"{place}: timestamp {stamp[:40]!r} is {own_kind}, but the first one is {kind}")
        has_counts |= count is not None
        weights[time] += 1 if count is None else _number(count, f"{place}: requests", grouping)
    if not any(weights.values()):
        raise InputError(f"{path} holds no requests")
    stamps = sorted(weights)
    may_be_mooncake = per_second == 1000 and kind == "a number" and stamps[0] < _UNIX_SECONDS
    if kind != "a number":
        per_second = 1
    elif stamps[0] >= _UNIX_SECONDS:
        per_second = 1000 ** int(np.log10(stamps[0] / _UNIX_SECONDS) // 3)
    times = np.round((np.array(stamps) - stamps[0]) / per_second, 6)
    if times[-1] > _LONGEST_SECONDS:
        raise InputError(
            f"{path} spans over ten years, from {stamps[0]:.0f} to {stamps[-1]:.0f}: use one unit"
        )
    if has_counts:
        tick = float(min(filter(None, np.diff(times)), default=1))
    elif may_be_mooncake and np.allclose(times, np.round(times / _MOONCAKE_TICK) * _MOONCAKE_TICK, 0, 0.01):
        tick = _MOONCAKE_TICK
    else:
        tick = 0.0 if (times % 1).any() else 1.0
    return Trace(path.name, times, np.array([weights[stamp] for stamp in stamps], float), tick)


def _time(text: str, place: str, grouping: str) -> tuple[str, float]:
    """Return what kind of time the text is, and its value."""
    if not re.match(r"\d+[-/]\d+[-/]\d|\d+\.\d+\.\d|\d+:\d", text):
        return "a number", _number(text, place, grouping)
    try:
        moment = datetime.datetime.fromisoformat(text.upper().replace(" UTC", "Z"))
    except ValueError:
        raise InputError(f"{place} {text[:40]!r} is not an ISO date, such as 2026-12-01T10:00:00Z") from None
    kind = "a date with a time zone" if moment.tzinfo else "a date with no time zone"
    return kind, moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _count_column(place: object, names: list[str]) -> str | None:
    found = [name for name in names if _COUNT_COLUMN.fullmatch(name)]
    if "requests" in found:
        found = ["requests"] * found.count("requests")
    if len(found) > 1:
        raise InputError(
            f"{place} has two columns that may count requests, {found[0]} and {found[1]}: keep one"
        )
    return found[0] if found else None


def _json_rows(path: Path) -> Iterator[_Row]:
    for place, row in read_objects(path):
        named = {key.strip().lower(): value for key, value in row.items()}
        if named.get("timestamp") is None:
            raise InputError(f'{place}: no "timestamp", which a Mooncake trace gives in milliseconds')
        count = _count_column(place, list(named))
        yield place, str(named["timestamp"]), str(named[count]) if count else None


def _table_rows(
    path: Path, lines: Iterator[str], header_line: int, delimiter: str, names: list[str]
) -> Iterator[_Row]:
    time, count = next(name for name in _TIME_COLUMNS if name in names), _count_column(path, names)
    if names.count(time) > 1:
        raise InputError(f"{path} has two columns named {time}")
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in rows:
        cells = [cell.strip() for cell in row]
        if not any(cells) or [cell.lower() for cell in cells] == names:  # joined files repeat the header
            continue
        place = f"{path}, line {header_line + rows.line_num}"
        if any(cells[len(names) :]):
            raise InputError(f"{place}: more cells than the header has; is {delimiter!r} inside a value?")
        named = dict(zip(names, cells, strict=False))
        yield place, named.get(time, ""), named.get(count, "") if count else None


def _header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            if set(_TIME_COLUMNS) & set(names):
                return number, delimiter, names
    raise InputError(f"{path} has no header with a column named timestamp or offset_s")


def _number(text: str, place: str, grouping: str = ",") -> float:
    """Parse a number of 0 or more. `grouping` holds the marks that may separate thousands in this file."""
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{grouping}]\d{{3}}", text):
        raise InputError(
            f"{place} {text!r} may hold a thousands separator: save it as 1234.5, comma-separated"
        )
    match = re.fullmatch(r"\d{1,19}(?:[.,](\d*))?(?:e([+-]?\d\d?))?", text, re.ASCII | re.IGNORECASE)
    if not match:
        raise InputError(f"{place} {text[:40]!r} is not a plain number of 0 or more")
    if int(match[2] or 0) > len(match[1] or ""):
        raise InputError(f"{place} {text!r} lost digits to scientific notation: save it as a plain number")
    return float(text.replace(",", "."))
