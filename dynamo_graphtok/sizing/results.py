"""The records that `load` and `capacity` store, and the reading and writing of their files.

Every release must open each format that was ever written. Each only adds fields to the one before, and the
default of an added field says what the earlier formats measured.
"""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.inputs.files import read_lines

from .workload.traffic import Traffic

FORMAT = 3
LOAD_FILE, CAPACITY_FILE = "result.json", "capacity.json"
PASS, MISS, BACKLOG, INVALID = "pass", "missed target", "growing backlog", "invalid"


class ProcessUsage(Struct):
    cpu_ms_per_request: float
    cores_busy: float
    memory_mib: int


class OtherUsage(Struct):
    cores_busy: float


class GpuUsage(Struct):
    busy: float
    memory_mib: float
    total_mib: float


class StepUsage(Struct, omit_defaults=True):
    """What each group of processes used during a step. None is what was not measured."""

    frontend: ProcessUsage | None = None
    workers: ProcessUsage | None = None
    generator: ProcessUsage | None = None
    peer: ProcessUsage | None = None  # a replica or pod that gets no requests, and only follows the others
    indexer: ProcessUsage | None = None
    other_programs: OtherUsage | None = None
    gpu: GpuUsage | None = None


class StepSummary(Struct, kw_only=True):
    """What a probe or a trial sent, and what became of it."""

    rate: float = 0.0
    requests: int
    errors: int
    error_messages: dict[str, int]
    kinds: dict[str, int]
    request_bytes_mean: int
    prompt_tokens_mean: int | None
    cached_share: float | None = None  # of the prompts' tokens, as the workers reported it
    apis: dict[str, int] = {}
    engine_shares: dict[str, float] = {}  # from GraphTok's response headers, as are the next two
    handed_over_share: float = 0.0
    handover_reasons: dict[str, int] = {}
    conversations: int | None = None  # live during the step
    unopened: int | None = None  # of those, how many the server had not seen when it began
    usage: StepUsage = field(default_factory=StepUsage)

    @property
    def cpu_ms(self) -> float | None:
        """The frontend's CPU time a request."""
        return self.usage.frontend.cpu_ms_per_request if self.usage.frontend else None


class Probe(StepSummary, kw_only=True):
    """Requests sent as fast as the server took them."""

    seconds: float = 0.0


class Trial(StepSummary, kw_only=True):
    """Requests sent on a schedule, and whether the target held."""

    duration_s: float = 0.0
    verdict: str
    valid: bool = True
    ttft_p50_s: float = 0.0
    ttft_p99_s: float
    ttft_p99_interval_s: tuple[float, float | None]
    ttft_max_s: float
    misses: int = 0
    backlog_growth_s: float = 0.0
    send_delay_p99_s: float = 0.0
    stopped_early: bool = False
    samples: str | None = None  # the file of its requests, relative to the results


class HostInfo(Struct):
    date: str
    cpu: str
    cores: int
    memory_gib: int
    gpu: str | None
    versions: dict[str, str]


class FrontendSettings(Struct, frozen=True, omit_defaults=True):
    processes: int
    flags: tuple[str, ...] | None = None  # GraphTok's
    cache_mib_per_core: int | None = None  # this and the next are stock's
    keep_heap: bool | None = None
    replica_sync: bool = False  # whether `--router-replica-sync` was passed, as earlier runs did for stock
    one_port: bool = False  # GraphTok chose its replicas, and `processes` is the number of its cores
    is_pod: bool = False  # the processes share one KV index and one CUDA context, and are scaled together


class RunMethod(Struct, kw_only=True):
    """Everything that must stay the same for a search to be resumed."""

    target_p99_s: float
    duration_s: float
    arrivals: str
    traffic: Traffic
    urls: list[str] | None
    frontend_cores: int | None = None
    worker_cores: int | None = None
    generator_cores: int | None = None
    workers_share_generator_cores: bool = False
    chat_template: str | None = None
    workers: int = 0
    locust_processes: int = 0
    token_ms: float | None = None
    kv_cache_tokens: int | str = 0  # each worker's, or "fitted"; 0 means that they published no KV events
    shared_indexer: bool = False
    tool_calls: bool = False  # whether replies ended in one, for a tool parser to read


class TuningProbe(Struct, kw_only=True):
    settings: FrontendSettings
    context: int | str
    method: RunMethod
    warm_up: Probe | None = None
    cold: Probe | None = None
    saturation: Probe


class CapacityRun(Struct, kw_only=True):
    """One frontend's search at one kind of traffic."""

    frontend: str
    context: int | str
    stream_interval: int | None  # the workers' own; unknown for a server that is given by its URL
    obeys_interval: bool = False
    settings: FrontendSettings
    method: RunMethod
    environment: HostInfo
    warm_up: Probe | None = None  # the first opening of conversations; format 1's measure of cold steps
    cold: Probe | None = None
    saturation: Probe | None = None  # the first probe of next turns
    repeats: list[Probe] = []
    trials: list[Trial] = []

    @property
    def probes(self) -> list[Probe]:
        return [self.saturation, *self.repeats] if self.saturation else []


class CapacityResults(Struct, kw_only=True):
    format: int = FORMAT
    kind: Literal["capacity"] = "capacity"
    runs: list[CapacityRun] = []
    tuning: list[TuningProbe] = []


class LoadResult(Trial, kw_only=True):
    format: int = FORMAT
    kind: Literal["load"] = "load"
    passed: bool
    target_p99_s: float
    name: str | None
    urls: list[str]
    arrivals: str
    traffic: Traffic
    warm_up: Probe | None
    locust_processes: int
    environment: HostInfo


def read(path: Path) -> CapacityResults | LoadResult:
    """Read the results of `graphtok capacity` or `graphtok load`, in any format up to this release's.

    Args:
        path: The results folder, or the JSON file in it.

    Raises:
        InputError: There is no such file, or it is damaged, or a later release wrote it.
    """
    if path.is_dir():
        found = [path / name for name in (CAPACITY_FILE, LOAD_FILE) if (path / name).exists()]
        if not found:
            raise InputError(f"{path} holds neither {CAPACITY_FILE} nor {LOAD_FILE}")
        path = found[0]
    try:
        stored = msgspec.json.decode("".join(read_lines(path)))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(stored, dict) or stored.get("kind") not in ("load", "capacity"):
        raise InputError(f"{path} was not written by graphtok load or graphtok capacity")
    if stored.get("format") not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {stored.get('format')}; this release reads up to {FORMAT}")
    try:
        if stored["kind"] == "load":
            return msgspec.convert(stored, LoadResult)
        return msgspec.convert(stored, CapacityResults)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def write(path: Path, record: Any) -> None:
    """Write a record as JSON. The file is replaced in one step, so a kill never leaves half of it."""
    staged = path.with_name(path.name + ".partial")
    staged.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    staged.replace(path)


def without_folders(traffic: Traffic) -> Traffic:
    """Keep only the last name of each file, since results are passed around and resumed on other machines."""
    files = {key: getattr(traffic, key) for key in ("tokenizer", "requests", "corpus", "transcripts")}
    names = {key: Path(file).resolve().name for key, file in files.items() if file and Path(file).exists()}
    return msgspec.structs.replace(traffic, **names)
