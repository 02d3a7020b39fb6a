"""The machine that a measurement runs on."""

import datetime
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import psutil

from .results import Record
from .usage import Gpu

_PACKAGES = ("dynamo-graphtok", "ai-dynamo", "locust", "tokenizers")


def environment(gpu: Gpu | None) -> Record:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "cpu": model[1] if model else platform.machine(),
        "cores": len(usable_cpus()),
        "memory_gib": round(psutil.virtual_memory().total / (1 << 30)),
        "gpu": gpu.name if gpu else None,
        "versions": versions,
    }


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))
