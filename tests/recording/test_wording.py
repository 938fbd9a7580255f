"""A fault with the recorded code keeps its recorded message, and no other fault does."""

import re

import pydantic
import pytest

from harness.bench import GOOD, Bench
from pinfold.gate import parsing
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import Recorder, Tape
from pinfold.records.recording import VERBATIM, Failure, Outcome, Refusal, Violation
from pinfold.secrets import Secrets

NO_SECRETS = Secrets({})


def rejected(code, message, rule="rule"):
    violations = [Violation(rule=rule, message=message, code=code)]
    refusals = [Refusal(text="{}", violations=violations)]
    return Outcome(step="s", item="1", status="rejected", violations=violations, refusals=refusals)


def replayed(recorded, fresh):
    return Tape("s", "1", [], None, recorded).finish(fresh, NO_SECRETS)


@pytest.mark.parametrize("recorded_code", ["too_big", None], ids=["coded", "from 2816551"])
def test_a_reworded_violation_replays_in_its_recorded_words(recorded_code):
    outcome = replayed(rejected(recorded_code, "old"), rejected("too_big", "new"))
    assert outcome.violations == [Violation(rule="rule", message="old", code="too_big")]


@pytest.mark.parametrize(
    ("recorded", "fresh"),
    [
        (rejected("too_big", "old"), rejected("too_small", "new")),
        (rejected("too_big", "old"), rejected("too_big", "old", rule="another")),
        (rejected(VERBATIM, "old"), rejected(VERBATIM, "new")),
        (rejected(VERBATIM, "old"), rejected("raised:KeyError", "new")),
        (rejected(None, "old"), rejected(VERBATIM, "new")),
        (rejected(None, "too rude"), rejected("raised:KeyError", "the check raised KeyError")),
    ],
)
def test_another_code_or_rule_or_a_change_in_the_projects_own_words_diverges(recorded, fresh):
    with pytest.raises(Diverged, match="the outcome differs"):
        replayed(recorded, fresh)


def test_a_failure_is_compared_by_its_code_where_it_has_one():
    def errored(code, message):
        failure = Failure(kind="exception", message=message, code=code)
        return Outcome(step="s", item="1", status="errored", failure=failure)

    assert replayed(errored("a", "old"), errored("a", "new")).failure.message == "old"
    for old, new in ("a", "b"), (None, None), (None, "a"):
        with pytest.raises(Diverged):
            replayed(errored(old, "old"), errored(new, "new"))


@pytest.mark.parametrize(
    ("code", "said"), [("false:x > 1", "old"), ("false:x > 2", "new"), (None, "new")]
)
def test_a_fork_keeps_only_the_wording_of_a_rule_that_demands_the_same(code, said):
    borrowing = Recorder(print, NO_SECRETS, borrowed=True)
    tape = Tape("s", "1", [], borrowing, rejected(code, "old"))
    [violation] = tape.record_refusal("{}", rejected("false:x > 1", "new").violations)
    assert violation.message == said


def test_pydantics_code_changes_with_the_constraint():
    def code(most):
        model = pydantic.create_model("Named", name=(str, pydantic.Field(max_length=most)))
        with pytest.raises(parsing.SchemaError) as caught:
            parsing.parse_output('{"name": "too long"}', model, 100)
        return caught.value.violations[0].code

    assert code(3) == code(3) != code(5)


def test_a_repair_is_served_after_rewording_even_if_a_crash_left_no_outcome(
    tmp_path, endpoint, monkeypatch
):
    bench = Bench(tmp_path, endpoint)
    outcome = bench.ask("no JSON", GOOD)
    assert "not valid JSON" in endpoint.requests[-1].said[-1]

    coded = parsing.coded
    monkeypatch.setattr(parsing, "coded", lambda code, _: coded(code, "other words"))
    assert bench.replay() == [outcome]


@pytest.mark.parametrize(
    ("policy", "reply", "code"),
    [
        ({}, {"label": "odd"}, "literal_error-.{8}:label"),
        ({"rules": {"r": "output.label == ''"}}, GOOD, "false:output.label == ''"),
        ({"rules": {"r": {"require": "false", "message": "No."}}}, GOOD, VERBATIM),
        (
            {
                "checks": {
                    "c": {"use": "pinfold.checks:cited", "options": {"field": "output.label"}}
                }
            },
            GOOD,
            "cited:output.label",
        ),
    ],
)
def test_pinfolds_and_pydantics_messages_get_codes(tmp_path, endpoint, policy, reply, code):
    [violation] = Bench(tmp_path, endpoint, policy=policy).ask(reply).violations
    assert re.fullmatch(code, violation.code)
