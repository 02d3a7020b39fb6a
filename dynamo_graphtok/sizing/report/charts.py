"""Draw charts as inline SVG and CSS, so that the page needs no script and no network."""

import math
from collections.abc import Sequence
from html import escape

from ..options import FRONTENDS
from ..results import PASS
from .document import Figures, stylesheet
from .findings import Finding, ScenarioFindings
from .fleet import Assumptions, FleetComparison
from .formats import UNKNOWN, counted, held, lead, money, number, seconds

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 280, 54, 20, 12, 42
_OVERVIEW_WIDTH, _LONGEST_BAR, _ROW = 760, 400, 18
_LINE = 12  # the height of a label


def _series(finding: Finding, scenarios: Sequence[ScenarioFindings]) -> str:
    """Return the CSS class that gives a frontend its colour in every chart."""
    order = dict.fromkeys(
        [*FRONTENDS, *(each.frontend for scenario in scenarios for each in scenario.findings)]
    )
    return f"c{list(order).index(finding.frontend) % 7}"


def _fastest_first(scenario: ScenarioFindings) -> list[Finding]:
    return sorted(scenario.findings, key=lambda finding: -(finding.rate or 0))


def _caption(findings: Sequence[Finding]) -> str:
    cores = {finding.cores for finding in findings}
    where = f" on {counted(count, 'core')}" if len(cores) == 1 and (count := cores.pop()) else ""
    return f"Requests a second held{where}"


def overview(scenarios: Sequence[ScenarioFindings]) -> str:
    """Draw every capacity on one scale, as an SVG file. Traffic that was only probed has none."""
    findings = [finding for scenario in scenarios for finding in scenario.findings]
    scale = _LONGEST_BAR / max(finding.rate or 1e-9 for finding in findings)
    title = f"{_caption(findings)}, with 99% of first tokens within {seconds(scenarios[0].target)}"
    marks, y = [f'<text class="strong" x="12" y="22">{title}</text>'], 30
    for scenario in scenarios:
        if not scenario.has_trials:
            continue
        y += _ROW + 6
        marks.append(f'<text class="strong" x="12" y="{y}">{escape(scenario.name)}</text>')
        for finding in _fastest_first(scenario):
            y, length = y + _ROW, (finding.rate or 0) * scale
            ratio = lead(scenario, finding)
            value = held(finding) if ratio == UNKNOWN else f"{held(finding)} ({ratio})"
            marks.append(
                f'<text x="12" y="{y}">{escape(finding.name)}</text>'
                f'<rect class="{_series(finding, scenarios)}" x="170" y="{y - 11}" '
                f'width="{length:.1f}" height="14"/><text x="{176 + length:.1f}" y="{y}">{value}</text>'
            )
    size = f'viewBox="0 0 {_OVERVIEW_WIDTH} {y + _ROW}" width="{_OVERVIEW_WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" class="overview" {size}><style>{stylesheet()}</style>'
    return "\n".join([opening, *marks, "</svg>\n"])


def capacities(scenario: ScenarioFindings, fleet: FleetComparison, assumptions: Assumptions) -> Figures:
    """Draw a bar for each frontend's capacity, with a whisker for its range, and its cost for the fleet."""
    longest = max((finding.rate_range[1] for finding in scenario.findings if finding.rate), default=1)
    rows = []
    for finding in _fastest_first(scenario):
        value, whisker = "no rate passed" if finding.failed else "no trial", ""
        if finding.rate:
            value = f"<b>{held(finding)} req/s</b>"
            if (priced := fleet.find(finding.frontend)) and priced.cost is not None:
                value += f" · {escape(money(priced.cost, assumptions.currency))} an hour"
            low, high = (rate / longest for rate in finding.rate_range)
            whisker = f'<u style="left:{low:.1%};width:{high - low:.1%}"></u>'
        rows.append(
            f'<div class="bar {_series(finding, [scenario])}">'
            f"<span>{escape(finding.name)}</span><span>{value}</span>"
            f'<i style="--length:{(finding.rate or 0) / longest:.1%}">{whisker}</i></div>'
        )
    return Figures(
        f"<figure><figcaption>{_caption(scenario.findings)}</figcaption>{''.join(rows)}"
        f'<p class="note">Longer is better. Whiskers show the likely range. '
        f"Costs are for {counted(fleet.gpus, 'GPU')}.</p></figure>"
    )


