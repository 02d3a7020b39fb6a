"""How Dynamo turns a request's switches for thinking into arguments for the template."""

from typing import Any

from dynamo_graphtok.chat.outcomes import Refusal

from .card import Card

_SWITCHES = ("thinking", "enable_thinking", "thinking_mode")
_MODES = {"enabled": True, "disabled": False}
# gpt-oss's template prints any effort, but the model knows only low, medium and high, and always reasons.
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def given_arguments(args: dict[str, Any] | None, kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return a request's `chat_template_args` or its `chat_template_kwargs`, which mean the same."""
    if args is not None and kwargs is not None:
        raise Refusal(400, "Give either 'chat_template_kwargs' or 'chat_template_args', not both.")
    arguments = kwargs if args is None else args
    if "chat_template" in (arguments or ()):
        raise Refusal(400, "A request cannot replace the model's 'chat_template'.")
    return arguments


def _switch(arguments: dict[str, Any]) -> bool | None:
    """Return the first switch among a template's arguments, if there is one that says on or off."""
    name = next((name for name in _SWITCHES if name in arguments), None)
    if name is None:
        return None
    value = arguments[name]
    if name == "thinking_mode" and value in ("enabled", "disabled", "adaptive"):
        return _MODES.get(value)
    if name == "thinking_mode" and value in ("thinking", "chat"):  # DeepSeek's words
        return value == "thinking"
    if isinstance(value, str) and value.lower() in ("true", "false"):  # as from a form or a shell
        return value.lower() == "true"
    if not isinstance(value, bool | None):
        wanted = "enabled, disabled or adaptive" if name == "thinking_mode" else "true or false"
        raise Refusal(400, f"The template's argument '{name}' must be {wanted}.")
    return value


def fold_thinking(
    arguments: dict[str, Any] | None, thinking: bool | dict[str, Any] | None, effort: str | None
) -> dict[str, Any] | None:
    """Fold a request's top-level `thinking` and `reasoning_effort` into its template's arguments."""
    if not arguments and thinking is None and effort is None:
        return arguments
    folded = dict(arguments or {})
    if effort is not None:
        folded["reasoning_effort"] = effort
    if isinstance(thinking, dict):
        if (kind := thinking.get("type")) not in (*_MODES, "adaptive"):
            raise Refusal(400, "'thinking.type' must be enabled, disabled or adaptive.")
        if kind == "adaptive" and folded.keys().isdisjoint(_SWITCHES):
            return folded | {"thinking_mode": "adaptive"}
        thinking = _MODES.get(kind)
    if thinking is None:
        thinking = _switch(folded)
    if thinking is None and "reasoning_effort" in folded and "thinking_mode" not in folded:
        thinking = folded["reasoning_effort"] != "none"
    if thinking is not None:
        folded |= dict(
            zip(_SWITCHES, (thinking, thinking, "enabled" if thinking else "disabled"), strict=True)
        )
    return folded


def template_arguments(given: dict[str, Any] | None, card: Card) -> dict[str, Any] | None:
    """Return a request's arguments with the worker's default for thinking, and with the switches agreed."""
    arguments = dict(given or {})
    if (
        card.runtime["reasoning_parser"] == "gpt_oss"
        and type(effort := arguments.get("reasoning_effort")) is str
    ):
        arguments["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort)
    default = card.engine_data.get("default_thinking_mode")
    if default in _MODES and arguments.keys().isdisjoint((*_SWITCHES, "reasoning_effort")):
        arguments["thinking_mode"] = default
    if (thinking := _switch(arguments)) is not None:
        arguments["thinking"] = arguments["enable_thinking"] = thinking
    return arguments or given
