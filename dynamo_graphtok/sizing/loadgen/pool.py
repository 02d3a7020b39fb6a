"""Start and steer the Locust processes, which keep their conversations from one trial to the next."""

import contextlib
import math
import os
import resource
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

import numpy as np

from dynamo_graphtok.paths import data_folder

from ..errors import SizingError
from ..workload import streams
from ..workload.traffic import Traffic
from .channel import Channel
from .samples import Sample
from .target import Target

_SILENCE_SECONDS = 180  # they report four times a second, but may start slowly on a busy machine
# glibc otherwise returns each request's large buffers to the kernel, and faults them in again.
KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

# Gets the samples so far, and how many requests still wait past the target. True stops the sending.
Watcher = Callable[[list[Sample], int], bool]


def raise_file_limit() -> None:
    """Lift the limit on open files, here and in children: each streaming reply holds a socket."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class LocustPool:
    """Locust processes that share a load. They have no master, which would listen on every interface."""

    def __init__(self, processes: int, cpus: Collection[int] | None = None) -> None:
        self._count, self._cpus = processes, cpus
        self._channels: list[Channel] = []
        self.pids: list[int] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="graphtok-locust-"))
            self._log = Path(folder, "log")
            for _ in range(self._count):
                self._start(stack)
            self._greeted = False
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self, stack: contextlib.ExitStack) -> None:
        ours, theirs = socket.socketpair()
        stack.enter_context(ours).settimeout(_SILENCE_SECONDS)
        command = [sys.executable, "-m", "locust", "--locustfile", str(data_folder("load") / "locustfile.py")]
        command += ["--headless", "--users", "1", "--only-summary", "--control-fd", str(theirs.fileno())]
        # Locust reads settings from its variables, and from files in the working and home folders.
        env = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
        search_path = [str(Path(__file__).parents[3]), *map(os.path.abspath, sys.path)]
        env |= {"HOME": str(self._log.parent), "PYTHONPATH": os.pathsep.join(search_path)}
        env |= {"OPENBLAS_NUM_THREADS": "1", **KEEP_HEAP}
        with theirs, self._log.open("ab") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                cwd=self._log.parent,
                env=env,
                process_group=0,  # Ctrl-C is for this process, which then keeps the samples
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        if self._cpus:
            os.sched_setaffinity(process.pid, self._cpus)
        self._channels.append(Channel(ours))
        self.pids.append(process.pid)

    def open(self, traffic: Traffic, target: Target) -> None:
        """Replace the conversations by ones that no server has seen, even in a run with the same seed."""
        prepared, salt = streams.prepare(traffic), secrets.randbits(64)
        if not self._greeted:
            for channel in self._channels:
                self._receive(channel)
            self._greeted = True
        for shard, channel in enumerate(self._channels):
            stream = (traffic, prepared, len(target.urls), salt, shard, self._count)
            channel.send(("open", stream, target))
        for channel in self._channels:
            self._receive(channel)

    def resize(self, conversations: int) -> int:
        """Set how many conversations are live, and return how many of them have not been sent yet."""
        for channel in self._channels:
            channel.send(("resize", conversations))
        return sum(map(self._receive, self._channels))

    def follow(self, start: float, offsets: np.ndarray, target: float, watch: Watcher) -> list[Sample]:
        """Send a request at each of `offsets` from `start`, and wait for all the replies."""
        for shard, channel in enumerate(self._channels):
            channel.send(("follow", (start, offsets[shard :: self._count]), target))
        return self._collect(watch)

    def saturate(
        self,
        start: float,
        seconds: float,
        waiting: int,
        openings: str | None,
        cold_share: float,
        watch: Watcher,
    ) -> list[Sample]:
        """Run `Sender.saturate` in every process, with a share of `waiting`, until all replies end."""
        arguments = (start, seconds, math.ceil(waiting / self._count), openings, cold_share)
        for channel in self._channels:
            channel.send(("saturate", arguments, math.inf))
        return self._collect(watch)

    def _collect(self, watch: Watcher) -> list[Sample]:
        samples: list[Sample] = []
        overdue = dict.fromkeys(self._channels, 0)
        heard = dict.fromkeys(self._channels, time.monotonic())
        stopped = False
        while heard:
            for channel in select.select(list(heard), [], [], 1)[0]:
                batch, overdue[channel], last = self._receive(channel)
                samples += batch
                heard[channel] = time.monotonic()
                if last:
                    del heard[channel]
            if heard and time.monotonic() - min(heard.values()) > _SILENCE_SECONDS:
                raise self._failure("hangs")
            if watch(samples, sum(overdue.values())) and not stopped:
                stopped = True
                for channel in heard:
                    channel.send(("stop",))
        return sorted(samples, key=lambda sample: sample.due_s)

    def _receive(self, channel: Channel) -> Any:
        try:
            message = channel.receive()
        except TimeoutError:
            raise self._failure("hangs") from None
        if message is None:
            raise self._failure("ended")
        return message

    def _failure(self, what: str) -> SizingError:
        log = "\n".join(self._log.read_text(errors="replace").splitlines()[-30:])
        return SizingError(f"a Locust process {what} (it needs dynamo-graphtok[load]):\n{log}")
