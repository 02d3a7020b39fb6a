"""What benchmarks and capacity results record about the machine."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    total_mib: float
    used_mib: float
    busy: float  # the share of time in which a kernel ran


def read_gpu(ordinal: int = 0) -> Gpu | None:
    """One of the GPUs that this process may use, if nvidia-smi finds it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    device = str(ordinal) if visible is None else dict(enumerate(visible.split(","))).get(ordinal)
    if not device:
        return None
    fields = "--query-gpu=name,memory.total,memory.used,utilization.gpu"
    command = ["nvidia-smi", f"--id={device}", fields, "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        name, total, used, busy = output.strip().rsplit(",", 3)
        return Gpu(name, float(total), float(used), float(busy) / 100)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.machine()


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Python's, and that of each package that is installed."""
    versions = {"python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
