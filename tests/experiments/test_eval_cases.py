"""An eval judges a whole parent or group as one case, whatever its waves."""

import pytest

from harness.documents import SCAN, write_pdf
from harness.endpoint import Fail
from harness.ledgers import DAMAGED
from pinfold.errors import UsageError
from pinfold.experiments.trials import TrialRunner

ACCOUNTS = {
    f"{n}{customer}": {"text": str(n), "customer": customer, "expected": 6 if n == 1 else None}
    for n in (1, 5)
    for customer in "abcdefgh"
}
INVOICES = {f"d{n}": {"text": f"{n}|10", "expected": n + 10} for n in range(1, 9)}
SIZE_IS_NAME = "string(output.amount) + '.pdf' == case.file.name"


def reasons(record):
    return {case.id: case.reasons for case in record.cases if case.reasons}


def waves(record):
    return len({run for case in record.cases for run in case.runs})


def test_no_wave_holds_part_of_a_group(ledgers):
    record = ledgers.evaluate("accounts", ledgers.table(ACCOUNTS), threshold=0.7)
    assert (record.pass_rate, record.groups) == (1, 8)
    assert sorted(case.id for case in record.cases) == list("abcdefgh")
    assert len(ledgers.endpoint.requests) == 1 + len(ACCOUNTS)

    wrong = {key: row | {"text": "4"} if key == "5c" else row for key, row in ACCOUNTS.items()}
    record = ledgers.evaluate("accounts", ledgers.table(wrong))
    assert waves(record) > 1
    assert reasons(record) == {"c": ["right does not hold"]}


def test_a_grouping_that_the_first_row_did_not_show_starts_the_eval_over(ledgers, monkeypatch):
    monkeypatch.setattr(TrialRunner, "probe_grouping", lambda *_: frozenset())
    record = ledgers.evaluate("accounts", ledgers.table(ACCOUNTS))
    assert (record.verdict, record.pass_rate, record.groups) == ("pass", 1, 8)


def test_a_correct_pipeline_of_parts_passes_and_a_wrong_one_fails(ledgers):
    flow, cases = "invoices", ledgers.table(INVOICES)
    right, wrong = (ledgers.evaluate(flow, cases, pinned=x) for x in (ledgers.good, ledgers.bad))
    assert (right.verdict, right.pass_rate) == ("pass", 1)
    assert (wrong.verdict, wrong.pass_rate, wrong.exit_status) == ("fail", 0, 1)


def test_a_comparison_pairs_whole_groups(ledgers):
    cases = ledgers.table(ACCOUNTS)
    record = ledgers.evaluate("accounts", cases, pinned=ledgers.bad, against=ledgers.good)
    assert record.verdict == "fail"
    assert {(*case.passed, *case.passed_before) for case in record.cases} == {(False, True)}


def test_a_group_that_is_short_of_a_member_is_a_miss_that_names_it(ledgers):
    rows = {"1": {"text": "4", "customer": "a"}, "2": {"text": "-1", "customer": "a"}}
    record = ledgers.evaluate("accounts", ledgers.table(rows), "size(case.members) == 2")
    assert reasons(record) == {"a": ["2: rejected by positive"]}


def test_groups_that_no_column_tells_are_found_by_running_the_whole_suite(ledgers):
    folder = ledgers.pdfs({"a/1.pdf": "1|2", "a/2.pdf": "3", "b/1.pdf": "6", "c/1.pdf": "5"})
    record = ledgers.evaluate("folders", folder, "output.amount == 6")
    assert (len(record.cases), waves(record)) == (3, 1)
    assert reasons(record) == {"c": ["right does not hold"]}


def test_a_summary_beside_the_items_is_no_case(ledgers):
    rows = {str(n): {"text": str(n), "expected": n} for n in (1, 2, 3)}
    record = ledgers.evaluate("summarised", ledgers.table(rows))
    assert (len(record.cases), record.pass_rate, record.groups) == (3, 1, 0)


