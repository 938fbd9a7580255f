import sys

import pytest

from harness.building import build, refusal

FLOW = "flows/classify.py"


def test_the_manifest_says_which_agents_and_columns_each_flow_needs(project):
    project.write(
        "artifacts/agents/review.yaml",
        project.read("artifacts/agents/classify.yaml").replace("[text]", "[id, classify, author]"),
    )
    project.write(
        "flows/review.py",
        """
        import pinfold
        from flows.classify import classify

        reviewer = pinfold.agent("review")

        @pinfold.flow
        def review(items):
            return reviewer.map(pinfold.agent("classify").map(items))
        """,
    )
    flows = build(project).flows
    assert {name: (flow.entrypoint, set(flow.needs)) for name, flow in flows.items()} == {
        "classify": ("flows.classify:classify", {"text"}),
        "review": ("flows.review:review", {"text", "author"}),
    }
    assert set(flows["review"].agents) == {"classify", "review"}


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        (FLOW, '("classify")', '("clasify")', f"{FLOW}:7: there is no artifacts/agents/clasify"),
        (FLOW, "Items)", "Items, shop)", f"{FLOW}:4: the flow classify is called with its items"),
        (FLOW, "Results:", "Results", f"{FLOW}:5: SyntaxError"),
        (FLOW, "import pinfold", "import pinfold, absent", f"{FLOW}:1: ModuleNotFoundError"),
        (FLOW, "@pinfold.flow", "", "the bundle has no flow"),
        ("tasks/schemas.py", "from typing", "1 / 0\nfrom typing", "tasks/schemas.py:1: ZeroDiv"),
        ("params.yaml", "concurrency", "concurency", 'params.yaml:8: unknown key "concurency"'),
    ],
)
def test_a_fault_in_the_projects_code_is_refused_with_its_place(project, path, old, new, message):
    project.edit(path, old, new)
    assert refusal(project).startswith(message)


def test_code_that_the_bundle_does_not_hold_cannot_be_imported(project, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(project.root), *sys.path])
    project.write("beside.py", "")
    project.edit(FLOW, "import pinfold", "import pinfold, beside")
    assert refusal(project) == (
        f'{FLOW}:1: the module "beside" is not in the bundle, and would come from the working tree '
        "(beside.py); add it or its folder to the deps of the bundle stage in dvc.yaml"
    )


def test_a_moving_alias_is_warned_of(project, capsys):
    project.write("artifacts/models/default.yaml", "provider: openai\nname: gpt-4o\n")
    build(project)
    assert "artifacts/models/default.yaml:2: " in capsys.readouterr().err
