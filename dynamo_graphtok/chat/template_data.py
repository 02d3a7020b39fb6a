"""Prepare a caller's messages and arguments for a template, as transformers 5 does."""

import dataclasses
import inspect
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dynamo_graphtok.errors import InputError

from .rendering.continuation import tagged
from .rendering.resume.conversation import Message

_SCALARS = frozenset({str, int, float, bool, type(None)})
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def plain(value: Any) -> Any:
    """Return a copy made of JSON's types and tuples. What has no such form becomes a name, like `<Image>`."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, str):  # a subclass, such as an enum
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, np.generic):
        return plain(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):  # a pydantic model
        return plain(value.model_dump())
    return f"<{type(value).__name__}>"


class _Snapshotter(pickle.Pickler):
    """Writes built-in values with their exact types, and any other as its type's name and `plain` form."""

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is tuple else (tuple, ((type(value).__qualname__, plain(value)),))


def snapshots(values: Sequence[Any]) -> list[bytes]:
    """Return bytes for each value, which later changes to it do not reach.

    Unlike the values, they are equal only if no template can tell the values apart, by a type or by the order
    of keys. They are only compared, and never unpickled.
    """
    result, written = [], list[bytes]()
    pickler = _Snapshotter(types.SimpleNamespace(write=written.append), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # the bytes must not depend on which parts are the same object
    for value in values:
        pickler.dump(value)
        result.append(b"".join(written))
        written.clear()
    return result


def shown_message(given: Any) -> Message:
    """Return a message without null fields, and with its reasoning under the names that templates read."""
    message = plain(given)
    if type(message) is not dict:
        raise InputError(
            f"a message must be a dict, a dataclass or a pydantic model, not {type(given).__name__}"
        )
    message = {key: value for key, value in message.items() if value is not None}
    for field in _REASONING_FIELDS:
        if field in message:
            return {"thinking": message[field], **message, "reasoning_content": message[field]}
    return message


def continued_message(message: Message, field: str, source: str) -> tuple[Message, str]:
    """Return a final message with the tag in `field`, and the text that the prompt must then hold."""
    if (value := message.get(field)) is None:
        raise InputError(f"continue_final_message is set, but the final message has no {field!r}")
    fields = (
        [each for each in _REASONING_FIELDS if message.get(each) == value]
        if field in _REASONING_FIELDS
        else [field]
    )
    if not any(each in source for each in fields):
        raise InputError(f"continue_final_message is set, but the chat template does not read {field!r}")
    changed = message | dict.fromkeys(fields, tagged(value))
    return changed, value if isinstance(value, str) else [part["text"] for part in value if "text" in part][
        -1
    ]


def tool_schema(tool: Any) -> Any:
    """Return a tool's JSON schema. Only for a Python function is transformers needed."""
    if isinstance(tool, dict):
        return tool
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    raise InputError(f"a tool must be a dict or a function, not {type(tool).__name__}")
