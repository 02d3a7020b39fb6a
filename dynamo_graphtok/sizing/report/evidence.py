"""The report's measured details: the trials, the CPU that they took, and how they were run."""

from collections.abc import Iterator, Sequence

from ..options import RIVAL
from ..results import CapacityRun, Trial
from ..wording import api_name, settings_line
from ..workload.distributions import MEDIAN_OUTPUT_TOKENS
from . import charts
from .document import Block, Bullets, Paragraph, Table
from .findings import Finding, ScenarioFindings
from .formats import UNKNOWN, counted, number, percent, seconds, times


def _pairs(scenarios: Sequence[ScenarioFindings]) -> list[tuple[ScenarioFindings, Finding]]:
    return [(scenario, finding) for scenario in scenarios for finding in scenario.findings]


def trials(scenarios: Sequence[ScenarioFindings]) -> Iterator[Block]:
    rows = [
        [scenario.name, finding.name, *_trial_cells(trial)]
        for scenario, finding in _pairs(scenarios)
        for trial in sorted(finding.run.trials, key=lambda trial: trial.rate)
    ]
    if rows:
        yield Paragraph(
            "Measured from the scheduled send to the first token, with its 95% interval. A failed request "
            "counts as a timeout. A trial also fails below the target if its backlog grows. The interval "
            "takes samples as independent, which in a queue they are not, so the true one is wider.",
            "note",
        )
        yield charts.p99_against_load(scenarios)
        yield Table(
            ["Traffic", "Frontend", "Req/s", "P99", "95% interval, s", "Samples", "Errors", "Result"], rows
        )


def _trial_cells(trial: Trial) -> list[str]:
    least, most = trial.ttft_p99_interval_s
    interval = f"{number(least)} or more" if most is None else f"{number(least)}–{number(most)}"
    outcome = "; ".join([trial.verdict, *["stopped early"] * trial.stopped_early, *trial.error_messages])
    return [
        number(trial.rate),
        seconds(trial.ttft_p99_s),
        interval,
        f"{trial.requests:,}",
        f"{trial.errors:,}",
        outcome,
    ]


def costs(scenarios: Sequence[ScenarioFindings]) -> Iterator[Block]:
    rows = []
    for scenario, finding in _pairs(scenarios):
        if finding.saturated:
            own, rival = finding.cpu_ms, scenario.find(RIVAL)
            efficiency = times(rival.cpu_ms / own if own and rival and rival.cpu_ms else None)
            figures = [
                finding.cold_cpu_ms,
                finding.bystander_ms("peer"),
                finding.saturated,
                finding.memory_gib,
            ]
            gpu = finding.gpu and f"{percent(finding.gpu.busy)} / {number(finding.gpu.memory_mib / 1024)}"
            rows.append(
                [scenario.name, finding.name, number(own), efficiency, *map(number, figures), gpu or UNKNOWN]
            )
    if rows:
        yield Paragraph(
            "Measured CPU time of the frontend and its child processes, at saturation; stock with "
            "fastokens gets its figure from tuning if that was lower. A peer is a replica or pod that only "
            "follows the others. Memory and GPU use are those of the highest pass; memory is the sum of "
            "resident sizes, caches included.",
            "note",
        )
        header = ["Next turn, ms", "Requests a CPU second, against stock", "Cold step, ms", "A peer, ms"]
        yield Table(["Traffic", "Frontend", *header, "Saturated req/s", "Memory GiB", "GPU busy / GiB"], rows)
    yield Paragraph(
        "How busy each group of cores was at the first rate that failed, or at saturation.", "note"
    )
    rows = [
        [
            scenario.name,
            f.name,
            f.binds,
            *(percent(f.busy(role)) for role in ("frontend", "workers", "generator")),
        ]
        for scenario, f in _pairs(scenarios)
    ]
    yield Table(["Traffic", "Frontend", "Limit", "Frontend cores", "Worker cores", "Locust cores"], rows)
    if splits := [text for finding in scenarios[0].findings if (text := _split(finding, scenarios))]:
        yield Paragraph(f"Inside the frontend at {scenarios[0].name}, extrapolated:", "note")
        yield Bullets(splits)


