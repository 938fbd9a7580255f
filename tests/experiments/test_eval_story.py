"""A suite with all its keys, through real commands: a DVC stage, a judge's replay, a promotion."""

import csv
import json

import pytest

from harness.endpoint import Say
from pinfold.records.evals import Eval
from pinfold.store import evidence

SUITE = """
cases: data/cases.csv
expect:
  right: output.label == case.expected
  looked-up: calls.exists(c, c.tool == "mood" && c.arguments.word == c.result)
  found: retrieved[0].text == case.text
  kind: {judge: kindness, require: verdict.kind}
criteria:
  complaints: {where: case.expected == "negative", every: true}
labels: {predicted: output.label, actual: case.expected}
threshold: 0.3
target: 0.9
"""
STAGES = """stages:
  index:
    cmd: pinfold build indexes
    deps: [artifacts/indexes, data/known.csv]
    outs: [build/indexes]
  eval:
    cmd: pinfold eval --all --out build/cases.csv --metrics build/eval.json || test $? -le 3
    deps: [build/bundle, data/cases.csv, evals]
    metrics:
      - build/eval.json
"""


@pytest.mark.slow
def test_a_missed_criterion_shows_in_dvc_and_stops_the_promotion(project, endpoint):
    texts = {"good": "positive", "fine": "positive", "nice": "positive", "awful": "negative"}
    project.write("data/cases.csv", "text,expected\n" + "\n".join(map(",".join, texts.items())))
    project.write("data/known.csv", "text\n" + "\n".join(texts))
    project.write("artifacts/indexes/known.yaml", "{source: data/known.csv, search: lexical}")
    project.write("tasks/tools.py", "def mood(word: str) -> str:\n    return word\n")
    project.append("artifacts/policies/classify.yaml", "tools: [mood]\n")
    retrieve = 'retrieve: {index: known, query: "{{ item.text }}", k: 1}'
    project.append("artifacts/agents/classify.yaml", f"tools: [tasks.tools:mood]\n{retrieve}\n")
    project.edit("dvc.yaml", "stages:\n", STAGES)
    project.edit("dvc.yaml", "      - flows\n", "      - flows\n      - build/indexes\n")
    project.write("evals/classify.yaml", SUITE)
    spec = "{instructions: kindness, sees: [text, output], output: 'evals.grades:Kind'}"
    project.write("evals/judges/kindness.yaml", spec)
    project.write("evals/judges/kindness.md", "Is it kind?")
    project.write("evals/judges/models/default.yaml", project.read("artifacts/models/default.yaml"))
    project.write("evals/grades.py", "import pydantic\nclass Kind(pydantic.BaseModel): kind: bool")

    def script(request):
        if request.system.startswith("Is it kind?"):
            return {"kind": True}
        return {"label": "positive"} if request.results else Say(calls=[("mood", {"word": "x"})])

    endpoint.script = script
    project.commit()
    project.dvc("repro", "eval")
    shown = json.loads(project.dvc("metrics", "show", "--json", "build/eval.json").stdout)
    metrics = shown[""]["data"]["build/eval.json"]["data"]
    assert (metrics["pass_rate"], metrics["labels"]["negative"]) == (0.75, {"recall": 0})
    rows = list(csv.DictReader(project.read("build/cases.csv").splitlines()))
    assert [row["reasons"] for row in rows] == ["[]", "[]", "[]", '["right does not hold"]']

    project.commit()
    endpoint.reset()
    assert "the criterion complaints failed" in project.pinfold("promote", status=1).error
    [record] = evidence.list_all(project.store, Eval)
    project.pinfold("replay", record.cases[0].judgements[0].run_id)
    project.append("evals/judges/kindness.md", " Be lenient.")
    assert "kindness.md has uncommitted edits" in project.pinfold("promote", status=1).error
    assert endpoint.requests == []
