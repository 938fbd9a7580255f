"""The ledgers' project, with flows whose params choose a model and whose policies ask a judge.

The judge `plausible` scores an amount under 100 as 5, and any other as 1.
"""

import json
import re

from harness import building
from harness.endpoint import Fail
from harness.ledgers import Ledgers

_FLOWS = """
from pydantic import BaseModel

import pinfold


class Score(BaseModel):
    score: int
    reason: str = ""


def halve(item, feedback):
    return {"amount": int(item["text"]) // (100 if feedback else 1)}


def rate(item):
    return {"score": 5 if item["output"]["amount"] < 100 else 1, "reason": "too much"}


def parse(item):
    return {"amount": int(item["text"])}


@pinfold.flow
def judged(items):
    return pinfold.agent("careful").map(items)


@pinfold.flow
def own_code(items):
    return pinfold.agent("halve").map(items)


@pinfold.flow
def computed(items):
    return items.with_output(parse, policy="judged")


@pinfold.flow
def chosen(items):
    return pinfold.agent("chosen").map(items)


@pinfold.flow
def other(items):
    return pinfold.agent("chosen").map(items)
"""
POLICY = {
    "max_not_accepted": 0,
    "rules": {"positive": "output.amount > 0"},
    "checks": {
        "modest": {
            "judge": "plausible",
            "require": "verdict.score >= 4",
            "message": "{{ verdict.reason }}",
        }
    },
}
JUDGE = {
    "model": "second",
    "instructions": "plausible",
    "sees": ["text", "output"],
    "message": "{{ item.output.amount }}",
    "output": "flows.judged:Score",
}
PARAMS = {
    "chosen": {"params": {"prompt": "strong", "models": {"main": "second", "note": "a"}}},
    "other": {"params": {"prompt": "read", "models": {"main": "default"}}},
}


def answer(request):
    """The agent corrects itself to 42 when it is told "too much", unless its item is 999."""
    amount = int(re.findall(r"-?\d+", request.text)[0])
    if "Judge" not in request.system:
        told = "too much" in " ".join([*request.said, *request.results])
        return {"amount": 42 if told and amount != 999 else amount}
    if amount == 503:
        return Fail(503)
    if amount == 13 or (amount == 14 and not request.turn):
        return {"score": "none"}
    return {"score": 5} if amount < 100 else {"score": 1, "reason": "too much"}


class Judged(Ledgers):
    def reset(self, folder):
        super().reset(folder)
        self.endpoint.script = answer
        self._write_artifacts(self.project)
        return self

    def _write_project(self):
        project = super()._write_project()
        project.write("flows/judged.py", _FLOWS)
        listed = "    params: [chosen.params, other.params]\n"
        project.edit("dvc.yaml", "      - tasks\n", f"      - tasks\n{listed}")
        self._write_artifacts(project)
        return project

    def _write_artifacts(self, project):
        usual = {"sees": ["text"], "output": "tasks.schemas:Amount"}
        chosen = {"model": "{{ params.models.main }}", "instructions": "{{params.prompt}}"}
        for path, content in {
            "artifacts/policies/judged.yaml": POLICY,
            "artifacts/agents/plausible.yaml": JUDGE,
            "artifacts/agents/careful.yaml": usual | {"instructions": "read", "policy": "judged"},
            "artifacts/agents/halve.yaml": usual
            | {"function": "flows.judged:halve", "policy": "judged"},
            "artifacts/agents/chosen.yaml": usual | chosen,
            "params.yaml": PARAMS,
        }.items():
            project.write(path, json.dumps(content))
        project.write("artifacts/prompts/plausible.md", "## Task\nJudge it.\n")
        second = project.read("artifacts/models/default.yaml").replace("scripted", "second")
        project.write("artifacts/models/second.yaml", second)

    def change(self, path, **keys):
        self.project.write(path, json.dumps(json.loads(self.project.read(path)) | keys))

    def build(self):
        return self._build(self.scratch() / "bundle")

    def refusal(self):
        return building.refusal(self.project)
