import json
from typing import Any, Literal

from pydantic import BaseModel, Field

from harness import outputs
from harness.projects import Project
from pinfold.artifacts.catalog import Catalog, path_of
from pinfold.gate import guarantees


def listed(root, policy, spec):
    project = Project(root)
    spec = {"instructions": "it", "policy": "it", "sees": [], "output": "tasks.own:Out"} | spec
    project.write(path_of("agent", "it"), json.dumps(spec))
    project.write(path_of("policy", "it"), json.dumps(policy))
    project.write(path_of("output", "it"), json.dumps({"properties": {"n": {"type": "integer"}}}))
    project.write(
        "tasks/own.py",
        '''
        raise SystemExit("imported")
        def short(draft, words=5, *, unit="words"):
            """No answer is over {words} {unit}.

            More."""
        def bare(draft): ...
        ''',
    )
    return guarantees.describe(Catalog.read(root), root, ["it"])["it"]


def test_what_needs_a_person_is_put_in_words(tmp_path):
    conditions = {"pay": "output.n >\n 100", "mail": True, "file": False}
    actions = {name: {"max_per_run": 1, "approve": each} for name, each in conditions.items()}
    assert [each for each in listed(tmp_path, {"actions": actions}, {}) if "person" in each] == [
        "It never sets off pay without a person's approval, unless this is false: output.n > 100",
        "It never sets off mail without a person's approval.",
    ]


def test_every_part_of_a_policy_is_put_in_words_without_importing_the_project(tmp_path):
    own = {
        "short": {"use": "tasks.own:short", "options": {"words": 9}},
        "bare": "tasks.own:bare",
        "real": {
            "use": "pinfold.checks:exists",
            "options": {"field": "output.n", "tool": "tasks.own:find"},
        },
    }
    policy = outputs.POLICY | {
        "checks": outputs.POLICY["checks"] | own,
        "limits": {"model_calls": 1, "tokens": 4000},
        "budget": {"tokens": 50_000, "usd": 2.5},
        "tool_rules": {"find": {"own": "arguments.id == item.id"}},
        "actions": {"refund": {"max_per_run": 1000}},
    }
    spec = {
        "sees": ["id", "text"],
        "tools": ["tasks.own:find", "tasks.own:refund"],
        "lookups": {"who": {"tool": "tasks.own:find"}},
        "choices": {"n": "{{ params.sizes }}"},
    }
    assert listed(tmp_path, policy, spec) == [
        "It sees no field of an item but id and text.",
        "output.n is never anything but a whole number.",
        "No answer is over 100,000 bytes, or holds a number that is not finite.",
        "output.n never holds a value outside params.sizes.",
        "Every citation in output.article is one of retrieved.id.",
        "Every quotation in output.quote stands word for word in retrieved.text.",
        "The total in output.total is the sum of output.lines, to within 0.",
        r"No email, phone, card, IBAN or id matching C-\d+ appears unless in "
        "prompt, item, retrieved, tools, calls.result or params.",
        "No answer is over 9 words.",
        "No output fails the check bare (tasks.own:bare).",
        "Every value of output.n is one that tasks.own:find finds.",
        "No output breaks the rule modest: output.total <= 500.0",
        "The model can ask for no tool but find and refund.",
        "Before the model is asked, no tool runs but find.",
        "The agent never calls find in a way that breaks the rule own: arguments.id == item.id",
        "It sets off no action but refund.",
        "It sets off refund only for an accepted output, and at most 1,000 times in a run.",
        "An item gets at most 1 model call, 20 tool calls and 1 repair.",
        "No call for an item, but an action, is waited for past 300 seconds.",
        "No output is accepted that took more than 4,000 tokens.",
        "It starts no model call once the run has used 50,000 tokens.",
        "It starts no model call once the run has cost $2.5.",
        "No run succeeds with more than 20% of this agent's items not accepted.",
    ]


def test_an_agent_that_is_allowed_nothing_says_so(tmp_path):
    sentences = listed(tmp_path, {}, {"policy": None})
    assert {"The model can ask for no tool.", "It sets off no action."} <= set(sentences)


class Line(BaseModel):
    price: float = Field(gt=0, le=5000)
    parts: list["Line"] = []


class Order(BaseModel):
    kind: Literal["new", "repeat"]
    code: str | None = Field(pattern="^A", max_length=8)
    count: int = Field(0, ge=1)
    lines: list[Line] = Field(min_length=1)
    anything: Any


def test_a_schemas_bounds_are_given_at_every_depth():
    assert guarantees.describe_fields(Order.model_json_schema()) == [
        'output.kind is never anything but "new" or "repeat".',
        "output.code is never anything but text (length at most 8, matching ^A) or null.",
        "output.count is never anything but a whole number (at least 1), or its default 0.",
        "output.lines is never anything but a list (length at least 1, each entry an object).",
        "output.lines.price is never anything but a number (over 0, at most 5,000).",
        "output.lines.parts is never anything but a list (each entry an object), "
        "or its default [].",
    ]
