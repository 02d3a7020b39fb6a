"""Values and operators of templates, with the meaning that Dynamo's engine, MiniJinja 2, gives them.

Each function does the cases that are known to agree with that engine. It calls `rejected` where the engine
fails too, and `unsupported` for the rest, which sends the request to stock Dynamo. Any text may hold
placeholders (see `body`), so a function that looks inside text resolves it first.
"""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any, NoReturn

from ...outcomes import HandOver, Refusal
from ..ranges.body import MARK, TOKEN_MARKS, literal, resolved
from ..resume.conversation import Messages


class Undefined:
    """The value of a name or key that does not exist."""

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> str:
        return "UNDEFINED"


UNDEFINED = Undefined()


class Namespace(dict[str, Any]):
    """What `namespace()` returns: the only value that a template can change."""

    def __reduce__(self) -> Any:
        raise TypeError("a checkpoint cannot hold a namespace that has a second name")


class Lazy(list[Any]):
    """A list that the engine computes on demand, and so does not call a sequence."""


def is_list(value: Any) -> bool:
    return isinstance(value, list) or type(value) is Messages


def unsupported(what: str) -> NoReturn:
    """Hand the request over, because the template does something that is not reproduced here."""
    raise HandOver("template", f"the chat template uses {what}")


def rejected(why: str) -> NoReturn:
    """Refuse the request, because the template fails on it."""
    cause = literal(str(resolved(why))).decode(errors="ignore")  # without any marks
    raise Refusal(400, f"The model's chat template rejected the request: {cause}")


def kind(value: Any) -> str:
    """Name a value's type for an error message."""
    if value is UNDEFINED:
        return "a missing value"
    return "null" if value is None else "a list" if is_list(value) else f"a {type(value).__name__}"


def text(value: Any) -> str:
    """Spell a value as `~` and the filters do."""
    if type(value) is str:
        return value
    if type(value) is float:  # with no exponent
        digits = f"{Decimal(repr(value)):f}"
        return digits if "." in digits else f"{digits}.0"
    return "" if value is UNDEFINED else _nested_text(value)


def printed(value: Any) -> str:
    """Spell a value as `{{ }}` does."""
    return value if type(value) is str else repr(value) if type(value) is float else text(value)


def _nested_text(value: Any) -> str:
    if value is None or isinstance(value, int):
        return str(value)
    if is_list(value):
        return f"[{', '.join(map(_nested_text, value))}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{_nested_text(k)}: {_nested_text(v)}" for k, v in value.items()) + "}"
    if type(value) is float:
        return re.sub(r"e\+?(-?)0*", r"e\1", repr(value))
    if type(value) is str:
        return '"' + _NOT_PLAIN.sub(_quoted_character, resolved(value)) + '"'
    unsupported(f"the text of {kind(value)}")


_NOT_PLAIN = re.compile(rf"[^ !#-\[\]-~{''.join(TOKEN_MARKS)}]")
_ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\0": r"\0"}
_LETTERS_THAT_EXTEND = "\uff9e\uff9f"


def _quoted_character(found: re.Match[str]) -> str:
    """Spell a character as Rust's `{:?}` does, which escapes what is invisible or extends the last one."""
    character, category = found[0], unicodedata.category(found[0])
    if category in ("Cn", "Mc") or character == "\U0001171e":  # it depends on the version of Unicode
        unsupported("the quoted text of a rare character")
    if category[0] in "CMZ" or character in _LETTERS_THAT_EXTEND:
        return _ESCAPES.get(character) or f"\\u{{{ord(character):x}}}"
    return _ESCAPES.get(character, character)


def attribute(value: Any, name: str) -> Any:
    """Evaluate `value.name`."""
    if isinstance(value, dict):
        return value.get(name, UNDEFINED)
    if value is UNDEFINED:
        rejected(f"it reads {name!r} of a missing value")
    return UNDEFINED


def item(value: Any, key: Any) -> Any:
    """Evaluate `value[key]`."""
    if type(key) is str:
        return attribute(value, resolved(key) if MARK in key else key)
    if type(value) is Messages and type(key) is int:
        return value.get(key, UNDEFINED)
    if type(value) is str or is_list(value):
        if not isinstance(key, int):
            unsupported(f"{kind(key)} as an index")
        value = resolved(value) if type(value) is str else value
        return value[key] if -len(value) <= key < len(value) else UNDEFINED
    return attribute(value, key)


