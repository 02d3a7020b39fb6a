"""`graphtok report`: turn results into a sizing report, as HTML, Markdown and JSON, and one chart."""

import argparse

from .. import results
from . import answer, charts, document, sections, sources
from .fleet import Assumptions, Prices, compare

_FLEETS, _GPUS = (1, 8, 64, 256, 1000, 10_000), 1000


def main(args: argparse.Namespace) -> int:
    scenarios = sources.collect(args.results)
    given = {"core": args.core_price, "memory": args.memory_price, "gpu": args.gpu_price}
    gpus = args.gpus or max(args.fleets or [_GPUS])
    assumptions = Assumptions(
        gpus=gpus,
        rate_per_gpu=args.rate_per_gpu,
        kv_tokens_per_gpu=args.kv_tokens_per_gpu,
        headroom=args.headroom,
        fleets=sorted({gpus, *(args.fleets or _FLEETS)}),
        prices=Prices(**{name: price for name, price in given.items() if price is not None}),
        placeholder_prices=[name for name, price in given.items() if price is None],
        currency=args.currency,
        gpu_billing=args.gpu_billing,
    )
    blocks = sections.build(scenarios, assumptions)
    out = args.out or (args.results[0] if args.results[0].is_dir() else args.results[0].parent)
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.html").write_text(document.html(args.title, blocks), encoding="utf-8")
    (out / "report.md").write_text(document.markdown(args.title, blocks), encoding="utf-8")
    (out / "capacity.svg").write_text(charts.overview(scenarios), encoding="utf-8")
    data = [
        {
            "scenario": scenario.name,
            "frontends": [
                scenario.record(finding, assumptions.rate_per_gpu) for finding in scenario.findings
            ],
            "fleets": [compare(scenario, gpus, assumptions).record() for gpus in assumptions.fleets],
        }
        for scenario in scenarios
    ]
    report = {"format": results.FORMAT, "kind": "report", "assumptions": assumptions, "scenarios": data}
    results.write(out / "report.json", report)
    print(answer.headline(scenarios[0], assumptions))
    print(out / "report.html")
    return 0
