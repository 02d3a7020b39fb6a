"""Add up the replicas' pages of Prometheus metrics, so that the shared port reads as one frontend."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

# Gauges of what a process itself holds are added. The others describe the models, the workers or the history,
# which every replica sees alike, so the highest is taken.
_ADDED = (
    r"^graphtok_(?!history_|cache_bytes)"
    r"|_(inflight|active|queued|stage)_requests$|_inflight$|_disconnected_clients$|_pending_"
)
_WORKER_LOAD = "_worker_active_"  # without replica sync, each replica counts only what it has routed


@dataclass
class _Family:
    header: dict[str, str] = field(default_factory=dict)  # its HELP and TYPE lines
    samples: dict[str, float] = field(default_factory=dict)  # by name and labels, as they are written

    @property
    def is_cumulative(self) -> bool:
        return self.header.get("TYPE", "").endswith((" counter", " histogram"))


Page = dict[str, _Family]


def _read(text: str) -> Page:
    """Split a page by lines. The client library's parser would keep the supervisor from accepting."""
    page: Page = {}
    family = _Family()
    for line in text.split("\n"):
        if line.startswith(("# HELP ", "# TYPE ")):
            _, kind, name, *_ = line.split(" ", 3)
            family = page.setdefault(name, _Family())
            family.header[kind] = line
        elif line and not line.startswith("#"):
            series, _, value = line.rpartition(" ")
            family.samples[series] = float(value)
    return page


def _add(total: Page, page: Page, added: re.Pattern[str], *, with_gauges: bool) -> None:
    for name, family in page.items():
        if with_gauges or family.is_cumulative:
            samples = total.setdefault(name, _Family(family.header)).samples
            is_added = family.is_cumulative or added.search(name)
            for series, value in family.samples.items():
                so_far = samples.get(series)
                samples[series] = (
                    value if so_far is None else so_far + value if is_added else max(so_far, value)
                )


class MetricTotals:
    """Keeps each process's last page, so that no total falls when one is slow to answer, or ends."""

    def __init__(self, *, shares_load: bool) -> None:
        self._added = re.compile(_ADDED if shares_load else f"{_ADDED}|{_WORKER_LOAD}")
        self._latest: dict[Hashable, Page] = {}
        self._ended: Page = {}

    def update(self, source: Hashable, text: str) -> None:
        self._latest[source] = _read(text)

    def retire(self, source: Hashable) -> None:
        """Keep the counts of a process that has ended, and drop its gauges."""
        _add(self._ended, self._latest.pop(source, {}), self._added, with_gauges=False)

    def page(self) -> str:
        total: Page = {}
        for page in (*self._latest.values(), self._ended):
            _add(total, page, self._added, with_gauges=True)
        lines: list[str] = []
        for family in total.values():
            lines += family.header.values()
            lines += (
                f"{series} {'+Inf' if value == math.inf else repr(value)}"
                for series, value in family.samples.items()
            )
        return "\n".join([*lines, ""])
