"""Evals by the command line, and their judge and forecast in process."""

import csv
import json
import sys
import threading
from collections import Counter
from xml.etree import ElementTree

import httpx
import pytest

from harness.endpoint import Fail
from harness.projects import REPOSITORY
from pinfold.bundles import project as projects
from pinfold.engine import planner
from pinfold.errors import UsageError
from pinfold.experiments.evals import evaluation, suites
from pinfold.history.cases import CaseResult, CaseRows
from pinfold.records.evals import Eval
from pinfold.store import evidence
from pinfold.tables import Row

MINIMAL = REPOSITORY / "src/pinfold/templates/minimal"
WRONG = {"positive": "negative", "negative": "neutral", "neutral": "positive"}


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


LABELS = {row["text"]: row["expected"] for row in rows(MINIMAL / "data/cases.csv")}


def right(request):
    return {"label": LABELS[request.text]}


def wrong(request):
    return {"label": WRONG[LABELS[request.text]]}


def suite(project, text, cases=None):
    if cases:
        project.write("data/cases.csv", cases)
    project.write("evals/classify.yaml", f"cases: data/cases.csv\n{text}\n")


def judge_of(project, tmp_path, **overrides):
    found = projects.Project(project.root)
    bundle = planner.pin(found, None, tmp_path / f"pinned-{len([*tmp_path.iterdir()])}").bundle
    return suites.load(found, project.store, "classify", [bundle], overrides)


def line(label):
    output = {"label": label}
    said = {"id": "1", "status": "accepted", "agent": "classify", "output": output, "earlier": {}}
    return CaseResult(CaseRows("1", [Row("1", {}, 1)]), [said])


def test_an_eval_stops_once_the_evidence_decides_and_every_try_shows(
    project, endpoint, prefect_server
):
    endpoint.script = wrong
    failed = project.json("eval", "--junit", "out/junit.xml", "--concurrency=1", status=1)
    contract = {key: failed[key] for key in ("verdict", "cases", "trials", "pass_rate")}
    assert contract == {"verdict": "fail", "cases": 3, "trials": 3, "pass_rate": 0}
    assert 0 == failed["interval"][0] < failed["interval"][1] < 0.97
    assert len(endpoint.requests) == failed["usage"]["model_calls"] == 3
    junit = ElementTree.parse(project.root / "out/junit.xml").find("testsuite")
    assert [junit.get(each) for each in ("tests", "failures", "errors")] == ["4", "4", "0"]
    assert "below the target of 97%" in junit.find("testcase/failure").get("message")

    named = {"flow_runs": {"name": {"like_": failed["eval_id"]}}}
    [flow_run] = httpx.post(f"{prefect_server}/flow_runs/filter", json=named).json()
    assert flow_run["state_type"] == "COMPLETED"
    assert project.json("runs")["runs"] == []

    endpoint.reset()
    endpoint.script = right
    passed = project.pinfold("eval", "--concurrency=60").stdout
    assert ": pass\n  the pass rate is above the threshold of 90%\n" in passed
    assert "it passed 100% of 40 cases" in passed
    assert "earlier evals of this bundle on this suite: fail" in passed
    assert len(endpoint.requests) == 60
    assert [each.verdict for each in evidence.list_all(project.store, Eval)] == ["pass", "fail"]


def test_the_outlook_comes_before_any_call_and_an_outage_is_no_fail(project, endpoint):
    project.write("sixty.csv", "\n".join(project.read("data/cases.csv").splitlines()[:61]))
    project.edit("params.yaml", "concurrency: 8", "concurrency: 1\n    retries: 0")
    project.freeze()
    said_by_then, started = [], threading.Event()

    def down(request):
        started.wait()
        said_by_then.append(command.stderr)
        return Fail(503)

    endpoint.script = down
    command = project.start("eval", "--cases", "sixty.csv", "--junit", "junit.xml", "--json")
    started.set()
    report = command.wait(4).json
    assert "undecided 47% of the time. To pass 95% of the time it needs 211" in said_by_then[0]
    assert (report["verdict"], report["cases"], report["pass_rate"]) == ("undecided", 0, None)
    assert "503" in report["reason"]
    junit = ElementTree.parse(project.root / "junit.xml").find("testsuite")
    assert [junit.get(each) for each in ("failures", "errors")] == ["0", "1"]


