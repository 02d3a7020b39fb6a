"""Sample the CPU and memory of groups of processes, and the GPU, while a step runs."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import psutil

from dynamo_graphtok.machine import GpuUse, gpu_use

from ..results import GpuUsage, OtherUsage, ProcessUsage, StepUsage

_PERIOD_SECONDS = 0.25
_MIB = 1 << 20


class Meter:
    """Meters processes and their descendants for as long as its `with` block runs.

    `roles` maps fields of `StepUsage` to process ids. With `idle_gpu`, the GPU's use above it is sampled too.
    """

    def __init__(self, roles: Mapping[str, Sequence[int]], idle_gpu: GpuUse | None = None) -> None:
        self._roles, self._idle_gpu = roles, idle_gpu
        self._times: list[float] = []
        self._cpu: dict[str, list[float]] = {role: [] for role in roles}
        self._machine: list[float] = []
        self._memory = dict.fromkeys(roles, 0)
        self._gpu: list[tuple[float, GpuUse]] = []
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._repeat, args=[self._sample], daemon=True)]
        if idle_gpu:
            self._threads.append(threading.Thread(target=self._repeat, args=[self._sample_gpu], daemon=True))

    def __enter__(self) -> Self:
        self._trees = {role: _trees(pids) for role, pids in self._roles.items()}
        self._latest: dict[int, float] = {}
        self._sample()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join()
        for role, pids in self._roles.items():  # a child born meanwhile brings all its time at the end
            self._trees[role] |= _trees(pids)
        self._sample()

    def _repeat(self, sample: Any) -> None:
        while not self._done.wait(_PERIOD_SECONDS):
            sample()

    def _sample(self) -> None:
        self._times.append(time.monotonic())
        usable = os.sched_getaffinity(0)
        cores = (times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in usable)
        self._machine.append(sum(times.user + times.nice + times.system for times in cores))
        for role, processes in self._trees.items():
            own = shared = 0  # the processes map the same libraries and the same history, which count once
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    self._latest[process.pid] = sum(process.cpu_times()[:2])
                    memory = process.memory_info()
                    own, shared = own + memory.rss - memory.shared, max(shared, memory.shared)
            self._cpu[role].append(sum(self._latest.get(process.pid, 0) for process in processes))
            self._memory[role] = max(self._memory[role], own + shared)

    def _sample_gpu(self) -> None:
        if gpu := gpu_use():
            self._gpu.append((time.monotonic(), gpu))
        self._done.wait(3 * _PERIOD_SECONDS)  # nvidia-smi is slow

    def summary(self, requests: int, start: float, end: float) -> StepUsage:
        """Return the CPU a request over the whole step, and the busy cores from `start` to `end`."""
        usage = StepUsage()
        for role, cpu in self._cpu.items():
            before, after = np.interp([start, end], self._times, cpu)
            used = ProcessUsage(
                cpu_ms_per_request=1000 * (cpu[-1] - cpu[0]) / max(1, requests),
                cores_busy=float(after - before) / max(end - start, 1e-3),
                memory_mib=round(self._memory[role] / _MIB),
            )
            setattr(usage, role, used)
        ours = sum(cpu[-1] - cpu[0] for cpu in self._cpu.values())
        others = max(0, self._machine[-1] - self._machine[0] - ours)
        usage.other_programs = OtherUsage(others / (self._times[-1] - self._times[0]))
        if self._idle_gpu and self._gpu:
            during = [gpu for at, gpu in self._gpu if start <= at <= end] or [self._gpu[-1][1]]
            usage.gpu = GpuUsage(
                busy=sum(gpu.busy for gpu in during) / len(during),
                memory_mib=max(0, max(gpu.used_mib for gpu in during) - self._idle_gpu.used_mib),
                total_mib=self._idle_gpu.total_mib,
            )
        return usage


def _trees(pids: Sequence[int]) -> set[psutil.Process]:
    processes = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            processes |= {root, *root.children(recursive=True)}
    return processes
