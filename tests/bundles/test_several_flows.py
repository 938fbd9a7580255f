"""Flows that have bundle stages of their own."""

import pytest

from harness import production
from harness.building import add_index, build, edit_unseen
from harness.projects import Project
from pinfold import scaffold
from pinfold.bundles import dvc_pipeline, workspace
from pinfold.bundles import project as projects
from pinfold.errors import UsageError
from pinfold.stages import builds

BREAKAGES = {
    "flows/{}.py": "import pinfold\ndef (",
    "artifacts/agents/{}.yaml": "modle: [",
    "artifacts/prompts/{}.md": "{% if",
    "artifacts/policies/{}.yaml": "repairs: many",
    "artifacts/models/{}.yaml": "provider: [",
}


@pytest.fixture
def two(project):
    """`classify` on the shared stage, and `mood` on its own."""
    scaffold.add_flow(project.root, "mood")
    return project


def pin(project, target, flow):
    return workspace.pin(projects.Project(project.root), target, flow=flow)


def refusal(project, flow=None):
    with pytest.raises(UsageError) as caught:
        build(project, flow)
    return str(caught.value)


def test_adding_a_flow_keeps_the_others_id_and_is_committed(project):
    add_index(project)
    project.commit()
    before = build(project).id
    added = scaffold.add_flow(project.root, "mood")
    assert (added.narrowed, added.committed) == (["bundle"], True)
    assert project.git("status", "--porcelain") == ""
    mood = build(project, "mood")
    assert (list(mood.flows), list(mood.params)) == (["mood"], ["mood.params"])

    project.append("README.md", "Mine\n")
    project.append("params.yaml", "# Mine\n")
    third = scaffold.add_flow(project.root, "third")
    assert (third.narrowed, third.committed) == ([], False)
    assert (build(project).id, build(project, "mood").id) == (before, mood.id)


@pytest.mark.parametrize("name", ["classify", "schemas", "Mood", "a-b", "class", "../x", "true"])
def test_a_name_that_is_taken_or_unfit_changes_nothing(project, name):
    with pytest.raises(UsageError, match=r"another name|cannot name a flow"):
        scaffold.add_flow(project.root, name)
    assert project.git("status", "--porcelain") == ""


@pytest.mark.parametrize(("broken", "sound"), [("mood", None), ("classify", "mood")])
def test_breaking_one_flow_leaves_the_other_its_id_and_clean(
    two, tmp_path, monkeypatch, broken, sound
):
    before = build(two, sound).id
    for path, text in BREAKAGES.items():
        two.write(path.format(broken), text)
    two.edit("params.yaml", f"{broken}:\n", f"{broken}:\n  parms: 1\n")
    two.edit(
        "dvc.yaml", f"      - flows/{broken}.py\n", f"      - flows/{broken}.py\n      - new\n"
    )
    assert build(two, sound).id == before
    monkeypatch.setenv("DVC_STAGE", "run-mood" if sound else "run")
    assert not pin(two, tmp_path / "a", sound or "classify")[1].dirty
    monkeypatch.delenv("DVC_STAGE")

    own = f"      - flows/{sound or 'classify'}.py\n"
    two.edit("dvc.yaml", own, f"{own}      - README.md\n")
    build(two, sound)
    monkeypatch.setenv("DVC_STAGE", "run-mood" if sound else "run")
    assert pin(two, tmp_path / "b", sound or "classify")[1].dirty


@pytest.mark.parametrize(
    ("flow", "old", "new", "message"),
    [
        (None, "- flows/classify.py", "- flows", "replace flows with the files in it"),
        (None, "- classify.params", "- mood.params", "take mood.params out of its params"),
        ("mood", "      - flows/mood.py\n", "", "the bundle has no flow"),
        ("mood", "- flows/mood.py", "- flows/second.py", 'defines a flow "mood"'),
        (
            "mood",
            "      - artifacts/prompts/mood.md\n",
            "",
            "artifacts/prompts/mood.md is not in the bundle; add it to the deps of the stage "
            "bundle-mood",
        ),
        ("other", "", "", "add one with the command: pinfold build bundle other"),
    ],
)
def test_a_stage_that_lists_too_much_or_too_little_is_refused(two, flow, old, new, message):
    two.write("flows/second.py", "import pinfold\n@pinfold.flow\ndef second(items): return items\n")
    two.edit("dvc.yaml", old, new)
    assert message in refusal(two, flow)


def test_a_flow_that_no_stage_lists_the_params_of_is_foreign_too(two):
    two.write("flows/second.py", "import pinfold\n@pinfold.flow\ndef second(items): return items\n")
    two.edit("dvc.yaml", "- flows/mood.py", "- flows/mood.py\n      - flows/second.py")
    assert "does not build the flow second, but holds flows/second.py" in refusal(two, "mood")


def test_declared_secrets_cannot_be_left_out(two):
    two.write("artifacts/secrets.yaml", "variables: [SHOP_PIN]\n")
    assert "add it to the deps of the stage bundle-mood" in refusal(two, "mood")


