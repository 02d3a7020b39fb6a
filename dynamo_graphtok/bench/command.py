"""Run the cases for each model, and print each one's table as it ends."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import itertools
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.inputs.requests import read_requests
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.text import Ids

from . import cases, contenders, report
from .contenders import REFERENCE, REPAIR, BenchEngine
from .corpora import DEFAULT_NAMES, DESCRIPTIONS, Corpora
from .report import BenchRun, Loaded
from .timing import Case, Result, call, measure

Plan = list[tuple[str, int | None]]  # (corpus, tokens)
_RECORDED_SAMPLES = 50


def _check(args: argparse.Namespace) -> None:
    """Refuse bad arguments before the timing starts, not minutes into it."""
    for pattern in args.engines:
        if not contenders.matching([pattern]):
            raise InputError(f"no engine is called {pattern!r}; there are {', '.join(contenders.NAMES)}")
    for path in args.files:
        path.stat()
    if args.requests:
        read_requests(args.requests)
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"cannot write {path}: name a file in a folder that exists")
    if args.plot and args.plot.suffix not in (".png", ".svg"):
        raise InputError("--plot takes a .png or .svg file")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: install dynamo-graphtok[bench]")


def _run_case(
    case: Case, reference: BenchEngine, others: list[BenchEngine], args: argparse.Namespace
) -> list[Result]:
    others = [engine for each in others if (engine := each.for_corpus(case.corpus))]
    reference = reference.for_corpus(case.corpus) or reference
    first = call(reference, (case.arguments or case.texts)[0])
    expected = reference.ids(first.output)
    gc.collect()
    results = [measure(contender, case, expected, args.seconds) for contender in others]
    if REFERENCE in contenders.matching(args.engines) and case.corpus != "documents":  # it takes minutes
        results.append(measure(reference, case, expected, args.seconds, first))
    for row in results:  # the first engine counts the ids of the most texts
        row.tokens = results[0].tokens or row.tokens
    return results


def _ids(tokenizer: Tokenizer, texts: list[Any]) -> list[Ids]:
    """Encode into ordinary memory, so that no pinned block stays lent while other calls are timed."""
    return [tokenizer.encode(text, False).copy() for text in texts]


def _run_whole_step(
    name: str,
    corpus: str,
    tokens: int | None,
    source: cases.Texts,
    engines: list[BenchEngine],
    args: argparse.Namespace,
) -> list[Result]:
    """Raises `ImportError` without the frontend's packages, and `ValueError` if there is nothing to time."""
    from . import whole_step

    template = whole_step.load_template(name)
    if corpus == "recorded":
        longest = max(read_requests(args.requests), key=lambda request: len(str(request)))
        requests, size = (
            [longest] * (1 + min(args.samples, _RECORDED_SAMPLES)),
            f"{len(longest['messages'])} messages",
        )
    else:
        requests = list(map(whole_step.synthetic_request, source.tool_results(tokens, args.samples)))
        size = cases.label(corpus, tokens)
    if len(requests) < 2:
        raise ValueError("too little text")
    turns = [whole_step.two_turns(request, number) for number, request in enumerate(requests)]
    del requests
    gc.collect()
    results = [
        result
        for engine in engines
        if engine.tokenizer and not engine.takes_str
        for result in whole_step.measure_steps(name, size, engine.name, engine.tokenizer, template, turns)
    ]
    return sorted(results, key=lambda result: whole_step.STEPS.index(result.corpus))


def _run_model(name: str, plan: Plan, args: argparse.Namespace, run: BenchRun) -> Iterator[list[Result]]:
    """Yield each case's results, or an empty list where the corpus has too little text."""
    wanted = contenders.matching(args.engines).__contains__
    start = time.perf_counter()
    with Tokenizer.from_pretrained(name, args.device, gpu_min_bytes=0, cache_bytes=0) as best:
        run.models.append(Loaded(name, time.perf_counter() - start, best.stats().gpu_memory_bytes))
        model, notes = best.model, run.notes
        if not best.engines.gpu:
            notes.append(f"{name}: no GPU figures: {best.stats().detail}")
        peers, absent = contenders.peers(model, wanted, args.tokenizers_1)
        notes += [f"{name}: no figures for {peer}: {why}" for peer, why in absent.items()]
        engines, reference = contenders.ours(best, wanted) + peers, contenders.reference(model)
        source = cases.Texts(model, Corpora(model.spec.vocab if model.spec else (), args.files))
        texts: list[Any]
        for corpus, tokens in plan:
            if corpus in ("request", "recorded"):
                try:
                    yield _run_whole_step(name, corpus, tokens, source, engines, args)
                except (ImportError, ValueError) as error:
                    notes.append(f"{name}: no figures for {corpus}: {error}")
                    yield []
                continue
            extra = []
            if corpus == "append":
                conversations = args.conversations if wanted(REPAIR) else 1 + args.samples
                texts, cached = source.next_turns(tokens, args.samples, conversations)
                extra = [contenders.of_tokenizer(REPAIR, cached)] if wanted(REPAIR) else []
                del cached
            elif corpus == "batch":
                texts = source.batches(tokens, args.samples)
            elif corpus == "documents":
                texts = source.documents(tokens, args.samples)
            else:
                texts = source.fresh(corpus, tokens, args.samples)
            size = cases.label(corpus, tokens)
            if len(texts) < 2:
                notes.append(f"{name}: too little text for {corpus} at {size}")
                yield []
            else:
                ids = _ids(best, texts) if corpus == "decode" else None
                # A repair goes first: it shares its CPU engine, and so a word cache, with graphtok-cpu.
                yield _run_case(Case(name, corpus, size, texts, ids), reference, extra + engines, args)


def bench(args: argparse.Namespace) -> bool:
    """Run the benchmark that `args` describes. Returns False if this tokenizer gave wrong ids."""
    _check(args)
    corpora = [
        *(args.corpus or ([] if args.files or args.requests else DEFAULT_NAMES)),
        *(["files"] if args.files else []),
    ]
    plan: Plan = [
        (corpus, tokens) for corpus in corpora for tokens in args.tokens or cases.default_sizes(corpus)
    ]
    if args.requests:
        corpora.append("recorded")
        plan.append(("recorded", None))
    run = BenchRun(
        machine=report.machine(Options(args.device).ordinal),
        settings={key: getattr(args, key) for key in ("samples", "seconds", "conversations")},
        notes=[f"{corpus}: {DESCRIPTIONS[corpus]}" for corpus in corpora],
    )
    results = run.results
    with tqdm(total=len(plan) * len(args.model), unit="case", leave=False, disable=None) as progress:
        for name in args.model:
            progress.set_description(name)
            for rows in _run_model(name, plan, args, run):
                if rows:
                    results += rows
                    for _, of_one_corpus in itertools.groupby(rows, lambda row: row.corpus):
                        progress.write(report.table(list(of_one_corpus)))
                    if args.json:  # after each case, so that a run that is cut short keeps what it has
                        report.write_json(args.json, run)
                progress.update()
    print(report.footer(run))
    if not results:
        raise InputError("nothing was timed")
    if args.plot:
        from .plot import plot

        plot(run, args.plot)
    return not any(row.problem.startswith("wrong") and row.engine in contenders.OURS for row in results)
