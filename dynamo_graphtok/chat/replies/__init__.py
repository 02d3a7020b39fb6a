"""Turn the ids that a worker generates into reasoning, content and tool calls."""

from .output import CALLS, CONTENT, REASONING, Call, CallState, Run
from .reader import ReplyFormat, ReplyReader
from .stops import StopConditions

__all__ = [
    "CALLS",
    "CONTENT",
    "REASONING",
    "Call",
    "CallState",
    "ReplyFormat",
    "ReplyReader",
    "Run",
    "StopConditions",
]