def _split(finding: Finding, scenarios: Sequence[ScenarioFindings]) -> str | None:
    """Divide a request's CPU between the prompt and the reply, by how it moves with the size of each."""
    base, total = finding.run, finding.cpu_ms
    if not (total and isinstance(base.context, int)):
        return None

    def text(run: CapacityRun) -> tuple[str, str | None]:
        return run.method.traffic.api, run.method.traffic.transcripts

    def chunks(run: CapacityRun) -> float | None:
        fixed = None if run.obeys_interval else run.stream_interval
        return fixed and (run.method.traffic.output_tokens or MEDIAN_OUTPUT_TOKENS) / fixed

    findings = filter(None, (scenario.find(finding.frontend) for scenario in scenarios[1:]))
    others = [(each.run, each.cpu_ms) for each in findings if each.cpu_ms and text(each.run) == text(base)]
    parts, prompt = [], 0.0
    for run, ms in others:
        if isinstance(run.context, int) and run.context != base.context and chunks(run) == chunks(base):
            prompt = min(total, max(0, (ms - total) / (run.context - base.context) * base.context))
            parts.append(
                f"about {percent(prompt / total)} grows with the prompt (parsing, tokenizing, routing)"
            )
            break
    for run, ms in others:
        if run.context == base.context and (own := chunks(base)) and (other := chunks(run)) and other != own:
            streaming = min(total - prompt, max(0, (ms - total) / (other - own) * own))
            parts.append(f"about {percent(streaming / total)} grows with the reply's chunks (streaming)")
            break
    return f"{finding.name}: of {number(total)} ms, {', and '.join(parts)}." if parts else None


def method(scenarios: Sequence[ScenarioFindings]) -> Iterator[Block]:
    yield Paragraph(
        "Rates, times, CPU, memory and GPU use were measured. A capacity is the highest rate that passed, "
        "but no more than the saturated rate. Its range runs from there to the lowest failure or to "
        "saturation, widened by the spread of repeated probes, and two frontends tie when their ranges "
        "overlap. Fleet sizes assume a balancer that spreads conversations as the test did."
    )
    facts = [fact for _, finding in _pairs(scenarios) for fact in enumerate(_facts(finding.run))]
    yield Bullets([text for _, text in sorted(dict.fromkeys(facts), key=lambda fact: fact[0])])
    rows = []
    for scenario, finding in _pairs(scenarios):
        if step := finding.passed or finding.run.saturation or finding.failed:
            live = step.conversations or finding.method.traffic.conversations
            shares = {**step.engine_shares, "handed over": step.handed_over_share}
            engines = ", ".join(f"{name} {percent(share)}" for name, share in shares.items() if share)
            figures = [*map(number, (finding.cores, step.prompt_tokens_mean, live))]
            figures.append(UNKNOWN if step.cached_share is None else percent(step.cached_share))
            rows.append(
                [
                    scenario.name,
                    finding.name,
                    settings_line(finding.run.settings),
                    *figures,
                    engines or UNKNOWN,
                ]
            )
    yield Table(
        [
            "Traffic",
            "Frontend",
            "Settings",
            "Cores",
            "Mean prompt tokens",
            "Live conversations",
            "Cached",
            "Served by",
        ],
        rows,
    )


def _facts(run: CapacityRun) -> list[str]:
    how, machine, traffic = run.method, run.environment, run.method.traffic
    if how.urls:
        server = f"Server: {', '.join(how.urls)}, model {traffic.model}, with whatever workers it has."
    else:
        locust = f"{counted(how.generator_cores or 0, 'core')} more"
        chunks = f"{counted(run.stream_interval or 1, 'token')} a chunk"
        events = "the KV events of caches that hold the live conversations"
        if isinstance(how.kv_cache_tokens, int):
            events = f"the KV events of {number(how.kv_cache_tokens)} cached tokens each"
        tools = "a tool call in each reply" if how.tool_calls else "no tool parser"
        server = (
            f"Server: Dynamo on loopback, with the KV router{' and a shared indexer' * how.shared_indexer}. "
            f"{counted(how.workers, 'scripted worker')} on {counted(how.worker_cores or 0, 'core')} made a "
            f"token every {how.token_ms or 0:g} ms and sent "
            f"{chunks}{' unless asked for more, as vLLM does' * run.obeys_interval}, with "
            f"{events if how.kv_cache_tokens else 'no KV events'} and {tools}. Locust had "
            f"{'the same cores' if how.workers_share_generator_cores else locust}."
        )
    if traffic.requests:
        text = f"requests replayed from {traffic.requests}"
    else:
        source = f" from the turns of {traffic.transcripts}" if traffic.transcripts else ""
        text = f"agent conversations{source}, sized with {traffic.tokenizer}"
        text += f", {traffic.cold_share:.2%} cold steps"
        if isinstance(traffic.context_tokens, int):
            text += f", {traffic.output_tokens or MEDIAN_OUTPUT_TOKENS} output tokens"
    spread = "each conversation stays on one replica" if traffic.affinity == "sticky" else "no affinity"
    hardware = ", ".join(
        filter(None, [machine.cpu, counted(machine.cores, "core"), f"{machine.memory_gib} GiB", machine.gpu])
    )
    return [
        server,
        f"Traffic: {api_name(traffic)}; {text}; {spread}; open-loop arrivals ({how.arrivals}); seed "
        f"{traffic.seed}.",
        f"{'Load generator' if how.urls else 'Machine'}: {hardware}; {machine.date}.",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in machine.versions.items()) + ".",
    ]
