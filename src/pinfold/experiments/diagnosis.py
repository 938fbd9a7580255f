"""`pinfold diagnose`: finding the cause of a run's failures by running them again."""

from pinfold import cache
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.engine import inputs
from pinfold.environments import lockfile, mismatches, overlays
from pinfold.errors import UsageError
from pinfold.experiments import diagnosis_budget
from pinfold.experiments.diagnosis_trials import (
    MAX_CASE_ROWS,
    MAX_PAIRS,
    WAVE_SIZE,
    DiagnosisTrials,
    TrialArm,
)
from pinfold.experiments.shifts.monitors import COMPUTED
from pinfold.experiments.trials import TrialRunner, run_experiment
from pinfold.history.flow_shape import output_policies
from pinfold.log import logger
from pinfold.recording.reader import Recording
from pinfold.records.diagnoses import Diagnosis, DiagnosisVerdict, TrialSummary
from pinfold.records.runs import StepSummary, base_name
from pinfold.store import evidence, runs

_Result = tuple[DiagnosisVerdict, str]

_MOSTLY = 0.5
_CLEARLY_BETTER = 0.25
_NOISE_SHARE = 0.25
"""The share of lost pairs that may be noise, where new rules explain the rest."""


def diagnose(run: runs.Run, known_good: str | None) -> Diagnosis:
    run.check_over()
    if run.status == "succeeded" and run.end and run.end.counts.accepted == run.end.counts.total:
        raise UsageError(
            f"every item of run {run.id} was accepted; there is nothing to diagnose. To compare a "
            "release's outputs with the known-good one's: pinfold watch"
        )
    store, plan, new_id = run.folder.store, run.plan, runs.new_id()

    def work(runner: TrialRunner) -> Diagnosis:
        trials = DiagnosisTrials(runner, run, *arms)
        same, good = trials.same, trials.good
        if budget := diagnosis_budget.spent_budget(run):
            verdict, finding, new_rules = diagnosis_budget.judge(trials, budget)
        else:
            verdict, finding = _judge(trials)
            new_rules = _new_rules(same, good, plan.flow) if good and verdict == "release" else []
        if verdict == "transient" and run.erased and not (run.end and run.end.results):
            verdict, finding = "undecided", "the items that are left pass, and others were erased"
        if verdict == "transient" and (short := _lacked_its_lock(run, same.bundle)):
            verdict, finding = (
                "environment",
                f"it passes on its lock, and in the run {short}",
            )
        return Diagnosis(
            **evidence.header(new_id, plan.flow, plan.bundle_id),
            usage=runner.usage,
            run_id=run.id,
            attempt=run.start.attempt,
            known_good=known_good,
            verdict=verdict,
            finding=finding,
            same=same.summary,
            good=good.summary if good else TrialSummary(),
            control=trials.control.summary,
            drift=trials.drift() if verdict not in ("release", "transient") else [],
            new_rules=list(new_rules),
        )

    with cache.scratch() as scratch:
        bundle_ids = filter(None, (plan.bundle_id, known_good))
        arms = [TrialArm(transfer.materialise(store, each, scratch / each)) for each in bundle_ids]
        most = MAX_PAIRS * len(arms) + WAVE_SIZE
        logger.info(f"Diagnosing run {run.id}, in at most {most} trials")
        return evidence.add(store, run_experiment("diagnose", new_id, plan.flow, store, work))


def _judge(trials: DiagnosisTrials) -> _Result:
    same, good = trials.same, trials.good
    if reason := _unreproducible(trials.run):
        return "undecided", reason
    if trials.run.erased and not trials.has_failed_cases():
        return "undecided", "items have been erased from the run, and none that failed is left"
    if not trials.failed:
        if trials.has_failed_cases():
            return "undecided", f"each group that failed has over {MAX_CASE_ROWS} rows to try again"
        steps = ", ".join(step.name for step in _failing_steps(trials.run))
        if steps and trials.run.end and trials.run.end.results:
            return "undecided", f"every case was accepted, and only a summary or part not: {steps}"
        trials.run_startup()
        return _judge_start(same, good)
    if trials.run_failed().worse:
        if _is_service_down(trials):
            return "environment", "a service is down that only this bundle uses"
        return "release", "this bundle fails on these items where the known-good one passes"
    if same.rate > _MOSTLY and not (good and good.rate - same.rate > _CLEARLY_BETTER):
        return "transient", "the items that failed pass now"
    if good and good.rate > _MOSTLY:
        return "undecided", "this bundle did worse than the known-good one, but it may be chance"
    return _input_or_environment(trials)


