"""The package keeps the layout of docs/architecture.md, and declares and locks what it imports."""

import ast
import functools
import importlib.metadata
import importlib.util
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PACKAGE = "dynamo_graphtok"
# Each may import only those after it.
LAYERS = [
    *("__main__", "cli", "sizing", "bench", "local", "vllm", "frontend", "chat", "inputs"),
    *("__init__", "tokenizer", "machine", "paths", "errors"),
]
SERVING = {"aiohttp", "dynamo", "httptools", "multidict", "prometheus_client", "uvloop", "vllm", "yarl"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


@functools.cache
def syntax(folder):
    """Each Python file under `folder`, with all the nodes of its syntax tree."""
    return {
        path.relative_to(ROOT): list(ast.walk(ast.parse(path.read_bytes())))
        for path in sorted((ROOT / folder).rglob("*.py"))
    }


def imports(*folders):
    """(file, the parts of an absolute name) for every import, those inside functions included."""
    for folder in folders:
        for path, nodes in syntax(folder).items():
            for node in nodes:
                if isinstance(node, ast.Import):
                    yield from ((path, alias.name.split(".")) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    relative = "." * node.level + (node.module or "")
                    module = importlib.util.resolve_name(relative, ".".join(path.parent.parts))
                    yield from ((path, [*module.split("."), alias.name]) for alias in node.names)


def layer(path):
    return Path(path.parts[1]).stem


def requirements(extras):
    """Those of the package with `extras`, less its references to itself."""
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]
    return [each for each in map(Requirement, lines) if each.name != PROJECT["name"]]


def undeclared(extras, *folders):
    declared = {canonicalize_name(requirement.name) for requirement in requirements(extras)}
    installed = importlib.metadata.packages_distributions()
    return {
        f"{path}: {top}"
        for path, (top, *_) in imports(*folders)
        if top not in (PACKAGE, "tests", *sys.stdlib_module_names)
        and declared.isdisjoint(map(canonicalize_name, installed.get(top, [top])))
    }


def test_every_top_level_module_has_a_layer():
    assert {layer(path) for path in syntax(PACKAGE)} <= set(LAYERS)


def test_imports_point_down():
    upward = {
        f"{path}: {'.'.join(name)}"
        for path, name in imports(PACKAGE)
        if name[0] == PACKAGE
        and LAYERS.index(name[1] if name[1:] and name[1] in LAYERS else "__init__")
        < LAYERS.index(layer(path))
        and (layer(path), name[-1]) != ("__init__", "ChatTokenizer")  # exported, and imported on first use
    }
    assert not upward


def test_chat_and_all_below_it_import_no_server_and_no_dynamo():
    lower = LAYERS[LAYERS.index("chat") :]
    found = {
        f"{path}: {top}" for path, (top, *_) in imports(PACKAGE) if layer(path) in lower and top in SERVING
    }
    assert not found


def test_class_names_are_unique():
    homes = defaultdict(list)
    for path, nodes in syntax(PACKAGE).items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path))
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}


def test_the_source_imports_only_what_users_can_install():
    assert not undeclared(EXTRAS.keys() - {"dev"}, PACKAGE, "load")


def test_the_tests_and_examples_import_only_what_is_declared():
    assert not undeclared(EXTRAS, "tests", "examples")


def test_the_lock_has_a_version_that_fits_each_requirement():
    pins = dict(line.split("==") for line in (ROOT / ".ci/constraints.txt").read_text().splitlines())
    (own,) = (each for each in map(Requirement, EXTRAS["dev"]) if each.name == PROJECT["name"])
    stale = [
        str(requirement)
        for requirement in requirements({"dev", "torch", *own.extras})
        if (pin := pins.get(canonicalize_name(requirement.name))) is None or pin not in requirement.specifier
    ]
    assert not stale, "run `make lock`"
