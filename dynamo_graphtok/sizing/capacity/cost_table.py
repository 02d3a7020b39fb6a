"""The results of `graphtok cpu-cost`, and their table."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from ..options import RIVAL
from ..results import FORMAT, FrontendSettings, HostInfo, Probe, Trial
from ..wording import handover_warning, settings_line
from ..workload.traffic import Traffic

_SATURATED = 0.85  # of the frontend's cores
_HEADER = ("Case", "Frontend", "CPU ms", "Range", "Share", "Req/s", "Busy", "TTFT ms", "MiB", "Notes")


class CostCell(Struct):
    """One frontend's figures in one case."""

    frontend: str
    settings: FrontendSettings
    warm_up: Probe | None = None
    probes: list[Probe] = []
    light_load: Trial | None = None
    error: str = ""

    @property
    def cpu_ms(self) -> float | None:
        """The CPU time of all its probes, over the requests that they got an answer to."""
        answered = sum(probe.requests - probe.errors for probe in self.probes)
        total = sum((probe.cpu_ms or 0) * probe.requests for probe in self.probes)
        return total / answered if answered and not self.error else None


class CostRow(Struct, kw_only=True):
    case: str
    traffic: Traffic
    stream_interval: int
    obeys_interval: bool
    token_ms: float
    visits: int
    cells: list[CostCell]

    @property
    def rival(self) -> CostCell | None:
        """Stock with fastokens at the cheapest of its settings."""
        measured = (cell for cell in self.cells if cell.frontend == RIVAL and cell.cpu_ms)
        return min(measured, key=lambda cell: cell.cpu_ms or 0, default=None)

    @property
    def shown(self) -> list[CostCell]:
        return [cell for cell in self.cells if cell.frontend != RIVAL or cell is self.rival or cell.error]


class CostResults(Struct, kw_only=True):
    format: int = FORMAT
    kind: Literal["cpu-cost"] = "cpu-cost"
    environment: HostInfo
    frontend_cores: int
    kv_cache_tokens: int | str
    shared_indexer: bool
    tool_calls: bool
    rows: list[CostRow] = []


def table(rows: Sequence[CostRow], cores: int, header: bool = True) -> str:
    """Format a Markdown table with a line for each case and frontend."""
    lines = [_HEADER, ["---"] * len(_HEADER)] if header else []
    lines += [[row.case, cell.frontend, *_figures(row, cell, cores)] for row in rows for cell in row.shown]
    return "".join("| " + " | ".join(text.replace("|", r"\|") for text in line) + " |\n" for line in lines)


def _figures(row: CostRow, cell: CostCell, cores: int) -> list[str]:
    if not cell.cpu_ms:
        return [*[""] * (len(_HEADER) - 3), "failed: " + cell.error.partition("\n")[0]]
    used = [probe.usage.frontend for probe in cell.probes if probe.usage.frontend]
    costs = [use.cpu_ms_per_request for use in used]
    busy = sum(use.cores_busy for use in used) / len(used) / cores
    theirs = row.rival.cpu_ms if row.rival else None
    return [
        f"{cell.cpu_ms:.2f}",
        f"{min(costs):.2f}–{max(costs):.2f}",
        f"{cell.cpu_ms / theirs:.2f}" if theirs else "",
        f"{sum(probe.rate for probe in cell.probes) / len(cell.probes):.0f}",
        f"{busy:.0%}",
        f"{1000 * cell.light_load.ttft_p50_s:.1f}" if cell.light_load else "",
        str(max(use.memory_mib for use in used)),
        "; ".join(_notes(cell, busy)),
    ]


def _notes(cell: CostCell, busy: float) -> Iterator[str]:
    last = cell.probes[-1]
    if cell.frontend == RIVAL:
        yield settings_line(cell.settings)
    yield from (f"{engine} {share:.0%}" for engine, share in last.engine_shares.items())
    yield from filter(None, [handover_warning(last)])
    for role, use in (("peer", last.usage.peer), ("indexer", last.usage.indexer)):
        if use:
            yield f"{role} {use.cpu_ms_per_request:.2f} ms, {use.memory_mib} MiB"
    if busy < _SATURATED and last.usage.workers and last.usage.generator:
        workers, generator = last.usage.workers.cores_busy, last.usage.generator.cores_busy
        yield f"not saturated (workers used {workers:.1f} cores, Locust {generator:.1f})"
    if unopened := cell.probes[0].unopened:
        yield f"{unopened} conversations were not opened"
    if failed := [probe for probe in cell.probes if probe.errors]:
        yield f"{sum(probe.errors for probe in failed)} errors: {next(iter(failed[0].error_messages))}"
