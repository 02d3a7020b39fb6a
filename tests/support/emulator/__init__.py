"""A device that runs the real kernel source on the CPU, under the real engine."""

import copy
import ctypes
import functools
import hashlib
import itertools
import mmap
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dynamo_graphtok.tokenizer.gpu.engine import GpuEngine
from dynamo_graphtok.tokenizer.gpu.plan import Plan, declaration
from tests.support.families import CACHE

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing", "-fcf-protection=none"]
FLAGS += ["-fvisibility-inlines-hidden", "-Wl,-Bsymbolic", "-fno-gnu-unique", "-mtls-dialect=gnu2"]
FLAGS += ["-Wall", "-Werror", "-Wno-unknown-pragmas", "-Wno-unused-function"]
FLAGS += ["-fsanitize=alignment,bounds,shift", "-fsanitize-undefined-trap-on-error"]
_libc = ctypes.CDLL(None)


def build(program):
    """The kernels and the scheduler as a shared library, cached by their source."""
    main = f'#include "cuda.h"\n{program.main}#include "scheduler.cpp"\n'
    own = {name: (HERE / name).read_text() for name in ("cuda.h", "scheduler.cpp")}
    files = program.headers | own | {"main.cpp": main}
    library = CACHE / "emulator" / f"{hashlib.sha256(repr((files, FLAGS)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            subprocess.run(["g++", *FLAGS, "main.cpp", "-o", "kernels.so"], cwd=folder, check=True)
            Path(folder, "kernels.so").rename(library)
    return ctypes.CDLL(str(library))


class EmulatedStream:
    def __init__(self, device):
        self.device = device
        self.worker = ThreadPoolExecutor(1)

    def run(self, launches, argument):
        library = self.device.library
        for launch in launches:
            library.run_grid(library[launch.kernel], argument, launch.blocks, next(self.device.seeds))

    def send(self, data, address):
        self.worker.submit(ctypes.memmove, address, bytes(data), len(data))

    def launch_each(self, launches, argument):
        self.worker.submit(self.run, launches, argument)

    def graph(self, launches, argument):
        return functools.partial(self.launch_each, launches, argument)

    def synchronize(self):
        self.worker.submit(int).result()

    def check(self):
        """A kernel that fails here ends the process."""


class EmulatedDevice:
    ordinal = 0
    multiprocessors = 2  # few, so that blocks stride over many tiles

    def __init__(self, seed=1):
        self.seeds = itertools.count(seed)
        self.memory = []
        self.streams = []

    def load(self, program):
        self.library = build(program)

    def _block(self, size):
        """Memory that ends at a page which faults."""
        size = -(-size // 16) * 16
        end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
        assert _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + end), mmap.PAGESIZE, 0) == 0
        self.memory.append(pages)
        return pages[end - size : end], pages.ctypes.data + end - size

    def allocate(self, size):
        block, address = self._block(size)
        dirty = block[: 1 << 18]
        dirty[:] = np.random.default_rng(next(self.seeds)).integers(0, 256, len(dirty), np.uint8)
        return address

    def upload(self, array):
        block, address = self._block(array.nbytes)
        block[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        return address

    def pin(self, array):
        self.memory.append(array)
        return array.ctypes.data

    def stream(self):
        self.streams.append(EmulatedStream(self))
        return self.streams[-1]

    def close(self):
        for stream in self.streams:
            stream.worker.shutdown()
        self.memory.clear()


def graph(pools=None, **limits):
    """The declared graph, patient enough for a CPU; `pools` replaces its slots and buckets."""
    changed = copy.deepcopy(declaration())
    changed["limits"] |= {"timeout_seconds": 300.0} | limits
    changed["pools"] = pools or changed["pools"]
    return changed


def open_engine(spec, options):
    """`open_gpu`, emulated."""
    return GpuEngine(EmulatedDevice(), Plan(spec, graph()), options.gpu_memory_bytes)
