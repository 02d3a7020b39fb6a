"""Names for runs, the same in the progress lines and in reports."""

from collections.abc import Mapping
from typing import Any

_FRONTENDS = {
    "graphtok-gpu": "GraphTok on the GPU",
    "graphtok-cpu": "GraphTok on the CPU",
    "stock-fastokens": "Stock with fastokens",
    "stock": "Stock default",
}


def frontend_name(frontend: str) -> str:
    return _FRONTENDS.get(frontend, frontend)


def context_name(context: int | str) -> str:
    if isinstance(context, str):
        return "TraceLab contexts" if context == "tracelab" else context
    return f"{context / 1e6:g}M tokens" if context >= 1e6 else f"{context / 1e3:g}k tokens"


def scenario_name(run: Mapping[str, Any]) -> str:
    interval = run["stream_interval"]
    return context_name(run["context"]) + (f", {interval} a chunk" if interval else "")
