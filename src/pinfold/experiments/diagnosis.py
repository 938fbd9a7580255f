"""`pinfold diagnose`: what is to blame for a run's failures, judged by trying them again."""

from pathlib import Path

from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.engine import inputs
from pinfold.errors import UsageError
from pinfold.experiments import trials as benches
from pinfold.experiments.diagnosis_trials import MOST_PAIRS, ROUND, Inquiry, Side
from pinfold.experiments.trials import TrialRunner
from pinfold.log import logger
from pinfold.recording.reader import Recording
from pinfold.records.encoding import now
from pinfold.records.experiments import Blamed, Diagnosis, Tried
from pinfold.store import evidence, runs

Finding = tuple[Blamed, str]

_MOSTLY = 0.5
_CLEARLY_BETTER = 0.25
_STRAYS = 0.25
"""The share of lost pairs that may be noise, where new rules explain the rest."""


def diagnose(run: runs.Run, known_good: str | None, scratch: Path) -> Diagnosis:
    if run.status == "running":
        raise UsageError(f"run {run.id} is still running; wait for it to end")
    if run.status == "succeeded" and run.end and run.end.counts.accepted == run.end.counts.total:
        raise UsageError(
            f"every item of run {run.id} was accepted, so there is nothing to diagnose"
        )
    store, plan, identity = run.folder.store, run.plan, runs.new_id()
    sides = [
        Side(transfer.materialise(store, bundle_id, scratch / bundle_id))
        for bundle_id in filter(None, (plan.bundle_id, known_good))
    ]
    logger.info(f"Diagnosing run {run.id}, in at most {MOST_PAIRS * len(sides) + ROUND} trials")

    def work(bench: TrialRunner) -> Diagnosis:
        inquiry = Inquiry(bench, run, *sides)
        verdict, finding = _judge(inquiry)
        same, good = inquiry.same, inquiry.good
        return Diagnosis(
            id=identity,
            flow=plan.flow,
            bundle_id=plan.bundle_id,
            at=now(),
            by=runs.user_at_host(),
            usage=bench.usage,
            run_id=run.id,
            attempt=run.start.attempt,
            known_good=known_good,
            verdict=verdict,
            finding=finding,
            same=same.tried,
            good=good.tried if good else Tried(),
            control=inquiry.control.tried,
            drift=inquiry.drift() if verdict not in ("release", "transient") else [],
            new_rules=_new_rules(same, good) if good and verdict == "release" else [],
        )

    record = benches.run_experiment("diagnose", identity, plan.flow, store, scratch, work)
    evidence.add(store, record)
    return record


def _judge(inquiry: Inquiry) -> Finding:
    same, good = inquiry.same, inquiry.good
    if beyond := _beyond_trials(inquiry.run):
        return "undecided", beyond
    if not inquiry.failed:
        inquiry.try_starting()
        return _judge_start(same, good)
    if inquiry.try_failed().worse:
        if _has_lost_a_service(inquiry):
            return "environment", "a service is down that only this bundle uses"
        return "release", "this bundle fails on these items where the known-good one passes"
    if same.rate > _MOSTLY and not (good and good.rate - same.rate > _CLEARLY_BETTER):
        return "transient", "the items that failed pass now"
    if good and good.rate > _MOSTLY:
        return "undecided", "this bundle did worse than the known-good one, but not surely so"
    return _input_or_environment(inquiry)


def _beyond_trials(run: runs.Run) -> str | None:
    """Trials are small and take no action, so some failures cannot show in them."""
    for outcome in Recording.of(run).outcomes() if run.status == "failed" else ():
        if outcome.failure and outcome.failure.kind == "stopped":
            return f"no trial can show this: {outcome.failure.message}"
    steps = run.end.steps if run.end else []
    failing = {step.kind for step in steps if step.counts.accepted < step.counts.total}
    return "only its actions failed, and trials take none" if failing == {"action"} else None


def _judge_start(same: Side, good: Side | None) -> Finding:
    def gets_to_the_input(side: Side) -> bool:
        return all(reason.startswith(inputs.UNREADABLE) for reason in side.reasons)

    if any(same.passed):
        return "transient", "the flow starts now"
    # The input may be out of this machine's reach, which does not excuse a failed import.
    if good and (all(good.passed) or (gets_to_the_input(good) and not gets_to_the_input(same))):
        return "release", "only this bundle fails to start"
    if gets_to_the_input(same):
        return "input", "the input cannot be read"
    if good is None:
        return "undecided", "it fails to start, and there is no known-good bundle to compare"
    return "environment", "the known-good bundle fails to start too"


def _has_lost_a_service(inquiry: Inquiry) -> bool:
    """A bundle does not change, so it is not why items that it once passed now meet errors."""
    earlier, same = inquiry.last_success, inquiry.same
    has_run = same.error_rate > _MOSTLY and earlier and earlier.plan.bundle_id == same.bundle.id
    # An eval shows less: that its services were there, but not that its code copes with this input.
    if not (has_run or (same.outage_rate > _MOSTLY and inquiry.has_passed_an_eval())):
        return False
    inquiry.try_controls()
    return inquiry.control.error_rate > _MOSTLY


def _input_or_environment(inquiry: Inquiry) -> Finding:
    if inquiry.last_success and inquiry.share_passed_before() > _MOSTLY:
        return "environment", f"the items that fail now passed in run {inquiry.last_success.id}"
    inquiry.try_controls()
    if inquiry.control.rate > _MOSTLY:
        return "input", "these items fail again, while items that passed before still do"
    if inquiry.control.misses:
        return "environment", "items that passed before fail too"
    if inquiry.same.error_rate > _MOSTLY:
        return "environment", "the items are errored, not rejected: a service is down"
    return "undecided", "the items fail again, and none has ever passed to compare them with"


def _new_rules(same: Side, good: Side) -> list[str]:
    """The rules that the known-good bundle lacks, where they alone caused the new failures."""
    old = _rules(good.bundle).values()
    added = {name for name, content in _rules(same.bundle).items() if content not in old}
    pairs = zip(same.misses, good.passed, strict=True)
    lost = [miss.rules for miss, passed_before in pairs if miss and passed_before]
    explained = [rules for rules in lost if rules and rules <= added]
    if len(explained) < (1 - _STRAYS) * len(lost):
        return []
    return sorted({rule for rules in explained for rule in rules})


def _rules(bundle: Bundle) -> dict[str, object]:
    """Each with what it demands, since another name or message makes no rule new."""
    found: dict[str, object] = {}
    for agent in bundle.catalog.agents:
        policy = bundle.catalog.policy_of(agent)
        for rules in (policy.rules, *policy.tool_rules.values()):
            found |= {f"{agent}.{name}": rule.require for name, rule in rules.items()}
        found |= {f"{agent}.{name}": check for name, check in policy.checks.items()}
    return found
