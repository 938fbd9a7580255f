"""Judges and chosen models through real commands, with the agents on workers."""

import pytest

_FLOW = """
from pydantic import BaseModel

import pinfold


class Score(BaseModel):
    score: int


@pinfold.flow
def classify(items):
    labelled = pinfold.agent("classify").map(items)
    return labelled.with_output(lambda item: item.output, policy="final")
"""
_CHECK = "checks: {fair: {judge: fairness, require: verdict.score >= 4}}\n"


@pytest.mark.slow
def test_a_budget_holds_across_judges_on_workers_and_in_the_flow(project, endpoint):
    project.write("flows/classify.py", _FLOW)
    project.write(
        "params.yaml", "classify: {params: {judge: default}, run: {input: data/items.csv}}"
    )
    project.write("artifacts/prompts/fairness.md", "Judge it.")
    project.write(
        "artifacts/agents/fairness.yaml",
        """
        model: "{{ params.judge }}"
        instructions: fairness
        sees: [text, output]
        output: flows.classify:Score
        """,
    )
    project.write("artifacts/policies/classify.yaml", f"{_CHECK}max_not_accepted: 1\n")
    # The workers make seven calls of 110 tokens, which leaves room for one more.
    project.write("artifacts/policies/final.yaml", _CHECK + "budget: {tokens: 800}\n")
    project.items(["good", "fine", "unfair"])
    endpoint.script = lambda request: (
        {"score": 1 if "unfair" in request.text else 5}
        if "Judge" in request.system
        else {"label": "positive"}
    )

    options = "--task-runner", "processes", "--concurrency", "1"
    ran = project.pinfold("run", *options, status=1)

    assert "the run's budget of 800 tokens is spent" in ran.stdout + ran.stderr
    assert len(endpoint.requests) == 8
    assert project.json("cases", "latest", "--rejected")["added"] == 1
