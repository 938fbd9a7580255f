"""Ablations, bisections, forks, shadows, diagnoses and diffs take a parent or a group whole."""

import pytest

from harness.endpoint import Fail
from harness.ledgers import DAMAGED, SETTINGS
from pinfold.errors import UsageError
from pinfold.experiments import ablation, bisection, diagnosis, forks, shadows
from pinfold.experiments.cause_search import TrialBudget
from pinfold.history import cases, compare
from pinfold.records.runs import Counts
from pinfold.specs import Factors

DIGITS = "prompt:read#digits"
ROWS = {
    "invoices": {"a": {"text": "1|2", "expected": 3}, "b": {"text": "3|4", "expected": 7}},
    "accounts": {
        "1": {"text": "1", "customer": "a", "expected": 3},
        "2": {"text": "3", "customer": "b", "expected": 7},
        "3": {"text": "2", "customer": "a"},
        "4": {"text": "4", "customer": "b"},
    },
}
"""Each gives the results `a` and `b`."""
both_shapes = pytest.mark.parametrize("flow", ROWS)


def fork(ledgers, run, item, *settings, without=()):
    job, _ = forks.job(run, settings, without, item, ledgers.scratch())
    return ledgers.attempt(job)


def results(ledgers, run):
    return {line["id"]: line["output"] for line in cases.stored_lines(run, ledgers.scratch())}


def agreement(before, after):
    found = compare.compare_results(before, after)
    return found.same, found.compared, [each.id for each in found.changed]


def assert_blames_the_digits(record):
    assert [cause.factors for cause in record.causes] == [[DIGITS]]
    assert {probe.case for probe in record.probes} == {"a", "b"}
    assert all(probe.passed == (DIGITS not in probe.factors) for probe in record.probes)


def test_an_ablation_of_a_suite_tries_whole_groups(ledgers):
    judge = ledgers.judge("accounts", ledgers.table(ROWS["accounts"]))
    target = ablation.suite_input("accounts", ledgers.good.bundle, SETTINGS, judge)
    record = ablation.ablate(ledgers.store, target, Factors(), [DIGITS], (), TrialBudget(20), 1)
    assert_blames_the_digits(record)


def test_an_ablation_of_a_run_tries_whole_documents(ledgers):
    run = ledgers.run("invoices", ledgers.table(ROWS["invoices"]))
    target = ablation.run_input(run, {}, None, (), ledgers.scratch())
    record = ablation.ablate(ledgers.store, target, Factors(), [DIGITS], (), TrialBudget(20), 1)
    assert_blames_the_digits(record)


def test_a_bisection_tries_whole_groups(ledgers):
    judge = ledgers.judge(flow := "accounts", ledgers.table(ROWS["accounts"]))
    bundles = ledgers.good.bundle, ledgers.bad.bundle
    record, _ = bisection.bisect(ledgers.store, flow, *bundles, judge, TrialBudget(24), 1, SETTINGS)
    assert_blames_the_digits(record)


@pytest.mark.parametrize(("flow", "inside"), [("invoices", "b/2"), ("accounts", "4")])
def test_a_fork_of_a_part_or_member_runs_its_whole_case(ledgers, flow, inside):
    run = ledgers.run(flow, ledgers.table(ROWS[flow]))
    for item in "b", inside:
        ledgers.endpoint.requests.clear()
        forked = fork(ledgers, run, item, without=["prompt:read#manners"])
        assert results(ledgers, forked) == {"b": {"amount": 7}}
        assert len(ledgers.endpoint.requests) == 2
        assert agreement(run, forked) == (1, 1, [])
    with pytest.raises(UsageError, match='has no item "b/3"'):
        fork(ledgers, run, "b/3", without=[DIGITS])


def test_a_fork_takes_a_group_of_which_no_member_was_accepted(ledgers):
    run = ledgers.run("accounts", ledgers.table(ROWS["accounts"]), ledgers.bad)
    forked = fork(ledgers, run, "b", (DIGITS, "Copy each digit."))
    assert results(ledgers, forked) == {"b": {"amount": 7}}
    assert agreement(run, forked)[:2] == (0, 1)


