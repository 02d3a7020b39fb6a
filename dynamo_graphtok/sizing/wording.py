"""Name frontends and kinds of traffic, in the same words for progress lines and reports."""

from .options import TRACELAB
from .results import CapacityRun, FrontendSettings, StepSummary, Trial
from .workload.traffic import Traffic

HIGH_HANDOVER_SHARE = 0.01
_FRONTENDS = {
    "graphtok-gpu": "GraphTok on the GPU",
    "graphtok-cpu": "GraphTok on the CPU",
    "stock-fastokens": "Stock with fastokens",
    "stock": "Stock default",
}
_APIS = {"chat": "chat completions", "messages": "Messages", "responses": "Responses"}


def frontend_name(frontend: str) -> str:
    return _FRONTENDS.get(frontend, frontend)


def context_name(context: int | str) -> str:
    if isinstance(context, str):
        return "TraceLab contexts" if context == TRACELAB else context
    return f"{context / 1e6:g}M tokens" if context >= 1e6 else f"{context / 1e3:g}k tokens"


def api_name(traffic: Traffic) -> str:
    return " + ".join(_APIS.get(api, api) for api in traffic.apis)


def scenario_name(run: CapacityRun) -> str:
    """Name what a run was sent. The default workers and generated text go without saying."""
    parts = [context_name(run.context), api_name(run.method.traffic)]
    if run.method.traffic.transcripts:
        parts.append("real transcripts")
    if run.method.traffic.cold_share == 1:
        parts.append("every conversation new")
    if run.stream_interval and not run.obeys_interval:
        parts.append(f"{run.stream_interval}-token chunks")
    return ", ".join(parts)


def settings_line(settings: FrontendSettings) -> str:
    parts = [
        "one port" if settings.one_port else f"{settings.processes} process{'es' * (settings.processes > 1)}"
    ]
    if (cache := settings.cache_mib_per_core) is not None:
        parts.append(f"{cache} MiB of cache a core" if cache else "no cache")
    parts += ["heap kept"] * bool(settings.keep_heap) + ["replica sync"] * settings.replica_sync
    return ", ".join([*parts, *(settings.flags or ())])


def handover_warning(step: StepSummary) -> str | None:
    """Say so if stock Dynamo, and not GraphTok, served enough of a step's requests to affect its figures."""
    if step.handed_over_share <= HIGH_HANDOVER_SHARE:
        return None
    reasons = ", ".join(step.handover_reasons)
    return f"{step.handed_over_share:.0%} of the requests were handed over to stock Dynamo ({reasons})"


def trial_line(trial: Trial) -> str:
    line = (
        f"{trial.rate:.4g} req/s: {trial.verdict}, P99 {trial.ttft_p99_s:.3f} s, "
        f"{trial.requests} requests, {trial.errors} errors"
    )
    if trial.cached_share is not None:
        line += f", {trial.cached_share:.0%} of tokens cached"
    if not trial.valid:
        line += f"; the generator ran {trial.send_delay_p99_s:.2f} s late and needs more cores or --processes"
    details = [f"{count} x {text}" for text, count in trial.error_messages.items()]
    if trial.engine_shares:
        details.append(
            "engines: " + ", ".join(f"{name} {share:.0%}" for name, share in trial.engine_shares.items())
        )
    return "\n  ".join(filter(None, [line, *details, handover_warning(trial)]))
