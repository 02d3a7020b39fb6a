"""The internal request without its messages and tools, in the words of chat completions.

The types state what is accepted, so most invalid requests are refused as they are decoded.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..compat.switches import Switches

U32 = Annotated[int, Meta(ge=0, lt=1 << 32)]
I32 = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]
WorkerId = Annotated[int, Meta(ge=0)]  # msgspec takes no bound above 63 bits, so `NvExt` checks that
TokenLimit = Annotated[int, Meta(gt=0, lt=1 << 32)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(gt=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, lt=1 << 31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_Names = Annotated[list[str], Meta(max_length=64)]  # each chunk of a reply goes through them
MAX_STOPS, MAX_CHOICES = 32, 128


class AgentHints(Struct, forbid_unknown_fields=True, omit_defaults=True):
    priority: I32 | None = None
    strict_priority: U32 | None = None
    osl: U32 | None = None
    latency_sensitivity: float | None = None
    speculative_prefill: bool | None = None


class RoutingConstraints(Struct, forbid_unknown_fields=True, omit_defaults=True):
    required_taints: list[str] = []
    preferred_taints: dict[str, float] = {}


class RouterTargets(Struct, forbid_unknown_fields=True, omit_defaults=True):
    ttft_target: float | None = None
    itl_target: float | None = None


class MetadataUpload(Struct, forbid_unknown_fields=True):
    url: Annotated[str, Meta(pattern=r"\S")]


def asks_for_worker(annotations: Sequence[str]) -> bool:
    return any(name.startswith("query_instance_id") for name in annotations)


class NvExt(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Dynamo's extensions."""

    cache_salt: str | None = None
    extra_fields: _Names | None = None
    annotations: _Names | None = None
    token_data: list[U32] | None = None
    use_raw_prompt: bool | None = None  # Dynamo ignores it too
    greed_sampling: bool | None = None
    max_thinking_tokens: U32 | None = None
    metadata_upload: MetadataUpload | None = None

    agent_hints: AgentHints | None = None
    request_timestamp_ms: float | None = None
    routing_constraints: RoutingConstraints | None = None
    router: RouterTargets | None = None
    backend_instance_id: WorkerId | None = None
    prefill_worker_id: WorkerId | None = None
    decode_worker_id: WorkerId | None = None
    dp_rank: U32 | None = None
    prefill_dp_rank: U32 | None = None

    def __post_init__(self) -> None:
        workers = self.backend_instance_id, self.prefill_worker_id, self.decode_worker_id
        if any(worker and worker >> 64 for worker in workers):
            raise ValueError("A worker's id has at most 64 bits")

    @property
    def is_query(self) -> bool:
        """Whether the request only asks which worker the router would choose."""
        return asks_for_worker(self.annotations or ())


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Struct, kw_only=True):
    """How to sample and answer one request: the fields that chat completions and completions share."""

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None

    max_tokens: TokenLimit | None = None
    min_tokens: U32 | None = None
    stop: StopString | Annotated[list[StopString | U32], Meta(min_length=1, max_length=MAX_STOPS)] | None = (
        None
    )
    stop_token_ids: Annotated[list[U32], Meta(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    logit_bias: dict[U32, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    allowed_token_ids: list[U32] | None = None
    bad_words: (
        Annotated[list[Annotated[str, Meta(pattern=r"\S", max_length=256)]], Meta(max_length=256)] | None
    ) = None
    bad_words_token_ids: list[list[U32]] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: str | None = None
    guided_whitespace_pattern: str | None = None

    prompt_logprobs: U32 | None = None
    logprob_token_ids: list[U32] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    detokenize: bool | None = None

    cache_salt: str | None = None
    nvext: NvExt | None = None

    @property
    def extra_fields(self) -> Sequence[str]:
        """The fields that the reply's `nvext` is to have."""
        return (self.nvext and self.nvext.extra_fields) or ()

    @property
    def scores_per_token(self) -> int:
        """The logprobs that are asked for at each of a prompt's tokens."""
        return 0 if self.prompt_logprobs is None else 1 + self.prompt_logprobs

    def restrict_nvext(self, switches: Switches) -> None:
        """Keep only the salt, if the operator has turned Dynamo's extensions off."""
        if switches.no_nvext and self.nvext:
            self.nvext = NvExt(cache_salt=self.nvext.cache_salt) if self.nvext.cache_salt else None


class Settings(Sampling, kw_only=True):
    """`Sampling`, with how to render a conversation and what its reply may hold."""

    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None

    chat_template_args: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    thinking: bool | dict[str, Any] | None = None
    thinking_token_budget: U32 | None = None

    max_completion_tokens: TokenLimit | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