def test_repeated_trials_show_flaky_cases_and_the_model_sees_no_expected_value(project, endpoint):
    project.write("evals/judges.py", "def kind(case, result):\n    return 'label' in result.output")
    suite(
        project,
        "withheld: [note]\ntrials: 2\nthreshold: 0.5\ntarget: 0.9\n"
        "expect: {right: output.label == case.expected, kind: {python: 'evals.judges:kind'}}",
        "id,text,expected,expected_tone,note\n"
        + "".join(f"{text},{text},positive,SECRET,SECRET\n" for text in ("sure", "shaky", "blip")),
    )
    # The second reply about `blip` is an error, which is tried again and not held against it.
    odd = {"shaky": {"label": "neutral"}, "blip": Fail(400)}
    asked, lock = Counter(), threading.Lock()

    def script(request):
        with lock:
            asked[request.text] += 1
            second = asked[request.text] == 2
        return odd[request.text] if second and request.text in odd else {"label": "positive"}

    endpoint.script = script
    report = project.json("eval", status=3)
    assert (report["verdict"], report["reason"]) == ("undecided", "the cases ran out")
    assert (report["cases"], report["trials"], report["flaky"]) == (3, 6, ["shaky"])
    assert (report["pass_rate"], report["pass_all_trials"]) == pytest.approx((5 / 6, 2 / 3))
    assert (len(endpoint.requests), report["usage"]["model_calls"]) == (7, 6)
    [shaky] = [case for case in report["results"] if case["reasons"]]
    assert shaky["reasons"] == ["right does not hold"]
    run = shaky["runs"][shaky["passed"].index(False)]
    assert "neutral" in project.pinfold("show", run, "--item", "shaky").stdout

    assert "SECRET" not in json.dumps([each.body for each in endpoint.requests])
    assert b"expected" not in project.store.get(f"runs/{run}/input.jsonl")


def test_a_commit_is_compared_with_a_release_case_by_case(project, endpoint):
    project.pinfold("promote", "--force", "--reason", "x")
    project.append("artifacts/prompts/classify.md", "Be contrary.\n")
    project.build()
    project.git("revert", "--no-edit", "HEAD")
    endpoint.script = lambda request: (wrong if "contrary" in request.system else right)(request)
    said = project.pinfold("eval", "--rev=HEAD~", "--against=production", status=1).stdout
    assert ": fail\n  it is worse than the release\n" in said
    [record] = evidence.list_all(project.store, Eval)
    assert "8 regressed and 0 improved" in said
    assert {(*case.passed, *case.passed_before) for case in record.cases} == {(False, True)}


@pytest.mark.parametrize("root", [REPOSITORY, MINIMAL], ids=["triage", "minimal"])
def test_each_templates_suite_passes_a_healthy_bundle(root, tmp_path):
    [path] = (root / "evals").glob("*.yaml")
    judge = suites.load(projects.Project(root), None, path.stem, [], {})
    assert evaluation.forecast(judge, comparing=False).passes >= 0.95
    assert len({case.fields["text"] for case in judge.cases}) == len(judge.cases)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("expect: {a: case.expectd == 1}", r'classify.yaml:2: .*did you mean "expected"'),
        ("expect: {a: outputs.clasify.label == 1}", 'did you mean "classify"'),
        ("expect: {a: 'output.label =='}", "not valid CEL"),
        ("expect: {a: {python: 'json:nothing'}}", 'json has no "nothing"'),
        ("expect: {a: {python: 'json:loads'}}", r"must be a function of \(case, result\)"),
        ("withheld: [text]", 'an agent sees "text"'),
        ("withheld: [expcted]", 'did you mean "expected"'),
    ],
)
def test_a_mistake_in_a_suite_is_found_before_any_call(
    project, tmp_path, monkeypatch, text, message
):
    monkeypatch.setattr(sys, "path", [*sys.path])
    suite(project, f"{text}\nthreshold: 0.5\ntarget: 0.9")
    with pytest.raises(UsageError, match=message):
        judge_of(project, tmp_path)


@pytest.mark.parametrize(
    ("expectation", "fault"),
    [
        ("output.lable == case.expected", 'no "output.lable"; did you mean "label"?'),
        ("output.label", "neither true nor false"),
        ("{python: 'operator:is_'}", "a does not hold"),
        ("{python: 'operator:add'}", "a raised TypeError"),
    ],
)
def test_an_expectation_that_gives_no_yes_is_a_miss_with_a_reason(
    project, tmp_path, monkeypatch, expectation, fault
):
    monkeypatch.setattr(sys, "path", [*sys.path])
    cases = "id,text,expected\n1,Good.,positive\n"
    suite(project, f"expect:\n  a: {expectation}\nthreshold: 0.5\ntarget: 0.9", cases)
    [found] = judge_of(project, tmp_path).faults(line("positive"))
    assert fault in found
