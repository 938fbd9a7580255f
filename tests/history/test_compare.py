import pytest

from harness.endpoint import Say
from pinfold import retrieval
from pinfold.bundles import builder, diff
from pinfold.bundles.bundle import Bundle
from pinfold.history import compare
from pinfold.records.bundles import Manifest
from pinfold.records.runs import Distribution
from pinfold.specs import IndexSpec
from pinfold.store import runs

TOOL = '''
import os


def plan(customer: str) -> str:
    """The customer's plan."""
    return os.environ.get("PLAN", "basic")
'''


@pytest.mark.slow
def test_a_diff_parts_what_the_team_changed_from_what_drifted(project, endpoint):
    project.write("tasks/tools.py", TOOL)
    project.append(
        "artifacts/agents/classify.yaml",
        "lookups: {plan: {tool: 'tasks.tools:plan', arguments: {customer: C-1}}}",
    )
    project.append("artifacts/policies/classify.yaml", "tools: [plan]")
    before = project.freeze().json("run")
    project.edit("artifacts/prompts/classify.md", "is pleased", "is delighted")
    project.edit("params.yaml", "params: {}", "params: {tone: dry}")
    endpoint.script = lambda request: Say(
        '{"label": "%s"}' % ("negative" if "zip" in request.text else "positive"),
        model="scripted-2026-06-01",
    )
    after = project.freeze().json("run", env={"PLAN": "plus"})

    found = project.json("diff", before["run_id"], "latest")

    prompt, param = found["changes"]
    assert (
        "-- positive: the writer is pleased.\n+- positive: the writer is delighted."
        in prompt["diff"]
    )
    assert (param["name"], param["change"], param["diff"]) == (
        "classify.params.tone",
        "added",
        '+"dry"',
    )
    model, tool = found["drift"]
    assert (model["before"], model["after"]) == ("scripted-2026-01-01", "scripted-2026-06-01")
    assert (tool["name"], tool["detail"][:7]) == ("plan", "5 calls")
    assert [each["id"] for each in found["agreement"]["changed"]] == ["2"]
    shown = project.pinfold("diff", before["run_id"], after["run_id"]).stdout
    assert shown.index("Changed by the team") < shown.index("Drifted") < shown.index("Outcomes")

    project.edit("tasks/tools.py", "customer: str", "customer: str, full: bool = False")
    project.freeze()
    by_id = project.json("diff", after["bundle_id"][:8], ".")
    assert [(each["kind"], each["name"]) for each in by_id["changes"]] == [
        *(("tool", "plan"), ("code", "tasks/tools.py"))
    ]
    assert project.json("diff", "HEAD~1", f"run:{after['run_id']}")["changes"] == []
    assert "is no run, channel" in project.pinfold("diff", "nothing", ".", status=2).error


def test_a_package_that_moved_with_the_lock_is_no_drift(project, tmp_path):
    project.pinfold("run")
    run = runs.find(project.store, "latest")
    moved = {name: Distribution(version="99") for name in ("jinja2", "rich")}
    around = run.start.environment
    around = around.model_copy(update={"distributions": around.distributions | moved})
    later = runs.Run(run.folder, run.start.model_copy(update={"environment": around}), run.end)
    old = Bundle.open(project.root / "build/bundle")
    new = old.copy(tmp_path / "new")
    lock = new.root / "requirements.lock"
    lock.write_text(lock.read_text().replace("\nrich==", "\nrich==99 # "))

    assert [each.name for each in compare.drift(run, later, (old, new))] == ["jinja2"]


def test_an_index_is_compared_by_its_documents(tmp_path):
    def bundle(name, rows):
        (root := tmp_path / name).mkdir()
        (root / "docs.csv").write_text(f"id,text\n{rows}")
        retrieval.build(IndexSpec(source="docs.csv"), root, root / "build/indexes/docs.zip")
        files = [builder.describe(root, "build/indexes/docs.zip")]
        return Bundle(root, Manifest(flows={}, params={}, files=files))

    [change] = diff.compare(
        bundle("a", "1,one\n2,two\n3,three"), bundle("b", "2,two\n3,tres\n4,four")
    )

    assert change.documents == diff.Documents(added=["4"], dropped=["1"], edited=["3"])
