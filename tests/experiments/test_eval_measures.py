"""Criteria, labels, unfilled cases and exports, on flows that run in this process."""

import json
from xml.etree import ElementTree

import pytest

from harness.erasure import erase, traces
from harness.ledgers import SETTINGS
from pinfold.bundles.project import Project
from pinfold.cli.eval import print_eval
from pinfold.errors import UsageError
from pinfold.experiments.evals import evaluation, exports, junit, suites
from pinfold.history.evidence import eval_result
from pinfold.records.encoding import decode, encode
from pinfold.records.evals import Eval
from pinfold.releases import promotion
from pinfold.releases.moves import MoveRefused
from pinfold.report.evals import eval_page
from pinfold.report.rendering import PageLinks
from pinfold.store import evidence

FLOW = "escalated"
RARE = {"where": "case.kind == 'rare'", "threshold": 0.5, "target": 0.95}
LEGAL = {"where": "case.legal == 'yes'", "every": True}
LABELS = {"predicted": "output.amount", "actual": "case.expected"}
TODO = {"expected": None, "expected_todo": "from run 1a2b3c4d"}


def rows(count, prefix="c", **more):
    return {f"{prefix}{n}": {"text": "1", "expected": 1} | more for n in range(count)}


def verdicts(record):
    return {each.name: (each.verdict, each.cases) for each in record.criteria}


def test_a_rare_slice_fails_the_eval_and_the_promotion_and_skews_no_other_figure(ledgers, tmp_path):
    cases = rows(300) | rows(4, "rare", kind="rare", expected=2) | rows(3, "legal", legal="yes")
    suite = {"criteria": {"rare": RARE, "legal": LEGAL}, "labels": LABELS}
    record = ledgers.evaluate(FLOW, ledgers.table(cases), **suite)
    assert (record.verdict, record.pass_rate, record.format) == ("fail", 1, 2)
    assert verdicts(record) == {"rare": ("fail", 2), "legal": ("pass", 3)}
    assert len(ledgers.endpoint.requests) == len(record.cases) == record.sampled + 5
    assert list(eval_result(record, []).labels) == ["1"]

    arguments = (ledgers.store, FLOW, "production", ledgers.good, [], lambda: record)
    with pytest.raises(MoveRefused, match=r"the criterion rare failed \(.* target of 95%\)"):
        promotion.promote(*arguments, force=False, reason=None)
    junit.write(record, tmp_path / "junit.xml")
    tests = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    states = {each.get("name"): each[0].tag for each in tests}
    assert (states["criterion rare"], states["criterion legal"]) == ("failure", "system-out")


def test_in_a_comparison_a_criterion_keeps_its_own_standard_for_whole_groups(ledgers):
    cases = {
        "1": {"text": "1", "customer": "a", "expected": 4, "legal": "yes"},
        "2": {"text": "2", "customer": "a"},
        "3": {"text": "3", "customer": "b", "expected": 3},
    }
    table = ledgers.table(cases)
    record = ledgers.evaluate("accounts", table, against=ledgers.good, criteria={"legal": LEGAL})
    assert (record.verdict, record.overall) == ("fail", "undecided")
    assert {case.id: case.criteria for case in record.cases} == {"a": ["legal"], "b": []}


def test_a_criterion_that_cannot_be_decided_holds_back_the_pass(ledgers):
    cases = rows(6) | rows(1, "rare", kind="rare") | rows(1, "new", legal="yes", **TODO)
    record = ledgers.evaluate(FLOW, ledgers.table(cases), criteria={"rare": RARE, "legal": LEGAL})
    assert (record.verdict, record.exit_status, record.overall) == ("undecided", 3, "pass")
    assert record.meaning == (
        "the criterion rare is undecided (it needs more cases than its 1); "
        "the criterion legal is undecided (1 of its cases must be filled in)"
    )


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ({"criteria": {"a": RARE | {"where": "case.text == 'x'"}}}, "yaml:1: it selects no case"),
        ({"criteria": {"a": RARE | {"where": "case.text"}}}, "neither true nor false"),
        ({"criteria": {"a": RARE | {"where": "case.text > 1"}}}, "evaluated for the case c"),
        ({"criteria": {"a": RARE | {"where": "output.amount > 1"}}}, '"output" is undefined'),
        ({"criteria": {"a": RARE | {"every": True}}}, 'or else "every: true"'),
        ({"criteria": {"a": RARE | {"target": 0.4}}}, "target must be above threshold"),
        ({"labels": LABELS | {"actual": "case.expectd"}}, 'did you mean "expected"'),
        ({"labels": LABELS | {"actual": "case.text + 1"}}, "evaluated for the case c"),
        ({"expect": "usage.costs < 1.0"}, 'did you mean "cost"'),
    ],
)
def test_a_mistake_is_found_before_any_call(ledgers, suite, message):
    with pytest.raises(UsageError, match=message):
        ledgers.evaluate(FLOW, ledgers.table(rows(2)), **suite)
    assert ledgers.endpoint.requests == []


