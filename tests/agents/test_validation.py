import json

import pytest

from harness.building import add_index, build, refusal

SPEC, POLICY = "artifacts/agents/classify.yaml", "artifacts/policies/classify.yaml"
PROMPT = "artifacts/prompts/classify.md"


@pytest.fixture
def equipped(project):
    """An agent with one of everything that a spec can name."""
    add_index(project)
    project.write(
        "tasks/tools.py",
        '''
        def plan(customer: str) -> str:
            """The customer's plan."""
            return "basic"
        ''',
    )
    project.append(
        SPEC,
        """
        tools: [tasks.tools:plan]
        lookups:
          known:
            tool: tasks.tools:plan
            arguments: {customer: "{{ item.text }}"}
        message: "{{ tools.known }}"
        choices:
          label: "{{ retrieved | map(attribute='label') }}"
        """,
    )
    project.append(POLICY, "tools: [plan]\n")
    return project


def test_tool_and_output_schemas_are_frozen_into_the_bundle(equipped):
    build(equipped)
    tool = json.loads(equipped.read("build/bundle/_frozen/tools/plan.json"))
    assert (tool["name"], tool["description"]) == ("plan", "The customer's plan.")
    output = json.loads(equipped.read("build/bundle/_frozen/outputs/classify.json"))
    assert output["properties"]["label"]["enum"] == ["positive", "negative", "neutral"]


@pytest.mark.parametrize(
    ("path", "old", "new", "line", "message"),
    [
        (SPEC, "model: default", "model: defualt", 2, 'did you mean "default"?'),
        (SPEC, "instructions: classify", "instructions: x", 3, "no artifacts/prompts/x.md"),
        (SPEC, "policy: classify", "policy: x", 4, "no artifacts/policies/x.yaml"),
        (SPEC, "tasks.schemas:", "tasks.shemas:", 6, 'there is no module "tasks.shemas"'),
        (SPEC, ":Sentiment", ":Sentimnet", 6, 'did you mean "Sentiment"?'),
        (SPEC, "schemas:Sentiment", "tools:plan", 6, "must be a subclass of pydantic.BaseModel"),
        (SPEC, "index: examples", "index: exmples", 7, 'did you mean "examples"?'),
        (SPEC, 'query: "{{ item.text', 'query: "{{ item.id', 7, 'does not see "item.id"'),
        (SPEC, "[tasks.tools:plan]", "[tasks.tools:plna]", 8, 'did you mean "plan"?'),
        (SPEC, "tool: tasks.tools:plan", "tool: tasks.tools:x", 11, 'tasks.tools has no "x"'),
        (SPEC, "{customer:", "{client:", 12, "these do not fit plan(customer)"),
        (SPEC, "tools.known", "tools.knwon", 13, 'did you mean "known"?'),
        (SPEC, "  label:", "  lable:", 15, 'no output field is "lable"'),
        (SPEC, "='label'", "='lable'", 15, 'has no "retrieved.lable"'),
        (PROMPT, "## Labels", "{{ params.shop }}", 3, 'has no "params.shop"'),
        (POLICY, "[plan]", "[]", 4, 'uses "plan", which its policy does not allow'),
        (POLICY, "[plan]", "[plan]\ntool_rules: {x: {}}", 5, 'allows no tool "x"'),
        (POLICY, "[plan]", "[plan]\nchecks: {a: tasks.tools:x}", 5, 'tasks.tools has no "x"'),
        (POLICY, "[plan]", "[plan]\nrules: {a: output.lable == 'a'}", 5, "lable"),
        (POLICY, "[plan]", "[plan]\nbudget: {usd: 1}", 5, "no price is known for scripted"),
        ("artifacts/models/default.yaml", '"openai"', '"opnai"', 1, "opnai"),
    ],
)
def test_a_dangling_name_is_refused_with_its_file_and_line(equipped, path, old, new, line, message):
    equipped.edit(path, old, new)
    said = refusal(equipped)
    assert said.startswith(f"{path}:{line}: ")
    assert message in said


def test_an_output_with_no_fixed_order_is_refused(project):
    project.append("tasks/schemas.py", "# Unordered\n    tags: set[str]\n")
    assert refusal(project).startswith(f"{SPEC}:6: a set has no fixed order")
