"""`pinfold bisect`: the smallest set of changes between two bundles that brings a regression."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pinfold import tables
from pinfold.bundles.bundle import Bundle
from pinfold.errors import UsageError
from pinfold.experiments import ablation, cause_search, changes
from pinfold.experiments.cause_search import Allowance, Question
from pinfold.experiments.changes import Change
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.factors import Factor
from pinfold.experiments.trials import TrialRunner
from pinfold.experiments.variant_trials import Laboratory
from pinfold.experiments.variants import Variant
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.experiments import Attribution
from pinfold.specs import RunSettings
from pinfold.store import Store

_JOINED = " + "
_SCREENED_AT_ONCE = 10
_TELLING_CASES = 5


def bisect(
    store: Store,
    flow: str,
    good: Bundle,
    bad: Bundle,
    judge: Judge,
    allowance: Allowance,
    seed: int,
    settings: RunSettings,
    scratch: Path,
) -> tuple[Attribution, list[Change]]:
    """The record, and the changes that it blames."""
    found = changes.between(good, bad, flow)
    logger.info(
        f"Between them lie {counted(len(found), 'change')}: {allowance.in_words(bad, flow)}"
    )
    ground = changes.common_ground(good, bad).write(scratch / "ground")

    def work(bench: TrialRunner) -> dict[str, Any]:
        laboratory = Laboratory(bench, ground, settings, mixes_code=True)
        factors = _made_runnable(laboratory, [each.factor for each in found])
        cases, screened = _telling_cases(laboratory, factors, judge, allowance, seed)
        question = Question(
            factors,
            cases,
            judge.passes,
            seed,
            replace(allowance, trials=allowance.trials - screened),
            crashes_count=True,
        )
        findings = cause_search.Search(laboratory, question).run()
        findings.other_trials += screened
        return cause_search.described(findings, factors)

    identity = [good.id, bad.id, judge.digest]
    record = ablation.attribute(
        store, "bisect", flow, bad.id, seed, identity, scratch, work, good=good.id
    )
    named = {name for c in record.causes for each in c.factors for name in each.split(_JOINED)}
    return record, [each for each in found if each.factor.name in named]


def _made_runnable(laboratory: Laboratory, factors: list[Factor]) -> list[Factor]:
    """Join changes that only make sense together, such as a new param and its first use."""
    possible = [each for each in factors if each.perturb]
    if obstacle := laboratory.obstacle(*possible):
        raise UsageError(
            f"the bad bundle cannot run at all here, which needs no search: {obstacle}"
        )
    groups = [[each] for each in possible]
    while stuck := next((each for each in groups if laboratory.obstacle(*each)), None):
        others = [each for each in groups if each is not stuck]
        needed = list(others)
        for other in others:
            without = [each for each in needed if each is not other]
            if not laboratory.obstacle(*stuck, *(f for group in without for f in group)):
                needed = without
        groups = [each for each in others if each not in needed]
        groups.append([*stuck, *(factor for group in needed for factor in group)])
    return [*map(_joined, groups), *(each for each in factors if not each.perturb)]


def _joined(group: Sequence[Factor]) -> Factor:
    def perturb(variant: Variant) -> None:
        for each in group:
            assert each.perturb
            each.perturb(variant)

    return replace(group[0], name=_JOINED.join(each.name for each in group), perturb=perturb)


def _telling_cases(
    laboratory: Laboratory, factors: list[Factor], judge: Judge, allowance: Allowance, seed: int
) -> tuple[list[tables.Row], int]:
    """Cases that pass on the good side and fail on the bad, and the trials spent finding them.

    A regression may touch few cases. Luck can choose these, so they count for nothing themselves.
    """
    everything = [each for each in factors if each.perturb]
    rows = random.Random(seed).sample(judge.cases, len(judge.cases))[: allowance.trials // 6]
    telling: list[tables.Row] = []
    tried = 0
    while everything and tried < len(rows) and len(telling) < _TELLING_CASES:
        if allowance.spent(laboratory.bench.usage):
            break
        some = rows[tried : tried + _SCREENED_AT_ONCE]
        sides = [
            laboratory.trial(f"screen {tried}+{len(some)}", side, some) for side in ([], everything)
        ]
        for row in some:
            passed = [not t.breakdown and judge.passes(t.results[row.id]) for t in sides]
            telling += [row] * (passed == [True, False])
        tried += len(some)
    return telling or judge.cases, 2 * tried
