"""Apply graphs/encode.toml to one tokenizer: the source to compile, and what to allocate and launch."""

from __future__ import annotations

import enum
import functools
import struct
import tomllib
from dataclasses import dataclass, replace
from typing import Any

from dynamo_graphtok.errors import DeviceError
from dynamo_graphtok.paths import data_folder

from ..spec import Spec
from . import tables
from .tables import Tables, added

_PAGE = 2 << 20  # the driver rounds large allocations up to this
_OVERHEAD = 24 << 20  # an allowance for the code, the graphs, and the pages that small buffers share
_MOST_BYTES = 1 << 24  # a queued piece has 24 bits for its position
SEPARATOR = b"\xfe"  # between the texts of a batch; UTF-8 forbids it


class Status(enum.IntEnum):
    """How a replay ended. The names after the two errors are the reasons for leaving a text to the CPU."""

    DONE = 1
    INVALID_UTF8 = 2
    INVALID_JSON = 3
    LONG_MARK_RUN = 4  # NFC must reorder or compose more marks than a thread holds
    NFC_OVERFLOW = 5  # NFC made the text longer than the buffers
    DROPPED_BYTE = 6  # the vocabulary lacks a byte of the text
    UNSETTLED_PIECE = 7  # the seams of a long piece reach too far, or too often, to mend
    LONG_STRIP = 8  # an added token strips more white space than a thread walks
    NORMALIZED_TOKEN = 9  # NFC may change the text, and some added tokens are to be found after it


@dataclass(frozen=True)
class Launch:
    """One kernel of a graph, with its grid."""

    kernel: str
    blocks: int
    threads: int


@dataclass(frozen=True)
class Program:
    """CUDA C++: a main file, and the files that it includes by name."""

    main: str
    headers: dict[str, str]


@functools.cache
def declaration() -> dict[str, Any]:
    """Parse graphs/encode.toml."""
    return tomllib.loads((data_folder("graphs") / "encode.toml").read_text())


def _taken(size: int) -> int:
    """The GPU memory that an allocation of `size` bytes takes."""
    return -(-size // _PAGE) * _PAGE if size > _PAGE // 2 else size


def _literal(value: int) -> str:
    return f"{int(value)}" + ("ull" if value >> 32 else "u")


class Plan:
    """The encode graph of one tokenizer. The CUDA engine and the emulator both build from it."""

    def __init__(self, spec: Spec, graph: dict[str, Any] | None = None, *, is_shared: bool = False) -> None:
        self._graph = graph = graph or declaration()
        self._pools = [
            pool | {"slots": pool["shared_slots"]} if is_shared and "shared_slots" in pool else pool
            for pool in graph["pools"]
        ]
        self._spec, self._added = spec, added.build(spec.added)
        # The separator of a batch is an alias, unless a token needs that one.
        self.takes_batches = SEPARATOR not in self._added.words
        words = {SEPARATOR: graph["constants"]["SEPARATOR_ID"]} | self._added.words
        self._added = replace(self._added, words=words)
        self.constants = graph["constants"] | tables.constants(spec, self._added)
        self.constants["SEPARATOR_BYTE"] = SEPARATOR[0]
        self.constants |= {f"STATUS_{status.name}": status for status in Status}
        self.min_bytes: int = graph["limits"]["min_bytes"]
        self.send_above: int = graph["limits"]["send_above_bytes"]
        self.timeout: float = graph["limits"]["timeout_seconds"]
        self._stages = [stage for stage in graph["stages"] if self._applies(stage)]
        self._pointers = (
            graph["host"]
            | {name: buffer["type"] for name, buffer in graph["scratch"].items()}
            | {name: f"const {element}" for name, element in graph["tables"].items()}
        )

    @functools.cached_property
    def tables(self) -> Tables:
        return tables.build(self._spec, self._added, self.constants["LONGEST_WORD"])

    def _applies(self, entry: dict[str, Any]) -> bool:
        return "when" not in entry or bool(self.constants[entry["when"]])

    def program(self) -> Program:
        """Collect the kernels' source, with a generated header of constants and buffers."""
        generated = [
            *(f"#define {name} {_literal(value)}" for name, value in self.constants.items()),
            "struct Buffers {",
            *(f"    {element}* {name};" for name, element in self._pointers.items()),
            *(f"    u32 {name};" for name in self._graph["numbers"]),
            "};",
        ]
        headers = {path.name: path.read_text() for path in sorted(data_folder("kernels").glob("*.cu*"))}
        main = "".join(dict.fromkeys(f'#include "{stage["name"]}.cu"\n' for stage in self._stages))
        return Program(main, headers | {"generated.cuh": "\n".join(generated) + "\n"})

    def argument(self, addresses: dict[str, int], capacity: int) -> bytes:
        """Pack the kernels' one argument, `Buffers`. A buffer that this tokenizer does not use is null."""
        known = addresses | self.tables.numbers | {"capacity": capacity}
        layout = f"{len(self._pointers)}Q{len(self._graph['numbers'])}I0Q"
        return struct.pack(
            layout, *(known.get(name, 0) for name in [*self._pointers, *self._graph["numbers"]])
        )

    def scratch(self, capacity: int) -> dict[str, int]:
        """Return the bytes of each device buffer of a slot.

        Buffers reach past the capacity by the last tile and what it looks ahead to.
        """
        padded = capacity + 2 * self.constants["TILE"]
        return {
            name: buffer["bytes"] * (padded // buffer["per"] if "per" in buffer else 1)
            for name, buffer in self._graph["scratch"].items()
            if self._applies(buffer)
        }

    def launches(self, form: str, bucket: int, multiprocessors: int) -> list[Launch]:
        """List the kernels that encode one form of input, with grids to suit a bucket."""

        def blocks(stage: dict[str, Any]) -> int:
            if "bytes_per_block" not in stage:
                return 1
            return min(bucket // stage["bytes_per_block"] + 1, stage["blocks_per_sm"] * multiprocessors)

        stages = [stage for stage in self._stages if stage.get("form", form) == form]
        return [Launch(stage["name"], blocks(stage), self.constants["THREADS"]) for stage in stages]

    def slots_within(self, memory_bytes: int) -> tuple[list[list[int]], int]:
        """Choose the slots that fit a memory cap. Returns the buckets of each, and the memory taken.

        Every pool gets one slot before any gets a second, and a slot that does not fit whole
        may do without its largest buckets.
        """
        used = _OVERHEAD + sum(_taken(table.nbytes) for table in self.tables.arrays.values())
        pools = self._pools
        assert pools[-1]["buckets"][-1] < _MOST_BYTES
        slots = []
        for turn in range(max(pool["slots"] for pool in pools)):
            for pool in pools:
                fitting = [bucket for bucket in pool["buckets"] if used + self._cost(bucket) <= memory_bytes]
                if turn < pool["slots"] and fitting:
                    slots.append(fitting)
                    used += self._cost(fitting[-1])
        if not slots:
            least = used + self._cost(pools[0]["buckets"][0])
            raise DeviceError(f"the GPU memory cap is {memory_bytes} bytes, and this tokenizer needs {least}")
        return slots, used

    def _cost(self, capacity: int) -> int:
        return sum(map(_taken, self.scratch(capacity).values()))
