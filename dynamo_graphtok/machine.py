"""Describe the machine, for the results of benchmarks and capacity tests."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class GpuUse(NamedTuple):
    total_mib: float
    used_mib: float
    busy: float  # the share of time in which a kernel ran


def gpu_name(ordinal: int = 0) -> str | None:
    """Return the name of a GPU that this process may use, or None if nvidia-smi finds none."""
    return _query_gpu(ordinal, "name") or None


def gpu_use() -> GpuUse | None:
    """Return the first GPU's memory and load, or None if nvidia-smi withholds them, as under MIG."""
    try:
        total, used, busy = map(float, _query_gpu(0, "memory.total,memory.used,utilization.gpu").split(","))
    except ValueError:
        return None
    return GpuUse(total, used, busy / 100)


def _query_gpu(ordinal: int, fields: str) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = str(ordinal) if visible is None else dict(enumerate(visible.split(","))).get(ordinal)
    if not device:
        return ""
    command = ["nvidia-smi", f"--id={device}", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.machine()


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Return the versions of Python and of those `packages` that are installed."""
    versions = {"python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
