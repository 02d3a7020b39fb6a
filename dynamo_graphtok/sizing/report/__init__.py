"""`graphtok report`: results in, one page out, as HTML, Markdown and JSON."""

import argparse
import dataclasses

from .. import files, results
from . import document, findings, sections
from .fleet import Assumptions, Prices, compare


def main(args: argparse.Namespace) -> int:
    scenarios = findings.collect(args.results)
    given = {"core": args.core_price, "memory": args.memory_price, "gpu": args.gpu_price}
    prices = Prices(**{name: price for name, price in given.items() if price is not None})
    assumptions = Assumptions(
        rate_per_gpu=args.rate_per_gpu,
        headroom=args.headroom,
        fleets=sorted(set(args.fleets)),
        prices=prices,
        placeholder_prices=[name for name, price in given.items() if price is None],
        currency=args.currency,
        whole_gpus=args.gpu_billing == "whole",
    )
    blocks = sections.build(scenarios, assumptions)
    out = args.out or (args.results[0] if args.results[0].is_dir() else args.results[0].parent)
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.html").write_text(document.html(args.title, blocks), encoding="utf-8")
    (out / "report.md").write_text(document.markdown(args.title, blocks), encoding="utf-8")
    data = [
        {
            "scenario": scenario.name,
            "frontends": [finding.record(assumptions.rate_per_gpu) for finding in scenario.findings],
            "fleets": [compare(scenario, gpus, assumptions).record() for gpus in assumptions.fleets],
        }
        for scenario in scenarios
    ]
    report = {"format": results.FORMAT, "kind": "report", "assumptions": dataclasses.asdict(assumptions)}
    files.write_json(out / "report.json", report | {"scenarios": data})
    print(sections.headline(scenarios[0], assumptions))
    print(out / "report.html")
    return 0
