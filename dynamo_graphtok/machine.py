"""What benchmarks and capacity results record about the machine."""

import contextlib
import importlib.metadata
import platform
import re
from collections.abc import Iterable
from pathlib import Path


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