@both_shapes
def test_a_shadow_pairs_whole_cases(ledgers, flow):
    run = ledgers.run(flow, ledgers.table(ROWS[flow]))
    record = shadows.shadow(run, 1, TrialBudget(4), [DIGITS], (), ledgers.scratch())
    pairs = {each.item: (each.unchanged_agrees, each.perturbed_agrees) for each in record.pairs}
    assert pairs == {"a": (True, False), "b": (True, False)}
    assert record.usage.model_calls == 8


@both_shapes
def test_a_diagnosis_blames_a_bad_release(ledgers, flow):
    ledgers.run(flow, source := ledgers.table(ROWS[flow]))
    found = diagnosis.diagnose(ledgers.run(flow, source, ledgers.bad), ledgers.good.bundle.id)
    assert (found.verdict, found.new_rules) == ("release", [])
    assert (found.same.passed, found.good.passed, found.usage.model_calls) == (0, 8, 32)


def test_a_diagnosis_tells_an_outage_on_a_page_from_one_that_is_over(ledgers):
    script, ledgers.endpoint.script = ledgers.endpoint.script, lambda request: Fail(503)
    run = ledgers.run("invoices", ledgers.table({str(n): "1|2" for n in range(4)}))
    assert diagnosis.diagnose(run, None).verdict == "environment"
    ledgers.endpoint.script = script
    assert diagnosis.diagnose(run, None).verdict == "transient"


@pytest.mark.parametrize("flow", ["invoices", "attached"])
def test_a_run_of_unreadable_files_is_no_outage(ledgers, flow):
    run = ledgers.run(flow, ledgers.pdfs({f"{n}.pdf": DAMAGED * (n % 2) for n in range(8)}))
    assert run.end.counts == Counts(errored=8)
    assert run.end.exit_status != 4
    found = diagnosis.diagnose(run, None)
    assert (found.verdict, found.finding) == ("input", "these items are unreadable or too large")


def test_a_diff_counts_documents_and_lists_the_parts_that_differ(ledgers):
    before = ledgers.run("pages", ledgers.table({"a": "1|2|3", "b": "4|5"}))
    after = ledgers.run("pages", ledgers.table({"a": "1|9", "b": "4|5"}))
    assert agreement(before, after) == (1, 2, ["a/2", "a/3"])
    assert compare.compare_results(before, after).changed[1].after["status"] == "absent"


def test_a_diff_counts_a_group_with_its_rejected_member_once(ledgers):
    before = ledgers.run("accounts", ledgers.table(rows := ROWS["accounts"]))
    after = ledgers.run("accounts", ledgers.table(rows | {"4": {"text": "0", "customer": "b"}}))
    assert agreement(before, after) == (1, 2, ["b", "4"])


def test_a_diff_compares_a_summary_only_where_the_input_is_the_same(ledgers):
    whole = ledgers.run("summarised", ledgers.table({"a": "5", "b": "6"}))
    assert agreement(whole, whole) == (3, 3, [])
    alone = fork(ledgers, whole, "a", without=["prompt:read#manners"])
    assert results(ledgers, alone) == {"a": {"amount": 5}, "all": {"amount": 5}}
    assert agreement(whole, alone) == (1, 1, [])


@pytest.mark.parametrize(
    ("flow", "rows"),
    [
        ("pages", {"a": "0|0|0|1", "b": "1|2"}),
        ("invoices", {"a": "0|0|0|1", "b": "1|2"}),
        ("accounts", ROWS["accounts"] | {n: {"text": "0", "customer": "a"} for n in "567"}),
        ("summarised", {"a": "0", "b": "1"}),
        ("escalated", {"a": "0", "b": "-1"}),
    ],
)
def test_the_watcher_counts_each_case_once(ledgers, flow, rows):
    assert cases.count(ledgers.run(flow, ledgers.table(rows))) == Counts(accepted=1, rejected=1)
