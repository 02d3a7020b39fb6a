"""The flags and `DYN_*` variables that change what Dynamo's HTTP server does with a request."""

import os
from dataclasses import dataclass
from typing import Any, Self


def is_true(text: str) -> bool:
    """Tell whether Dynamo reads this as true."""
    return text.strip().lower() in ("1", "true", "on", "yes")


def _is_on(variable: str) -> bool:
    return is_true(os.environ.get(variable, ""))


def route(name: str, default: str) -> str:
    """Return the path of one of Dynamo's routes, which a variable may have moved."""
    return os.environ.get(f"DYN_HTTP_SVC_{name}_PATH", default)


def _whole(variable: str, default: int = 0) -> int:
    """Dynamo takes the default for a value that is not a whole number."""
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default


def _seconds(variable: str, default: float) -> float:
    """Read a variable that is given in milliseconds."""
    return _whole(variable, round(default * 1000)) / 1000


@dataclass(frozen=True)
class Switches:
    """The defaults are Dynamo's, but for the two about streams. A time of 0 turns its feature off."""

    anthropic_api: bool = False
    strip_anthropic_preamble: bool = False
    tool_dispatch: bool = False
    reasoning_dispatch: bool = False
    reasoning_field: str = "reasoning_content"
    session_affinity: bool = False
    always_usage: bool = False
    no_nvext: bool = False
    ignore_unknown_fields: bool = False
    records_requests: bool = False
    records_payloads: bool = False
    logs_traces: bool = False
    exports_traces: bool = False
    metadata_prefix: str = "x-dynamo-meta-"
    metrics_prefix: str = "dynamo_frontend"
    body_limit_mb: int = 45
    listen_backlog: int = 4096
    overload_status: int = 529
    keep_alive_seconds: float = 10
    error_peek_seconds: float = 2
    stream_timeout_seconds: float = 0

    @classmethod
    def read(cls, config: Any) -> Self:
        """Read them from Dynamo's `FrontendConfig` and the environment."""
        records = os.environ.get("DYN_REQUEST_TRACE_RECORDS", "").lower()
        audits = bool(os.environ.get("DYN_AUDIT_SINKS")) or _is_on("DYN_AUDIT_FORCE_LOGGING")
        return cls(
            anthropic_api=config.enable_anthropic_api,
            strip_anthropic_preamble=config.strip_anthropic_preamble,
            tool_dispatch=config.enable_streaming_tool_dispatch,
            reasoning_dispatch=config.enable_streaming_reasoning_dispatch,
            reasoning_field=config.reasoning_field_name,
            session_affinity=config.session_affinity_ttl_secs is not None,
            always_usage=_is_on("DYN_ENABLE_FORCE_INCLUDE_USAGE"),
            no_nvext=_is_on("DYN_DISABLE_FRONTEND_NVEXT"),
            ignore_unknown_fields=_is_on("DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS"),
            records_requests=_is_on("DYN_REQUEST_TRACE") or bool(records) or audits,
            records_payloads="request_payload" in records or audits,
            logs_traces=_is_on("DYN_LOGGING_JSONL"),
            exports_traces=_is_on("OTEL_EXPORT_ENABLED"),
            metadata_prefix=os.environ.get("DYN_METADATA_HEADER", cls.metadata_prefix).strip().lower(),
            metrics_prefix=(config.metrics_prefix or "").strip() or cls.metrics_prefix,
            body_limit_mb=_whole("DYN_HTTP_BODY_LIMIT_MB", cls.body_limit_mb),
            listen_backlog=_whole("DYN_HTTP_LISTEN_BACKLOG", cls.listen_backlog),
            overload_status=_whole("DYN_HTTP_OVERLOAD_STATUS_CODE", cls.overload_status),
            keep_alive_seconds=_seconds("DYN_HTTP_SSE_KEEP_ALIVE_INTERVAL_MS", cls.keep_alive_seconds),
            error_peek_seconds=_seconds("DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS", cls.error_peek_seconds),
            stream_timeout_seconds=_whole("DYN_HTTP_BACKEND_STREAM_TIMEOUT_SECS"),
        )
