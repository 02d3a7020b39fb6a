"""Connect the hub to the deployment's discovery, and keep it connected through outages."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Awaitable, Callable
from typing import Self

from .entries import LEASE_SECONDS, DiscoveryBackend, Entries, Entry, is_readable
from .files import FileDiscovery
from .hub import DiscoveryHub

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4
_FAREWELL_SECONDS = 2


class _NoDeployment:
    """The `mem` backend, which reaches no other process."""

    async def follow(self, on_change: Callable[[Entries], None]) -> None:
        on_change({})
        await asyncio.Event().wait()

    async def publish(self, entries: Entries) -> None:
        pass


def open_backend(name: str) -> DiscoveryBackend:
    """Open the backend that `--discovery-backend` names. Only its own client library is imported."""
    if name == "kubernetes":
        from .kubernetes import KubernetesDiscovery

        return KubernetesDiscovery()
    if name == "etcd":
        from .etcd import EtcdDiscovery

        return EtcdDiscovery()
    return FileDiscovery() if name == "file" else _NoDeployment()


class _Retries:
    """Repeats a job that fails, with growing pauses. It logs each outage once, and its end."""

    def __init__(self, what: str) -> None:
        self._what, self._failures = what, 0

    def succeeded(self) -> None:
        if self._failures:
            logger.warning("The frontend can %s again", self._what)
        self._failures = 0

    async def repeat(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await job()
            except Exception as error:
                if not self._failures:
                    cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                    logger.warning(
                        "Cannot %s, and will keep trying: %s", self._what, str(cause) or repr(cause)
                    )
                self._failures += 1
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failures, 10), _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause * random.uniform(0.5, 1))


class DiscoveryLink:
    """In an `async with` block, passes entries between the hub and the backend.

    Args:
        comes_in: Picks the deployment's entries that the pod's processes are to see.
        goes_out: Whether the deployment is to see an entry of theirs.

    Attributes:
        has_listed: Whether the hub has the deployment's entries yet. It keeps them during an outage.
    """

    def __init__(
        self,
        hub: DiscoveryHub,
        backend: DiscoveryBackend,
        comes_in: Callable[[Entries], Entries],
        goes_out: Callable[[Entry], bool],
    ) -> None:
        self._hub, self._backend, self._comes_in, self._goes_out = hub, backend, comes_in, goes_out
        self._reads, self._writes = _Retries("read from discovery"), _Retries("write to discovery")
        self._public: Entries = {}
        self._listed: Entries = {}
        self._is_stale, self.has_listed = asyncio.Event(), False
        hub.on_registered = self._note_registered

    async def __aenter__(self) -> Self:
        self._tasks = [
            asyncio.create_task(self._reads.repeat(lambda: self._backend.follow(self._show))),
            asyncio.create_task(self._writes.repeat(self._keep_published)),
        ]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        with contextlib.suppress(Exception):  # the entries then expire, or go with the pod
            await asyncio.wait_for(self._backend.publish({}), _FAREWELL_SECONDS)

    def _show(self, entries: Entries) -> None:
        self._reads.succeeded()
        self._listed = {key: entry for key, entry in entries.items() if is_readable(key, entry)}
        self.refresh()
        self.has_listed = True

    def refresh(self) -> None:
        """Apply `comes_in` again."""
        self._hub.show(self._comes_in(self._listed))

    def _note_registered(self, entries: Entries) -> None:
        self._public = {key: entry for key, entry in entries.items() if self._goes_out(entry)}
        self._is_stale.set()

    async def _keep_published(self) -> None:
        while True:
            self._is_stale.clear()
            await self._backend.publish(self._public)
            self._writes.succeeded()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_stale.wait(), LEASE_SECONDS / 3)
