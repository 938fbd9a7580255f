"""Taking a run back into a branch of the project's own repository."""

import shutil

import pytest

from harness.building import add_index
from harness.endpoint import Fail
from harness.projects import Project
from pinfold.bundles import project as projects
from pinfold.errors import DamageError, UsageError
from pinfold.history.checkout import check_sources
from pinfold.history.checkout_branch import create_branch
from pinfold.store import runs

PROMPT = "artifacts/prompts/classify.md"
SOURCE = """
import os
from pathlib import Path

import pinfold

def pending(moment):
    texts = Path(os.environ["PINFOLD_PROJECT"], "queue.txt").read_text().split()
    return [{"id": text, "text": text} for text in texts]

@pinfold.action(key=lambda item: item.id, irreversible=True)
def note(item: pinfold.Item):
    with open(os.environ["NOTES"], "a") as file:
        file.write(item.id)
"""


def state(project):
    return [
        project.git("status", "--porcelain", "--ignored"),
        project.git("diff", "HEAD"),
        project.git("ls-files", "--stage"),
        project.git("symbolic-ref", "HEAD"),
    ]


def branch_of(project, run_id, name="past"):
    return create_branch(runs.load(project.store, run_id), projects.Project(project.root), name)


def test_a_released_run_on_a_function_is_rebuilt_in_a_fresh_clone(project, endpoint, tmp_path):
    project.write("tasks/db.py", SOURCE)
    project.write("queue.txt", "private-a private-b")
    project.edit(
        "flows/classify.py", "import pinfold\n", "import pinfold\nfrom tasks.db import note\n"
    )
    project.edit("flows/classify.py", "return ", "done = ")
    project.write(
        "flows/classify.py",
        project.read("flows/classify.py") + "    note.map(done)\n    return done\n",
    )
    project.edit("params.yaml", "data/items.csv", "tasks.db:pending\n    output: var/out.jsonl")
    project.append("artifacts/policies/classify.yaml", "actions: {note: {max_per_run: 9}}\n")
    project.append(".gitignore", "queue.txt\n")
    project.env["NOTES"] = notes = tmp_path / "notes"
    released = project.freeze().json("promote", "--force", "--reason", "a test")
    run = project.json("run", "--channel", "production")
    original = project.read("var/out.jsonl")
    notes.unlink()
    project.write("queue.txt", "c")
    project.append(PROMPT, "Committed later\n")
    project.commit()
    project.append(PROMPT, "Staged\n")
    project.git("add", PROMPT)
    endpoint.reset()
    endpoint.script = lambda request: Fail(500)
    before = state(project)

    made = project.json("checkout", run["run_id"], "--branch", "runs/night")

    assert state(project) == before
    assert made["parent"] == released["commit"] == project.git("rev-parse", "runs/night^")
    assert "private-a" not in project.git("show", "runs/night")
    clone = project.clone(tmp_path / "clone", "--branch", "runs/night")
    clone.dvc("repro", env=project.env)
    assert clone.read("build/results.jsonl") == original
    assert clone.git("status", "--porcelain") == ""
    assert (endpoint.requests, notes.exists(), (clone.root / "var").exists()) == ([], False, False)

    again = project.pinfold("checkout", run["run_id"], "--branch", "runs/night", status=2)
    assert again.error == "the branch runs/night exists already; name a new one"
    for name in "a..b", "-x", "HEAD", "@{-1}", "runs/night/x":
        with pytest.raises(UsageError):
            branch_of(project, run["run_id"], name)
    assert project.git("rev-parse", "runs/night") == made["commit"]


def test_a_dirty_run_and_one_of_a_lost_commit_get_the_files_that_ran(project, tmp_path):
    add_index(project)
    project.write("tasks/old.py", "")
    project.write("tasks/sealed.txt", "For few eyes")
    project.append(".gitattributes", "sealed.txt filter=crypt\n")
    project.append(".gitignore", "own.py\n")
    project.commit()
    (project.root / "tasks/old.py").unlink()
    (project.root / PROMPT).write_bytes(b"Uncommitted, for {{ params.shop }}\r\n")
    project.write("tasks/own.py", "")
    project.write("tasks/sealed.txt", "For fewer eyes")
    project.write("tasks/naïve one.txt", "New")
    project.edit("params.yaml", "params: {}", "params: {shop: Larkfield}")
    run = project.json("run")
    manifest = project.store.manifest(run["bundle_id"])

    # The same store, from a repository with another history, whose project is in a subfolder.
    other = Project(tmp_path / "other")
    ours = shutil.ignore_patterns(".git", "build")
    nested = Project(shutil.copytree(project.root, other.root / "a b", ignore=ours))
    nested.write(PROMPT, "Later")
    nested.write("tasks/old.py", "")
    other.git("init", "-q")
    head = other.commit()

    for source, top, parent in (project, project, run["commit"]), (nested, other, head):
        made = branch_of(source, run["run_id"])
        assert made.parent == parent
        assert made.not_in_git[:2] == ["build/indexes/examples.zip", "tasks/own.py"]
        assert "For fewer eyes" not in top.git("diff", parent, "past", "--diff-filter=AM")
        clone = top.clone(tmp_path / parent, "--branch=past", "--config=core.autocrlf=true")
        there = Project(clone.root / source.root.relative_to(top.root))
        check_sources(manifest, there.root)
        assert "shop: Larkfield" in there.read("params.yaml")
        assert not (there.root / "tasks/old.py").exists()
    there.append(PROMPT, "Forged")
    with pytest.raises(DamageError, match="is not the file that ran"):
        check_sources(manifest, there.root)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["empty", "files"])
def test_any_input_is_rebuilt_from_a_bucket_after_a_switch(project, endpoint, bucket, kind):
    project.use(bucket)
    project.write("inbox/a.txt", "Lovely")
    project.items([])
    if kind == "files":
        project.edit("artifacts/agents/classify.yaml", "[text]", "[file]")
        project.edit("params.yaml", "data/items.csv", "inbox")
    project.append(".gitignore", "inbox\n")
    run = project.freeze().json("run", "--out", "var/out.jsonl")
    assert run["counts"]["accepted"] == (kind == "files")
    shutil.rmtree(project.root / "inbox")
    endpoint.reset()
    project.pinfold("checkout", "latest", "--branch", "past")
    project.git("switch", "-q", "past")
    project.dvc("repro")
    assert project.read("build/results.jsonl") == project.read("var/out.jsonl")
    assert (project.git("status", "--porcelain"), endpoint.requests) == ("", [])
