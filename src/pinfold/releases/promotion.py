"""`pinfold promote`: releasing a bundle that passed its eval, or by force with a reason."""

import os
from collections.abc import Callable, Sequence

from pinfold.bundles import git, transfer
from pinfold.bundles.project import Project
from pinfold.engine import planner
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import DamageError, UsageError
from pinfold.experiments.evals import evaluation, suites
from pinfold.history.evidence import EvalResult, eval_result
from pinfold.log import logger
from pinfold.records.experiments import Eval
from pinfold.records.releases import Release, ReleaseEvidence
from pinfold.releases.lineage import Lineage
from pinfold.releases.moves import MoveRefused, move_channel
from pinfold.store import Store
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
    """The bundle's first decisive eval. Later ones do not count, or retrying would pass any.

    Where there is none, one is run and shown, unless the promotion is forced.
    """
    path = suites.suite_path(project, flow)
    if force and not path:
        return None
    judge = suites.load(project, store, flow, [pinned.bundle], {})
    evals = evaluation.earlier_evals(store, flow, pinned.bundle.id, judge)
    decisive = next((each for each in evals if each.verdict != "undecided"), None)
    if force:
        return decisive
    sources = [os.path.relpath(str(path), project.root), judge.spec.cases]
    if edited := git.uncommitted(project.root, sources):
        raise MoveRefused(f"{edited[0]} has uncommitted edits, and no release may rest on those")
    if decisive:
        return decisive
    settings = planner.settings_of(project, flow, {})
    record = evaluation.evaluate(store, flow, pinned, judge, settings)
    show(eval_result(record, evals))
    return record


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
) -> Release:
    """Release a bundle. `verdict` may run an eval, so it is called after the cheaper checks."""
    bundle, origin, objections = pinned.bundle, pinned.origin, []
    if origin.dirty:
        objections.append("it has uncommitted edits, so no commit would rebuild it")
    if rollback := Lineage.from_history(history).rolled_back.get(bundle.id):
        objections.append(f"release {rollback.number} rolled it back")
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
    evidence = ReleaseEvidence()
    if judged:
        shown = judged.model_dump(include={"verdict", "pass_rate", "interval"})
        evidence = ReleaseEvidence(eval_id=judged.id, **shown)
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