def test_all_cases_give_the_labels_the_files_and_the_page(ledgers, tmp_path, capsys):
    # Each is the model's answer and the right one. The gate rejects 0.
    pairs = [(1, 1), (1, 1), (1, 2), (2, 2), (0, 2), (3, "<b>")]
    cases = {
        f"c{n}": {"text": str(said), "expected": right} for n, (said, right) in enumerate(pairs)
    }
    judge = ledgers.judge(FLOW, ledgers.table(cases | rows(1, "new", **TODO)), labels=LABELS)
    out = []
    options = {"exhaustive": True, "export": lambda *done: out.extend(exports.case_rows(*done))}
    record = evaluation.evaluate(ledgers.store, FLOW, ledgers.good, judge, SETTINGS, **options)
    result = eval_result(record, [])
    scores = {name: (x.precision, x.recall, x.support) for name, x in result.labels.items()}
    assert scores == {
        "1": (2 / 3, 1, 2),
        "2": (1, 1 / 3, 3),
        "3": (0, None, 0),
        "<b>": (None, 0, 1),
    }
    assert [(row["id"], row["verdict"], row.get("output")) for row in out[2:]] == [
        ("c2", "fail", {"amount": 1}),
        ("c3", "pass", {"amount": 2}),
        ("c4", "fail", None),
        ("c5", "fail", {"amount": 3}),
        ("new0", "unfilled", None),
    ]

    exports.write_metrics(result, tmp_path / "metrics.json")
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["pass_rate"], metrics["labels"]["2"]["recall"]) == (0.5, 0.3333)
    assert (len(metrics["plot"]), metrics["plot"][-1]["pass_rate"]) == (6, 0.5)
    print_eval(result)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["2", "1", "1", "0", "0", "1"] in printed  # The row of the matrix.
    assert printed.count(["unfilled", "cases,", "which", "were", "left", "out:", "new0"]) == 1
    page = eval_page(record, PageLinks())
    assert "actual: &lt;b&gt;, predicted: 3" in page
    assert "--all" not in page


def test_a_blank_is_unfilled_only_while_it_is_marked_and_one_row_fills_a_group(ledgers):
    cases = {
        "blank": {"text": "1", "customer": "blank", "expected": None},
        "marked": {"text": "1", "customer": "marked", **TODO},
        "1": {"text": "1", "customer": "filled", **TODO, "expected": 3},
        "2": {"text": "2", "customer": "filled", **TODO},
    }
    expect = "case.expected == null || output.amount == case.expected"
    record = ledgers.evaluate("accounts", ledgers.table(cases), expect)
    assert {case.id: case.passed for case in record.cases} == {"blank": [True], "filled": [True]}
    assert record.unfilled == ["marked"]
    with pytest.raises(UsageError, match=r"every case of .* is unfilled"):
        ledgers.judge(FLOW, ledgers.table(rows(2, **TODO)))


def test_expectations_see_the_calls_and_usage_of_all_of_a_cases_parts(ledgers):
    ledgers.project.write(
        "evals/thrift.py",
        "def cheap(case, result, usage, calls):\n    return usage['model_calls'] < 3 and not calls",
    )
    cases = ledgers.table({"two": "1|2", "three": "1|2|3"})
    expect = {
        "cel": "usage.model_calls < 3 && usage.cost > 0.0 && size(retrieved) == 0",
        "python": {"python": "evals.thrift:cheap"},
    }
    suite = {"cases": str(cases), "expect": expect, "threshold": 0.5, "target": 0.6}
    ledgers.project.write("evals/invoices.yaml", json.dumps(suite))
    project = Project(ledgers.project.root)
    judge = suites.load(project, ledgers.store, "invoices", [ledgers.good.bundle], {})
    record = evaluation.evaluate(ledgers.store, "invoices", ledgers.good, judge, SETTINGS)
    reasons = {case.id: case.reasons for case in record.cases}
    assert reasons == {"two": [], "three": ["cel does not hold", "python does not hold"]}


def test_an_erasure_takes_a_cases_labels_and_the_name_of_an_unfilled_one(ledgers):
    cases = {
        "tried": {"text": "1", "who": "zelda-77", "expected": "a private label"},
        "ticket-zelda": {"text": "1", "who": "zelda-77", **TODO},
    }
    table = ledgers.table(cases | rows(1))
    ledgers.run(FLOW, ledgers.table({"ticket-zelda": {"text": "1", "who": "zelda-77"}}))
    ledgers.evaluate(FLOW, table, labels=LABELS, target=0.6)
    assert traces(ledgers.store, "a private label")
    erase(ledgers.store, "who=zelda-77")
    assert traces(ledgers.store, "a private label", "ticket-zelda") == []
    [after] = evidence.list_all(ledgers.store, Eval)
    assert list(eval_result(after, []).labels) == ["1"]


def test_a_suite_and_a_record_without_these_keys_are_as_they_were(ledgers):
    judge = ledgers.judge(FLOW, ledgers.table({"1": {"text": "1", "expected": 1}}))
    assert judge.digest == "d2b76f436ebb2ba02c6aaf50"
    case = {"id": "1", "passed": [True], "reasons": [], "runs": ["r"], "passed_before": []}
    old = {"format": 1, "id": "e", "flow": "f", "bundle_id": "0" * 64, "at": "2026-01-01T00:00:00Z"}
    old |= {
        "by": "",
        "usage": {"model_calls": 0, "input_tokens": 0, "output_tokens": 0, "cost": 0.0},
    }
    old |= {
        "commit": None,
        "dirty": False,
        "suite": "s",
        "seed": 1,
        "threshold": 0.5,
        "target": 0.6,
    }
    old |= {"against": None, "margin": None, "verdict": "pass", "reason": None, "exit_status": 0}
    old |= {"pass_rate": 1.0, "interval": [0.0, 1.0], "pass_all_trials": None}
    data = json.dumps(old | {"cases": [case | {"evidence": [1.0, 0.0]}]}, separators=(",", ":"))
    assert encode(decode(Eval, data.encode(), "eval")).decode() == data
