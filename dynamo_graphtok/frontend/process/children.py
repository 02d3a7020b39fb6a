"""Start, restart and stop the frontend's child processes. They never outlive their parent."""

import asyncio
import contextlib
import logging
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from typing import Any

logger = logging.getLogger(__name__)

# Asks Linux for a SIGKILL when the parent dies, which outlasts the exec of the real program.
_LAUNCHER = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
if os.getppid() == int(sys.argv[1]):
    os.sched_setaffinity(0, map(int, sys.argv[2].split(",")))
    os.execv(sys.executable, [sys.executable, "-m", *sys.argv[3:]])
"""
_RESTARTED = "_GRAPHTOK_RESTARTED"
_POLL_SECONDS = 0.1
_SETTLED_SECONDS = 30  # a child that ends sooner has failed to start
_FAILED_STARTS = 3
_FIRST_PAUSE_SECONDS = 0.25
CANNOT_START = 2  # an exit status that starting again would not cure


def is_restarted() -> bool:
    """Tell whether this process is a child that replaces one that has ended."""
    return _RESTARTED in os.environ


class Child:
    """A Python module that runs as a child process, on `cores` and with `descriptors` inherited.

    Attributes:
        on_end: Callbacks for each time that its process has ended.
        on_restart: Run beside each process after the first.
    """

    def __init__(
        self,
        name: str,
        module_and_arguments: Sequence[str],
        env: Mapping[str, str],
        cores: Sequence[int] = (),
        descriptors: Sequence[int] = (),
    ) -> None:
        self._name = name
        affinity = ",".join(map(str, cores or os.sched_getaffinity(0)))
        self._command = [sys.executable, "-c", _LAUNCHER, str(os.getpid()), affinity, *module_and_arguments]
        self._env, self._descriptors = dict(env), descriptors
        self.on_end: list[Callable[[], None]] = []
        self.on_restart: Callable[[], Coroutine[Any, Any, None]] | None = None
        self._start()

    def _start(self) -> None:
        # In a group of its own: Ctrl-C must not stop it before the parent has drained.
        self._process = subprocess.Popen(
            self._command,
            env=self._env,
            stdin=subprocess.DEVNULL,
            pass_fds=self._descriptors,
            process_group=0,
        )
        self.started = time.monotonic()

    @property
    def has_restarted(self) -> bool:
        return _RESTARTED in self._env

    @property
    def pid(self) -> int:
        return self._process.pid

    def kill(self) -> None:
        self._process.kill()

    async def supervise(self) -> None:
        """Start it again whenever it ends. Returns if it cannot start."""
        failed_starts, status = 0, await self._ended()
        while True:
            failed_starts = failed_starts + 1 if time.monotonic() - self.started < _SETTLED_SECONDS else 0
            if status == CANNOT_START or failed_starts >= _FAILED_STARTS:
                logger.error("%s cannot start: it ended with status %d", self._name, status)
                return
            logger.error("%s ended with status %d, and is being started again", self._name, status)
            self._env[_RESTARTED] = "1"
            self._start()
            with contextlib.ExitStack() as stack:
                if self.on_restart:
                    stack.callback(asyncio.create_task(self.on_restart()).cancel)
                status = await self._ended()

    async def stop(self) -> None:
        self._process.terminate()
        await self._ended()

    async def _ended(self) -> int:
        while (status := self._process.poll()) is None:
            await asyncio.sleep(_POLL_SECONDS)
        for callback in self.on_end:
            callback()
        return status


class OptionalChild(Child):
    """A child that the replicas can do without. It is started again however often it ends."""

    async def supervise(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            status = await self._ended()
            has_settled = time.monotonic() - self.started > _SETTLED_SECONDS
            pause = _FIRST_PAUSE_SECONDS if has_settled else min(2 * pause, _SETTLED_SECONDS)
            logger.warning("%s ended with status %d, and starts again in %g s", self._name, status, pause)
            await asyncio.sleep(pause)
            self._start()

    async def stop(self) -> None:
        self.kill()  # it may be hung, and has nothing to finish
        await self._ended()


@contextlib.asynccontextmanager
async def supervised(children: Sequence[Child], on_failure: Callable[[], None]) -> AsyncIterator[None]:
    """Keep the children running during the block, and then stop them all at once."""

    async def watch(child: Child) -> None:
        await child.supervise()
        on_failure()

    watchers = [asyncio.create_task(watch(child)) for child in children]
    try:
        yield
    finally:
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*(child.stop() for child in children))