def _lacked_its_lock(run: runs.Run, bundle: Bundle) -> str:
    """Which of the packages that the trials had were not the run's."""
    if not (overlays.enabled() and run.plan.input.read):
        return ""
    return mismatches.shortfall(lockfile.read(bundle.root), run.start.environment.distributions)


def _unreproducible(run: runs.Run) -> str | None:
    """Why no trial can reproduce the failure, if so: trials are small and take no action."""
    for outcome in Recording.of(run).outcomes() if run.status == "failed" else ():
        if outcome.failure and outcome.failure.kind == "stopped":
            return f"no trial can show this: {outcome.failure.message}"
    failing = {step.kind for step in _failing_steps(run)}
    return "only its actions failed, and trials take none" if failing == {"action"} else None


def _failing_steps(run: runs.Run) -> list[StepSummary]:
    """Those that stopped an item which no later step rescued."""
    return [
        step
        for step in (run.end.steps if run.end else ())
        if step.counts.total - step.counts.accepted
        > (step.escalation.rescued if step.escalation else 0)
    ]


def _judge_start(same: TrialArm, good: TrialArm | None) -> _Result:
    def reaches_input(arm: TrialArm) -> bool:
        return all(reason.startswith(inputs.UNREADABLE) for reason in arm.reasons)

    if any(same.passed):
        return "transient", "the flow starts now"
    # The input may be out of this machine's reach, which does not excuse a failed import.
    if good and (all(good.passed) or (reaches_input(good) and not reaches_input(same))):
        return "release", "only this bundle fails to start"
    if reaches_input(same):
        return "input", "the input cannot be read"
    if good is None:
        return "undecided", "it fails to start, and there is no known-good bundle to compare"
    return "environment", "the known-good bundle fails to start too"


def _is_service_down(trials: DiagnosisTrials) -> bool:
    """Whether items that this bundle once passed now get errors, which it cannot have caused."""
    earlier, same = trials.last_success, trials.same
    has_run = same.error_rate > _MOSTLY and earlier and earlier.plan.bundle_id == same.bundle.id
    # An eval shows less: that its services were there, but not that its code copes with this input.
    if not (has_run or (same.outage_rate > _MOSTLY and trials.has_passed_an_eval())):
        return False
    trials.run_controls()
    return trials.control.error_rate > _MOSTLY


def _input_or_environment(trials: DiagnosisTrials) -> _Result:
    if trials.last_success and trials.share_passed_before() > _MOSTLY:
        return "environment", f"the items that fail now passed in run {trials.last_success.id}"
    trials.run_controls()
    if trials.control.rate > _MOSTLY:
        return "input", "these items fail again, while items that passed before still do"
    if trials.control.failures:
        return "environment", "items that passed before fail too"
    if trials.same.bad_input_rate > _MOSTLY:
        return "input", "these items are unreadable or too large"
    if trials.same.error_rate > _MOSTLY:
        return "environment", "the items are errored, not rejected: a service is down"
    return "undecided", "the items fail again, and none has ever passed to compare them with"


def _new_rules(same: TrialArm, good: TrialArm, flow: str) -> list[str]:
    """The rules that the known-good bundle lacks, where they alone caused the new failures."""
    old = _rules(good.bundle, flow).values()
    added = {name for name, content in _rules(same.bundle, flow).items() if content not in old}
    pairs = zip(same.failures, good.passed, strict=True)
    lost = [failure.rules for failure, passed_before in pairs if failure and passed_before]

    def is_new(rule: str) -> bool:
        step, _, name = rule.partition(".")
        agent = base_name(step)
        return f"{agent if agent in same.bundle.catalog.agents else COMPUTED}.{name}" in added

    explained = [rules for rules in lost if rules and all(map(is_new, rules))]
    if len(explained) < (1 - _NOISE_SHARE) * len(lost):
        return []
    return sorted({rule for rules in explained for rule in rules})


def _rules(bundle: Bundle, flow: str) -> dict[str, object]:
    """Each rule's condition, by name. Another name or message does not make a rule new."""
    found: dict[str, object] = {}
    catalog = bundle.catalog
    judged = [(agent, catalog.policy_of(agent)) for agent in catalog.agents]
    judged += [(COMPUTED, catalog.policies[name]) for name in output_policies(bundle, flow)]
    for agent, policy in judged:
        for rules in (policy.rules, *policy.tool_rules.values()):
            found |= {f"{agent}.{name}": rule.require for name, rule in rules.items()}
        found |= {f"{agent}.{name}": check for name, check in policy.checks.items()}
    return found