def test_a_stage_copied_from_another_flows_is_refused(two, tmp_path, monkeypatch):
    build(two, "mood")
    monkeypatch.setenv("DVC_STAGE", "bundle-mood")
    assert "its command must be: pinfold build bundle mood" in refusal(two)
    monkeypatch.setenv("DVC_STAGE", "run")
    with pytest.raises(UsageError, match="add build/bundles/mood to the deps of the stage run"):
        pin(two, tmp_path, "mood")


def test_each_flow_can_have_its_own_index(two, tmp_path, monkeypatch):
    for name in "classify", "mood":
        two.write(f"data/{name}-docs.csv", "id,text\n1,lovely\n")
        two.write(f"artifacts/indexes/{name}.yaml", f"source: data/{name}-docs.csv\n")
        spec, index = f"artifacts/indexes/{name}.yaml", f"build/indexes/{name}.zip"
        own = f"      - flows/{name}.py\n"
        two.edit("dvc.yaml", own, f"{own}      - {spec}\n      - {index}\n")
        deps = f"deps: [{spec}, data/{name}-docs.csv]"
        stage = f"  index-{name}: {{cmd: pinfold build indexes {name}, {deps}, outs: [{index}]}}\n"
        two.edit("dvc.yaml", "stages:\n", f"stages:\n{stage}")
    two.write("artifacts/indexes/classify.yaml", "sorce: [")
    two.commit()
    builds.build_indexes(projects.Project(two.root), ["mood"])
    assert [file.name for file in build(two, "mood").files if file.kind == "index"] == ["mood"]
    monkeypatch.setenv("DVC_STAGE", "run-mood")
    assert not pin(two, tmp_path / "a", "mood")[1].dirty
    edit_unseen(two, "data/mood-docs.csv", "lovely", "lively")
    with pytest.raises(UsageError, match="does not match its sources"):
        pin(two, tmp_path / "b", "mood")
    two.edit("dvc.yaml", "- build/indexes/mood.zip", "- build/indexes")
    assert "list each index that it needs" in refusal(two, "mood")


@pytest.mark.slow
def test_one_flow_is_run_judged_and_released_while_the_other_is_broken(
    two, endpoint, tmp_path, monkeypatch
):
    two.write("data/mood-cases.csv", "id,text,expected\n")
    two.append("data/mood-cases.csv", "".join(f"{n},t{n},positive\n" for n in range(60)))
    two.commit()
    two.dvc("repro")
    assert len(two.lines("build/results.jsonl")) == len(two.lines("build/results-mood.jsonl")) == 5
    assert "up to date" in two.dvc("repro").stdout
    first = two.json("run", "mood")
    assert two.pinfold("run", status=2).error == "say which flow: classify, mood"
    assert 'did you mean "mood"?' in two.pinfold("run", "mod", status=2).error

    two.write("flows/classify.py", "import pinfold\ndef (")
    assert "flows/classify.py:2" in two.pinfold("run", "classify", status=2).error
    judged = two.json("eval", "mood")
    assert (judged["verdict"], judged["bundle_id"]) == ("pass", first["bundle_id"])
    endpoint.reset()
    assert two.json("promote", "mood")["bundle_id"] == first["bundle_id"]
    assert not endpoint.requests
    assert two.json("factors", "mood")["bundle_id"] == first["bundle_id"]
    assert two.json("diff", first["run_id"], ".")["changes"] == []
    states = {each["subject"]: each["state"] for each in two.json("doctor", status=2)["checks"]}
    assert (states["bundle"], states["bundle mood"]) == ("failed", "ok")

    two.commit()
    clone = Project(two.clone(tmp_path / "clone").root)
    assert clone.json("run", "mood", "--rev", "HEAD")["bundle_id"] == first["bundle_id"]
    pin(two, tmp_path / "a", "mood")
    monkeypatch.setattr(dvc_pipeline, "_open", lambda _: pytest.fail("DVC was loaded"))
    assert pin(two, tmp_path / "b", "mood")[0].id == first["bundle_id"]


@pytest.mark.slow
def test_a_scheduled_run_of_one_flow_is_rebuilt_from_a_branch(two, endpoint, tmp_path):
    two.write("flows/classify.py", "import pinfold\ndef (")
    two.commit()
    two.pinfold("promote", "mood", "--force", "--reason", "a test")
    deployments = production.Deployments(two)
    nightly = {"entrypoint": "flows/mood.py:mood", "parameters": {"output": "var/night.jsonl"}}
    production.new_flow_run(*deployments.deploy(nightly=nightly))
    worker = "worker", "start", "--pool", deployments.pool, "--run-once"
    two.start(*worker, env={"PINFOLD_PROJECT": two.root}, program="prefect").wait()
    endpoint.reset()

    two.pinfold("checkout", "latest", "--branch", "night")
    clone = two.clone(tmp_path / "clone", "--branch", "night")
    clone.dvc("repro")
    assert clone.read("build/results.jsonl") == two.read("var/night.jsonl")
    assert (len(clone.lines("build/results.jsonl")), endpoint.requests) == (5, [])
