import pytest

from harness.building import build, refusal

STEPS = """
import pinfold

NAMES = ["classify", "review"]
reviewer = pinfold.agent("review")

def ask(name, items):
    return pinfold.agent(name).map(items)

def both(items):
    return reviewer.map(pinfold.agent("classify").map(items))
"""
FLOW = """
import pinfold
from pinfold import agent
from tasks import steps
from tasks.steps import NAMES, both

@pinfold.flow
def classify(items, chosen):
    {}
    return items
"""


def write_flow(project, body):
    spec = project.read("artifacts/agents/classify.yaml")
    project.write("artifacts/agents/review.yaml", spec.replace("[text]", "[author]"))
    project.write("artifacts/agents/spare.yaml", spec.replace("[text]", "[other]"))
    project.edit("params.yaml", "params: {}", "params: {chosen: [classify, review]}")
    project.write("tasks/steps.py", STEPS)
    project.write("flows/classify.py", FLOW.format(body))


@pytest.mark.parametrize(
    "body",
    [
        "for name in NAMES: items = pinfold.agent(name).map(items)",
        "for name in chosen: items = agent(name).map(items)",
        "[agent(name=each).map(items) for each in ('classify', 'review')]",
        "first = 'classify'; steps.reviewer.map(agent(first).map(items))",
        "both(items)",
        "steps.both(items)",
    ],
)
def test_agents_are_found_in_loops_params_and_other_modules(project, body):
    write_flow(project, body)
    flow = build(project).flows["classify"]
    assert (set(flow.agents), set(flow.needs)) == ({"classify", "review"}, {"text", "author"})


@pytest.mark.parametrize(
    "body",
    [
        "steps.ask('review', items)",
        "agent(f'{chosen[1]}').map(items)",
        "list(map(pinfold.agent, NAMES))",
        "names = ['classify']; names.append('review'); [agent(name) for name in names]",
    ],
)
def test_where_a_name_is_computed_every_agent_is_assumed_but_not_its_columns(project, body):
    write_flow(project, f"agent('classify').map(items); {body}")
    flow = build(project).flows["classify"]
    assert (flow.agents, flow.needs) == (["classify", "review", "spare"], ["text"])


@pytest.mark.parametrize("body", ["[agent(name) for name in NAMES]", "steps.ask('review', items)"])
def test_such_agents_are_checked_against_the_flows_params(project, body):
    write_flow(project, body)
    project.write("artifacts/prompts/classify.md", "{{ params.chosn }}")
    assert 'did you mean "chosen"' in refusal(project)


def test_a_misspelt_name_in_a_list_is_refused(project):
    write_flow(project, "for name in ['reveiw']: agent(name)")
    assert refusal(project).startswith("flows/classify.py:8: there is no artifacts/agents/reveiw")
