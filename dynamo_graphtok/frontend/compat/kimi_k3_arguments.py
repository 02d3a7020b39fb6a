"""The grammar that stock Dynamo gives the arguments of a Kimi K3 call.

K3 writes a tag for each argument, with the value's type in it, so a schema is taken apart by type. A schema
that uses more of JSON Schema than is reproduced here raises `HandOver`.
"""

from typing import Any

from dynamo_graphtok.chat.outcomes import HandOver
from dynamo_graphtok.chat.replies.schemas import TYPES_OF_VALUES

from . import xgrammar as xg
from .schema_references import ANNOTATIONS, GrammarCopies, References

_END = "<|close|>argument<|sep|>"
_TEXT = xg.any_text(["<|close|>"])
_CHARACTER = "(?:[^<]|<[^|])"
_MAX_LENGTH = 4096
_MAX_VALUES = 256
_ANY_ARGUMENTS = xg.star(xg.tag("<|open|>argument ", xg.sequence(xg.regex(r"[^<]*<\|sep\|>"), _TEXT), _END))
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_UNIONS = {"anyOf", "oneOf"}
_UNREPRODUCED = {"allOf", "not", "if", "$id", "$defs", "definitions"}


def arguments(parameters: Any, copies: GrammarCopies) -> xg.Part:
    """Return the grammar for a tool's schema: its required arguments in order, then any of the others."""
    if isinstance(parameters, dict) and "$ref" in parameters:
        raise _unreproduced()
    if not isinstance(parameters, dict) or not isinstance(properties := parameters.get("properties"), dict):
        return _ANY_ARGUMENTS
    required = parameters.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise _unreproduced()
    if not all(key in properties for key in required):
        return _ANY_ARGUMENTS
    references = References(parameters, copies)
    if "$ref" in str(references.definitions):
        raise _unreproduced()
    tags = {key: _argument(key, references.expand(schema), references) for key, schema in properties.items()}
    optional = dict(tags)
    for key in required:
        if optional.pop(key, None) is None:  # it is listed twice
            copies.add(tags[key])
    others = list(optional.values())
    rest = [xg.star(xg.one_of(others))] if others else []
    if required:
        return xg.sequence(*(tags[key] for key in required), *rest)
    return rest[0] if rest else xg.text("")


def _argument(key: str, schema: Any, references: References) -> xg.Part:
    schema = {} if schema is True else schema
    types = _types(schema)
    key = key.replace("&", "&amp;").replace('"', "&quot;")
    tags = []
    for kind in _TYPES:
        if kind in types and not (kind == "integer" and "number" in types):
            narrowed = _narrow(schema, kind)
            if kind == "string":
                content = _string(narrowed)
            else:
                references.copies.add(references.definitions)
                content = xg.schema(narrowed | references.definitions)
            written = "number" if kind == "integer" else kind
            tags.append(xg.tag(f'<|open|>argument key="{key}" type="{written}"<|sep|>', content, _END))
    if not tags:
        raise _unreproduced()
    return xg.one_of(tags)


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict) or not _UNREPRODUCED.isdisjoint(schema):
        raise _unreproduced()
    if unions := _UNIONS.intersection(schema):
        options = schema[union := unions.pop()]
        if not (isinstance(options, list) and ANNOTATIONS.issuperset(schema.keys() - {union})):
            raise _unreproduced()
        kinds = [_types(option) for option in options]
        if not all(len(kind) == 1 and "type" in option for kind, option in zip(kinds, options, strict=True)):
            raise _unreproduced()
        return set().union(*kinds)
    named = schema.get("type", list(_TYPES))
    if not all(name in _TYPES for name in (named if isinstance(named, list) else [named])):
        raise _unreproduced()
    types = set(named) if isinstance(named, list) else {named}
    if (values := _values(schema)) is not None:
        present = {TYPES_OF_VALUES[type(value)] for value in values}
        return types & (present | {"number"} if "integer" in present and "integer" not in types else present)
    if "type" not in schema and not ANNOTATIONS.issuperset(schema):
        raise _unreproduced()
    return types


def _values(schema: dict[str, Any]) -> list[Any] | None:
    if "enum" in schema and ("const" in schema or not isinstance(schema["enum"], list)):
        raise _unreproduced()
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _narrow(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return the part of a schema that is about values of one type."""
    kinds = {kind, "integer"} if kind == "number" else {kind}
    narrowed = schema | {"type": kind}
    for union in _UNIONS.intersection(schema):
        narrowed[union] = [option for option in schema[union] if _types(option) <= kinds]
    if "enum" in schema:
        narrowed["enum"] = [value for value in schema["enum"] if TYPES_OF_VALUES[type(value)] in kinds]
    return narrowed


def _string(schema: dict[str, Any]) -> xg.Part:
    for union in _UNIONS.intersection(schema):
        return xg.one_of([_string(option) for option in schema[union]])
    shortest, longest, pattern = (schema.get(key) for key in ("minLength", "maxLength", "pattern"))
    if (values := _values(schema)) is not None:
        if (shortest, longest, pattern) != (None,) * 3 or len(values) > _MAX_VALUES or "<|" in str(values):
            raise _unreproduced()
        return xg.one_of([xg.text(value) for value in values])
    if pattern is not None:
        if not isinstance(pattern, str) or pattern.endswith("\\$"):
            raise _unreproduced()
        before = "" if pattern.startswith("^") else _CHARACTER + "*"
        after = "" if pattern.endswith("$") else _CHARACTER + "*"
        return xg.regex(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}")
    if not all(bound is None or (type(bound) is int and bound >= 0) for bound in (shortest, longest)):
        raise _unreproduced()
    if (shortest, longest) == (None, None) or (longest or 0) > _MAX_LENGTH:
        return _TEXT
    if (shortest or 0) > (_MAX_LENGTH if longest is None else longest):
        raise _unreproduced()
    return xg.regex(f"{_CHARACTER}{{{shortest or 0},{'' if longest is None else longest}}}")


def _unreproduced() -> HandOver:
    return HandOver("structural_tag")