def sliced(value: Any, start: Any, stop: Any, step: Any) -> Any:
    if value is None or value is UNDEFINED:
        return []
    if step not in (None, 1) and (start, stop, step) != (None, None, -1):
        unsupported("a slice with a step")
    if type(value) is str:
        return resolved(value)[start:stop:step]
    part = value[start:stop:step]
    return part if type(part) is Messages else Lazy(part)


def elements(value: Any) -> Sequence[Any]:
    """Return what a loop over `value` visits."""
    if isinstance(value, list) or type(value) is Messages:
        return value
    if value is None or value is UNDEFINED:
        return []
    if type(value) in (dict, str):
        return list(resolved(value) if type(value) is str else value)
    unsupported(f"a loop over {kind(value)}")


def length(value: Any) -> int:
    if type(value) is str:
        return len(resolved(value))
    return len(value) if type(value) is Messages or isinstance(value, (list, dict)) else 0


def has_length(value: Any) -> bool:
    """Evaluate `value|length > 0`, which needs neither a placeholder's text nor a conversation's end."""
    return bool(value) and (type(value) is str or isinstance(value, list | dict) or type(value) is Messages)


def add(left: Any, right: Any) -> Any:
    if type(left) is str or type(right) is str or left is UNDEFINED or right is UNDEFINED:
        return joined((left, right))
    if is_list(left) and is_list(right):
        both = Lazy(left)
        both += right
        return both
    return integer(left) + integer(right)


def joined(parts: Sequence[Any]) -> str:
    """Concatenate the operands of `+`, which must all be text."""
    try:
        return "".join(parts)
    except TypeError:
        rejected(f"it needs text and got {kind(next(part for part in parts if type(part) is not str))}")


def integer(value: Any) -> int:
    if type(value) is not int:
        unsupported(f"arithmetic on {kind(value)}")
    return value


def positive(value: Any) -> int:
    """Check a divisor: the engine rounds as Python does only for positive ones."""
    return value if integer(value) > 0 else unsupported("a divisor below one")


def ordered(value: Any) -> Any:
    """Check an operand of `<`. Python refuses to order text with a number, which is a hand-over too."""
    if type(value) is int or type(value) is float:
        return value
    return resolved(value) if type(value) is str else unsupported(f"the order of {kind(value)}")


def equal(left: Any, right: Any) -> bool:
    if type(left) is str and type(right) is str:
        return left == right or ((MARK in left or MARK in right) and resolved(left) == resolved(right))
    if type(left) is dict and type(right) is dict:
        return left.keys() == right.keys() and all(equal(inner, right[key]) for key, inner in left.items())
    if is_list(left) and is_list(right):
        return len(left) == len(right) and all(map(equal, left, right))
    return left == right


def contains(member: Any, container: Any) -> bool:
    """Evaluate `member in container`."""
    if type(container) is str:
        member = member if type(member) is str and MARK not in member else resolved(text(member))
        return member in (resolved(container) if MARK in container else container)
    if isinstance(container, dict):
        return (resolved(member) if type(member) is str and MARK in member else member) in container
    if is_list(container):
        if type(member) is str and MARK not in member:  # templates search lists of names in their loops
            with contextlib.suppress(TypeError):
                return member in container or (
                    MARK in "".join(container) and member in resolved([*container])
                )
        return any(equal(member, element) for element in container)
    if container is UNDEFINED:
        return False
    rejected(f"it searches {kind(container)}")


def positions(start: Any, value: Any, whole_range: Callable[..., Any]) -> Iterable[int]:
    """Evaluate `range(start, value|length)` for a loop, which may stop before the conversation's end."""
    if type(value) is Messages and type(start) is int:
        return value.positions(start)
    return whole_range(start, length(value))


def named(table: dict[str, Callable[..., Any]], name: str) -> Callable[..., Any]:
    """Look up a filter, test or method."""
    return table.get(name) or unsupported(f"`{name}`")
