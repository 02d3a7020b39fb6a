"""The internal request without its messages and tools, in the words of chat completions.

The types accept what stock Dynamo accepts and this frontend understands. A body that they refuse goes to
stock, which serves it or words the error.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..compat.switches import Switches

U32 = Annotated[int, Meta(ge=0, lt=1 << 32)]
I32 = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]
WorkerId = Annotated[int, Meta(ge=0)]
TokenLimit = Annotated[int, Meta(gt=0, lt=1 << 32)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(gt=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, lt=1 << 31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MAX_STOPS = 32


class AgentHints(Struct, forbid_unknown_fields=True):
    priority: I32 | None = None
    strict_priority: U32 | None = None
    osl: U32 | None = None
    latency_sensitivity: float | None = None


class NvExt(Struct, forbid_unknown_fields=True):
    """Dynamo's extensions. The last group leaves the prompt alone, but only stock Dynamo obeys it."""

    cache_salt: str | None = None
    extra_fields: list[str] | None = None
    agent_hints: AgentHints | None = None
    request_timestamp_ms: float | None = None
    backend_instance_id: WorkerId | None = None
    prefill_worker_id: WorkerId | None = None
    decode_worker_id: WorkerId | None = None
    dp_rank: U32 | None = None
    prefill_dp_rank: U32 | None = None

    greed_sampling: Any = None
    max_thinking_tokens: Any = None
    metadata_upload: Any = None
    routing_constraints: Any = None
    router: Any = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Settings(Struct, kw_only=True):
    """How to render, sample and answer one request."""

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None

    chat_template_args: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    thinking: bool | dict[str, Any] | None = None
    thinking_token_budget: U32 | None = None

    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    min_tokens: U32 | None = None
    stop: StopString | Annotated[list[StopString | U32], Meta(min_length=1, max_length=MAX_STOPS)] | None = (
        None
    )
    stop_token_ids: Annotated[list[U32], Meta(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    cache_salt: str | None = None
    nvext: NvExt | None = None

    def restrict_nvext(self, switches: Switches) -> None:
        """Keep only the salt, if the operator has turned Dynamo's extensions off."""
        if switches.no_nvext and self.nvext:
            self.nvext = NvExt(cache_salt=self.nvext.cache_salt) if self.nvext.cache_salt else None