def p99_against_load(scenarios: Sequence[ScenarioFindings]) -> Figures:
    named = {f.name: _series(f, scenarios) for scenario in scenarios for f in scenario.findings}
    keys = "".join(f'<span class="{series}"><i></i>{escape(name)}</span>' for name, series in named.items())
    tried = [scenario for scenario in scenarios if scenario.has_trials]
    keys += "<span>● passed</span><span>○ failed</span><span>- - - target</span>"
    legend = f'<div class="legend">{keys}</div>'
    panels = "".join(
        f"<figure><figcaption>{escape(each.name)}</figcaption>{_p99_chart(each, scenarios)}</figure>"
        for each in tried
    )
    return Figures(f'{legend}<div class="panels">{panels}</div>')


def _p99_chart(scenario: ScenarioFindings, scenarios: Sequence[ScenarioFindings]) -> str:
    trials = [trial for finding in scenario.findings for trial in finding.run.trials]
    waits = [scenario.target, *(max(trial.ttft_p99_s, 1e-3) for trial in trials)]
    low, high = math.floor(math.log10(min(waits) / 1.2)), math.ceil(math.log10(max(waits) * 1.2))
    fastest = max(trial.rate for trial in trials) * 1.04
    decade = 10 ** math.floor(math.log10(fastest / 6))
    step = next(decade * size for size in (1, 2, 5, 10) if decade * size * 6 >= fastest)
    ticks = math.ceil(fastest / step)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def x(rate: float) -> str:
        return f"{_LEFT + (right - _LEFT) * rate / (ticks * step):.1f}"

    def y(wait: float) -> str:
        place = (math.log10(max(wait, 1e-3)) - low) / (high - low)
        return f"{bottom - (bottom - _TOP) * min(max(place, 0), 1):.1f}"

    marks = []
    for wait in (10.0**power for power in range(low, high + 1)):
        marks.append(f'<path class="grid" d="M{_LEFT} {y(wait)}H{right}"/>')
        if abs(float(y(wait)) - float(y(scenario.target))) >= _LINE:  # the target's label goes there
            marks.append(
                f'<text x="{_LEFT - 6}" y="{y(wait)}" dy="4" text-anchor="end">{seconds(wait)}</text>'
            )
    for rate in (step * tick for tick in range(ticks + 1)):
        marks.append(f'<path class="grid" d="M{x(rate)} {_TOP}V{bottom}"/>')
        marks.append(f'<text x="{x(rate)}" y="{bottom + 16}" text-anchor="middle">{number(rate)}</text>')
    marks.append(
        f'<text x="{x(ticks * step / 2)}" y="{_HEIGHT - 6}" text-anchor="middle">requests a second</text>'
    )
    marks.append(f'<path class="target" d="M{_LEFT} {y(scenario.target)}H{right}"/>')
    goal = seconds(scenario.target)
    marks.append(f'<text x="{_LEFT - 6}" y="{y(scenario.target)}" dy="4" class="goal">{goal}</text>')
    for finding in scenario.findings:
        own = sorted(finding.run.trials, key=lambda trial: trial.rate)
        points = " ".join(f"{x(trial.rate)},{y(trial.ttft_p99_s)}" for trial in own)
        marks.append(f'<g class="{_series(finding, scenarios)}"><polyline points="{points}"/>')
        for trial in own:
            least, most = trial.ttft_p99_interval_s
            at, p99 = x(trial.rate), trial.ttft_p99_s
            outcome = "passed" if trial.verdict == PASS else "failed"
            label = f"{finding.name}: {number(trial.rate)} req/s, P99 {seconds(p99)}, {trial.verdict}"
            marks.append(
                f'<path class="interval" d="M{at} {y(least)}V{y(most or trial.ttft_max_s)}"/>'
                f'<circle class="{outcome}" cx="{at}" cy="{y(p99)}" r="4">'
                f"<title>{escape(label)}</title></circle>"
            )
        marks.append("</g>")
    label = escape(f"P99 time to first token against load, {scenario.name}")
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(marks)}</svg>'
