"""Send a stream of requests from inside a Locust process, on a schedule or as fast as they are taken."""

import gc
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gevent
from gevent.lock import Semaphore
from gevent.pool import Group

from ..workload.streams import Addressed, RequestStream
from ..workload.traffic import AgentRequest
from .channel import Channel
from .client import Endpoint, ReplyFacts
from .events import RequestFailed
from .samples import Sample
from .target import Target

_PROGRESS_SECONDS = 0.25


class Sender:
    """Sends requests and reports a sample for each. Times are `time.monotonic`, which processes share."""

    def __init__(self, stream: RequestStream, target: Target, on_sample: Callable[[Sample], None]) -> None:
        self.stream = stream
        self.endpoints = [Endpoint(target, replica) for replica in range(len(target.urls))]
        self.in_flight = Group()
        self.waiting: dict[object, float] = {}  # the due time of each request that has no token yet
        self.stopped = False
        self._busy: set[int] = set()  # the conversations of those requests
        self._on_sample = on_sample

    def follow(self, start: float, offsets: Iterable[float]) -> None:
        """Send each request when it is due, whatever became of the earlier ones: an open loop."""
        for offset in offsets:
            due = start + float(offset)
            while (wait := due - time.monotonic()) > 0 and not self.stopped:
                gevent.sleep(min(wait, _PROGRESS_SECONDS))
            if self.stopped:
                return
            self._spawn(self.stream.next(busy=self._busy), start, due, lambda: None)
            if wait < -0.01:
                gevent.sleep(0)  # behind schedule, replies still have to be read

    def saturate(
        self, start: float, seconds: float, waiting: int, openings: str | None, cold_share: float
    ) -> None:
        """Keep `waiting` requests short of their first token: a closed loop.

        They are the conversations' next steps, or with `openings`, "all" or the "unsent" ones as they stand.
        """
        requests: Iterator[Addressed] = (
            self.stream.next(cold_share, self._busy, mean_reply=True) for _ in itertools.count()
        )
        sent = 0

        def affordable() -> float:
            """Estimate how many more can be sent in time, once the pace is known."""
            elapsed = time.monotonic() - start
            is_known = elapsed > 0.1 * seconds and sent > 2 * waiting
            return (sent - waiting) / elapsed * (seconds - elapsed) if is_known else math.inf

        if openings:
            requests = self.stream.openings(openings == "all", affordable)
        places = Semaphore(waiting)
        while places.acquire(timeout=max(0, start + seconds - time.monotonic())):
            now = time.monotonic()
            if self.stopped or now >= start + seconds or not (addressed := next(requests, None)):
                return
            self._spawn(addressed, start, now, places.release)
            sent += 1

    def _spawn(self, addressed: Addressed, start: float, due: float, on_answer: Callable[[], object]) -> None:
        self._busy.add(addressed[1].conversation)
        self.in_flight.spawn(self._send, *addressed, start, due, on_answer)

    def _send(
        self, replica: int, request: AgentRequest, start: float, due: float, on_answer: Callable[[], object]
    ) -> None:
        late, size = time.monotonic() - due, sum(map(len, request.pieces))
        ttft, error, facts = None, "", ReplyFacts()

        def stop_waiting() -> None:
            del self.waiting[on_token]
            self._busy.discard(request.conversation)
            on_answer()

        def on_token() -> None:
            nonlocal ttft
            ttft = time.monotonic() - due
            stop_waiting()

        self.waiting[on_token] = due
        try:
            facts = self.endpoints[replica].send(request, on_token)
        except Exception as failure:  # whatever went wrong, the request must not vanish from the count
            error = str(failure) if isinstance(failure, RequestFailed) else f"generator: {failure!r}"
        if ttft is None:
            stop_waiting()
        times = (due - start, late, ttft, time.monotonic() - due)
        sent = (request.kind, request.conversation, replica, size)
        said = (facts.engine, facts.handover, facts.cached_tokens)
        self._on_sample(Sample(*times, *sent, facts.prompt_tokens, error, request.api, *said))


def obey(control: Any, on_sample: Callable[[Sample], None]) -> None:
    """Carry out the orders of a `LocustPool` until it closes the socket."""
    channel = Channel(control)
    finished: list[Sample] = []

    def record(sample: Sample) -> None:
        finished.append(sample)
        on_sample(sample)

    def run(sender: Sender, method: str, arguments: tuple[Any, ...], target: float) -> None:
        sender.stopped = False
        gc.freeze()  # a full collection would hold up the sends for a tenth of a second
        sending = gevent.spawn(getattr(sender, method), *arguments)
        done = gevent.spawn(lambda: (sending.get(), sender.in_flight.join()))
        while True:
            done.join(_PROGRESS_SECONDS)
            last, batch, finished[:] = done.ready(), finished[:], []
            if last:
                done.get()
            limit = time.monotonic() - target
            channel.send((batch, sum(due < limit for due in sender.waiting.values()), last))
            if last:
                return

    sender: Sender | None = None
    channel.send("started")
    while order := channel.receive():
        name, *details = order
        if name == "open":
            for endpoint in sender.endpoints if sender else []:
                endpoint.close()
            arguments, server = details
            sender = Sender(RequestStream(*arguments), server, record)
            channel.send("open")
        elif sender and name == "resize":
            gc.unfreeze()  # this comes between steps
            gc.collect()
            channel.send(sender.stream.resize(*details))
        elif sender and name == "stop":
            sender.stopped = True
        elif sender:
            gevent.spawn(run, sender, name, *details).link_exception(lambda _: control.close())
