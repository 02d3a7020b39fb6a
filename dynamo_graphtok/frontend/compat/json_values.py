"""Fit a client's free-form JSON, such as a schema, to what Dynamo can carry."""

from typing import Any

from dynamo_graphtok.chat.outcomes import Refusal

# Stock reads 127 levels. The bindings recurse with no limit, so a much deeper value would end the process.
_MOST_LEVELS = 120
_INTEGERS = range(-(1 << 63), 1 << 64)
# Dynamo's JSON library takes an object with this key for JSON text, and replaces it with what that parses to.
_RESERVED_KEY = "$serde_json::private::RawValue"


def carried(value: Any, levels: int = _MOST_LEVELS) -> Any:
    """Return `value` as stock would read it, with a float for each integer that needs over 64 bits.

    Schemas have those where JavaScript has rounded a bound, as in `"minimum": -9223372036854776000`.

    Raises:
        Refusal: It is nested too deeply, or has a reserved key or a number too large even for a float.
    """
    if type(value) is int and value not in _INTEGERS:
        try:
            return float(value)
        except OverflowError:
            raise Refusal(400, "A number in the request's settings or grammar is out of range.") from None
    if not isinstance(value, dict | list):
        return value
    if not levels:
        raise Refusal(400, f"The request's settings or grammar are nested over {_MOST_LEVELS} levels deep.")
    if isinstance(value, dict):
        if _RESERVED_KEY in value:
            raise Refusal(400, f"Dynamo cannot carry the key {_RESERVED_KEY} in settings or a grammar.")
        return {key: carried(inner, levels - 1) for key, inner in value.items()}
    return [carried(inner, levels - 1) for inner in value]
