"""Dispatcher on the GPU when there is one, and otherwise on the emulator."""

import functools
import json
import os
import threading

import numpy as np
import pytest

from dynamo_graphtok.errors import DeviceError
from dynamo_graphtok.tokenizer.gpu import driver
from dynamo_graphtok.tokenizer.gpu.engine import GpuEngine
from dynamo_graphtok.tokenizer.gpu.plan import Plan, declaration
from dynamo_graphtok.tokenizer.reference import HuggingFaceReference, load
from tests.support import emulator
from tests.support.families import folder

TILE = declaration()["constants"]["TILE"]


def _has_gpu():
    try:
        driver.context(0)
    except DeviceError:
        return False
    return True


HAS_GPU = _has_gpu()
# The emulator is slow, so without a GPU some tests take a sample of their cases unless this is set.
EXHAUSTIVE = HAS_GPU or bool(os.environ.get("GRAPHTOK_EXHAUSTIVE"))
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def new_device():
    return driver.CudaDevice(0) if HAS_GPU else emulator.EmulatedDevice()


class Gated(emulator.EmulatedDevice):
    """Its graphs wait at a gate, and its streams report whatever is put in `error`."""

    def __init__(self):
        super().__init__()
        self.gate, self.error, self.launched_on, self.sent = threading.Event(), None, [], []
        self.gate.set()

    def stream(self):
        stream = super().stream()
        run, send = stream.run, stream.send

        def gated(*arguments):
            self.launched_on.append(stream)
            self.gate.wait()
            run(*arguments)

        def check():
            if self.error:
                raise DeviceError(self.error)

        def checked_send(data, address):
            check()
            self.sent.append(len(data))
            send(data, address)

        stream.run, stream.check, stream.send = gated, check, checked_send
        return stream


class Subject:
    """A reference, and an engine for the same tokenizer."""

    def __init__(self, reference, pools=None, **limits):
        self.reference = reference
        self.spec, _ = reference.describe()
        self.added = [token.text.decode() for token in self.spec.added]
        self.plan = Plan(self.spec, emulator.graph(pools, **limits))

    @classmethod
    def of_file(cls, file, pools=None, **limits):
        return cls(HuggingFaceReference(json.dumps(file).encode(), "toy"), pools, **limits)

    @functools.cached_property
    def engine(self):
        return self.new_engine()

    def new_engine(self, device=None, memory_bytes=512 << 20):
        return GpuEngine(device or new_device(), self.plan, memory_bytes)

    def check(self, text, label=""):
        ids = self.engine.encode(text.encode())
        assert ids.dtype == np.uint32
        np.testing.assert_array_equal(ids, self.reference.encode(text), err_msg=label or ascii(text[:200]))


@functools.lru_cache(maxsize=2)
def subject_of(family):
    return Subject(load(folder(family)))