def test_a_case_that_ends_in_parts_passes_only_if_each_does(ledgers):
    cases = ledgers.table({"whole": "1|2", "large": "1|20", "torn": "-1|2"})
    record = ledgers.evaluate("pages", cases, "output.amount < 10", target=0.6)
    assert len(record.cases) == 3
    assert reasons(record) == {
        "large": ["large/2: right does not hold"],
        "torn": ["torn/1: rejected by positive"],
    }


def test_a_rescued_item_passes(ledgers):
    rows = {text: {"text": text, "expected": 3} for text in ("3", "-3", "0")}
    record = ledgers.evaluate("escalated", ledgers.table(rows), target=0.6)
    assert (len(record.cases), reasons(record)) == (3, {"0": ["rejected by positive"]})


@pytest.mark.parametrize("flow", ["invoices", "tolerant"])
def test_an_outage_on_one_page_is_no_verdict_even_where_the_join_hides_it(ledgers, flow):
    record = ledgers.evaluate(flow, ledgers.table({"d": {"text": "1|down", "expected": 3}}))
    assert (record.verdict, record.exit_status, record.cases) == ("undecided", 4, [])
    assert "503" in record.reason


def test_a_folder_is_a_suite_and_a_changed_file_makes_a_new_one(ledgers):
    folder = ledgers.pdfs({"3.pdf": "1|2", "9.pdf": "4|4"})
    record = ledgers.evaluate("invoices", folder, SIZE_IS_NAME, target=0.6)
    assert (len(record.cases), reasons(record)) == (2, {"9.pdf": ["right does not hold"]})
    write_pdf(folder / "9.pdf", "4", "5")
    mended = ledgers.evaluate("invoices", folder, SIZE_IS_NAME, target=0.6)
    assert (mended.pass_rate, mended.suite == record.suite) == (1, False)


def test_a_suite_names_columns_of_paths_and_its_judge_reads_even_a_withheld_file(ledgers):
    cases = ledgers.table({"d": {"file": "d.pdf", "expected": "total.txt"}})
    write_pdf(cases.parent / "d.pdf", "1", "2")
    judge = (
        "def same(case, result):\n  return result.output['amount'] == int(case['expected'].text())"
    )
    ledgers.project.write("evals/judges.py", judge)
    suite = ("invoices", cases, {"python": "evals.judges:same"})
    with pytest.raises(UsageError, match=r"rows.jsonl:1: total.txt: no such file"):
        ledgers.evaluate(*suite, files=["file", "expected"])
    (cases.parent / "total.txt").write_text("3")
    assert ledgers.evaluate(*suite, files=["file", "expected"]).pass_rate == 1


@pytest.mark.parametrize("flow", ["invoices", "attached"])
def test_an_unreadable_file_is_a_miss_and_no_outage(ledgers, flow):
    folder = ledgers.pdfs({"7.pdf": "7", "damaged.pdf": DAMAGED, "empty.pdf": b""})
    record = ledgers.evaluate(flow, folder, SIZE_IS_NAME, target=0.6)
    assert (len(record.cases), record.exit_status) == (3, 3)
    [damaged], [empty] = (reasons(record)[name] for name in ("damaged.pdf", "empty.pdf"))
    assert "damaged.pdf: is damaged" in damaged
    assert "empty.pdf: is empty" in empty


def test_an_outage_of_the_model_that_was_to_read_a_scan_is_still_an_outage(ledgers):
    write_pdf((folder := ledgers.scratch()) / "7.pdf", SCAN)
    assert ledgers.evaluate("looked_at", folder, SIZE_IS_NAME).pass_rate == 1
    ledgers.endpoint.script = lambda request: Fail(503)
    record = ledgers.evaluate("looked_at", folder, SIZE_IS_NAME)
    assert (record.exit_status, record.cases) == (4, [])
    assert "503" in record.reason
