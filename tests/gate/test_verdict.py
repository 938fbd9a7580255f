import json
import re
import sys
from decimal import Decimal
from random import Random

import pytest
from pydantic import BaseModel, ConfigDict, Field, computed_field, field_validator

from harness import outputs
from pinfold.errors import UsageError
from pinfold.gate.draft import Draft
from pinfold.gate.verdict import Gate
from pinfold.specs import Policy

GIVEN = Draft({}, item={"text": outputs.TICKET}, retrieved=outputs.DOCS)


class Amount(BaseModel):
    total: int = Field(le=100)
    tags: dict[str, int] = {}

    @field_validator("total")
    @classmethod
    def _faulty(cls, total):
        return total if total != 13 else {}["unlucky"]


def gate(model=Amount, **policy):
    return Gate(model, Policy.model_validate(policy), lambda *keys: f"policy:{'.'.join(keys)}")


def caught(verdict):
    assert (verdict.output is None) == bool(verdict.violations)
    return [each.rule for each in verdict.violations]


def test_none_of_ten_thousand_bad_outputs_is_accepted_or_quoted():
    judge, random, bad = gate(outputs.Refund, **outputs.POLICY).judge, Random(1), {}
    while len(bad) < 10_000:
        bad |= {text: rule for rule, text in outputs.spoilt(random)}
    for text, rule in bad.items():
        verdict = judge(text, GIVEN)
        assert rule in caught(verdict), text
        assert not re.search(r"C-\d|@|7946|5555|DE89", repr(verdict)), text


def test_no_good_output_is_rejected_or_changed():
    judge, random = gate(outputs.Refund, **outputs.POLICY).judge, Random(2)
    for _ in range(2000):
        output = outputs.good(random)
        text = json.dumps(output, indent=random.choice([None, 2]), ensure_ascii=False)
        verdict = judge(random.choice([text, f"```json\n{text}\n```"]), GIVEN)
        assert (verdict.violations, verdict.output) == ([], output)


@pytest.mark.parametrize(
    "rule",
    ["1 / (output.total - 5) > 0", "output.tags['x'] > 0", "retrieved[9].id == ''", "output.total"],
)
def test_a_rule_that_cannot_be_worked_out_rejects(rule):
    assert caught(gate(rules={"shaky": rule}).judge('{"total": 5}', GIVEN)) == ["shaky"]


def behaves(draft, how: str):
    draft.output["total"] = 99
    draft.item.clear()
    return {
        "well": lambda: None,
        "raises": lambda: int("C-1002"),
        "exits": sys.exit,
        "says false": lambda: False,
        "says nothing": lambda: "",
        "says zero": lambda: 0,
        "corrects no field": lambda: draft.correct("other", 1),
        "corrects to nan": lambda: draft.correct("total", float("nan")),
    }[how]()


def sets(draft, to: int):
    draft.correct("total", to)


def use(function, **options):
    return {"use": f"{__name__}:{function.__name__}", "options": options}


@pytest.mark.parametrize(
    "how",
    [
        "raises",
        "exits",
        "says false",
        "says nothing",
        "says zero",
        "corrects no field",
        "corrects to nan",
    ],
)
def test_a_check_that_does_not_plainly_pass_rejects(how):
    verdict = gate(checks={"odd": use(behaves, how=how)}).judge('{"total": 5}', GIVEN)
    assert caught(verdict) == ["odd"]
    assert "C-1002" not in repr(verdict)


def test_a_check_changes_nothing_except_by_correcting():
    verdict = gate(checks={"sly": use(behaves, how="well")}).judge('{"total": 5}', GIVEN)
    assert (verdict.output["total"], GIVEN.item) == (5, {"text": outputs.TICKET})


def test_a_schema_whose_own_code_raises_rejects():
    assert caught(gate().judge('{"total": 13}', GIVEN)) == ["schema"]


def test_a_key_that_the_model_made_up_is_not_quoted():
    [violation] = gate().judge('{"total": 1, "tags": {"C-1002": "x"}}', GIVEN).violations
    assert violation.message.startswith("tags.*: ")


def test_a_corrected_output_must_pass_the_whole_gate_again():
    def judged(*values):
        checks = {f"to-{each}": use(sets, to=each) for each in values}
        return gate(checks=checks, rules={"small": "output.total < 50"}).judge(
            '{"total": 5}', GIVEN
        )

    assert judged(6).output["total"] == 6
    assert caught(judged(101)) == ["schema"]
    assert caught(judged(60)) == ["small"]
    assert caught(judged(6, 7)) == ["to-6", "to-7"]


class Bill(BaseModel):
    model_config = ConfigDict(extra="forbid")

    lines: list[Decimal] = Field(serialization_alias="parts")
    total: Decimal

    @computed_field
    def double(self) -> Decimal:
        return self.total * 2


def test_a_correction_suits_aliases_decimals_and_computed_fields():
    options = {"total": "output.total", "parts": "output.parts", "correct": True}
    checks = {"sum": {"use": "pinfold.checks:reconciles", "options": options}}
    verdict = gate(Bill, checks=checks).judge('{"lines": ["1.10", "2.20"], "total": 1}', GIVEN)
    assert verdict.output == {"parts": ["1.10", "2.20"], "total": "3.30", "double": "6.60"}


@pytest.mark.parametrize(
    ("check", "options", "message"),
    [
        ("cited", {}, "missing a required"),
        ("cited", {"field": "total"}, 'did you mean "output.total"'),
        ("cited", {"field": "output.totl"}, 'no output field is "totl"; did you mean "total"'),
        ("no_leaks", {"patterns": ["C-("]}, "not a regular expression"),
        ("no_leaks", {"patterns": "C-1"}, 'the option "patterns"'),
        ("exists", {"field": "output.total", "tool": "json:lods"}, 'did you mean "loads"'),
        ("reconciles", {"total": "output.total", "parts": "output.tag"}, 'did you mean "tags"'),
        ("cite", {}, 'did you mean "cited"'),
    ],
)
def test_a_mistake_in_a_check_is_found_before_any_item(check, options, message):
    with pytest.raises(UsageError, match=f"^policy:checks.it: .*{message}"):
        gate(checks={"it": {"use": f"pinfold.checks:{check}", "options": options}})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("output.total >", "not valid CEL"),
        ("outptu.total > 1", 'did you mean "output"'),
        ("output.totl > 1", 'did you mean "total"'),
        ("sise(output.total) > 1", 'did you mean "size"'),
    ],
)
def test_a_mistake_in_a_rule_is_found_before_any_item(rule, message):
    with pytest.raises(UsageError, match=f"^policy:rules.it: .*{message}"):
        gate(rules={"it": rule}).check_names({}, {"total": None}, {})


def test_a_number_that_is_not_finite_is_found_in_a_set():
    class Sizes(BaseModel):
        sizes: set[float]

    assert caught(gate(Sizes).judge('{"sizes": [NaN]}', GIVEN))
