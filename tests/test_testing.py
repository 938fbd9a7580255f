"""What a project's own tests are given."""

import importlib
import sys

import pytest

import pinfold
from pinfold import testing
from pinfold.errors import UsageError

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


@pytest.mark.slow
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


def test_judge_runs_an_agents_checks_with_its_prompt(refunds, project, monkeypatch):
    check = """

    def cap(draft):
        if draft.item["currency"] in draft.prompt:
            draft.correct("amount", min(draft.output["amount"], 100 + draft.output["amount"] % 2))
    """
    project.append("refund_schema.py", check)
    project.append("artifacts/policies/classify.yaml", "checks: {cap: refund_schema:cap}")
    project.write("artifacts/prompts/classify.md", "Refund in {{ item.currency }}.")
    del refunds["examples"]
    verdict = testing.judge("classify", {"currency": "euros", "amount": 200}, **refunds)
    assert (verdict.output["amount"], verdict.corrections[0].claimed) == (100, 200)
    verdict = testing.judge("classify", {"currency": "euros", "amount": 201}, **refunds)
    assert (verdict.output, [each.rule for each in verdict.violations]) == (None, ["small"])


FUNCTION = """
    import openai

    import pinfold


    def label(item):
        model = pinfold.model()
        client = openai.OpenAI(
            base_url=model.base_url, api_key=model.api_key, http_client=pinfold.http_client()
        )
        messages = [{"role": "user", "content": pinfold.prompt("classify")}]
        reply = client.chat.completions.create(model=model.name, messages=messages)
        return reply.choices[0].message.content
"""


def test_a_function_agent_is_called_from_a_test_with_its_prompt(project, endpoint, monkeypatch):
    project.write("labelling.py", FUNCTION)
    spec = "{function: labelling:label, sees: [text], output: pydantic:BaseModel}"
    project.write("artifacts/agents/classify.yaml", spec)
    project.write("artifacts/prompts/classify.md", "Is {{ item.text }} over {{ params.most }}?")
    project.edit("params.yaml", "params: {}", "params: {most: 100}")
    endpoint.script = lambda request: request.text.upper()
    monkeypatch.syspath_prepend(project.root)
    label = importlib.import_module("labelling").label
    try:
        assert label({"text": "seven"}) == "IS SEVEN OVER 100?"
    finally:
        del sys.modules["labelling"]
    with pytest.raises(UsageError, match='name that function under "function"'):
        pinfold.prompt("classify")
