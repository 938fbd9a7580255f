"""Model judges: pinned with the suite, recorded, costed, and never the cause of a fail."""

import json
import shutil
import threading

import pytest

from harness import building
from harness.endpoint import Fail
from harness.erasure import erase, problems, traces
from harness.ledgers import SETTINGS
from pinfold.errors import UsageError
from pinfold.experiments import ablation, bisection
from pinfold.experiments.cause_search import TrialBudget
from pinfold.experiments.trials import TrialRunner
from pinfold.history import totals
from pinfold.history.evidence import eval_result
from pinfold.history.run_filter import RunFilter
from pinfold.specs import Factors

FLOW = "escalated"
SMALL = {"judge": "size", "require": "verdict.score >= 4"}
SPEC = {"instructions": "size", "sees": ["output"], "output": "evals.judges.grades:Grade"}
GRADE = "from pydantic import BaseModel\n\n\nclass Grade(BaseModel):\n    score: int\n"


@pytest.fixture
def judged(ledgers, monkeypatch):
    """The judge `size` gives 5 to an amount below 10, and 1 to any other."""
    project, flow_model = ledgers.project, ledgers.endpoint.script
    shutil.rmtree(project.root / "evals/judges", ignore_errors=True)
    project.write("evals/judges/size.yaml", json.dumps(SPEC))
    project.write("evals/judges/size.md", "Grade it. {% include 'scale' %}")
    project.write("evals/judges/scale.md", "From 1 to 5.")
    project.write("evals/judges/grades.py", GRADE)
    project.write("evals/judges/models/default.yaml", project.read("artifacts/models/default.yaml"))
    ledgers.grade = lambda shown: {"score": 5 if shown["output"]["amount"] < 10 else 1}

    def script(request):
        is_judge = request.system.startswith("Grade it. From 1 to 5.")
        return ledgers.grade(json.loads(request.text)) if is_judge else flow_model(request)

    # Here a judge's bundle shares a process with the flow's, which has other code.
    call, lock = TrialRunner.call, threading.Lock()

    def call_afresh(*arguments):
        with lock:
            try:
                return call(*arguments)
            finally:
                building.forget_project_modules()

    building.forget_project_modules()
    monkeypatch.setattr(TrialRunner, "call", call_afresh)
    ledgers.endpoint.script = script
    return ledgers


def test_a_judge_is_recorded_costed_compared_with_people_and_erased(judged):
    people = {"1": "yes", "2": "No", "3": None, "40": "no", "0": "no"}
    cases = {f"c{text}": {"text": text, "expected_ok": said} for text, said in people.items()}
    cases["c2"]["who"] = "zelda-77"
    expect = SMALL | {"human": "expected_ok"}
    record = judged.evaluate(FLOW, judged.table(cases), expect, target=0.6)
    assert {case.id: case.reasons for case in record.cases if case.reasons} == {
        "c40": ["right does not hold"],
        "c0": ["rejected by positive"],
    }
    [score] = eval_result(record, []).judges
    assert (score.verdicts, score.labelled, score.agreement, score.too_lenient) == (4, 3, 2 / 3, 1)
    assert (record.judge_usage.model_calls, record.usage.model_calls) == (4, 10)
    assert 0 < record.judge_usage.cost < record.usage.cost
    [total] = totals.totals(judged.store, ["flow"], RunFilter())
    assert (total.flow, total.model_calls, total.cost) == (FLOW, 10, record.usage.cost)
    assert traces(judged.store, "expected_ok") == []

    erase(judged.store, "who=zelda-77")
    assert (traces(judged.store, "zelda-77"), problems(judged.store)) == ([], [])


def test_an_erasure_follows_a_member_into_the_judging_of_its_group(judged):
    cases = {"1": {"text": "1", "who": "zelda-77"}, "2": {"text": "7654320", "who": "another"}}
    table = judged.table({key: row | {"customer": "a"} for key, row in cases.items()})
    judged.evaluate("accounts", table, SMALL)
    assert traces(judged.store, "7654321")
    erase(judged.store, "who=zelda-77")
    assert traces(judged.store, "zelda-77", "7654321") == []


