"""Format numbers for a report. A dash stands for what was not measured."""

from .findings import Finding, ScenarioFindings

UNKNOWN = "–"
_BOUND_SIGNS = {"": "", "at least": "≥ ", "at most": "≤ ", "roughly": "≈ "}


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def seconds(value: float) -> str:
    return f"{value:.4g} s" if value >= 0.9995 else f"{value * 1000:.3g} ms"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def times(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.2f}x"


def held(finding: Finding | None) -> str:
    """Format a capacity: with a sign if it is only a lower bound, and as a range after a coarse search."""
    if not (finding and finding.run.trials):
        return UNKNOWN
    if finding.is_coarse and not finding.is_lower_bound:
        return f"{number(finding.rate)}–{number(finding.ceiling)}"
    return "≥ " * bool(finding.rate and finding.is_lower_bound) + number(finding.rate or 0)


def lead(scenario: ScenarioFindings, finding: Finding | None) -> str:
    """Format a frontend's lead over stock with fastokens."""
    if not finding or scenario.lead_range(finding) is None:
        return UNKNOWN
    if scenario.is_tie(finding):
        return "tie"
    return _BOUND_SIGNS[scenario.lead_bound(finding)] + times(scenario.lead(finding))


def money(value: float | None, currency: str) -> str:
    return UNKNOWN if value is None else f"{currency}{value:,.{3 if value < 1 else 2 if value < 100 else 0}f}"


def counted(count: float, noun: str) -> str:
    return f"{number(count)} {noun}{'' if count == 1 else 's'}"
