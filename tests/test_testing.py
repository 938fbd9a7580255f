"""What a project's own tests are given."""

import sys

import pytest

from pinfold import testing

SCHEMA = """
    from pydantic import BaseModel, Field

    class Refund(BaseModel):
        currency: str
        amount: int = Field(ge=0, le=1000)
"""


@pytest.fixture
def refunds(project, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    project.write("refund_schema.py", SCHEMA)
    project.edit(
        "artifacts/agents/classify.yaml", "tasks.schemas:Sentiment", "refund_schema:Refund"
    )
    project.edit("params.yaml", "params: {}", "params: {most: 100}")
    rules = """
        rules:
          small: {require: output.amount <= params.most, message: Too much.}
          usual: {require: output.currency == item.currency, message: Wrong currency.}
    """
    project.append("artifacts/policies/classify.yaml", rules)
    yield {"project": project.root, "item": {"currency": "euros"}, "examples": 100}
    sys.modules.pop("refund_schema", None)


def test_hunt_finds_the_smallest_output_that_passes_the_gate_and_breaks_an_invariant(refunds):
    refunds["values"] = {"currency": ["euros"], "amount": [0, 50, 100, 101]}
    testing.hunt("classify", lambda output: output["amount"] <= 100, **refunds)
    with pytest.raises(AssertionError, match=r"breaks the invariant: .*'amount': 0"):
        testing.hunt("classify", lambda output: output["amount"] > 0, **refunds)


def test_a_hunt_in_which_nothing_passes_the_gate_has_shown_nothing(refunds):
    with pytest.raises(AssertionError, match="no generated output passed the gate"):
        testing.hunt("classify", lambda output: True, **refunds | {"item": {}})


def test_assert_pass_rate_tells_a_pass_from_a_fail_and_both_from_a_mistake(project, tmp_path):
    def judge(expected, **options):
        cases = tmp_path / "cases.csv"
        cases.write_text(f"text,expected\nOne.,{expected}\nTwo.,{expected}\n")
        decisive = {"threshold": 0.1, "target": 0.9} | options
        return testing.assert_pass_rate(project=project.root, cases=cases, **decisive)

    assert judge("positive")["pass_rate"] == 1
    with pytest.raises(AssertionError, match=r"(?s)fail after 2 cases.*right-label does not hold"):
        judge("negative")
    with pytest.raises(RuntimeError, match=r"no dvc\.yaml"):
        testing.assert_pass_rate(project=tmp_path)
