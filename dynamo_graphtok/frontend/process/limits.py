"""Read how much CPU and memory this process may use, from its affinity and its cgroups (v1 and v2)."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc")


@dataclass(frozen=True)
class Limits:
    cores: list[int]  # those that it may run on
    quota: float = math.inf  # the CPU time that it may use, in cores
    memory: int = 0  # the bytes that it may still take

    @property
    def usable_cores(self) -> int:
        return max(1, int(min(len(self.cores), self.quota + 0.5)))


def read_limits(proc: Path = _PROC) -> Limits:
    """Read the limits. Of a host's memory only half is claimed, since workers may share the host."""
    quota, host = math.inf, psutil.virtual_memory()
    for folder in _cgroups(proc, "cpu"):
        given = _numbers(folder / "cpu.max")
        given = given or _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(given) == 2:
            quota = min(quota, given[0] / given[1])
    free = [
        limit - _anonymous_bytes(folder)
        for folder in _cgroups(proc, "memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for limit in _numbers(folder / name)
        if limit < host.total
    ]
    memory = min(*free, host.available) if free else host.available // 2
    return Limits(sorted(os.sched_getaffinity(0)), quota, max(memory, 0))


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").splitlines()
    return []


def _numbers(path: Path) -> list[int]:
    """Return the whole numbers in a file. No limit is written as `max` or -1, which are left out."""
    return [int(word) for line in _lines(path) for word in line.split() if word.isdecimal()]


def _anonymous_bytes(cgroup: Path) -> int:
    """Return the memory in use that the kernel cannot take back, as it can the cache of files."""
    counts = dict(line.split() for line in _lines(cgroup / "memory.stat"))
    return int(counts.get("anon") or counts.get("total_rss") or 0)


def _cgroups(proc: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, whose limits bind it too."""
    memberships = (line.split(":", 2) for line in _lines(proc / "self/cgroup"))
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _lines(proc / "self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        (root, mount_point), (kind, *_, options) = mount.split()[3:5], filesystem.split()
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            path = paths.get("" if kind == "cgroup2" else controller, PurePosixPath(root))
            inside = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, each) for each in (inside, *inside.parents))
