"""The tools of a Responses request as one flat list of functions, and the way back from a function's name.

A custom tool becomes a function of one string, `input`. A tool search that the client runs becomes the
function `tool_search`. Namespaces are flattened, and a tool is renamed only if its name is ambiguous.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from dynamo_graphtok.chat.outcomes import Refusal

from ..base import Toolset
from ..conversion import NAME_BYTES, additions_to_apply, function_tool, latest_definitions

FUNCTION, CUSTOM, SEARCH = "function", "custom", "tool_search"

_MAX_STEM = 48  # Dynamo's limit for a name that it makes
_not_in_names = re.compile(r"[^A-Za-z0-9_-]")
_FREE_TEXT = "The tool's whole input, as free text."


class _InputFormat(Struct):
    syntax: str = ""
    definition: str = ""


class _ResponsesTool(Struct):
    type: Annotated[str, Meta(min_length=1)]
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    execution: str | None = None
    tools: "list[_ResponsesTool]" = []


class Origin(NamedTuple):
    """A tool as the client knows it."""

    kind: str
    namespace: str | None
    name: str


class Origins(NamedTuple):
    """The `origins` of a `Toolset`."""

    by_function: dict[str, Origin]
    declared: dict[tuple[str | None, str], str]  # the functions for `tools`, by namespace and name
    naming: bytes  # all of `declared` that `function_name` depends on
    echo: bytes  # the JSON of `tools` in a response

    def function_name(self, namespace: str | None, name: str) -> str:
        """Return the name that the model sees. An undeclared tool always has its namespace in it."""
        if declared := self.declared.get((namespace, name)):
            return declared
        return name if namespace is None else _qualified(namespace, name)


_definitions = msgspec.json.Decoder(list[dict[str, Any]] | None).decode
_tools = msgspec.json.Decoder(list[_ResponsesTool]).decode


def read_toolset(raw_tools: Raw) -> Toolset:
    """Parse a request's `tools`."""
    definitions = _definitions(raw_tools or b"null") or []
    leaves = list(_flattened(msgspec.convert(definitions, list[_ResponsesTool])))
    declared = _declared_names({(origin.namespace, origin.name) for origin, _ in leaves if origin})
    naming = [(*key, name) for key, name in declared.items() if key != (None, name)]
    echo = msgspec.json.encode([*map(_echoed, definitions)])
    origins = Origins({}, declared, msgspec.json.encode(naming), echo)
    return _extended(Toolset([], (), origins), leaves)


def with_added(tools: Toolset, added_tools: list[bytes]) -> Toolset:
    """Return `tools` with those that input items define. A later definition replaces an earlier one."""
    leaves = [leaf for added in additions_to_apply(added_tools) for leaf in _flattened(_tools(added))]
    extended = _extended(tools, leaves)
    return extended._replace(functions=latest_definitions(extended.functions))


def describe_found(definitions: Raw, origins: Origins) -> str:
    """Return the result of a tool search for the model, which gets the definitions among its tools."""
    tools = _tools(definitions)
    names = [origins.function_name(o.namespace, o.name) for o, _ in _flattened(tools) if o]
    lines = [f"These tools are now available: {', '.join(names)}." if names else "No tools were found."]
    lines += [f"{t.name}: {t.description}" for t in tools if t.type == "namespace" and t.description]
    return "\n".join(lines)


def _flattened(
    tools: list[_ResponsesTool], namespace: str | None = None
) -> Iterator[tuple[Origin | None, _ResponsesTool]]:
    """Yield each tool after its origin, which a hosted tool lacks."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _flattened(tool.tools, tool.name)
        elif tool.type in (FUNCTION, CUSTOM):
            yield Origin(tool.type, namespace, tool.name), tool
        elif tool.type == SEARCH and tool.execution == "client":
            yield Origin(SEARCH, None, SEARCH), tool
        else:
            yield None, tool


def _qualified(namespace: str, name: str) -> str:
    return _not_in_names.sub("_", f"{namespace}__{name}")


def _declared_names(tools: set[tuple[str | None, str]]) -> dict[tuple[str | None, str], str]:
    """Name the tools as Dynamo does: those that share a name get their namespace, and a number if need be."""
    uses = Counter(name for _, name in tools)
    names, taken, number = {}, set(uses), 0
    for namespace, name in sorted(tools, key=lambda tool: (tool[0] is not None, tool)):
        chosen = name
        if uses[name] > 1:
            chosen = stem = _qualified(FUNCTION if namespace is None else namespace, name)[:_MAX_STEM]
            while chosen in taken:
                chosen, number = f"{stem}_{number}", number + 1
            taken.add(chosen)
        names[namespace, name] = chosen
    return names


def _extended(tools: Toolset, leaves: list[tuple[Origin | None, _ResponsesTool]]) -> Toolset:
    functions, left_out = list(tools.functions), dict.fromkeys(tools.left_out)
    origins = tools.origins._replace(by_function=dict(tools.origins.by_function))
    for origin, tool in leaves:
        if origin is None:
            left_out[tool.type] = None
            continue
        name = origins.function_name(origin.namespace, origin.name)
        if origins.by_function.setdefault(name, origin) != origin:
            raise Refusal(400, f"Two different tools have the name '{name}'.")
        parameters = _free_text(tool.format) if origin.kind == CUSTOM else tool.parameters
        functions.append(function_tool(name, tool.description, parameters, tool.strict))
    nbytes = len(origins.echo) + 2 * len(origins.naming) + NAME_BYTES * len(origins.by_function)
    return Toolset(functions, tuple(left_out), origins, nbytes)


def _free_text(form: _InputFormat | None) -> dict[str, Any]:
    """Return the parameters of a custom tool. The model is shown its grammar, but is not held to it."""
    description = _FREE_TEXT
    if form and form.definition:
        description += f" It must match this {form.syntax} grammar:\n{form.definition}"
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"], "additionalProperties": False}


def _echoed(tool: dict[str, Any]) -> dict[str, Any]:
    echoed = {key: value for key, value in tool.items() if value is not None}
    if tool["type"] == FUNCTION:
        echoed.setdefault("strict", True)
    elif tool["type"] == "namespace":
        echoed["tools"] = [*map(_echoed, tool.get("tools", ()))]
    return echoed