@pytest.mark.parametrize("reply", [Fail(503), {"score": "high"}])
def test_a_judge_that_gives_no_verdict_fails_no_case(judged, reply):
    judged.grade = lambda shown: reply
    record = judged.evaluate(FLOW, judged.table({"1": "1", "2": "2", "3": "3"}), SMALL)
    assert (record.verdict, record.exit_status, record.cases) == ("undecided", 4, [])
    assert "the judge size gave no verdict" in record.reason


def test_each_of_its_files_and_no_other_makes_a_new_suite(judged, caplog):
    table, project = judged.table({"1": "1"}), judged.project

    def digest():
        return judged.judge(FLOW, table, SMALL).digest

    seen = [digest()]
    for name in "size.yaml", "size.md", "scale.md", "grades.py", "models/default.yaml":
        project.write(f"evals/judges/{name}", project.read(f"evals/judges/{name}") + "\n")
        seen.append(digest())
    project.write("evals/judges/another.md", "Unused.")
    project.write("artifacts/prompts/scale.md", "The flow's own, which the judge must not get.")
    assert (len(set(seen)), digest()) == (6, seen[-1])
    assert project.root / "evals/judges/scale.md" in judged.judge(FLOW, table, SMALL).sources

    assert "changes the judge too" not in caplog.text
    shutil.rmtree(project.root / "evals/judges/models")
    digest()
    assert "a copy of its own, as evals/judges/models/default.yaml" in caplog.text


@pytest.mark.parametrize(
    ("expect", "spec", "message"),
    [
        ({"judge": "sise"}, {}, 'there is no evals/judges/sise.yaml; did you mean "size"'),
        ({"require": "verdict.scor > 1"}, {}, 'did you mean "score"'),
        ({"human": "text"}, {}, 'add it to "withheld"'),
        ({"human": "expected"}, {}, "than yes, no or none"),
        ({"human": "expected_ok"}, {"sees": ["expected_ok"]}, "what the judge is checked by"),
        ({}, {"sees": ["outpt"]}, 'size.yaml:1: a judge is given no "outpt"'),
        ({}, {"message": "{{ item.text }}"}, "^evals/judges/size.yaml:1: .*text"),
        ({}, {"model": "large"}, "there is no evals/judges/models/large.yaml"),
        ({}, {"model": "{{ params.model }}"}, "no param may choose"),
        ({}, {"retrieve": {"index": "a", "query": "b"}}, 'a judge cannot use "retrieve"'),
    ],
)
def test_a_mistake_in_a_judge_is_found_before_any_call(judged, expect, spec, message):
    judged.project.write("evals/judges/size.yaml", json.dumps(SPEC | spec))
    table = judged.table({"1": {"text": "1", "expected": 7, "expected_ok": True}})
    with pytest.raises(UsageError, match=message):
        judged.evaluate(FLOW, table, SMALL | expect)
    assert judged.endpoint.requests == []


@pytest.mark.slow
def test_an_ablation_and_a_bisection_pay_the_judge_and_stop_at_its_outage(judged):
    good, bad, digits = judged.good.bundle, judged.bad.bundle, "prompt:read#digits"
    judge = judged.judge("invoices", judged.table({"a": "1"}), SMALL)
    found, _ = bisection.bisect(
        judged.store, "invoices", good, bad, judge, TrialBudget(24), 1, SETTINGS
    )
    assert [cause.factors for cause in found.causes] == [[digits]]
    assert found.usage.model_calls == len(judged.endpoint.requests)

    judged.grade = lambda shown: Fail(503)
    target = ablation.suite_input("invoices", good, SETTINGS, judge)
    record = ablation.ablate(judged.store, target, Factors(), [digits], (), TrialBudget(8), 1)
    assert "the judge size gave no verdict" in record.stopped
    assert (record.verdict, record.probes) == ("undecided", [])
