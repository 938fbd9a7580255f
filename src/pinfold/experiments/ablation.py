"""`pinfold ablate`: which factors carry a suite's pass rate, or the outcome of a run's items."""

import heapq
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold import hashes, tables
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.engine import inputs, outputs
from pinfold.errors import UsageError, suggest
from pinfold.experiments import cause_search, factors, forks, variant_trials
from pinfold.experiments import trials as benches
from pinfold.experiments.cause_search import Allowance, Question
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.trials import Trial, TrialRunner
from pinfold.experiments.variant_trials import Laboratory, Line
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.records.experiments import Attribution
from pinfold.records.recording import Call
from pinfold.specs import Factors, RunSettings
from pinfold.store import Store, evidence, runs

_MOST_ITEMS = 1000


def recorded(
    run: runs.Run, item: str | None, fields: Sequence[str], scratch: Path
) -> tuple[list[tables.Row], Callable[[Line], bool], Trial]:
    """A run's items as cases, a judge that compares with its results, and the run as a donor."""
    run.download_results(results := scratch / "recorded.jsonl")
    pairs = zip(inputs.stored_rows(run, scratch), outputs.read_results(results), strict=True)
    wanted = (pair for pair in pairs if pair[0].id == item or (not item and not pair[1]["error"]))
    draw = random.Random(run.id).random
    kept = heapq.nsmallest(_MOST_ITEMS, wanted, key=lambda _: draw())
    if not kept:
        raise UsageError(
            f'run {run.id} has no item "{item}"'
            if item
            else f"run {run.id} has no item with a result"
        )
    lines = {row.id: line for row, line in kept}
    known = {
        name
        for line in lines.values()
        for agent, output in (line["earlier"] | {line["agent"]: line["output"] or {}}).items()
        for key in output
        for name in (key, f"{agent}.{key}")
    }
    for name in (each for each in fields if each not in known):
        raise UsageError(f'no output of run {run.id} has "{name}"; {suggest(name, known)}')
    donor = Trial(run.id, steps=tuple(step.name for step in run.end.steps) if run.end else ())
    return [row for row, _ in kept], variant_trials.agreement(lines, fields), donor


@dataclass(frozen=True)
class Subject:
    """What is to be explained: a flow's cases, and what it is for one of them to pass."""

    flow: str
    bundle: Bundle
    settings: RunSettings
    cases: list[tables.Row]
    passes: Callable[[Line], bool]
    judged_by: object
    """Tells this question from another with the same factors and seed."""
    donor: Trial | None = None
    calls: Sequence[Call] = ()


def of_suite(flow: str, bundle: Bundle, settings: RunSettings, judge: Judge) -> Subject:
    return Subject(flow, bundle, settings, judge.cases, judge.passes, [judge.digest])


def of_run(
    run: runs.Run, settings: RunSettings, item: str | None, fields: Sequence[str], scratch: Path
) -> Subject:
    bundle = transfer.materialise(run.folder.store, run.plan.bundle_id, scratch / "bundle")
    cases, agrees, donor = recorded(run, item, fields, scratch)
    calls = forks.calls_of(run, item) if item else []
    judged_by = [run.id, item, list(fields)]
    return Subject(run.plan.flow, bundle, settings, cases, agrees, judged_by, donor, calls)


def ablate(
    store: Store,
    subject: Subject,
    declared: Factors,
    only: Sequence[str],
    must_vary: Iterable[str],
    allowance: Allowance,
    seed: int,
    scratch: Path,
) -> Attribution:
    flow, bundle, donor = subject.flow, subject.bundle, subject.donor
    chosen = factors.chosen(factors.of(bundle, flow, subject.calls), declared, only)
    for name in sorted({*must_vary} - {each.name for each in chosen}):
        raise UsageError(f"{name} is set, but not among the factors to vary; add: --factor {name}")
    logger.info(f"Varying {counted(len(chosen), 'factor')}: {allowance.in_words(bundle, flow)}")
    # A run's own results cannot be improved on, and a suite's pass rate can.
    question = Question(
        chosen, subject.cases, subject.passes, seed, allowance, seeks_gains=not donor, donor=donor
    )

    def work(bench: TrialRunner) -> dict[str, Any]:
        findings = cause_search.Search(Laboratory(bench, bundle, subject.settings), question).run()
        return cause_search.described(findings, chosen)

    identity = [bundle.id, subject.judged_by, [(each.name, each.how) for each in chosen]]
    run_id = donor.run_id if donor else None
    return attribute(store, "ablate", flow, bundle.id, seed, identity, scratch, work, run_id=run_id)


def attribute(
    store: Store,
    kind: Any,
    flow: str,
    bundle_id: str,
    seed: int,
    identity: object,
    scratch: Path,
    work: Callable[[TrialRunner], dict[str, Any]],
    **fields: Any,
) -> Attribution:
    """The same question and seed are the same experiment, so asking again resumes it."""
    experiment = hashes.digest([kind, flow, identity, seed])[:16]
    logger.info(f"If this is interrupted, give the same command with: --seed {seed}")

    def recorded_work(bench: TrialRunner) -> Attribution:
        found = work(bench)
        known = {"id": experiment, "flow": flow, "bundle_id": bundle_id, "kind": kind, "seed": seed}
        return Attribution(
            **known, at=now(), by=runs.user_at_host(), usage=bench.usage, **found, **fields
        )

    record = benches.run_experiment(kind, experiment, flow, store, scratch, recorded_work)
    evidence.add(store, record)
    return record
