"""`pinfold promote`: releasing a bundle that passed its eval, or by force with a reason."""

import os
from collections.abc import Callable, Sequence

from pinfold.bundles import git, output_fields, transfer
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import Project
from pinfold.engine import planner
from pinfold.engine.planner import PinnedBundle
from pinfold.environments import lockfile, mismatches, overlays
from pinfold.environments.installer import BuildFailed
from pinfold.errors import DamageError, UsageError, suggest
from pinfold.experiments.evals import evaluation, suites
from pinfold.history.evidence import EvalResult, eval_result
from pinfold.log import logger
from pinfold.records.evals import Eval
from pinfold.records.releases import Release, ReleaseEvidence
from pinfold.releases.lineage import ReleaseLineage
from pinfold.releases.moves import MoveRefused, move_channel
from pinfold.store import Store, runs
from pinfold.store.audit import Audit


def find_or_run_eval(
    store: Store,
    project: Project,
    flow: str,
    pinned: PinnedBundle,
    show: Callable[[EvalResult], None],
    *,
    force: bool,
) -> Eval | None:
    """The first decisive eval on the lock's packages. No later one, or retrying would pass any.

    Where there is none, one is run and shown, unless the promotion is forced.
    """
    if force and not suites.suite_path(project, flow):
        return None
    judge = suites.load(project, store, flow, [pinned.bundle], {})
    evals = evaluation.earlier_evals(store, flow, pinned.bundle.id, judge)
    lock = lockfile.read(pinned.bundle.root)
    decided = (each for each in evals if each.verdict != "undecided")
    decisive = next((each for each in decided if _ran_on(lock, each, store)), None)
    if force:
        return decisive
    sources = [os.path.relpath(each, project.root) for each in judge.sources] + [judge.spec.cases]
    if edited := git.uncommitted(project.root, sources):
        raise MoveRefused(f"{edited[0]} has uncommitted edits, and no release may rest on those")
    if decisive:
        return decisive
    settings = planner.settings_of(project, flow, {})
    record = evaluation.evaluate(store, flow, pinned, judge, settings)
    show(eval_result(record, evals))
    return record


def _ran_on(lock: lockfile.Lock, record: Eval, store: Store) -> bool:
    """Whether an eval had the lock's packages, as the record of one of its trials shows."""
    folders = (runs.RunFolder(store, each) for case in record.cases for each in case.runs)
    for folder in folders:
        if attempt := folder.attempts():
            return not mismatches.shortfall(lock, folder.start(attempt).environment.distributions)
    return record.verdict == "fail"  # `gc` has taken the trials, which must not pardon a bundle.


def _environment_objection(bundle: Bundle) -> str | None:
    """Why the bundle cannot be tried here on the packages that it names, if it cannot."""
    lock = lockfile.read(bundle.root)
    try:
        packages = overlays.packages(overlays.for_bundle(bundle.root))
    except BuildFailed as error:
        return str(error)
    if short := mismatches.shortfall(lock, packages):
        return f"--env current does not try its {lock.name}: {short}"
    if unusable := mismatches.overruled(lock):
        return f"Pinfold cannot run on its {lock.name}: {mismatches.describe(unusable, packages)}"
    return None


def _check_shift_fields(bundle: Bundle, fields: Sequence[str]) -> None:
    known = {name for each in output_fields.of_bundle(bundle).values() for name in each}
    known |= {name for policy in bundle.catalog.policies.values() for name in policy.monitor}
    for name in fields:
        if name not in known:
            raise UsageError(
                f'--accept-shift: "{name}" is no enumerated output field; {suggest(name, known)}'
            )


def promote(
    store: Store,
    flow: str,
    channel: str,
    pinned: PinnedBundle,
    history: Sequence[Release],
    verdict: Callable[[], Eval | None],
    *,
    force: bool,
    reason: str | None,
    accepted_shifts: Sequence[str] = (),
) -> Release:
    """Release a bundle. `verdict` may run an eval, so it is called after the cheaper checks."""
    bundle, origin, objections = pinned.bundle, pinned.origin, []
    _check_shift_fields(bundle, accepted_shifts)
    if origin.dirty:
        objections.append("it has uncommitted edits, so no commit would rebuild it")
    if rollback := ReleaseLineage.from_history(history).rolled_back.get(bundle.id):
        objections.append(f"release {rollback.number} rolled it back")
    if objection := _environment_objection(bundle):
        objections.append(objection)
        if force:
            logger.warning(objection)
    judged = verdict() if force or not objections else None
    if judged and judged.verdict != "pass":
        word = "failed" if judged.verdict == "fail" else "is undecided"
        objections.append(f"its eval {word}: {judged.meaning}")
    elif force and not judged:
        objections.append("it has no verdict on this suite")
    if objections and not force:
        refusal = MoveRefused(
            f"bundle {bundle.id[:12]} was not promoted: {'; '.join(objections)}. To promote it "
            'all the same: --force --reason "why"'
        )
        if judged and judged.exit_status > 3:
            refusal.exit_status = judged.exit_status
        raise refusal
    evidence = ReleaseEvidence(accepted_shifts=list(accepted_shifts))
    if judged:
        shown = judged.model_dump(include={"verdict", "pass_rate", "interval"})
        evidence = evidence.model_copy(update={"eval_id": judged.id, **shown})
    live = history[-1] if history else None
    with transfer.publishing(bundle, store, pinned.neighbour):
        audit = Audit(store)
        audit.bundle(bundle.id)
        if damage := audit.problems:
            raise DamageError(f"{damage[0]}, so it was not promoted; try: pinfold verify --repair")
        return move_channel(
            store, flow, channel, live, "promote", bundle.id, origin, reason, evidence, objections
        )


def tag(project: Project, release: Release) -> str | None:
    """Tag the release's commit, so that it survives a rebase. A failure is only a warning."""
    if release.commit is None:
        return None
    name = f"pinfold/{release.flow}/{release.channel}/{release.number}"
    try:
        git.run(project.root, "-c", "tag.gpgSign=false", "tag", name, release.commit)
    except UsageError as error:
        logger.warning(f"the commit was not tagged: {error}")
        return None
    return name
