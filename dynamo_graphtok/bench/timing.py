"""Check one engine against the reference, and time it on the texts of one case."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dynamo_graphtok.tokenizer.text import Ids, first_difference

from .contenders import BenchEngine, first_line
from .corpora import WORST_CASES

_PATIENCE_SECONDS = 2
_IDLE_SECONDS = 0.005
_PREFIX_DIVISORS = (1024, 256, 64, 16, 4)


@dataclass(frozen=True)
class Case:
    model: str
    corpus: str
    size: str  # what was asked for, such as "121k tokens"
    texts: list[Any]  # the first is for the check, which also warms the engine up; the rest are timed
    arguments: list[Any] | None = None  # what each call takes, where that is not the text: its ids


@dataclass
class Result:
    model: str
    corpus: str
    size: str
    engine: str
    bytes: int  # the mean of the case's texts
    tokens: int  # the same, from the texts whose ids were counted
    samples: int = 0
    p50_ms: float | None = None
    p99_ms: float | None = None  # the slowest sample when there are at most 100
    cpu_ms: float | None = None  # the mean over all threads of the process
    ran_on: dict[str, int] = field(default_factory=dict)  # ours only: texts by "engine (reason)"
    problem: str = ""  # an error, or wrong ids; a peer with wrong ids is timed all the same

    def summarize(self, times: list[tuple[float, float]], routes: Counter[tuple[str, str]]) -> None:
        """Fill in the figures from each call's wall and CPU seconds, and the counts by (engine, reason)."""
        milliseconds = np.array(times) * 1000
        self.samples = len(times)
        self.p50_ms = float(np.median(milliseconds[:, 0]))
        self.p99_ms = float(np.percentile(milliseconds[:, 0], 99, method="higher"))
        self.cpu_ms = float(milliseconds[:, 1].mean())
        self.ran_on = {f"{engine} ({why})" if why else engine: n for (engine, why), n in routes.items()}


@dataclass(frozen=True)
class TimedCall:
    output: Any
    seconds: float
    cpu_seconds: float


def _argument(contender: BenchEngine, data: Any) -> Any:
    """Make a new object, as from a request just read: in the CPU's cache, and with no UTF-8 form yet."""
    if isinstance(data, list):
        return contender.gather([_argument(contender, text) for text in data])
    if isinstance(data, np.ndarray):
        return data.tolist() if contender.takes_list else data.copy()
    return str(data, "utf-8") if contender.takes_str else bytes(memoryview(data))


def _size(text: Any) -> int:
    """The length of a text or an array, or the total of a batch."""
    return sum(map(len, text)) if isinstance(text, list) else len(text)


def call(contender: BenchEngine, data: Any, idle_seconds: float = 0) -> TimedCall:
    """Time one call on a text, a batch of texts or an array of ids."""
    if idle_seconds:
        time.sleep(idle_seconds)
    text, encode = _argument(contender, data), contender.encode
    cpu_start = time.process_time()
    start = time.perf_counter()
    output = encode(text)
    seconds = time.perf_counter() - start
    return TimedCall(output, seconds, time.process_time() - cpu_start)


def _routes(contender: BenchEngine) -> Counter[tuple[str, str]]:
    return Counter(contender.tokenizer.stats().encodes if contender.tokenizer else {})


def _too_slow(contender: BenchEngine, data: bytes) -> str:
    """Time growing prefixes of ASCII `data`, and return why the engine is too slow, or "" if it is not.

    A call cannot be interrupted, and one that takes quadratic time could run for hours on the whole text.
    """
    for divisor in _PREFIX_DIVISORS:
        prefix = data[: len(data) // divisor]
        if prefix and (seconds := call(contender, prefix).seconds) > _PATIENCE_SECONDS:
            return f"too slow: the first {len(prefix):,} bytes took {seconds:.1f} s"
    return ""


def measure(
    contender: BenchEngine, case: Case, expected: Ids, budget: float, first: TimedCall | None = None
) -> Result:
    """Check the engine's ids on the first text, then time it on the others for up to `budget` seconds.

    `first` is its call on the first text, if that was already made. That call then counts as a sample.
    """
    size = round(np.mean([_size(text) for text in case.texts[1:] or case.texts]))
    result = Result(case.model, case.corpus, case.size, contender.name, size, 0)
    arguments, idle = case.arguments or case.texts, _IDLE_SECONDS if case.corpus == "idle" else 0
    times = [(first.seconds, first.cpu_seconds)] if first else []
    spent = first.seconds if first else 0.0
    try:
        if case.corpus in WORST_CASES and not (first or contender.is_ours):
            result.problem = _too_slow(contender, case.texts[0])
            if result.problem:
                return result
        checked = first or call(contender, arguments[0])
        if (place := first_difference(contender.ids(checked.output), expected)) is not None:
            result.problem = f"wrong ids from token {place}"
            if contender.is_ours:
                return result
        routes = _routes(contender)
        tokens, read = len(case.arguments[0] if case.arguments else expected), _size(case.texts[0])
        for data, argument in zip(case.texts[1:], arguments[1:], strict=True):
            if times and spent >= budget:
                break
            timed = call(contender, argument, idle)
            times.append((timed.seconds, timed.cpu_seconds))
            spent += timed.seconds
            if contender.is_ours:
                tokens += len(argument if case.arguments else contender.ids(timed.output))
                read += _size(data)
            del timed
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a peer may raise anything, Rust panics included
        result.problem = f"failed: {first_line(error)}"
        return result
    result.tokens = round(size * tokens / read)
    result.summarize(times, _routes(contender) - routes)
    return result
