"""Let Dynamo's handlers import the libraries that are not installed. Importing this is enough."""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest.mock import MagicMock

LIBRARIES = {"sglang", "tensorrt_llm", "torch", "transformers", "nixl", "cupy", "redis", "httpx", "av", "cv2"}
MODULES = {
    "safetensors.torch",
    "dynamo.nixl_connect",
    "dynamo.sglang.gateway",
    "dynamo.trtllm.publisher",
    "dynamo.trtllm.engine",
}


class AnyClass:
    def __init__(self, *_, **values):
        vars(self).update(values)


class AnyModule(types.ModuleType):
    """Has every attribute: a class for a name like a class's, and otherwise a mock."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        base = Exception if name.endswith("Error") else AnyClass
        setattr(
            self, name, type(name, (base,), {}) if name[0].isupper() and not name.isupper() else MagicMock()
        )
        return getattr(self, name)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if name.partition(".")[0] in LIBRARIES or name in MODULES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return AnyModule(spec.name)

    def exec_module(self, module):
        pass


def provide(module, **values):
    """Give an absent module the few names that must behave."""
    vars(importlib.import_module(module)).update(values)


sys.meta_path.insert(0, Finder())
