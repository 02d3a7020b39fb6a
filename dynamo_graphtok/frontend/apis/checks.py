"""What a request's tools and settings must meet on every API, beyond their types."""

import re
from typing import Any

from dynamo_graphtok.chat.outcomes import Refusal

from .settings import Settings

_MAX_TOOLS = 1536  # this and the names are Dynamo's rules
_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


def invalid(field: str, problem: str) -> Refusal:
    return Refusal(400, f"'{field}' {problem}.", param=field)


def check_tools(functions: list[dict[str, Any]]) -> None:
    if len(functions) > _MAX_TOOLS:
        raise invalid("tools", f"may have at most {_MAX_TOOLS} functions")
    for tool in functions:
        name = (function := tool["function"])["name"]
        if not _NAME.fullmatch(name):
            raise invalid(
                "tools", f"has the name {name[:200]!r}, which is not 1 to 128 letters, digits, _ and -"
            )
        if function.get("strict") and not _is_closed(function.get("parameters")):
            rule = "require all of its properties and set 'additionalProperties' to false"
            raise invalid(
                "tools", f"has the strict function '{name}', so each object in its schema must {rule}"
            )


def _is_closed(schema: Any) -> bool:
    """Tell whether every object in a schema requires all of its properties and allows no other."""
    if not isinstance(schema, dict):
        return not isinstance(schema, list) or all(map(_is_closed, schema))
    named = [schema.get(name) for name in ("properties", "$defs", "definitions")]
    if schema.get("type") == "object":
        required = schema.get("required", [])
        if schema.get("additionalProperties") is not False or not isinstance(required, list):
            return False
        if isinstance(named[0], dict) and named[0].keys() - {name for name in required if type(name) is str}:
            return False
    parts = [[*each.values()] for each in named if isinstance(each, dict)]
    return _is_closed([*parts, schema.get("items"), schema.get("anyOf")])


def check_settings(settings: Settings) -> None:
    if settings.stream_options and not settings.stream:
        raise invalid("stream_options", "is allowed only when 'stream' is true")
    if isinstance(settings.stop, list) and len({*map(type, settings.stop)}) > 1:
        raise invalid("stop", "must hold either texts or token ids")
    if (settings.n or 1) > 1:
        if settings.temperature == 0:
            raise invalid("n", "must be 1 when 'temperature' is 0, since all choices would be the same")
        if "completion_token_ids" in settings.extra_fields:
            raise invalid("n", "must be 1 for 'completion_token_ids'. Use 'return_token_ids'")
    match settings.response_format:
        case None | {"type": "text" | "json_object"}:
            pass
        case {"type": "json_schema", "json_schema": {"name": str(name), "schema": dict()}} if name.strip():
            pass
        case _:
            raise invalid(
                "response_format", "must be text, json_object, or a json_schema with a name and a schema"
            )


def callable_tools(settings: Settings, functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Check `tool_choice`, and return the tools that it lets the model call.

    A choice of `allowed_tools` is replaced by its mode.
    """
    match settings.tool_choice:
        case None | "auto" | "none":
            return functions
        case "required":
            if functions:
                return functions
            raise invalid("tool_choice", "requires a call, but there are no tools")
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            allowed = _named_tools(tools, functions)
            settings.tool_choice = mode if allowed or mode == "required" else "none"
            return callable_tools(settings, allowed or functions * (mode == "auto"))
        case choice:
            _named_tools([choice], functions)
            return functions


def _named_tools(choices: list[Any], functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    names = set()
    for choice in choices:
        match choice:
            case {"type": "function", "function": {"name": str(name)}}:
                names.add(name)
            case _:
                raise invalid("tool_choice", "must be auto, none, required, a function or allowed_tools")
    if unknown := names - {tool["function"]["name"] for tool in functions}:
        raise invalid("tool_choice", f"names {min(unknown)[:200]!r}, which is not among the tools")
    return [tool for tool in functions if tool["function"]["name"] in names]
