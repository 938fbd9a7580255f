"""Files through the real commands: runs, workers, undo, evals, repairs and a checkout."""

import shutil

import pytest

from harness.documents import write_pdf
from harness.projects import Project
from pinfold.store.objects import INPUT_FILES

_FLOW = """
from pathlib import Path

import pinfold


def restore(item):
    Path({undone!r}).write_text(item["file"].text())


@pinfold.action(key=lambda item: item["file"].sha256, undo=restore)
def archive(item):
    pass


@pinfold.tool
def first_page(file: pinfold.File) -> str:
    return file.pages()[0]


def listing(moment):
    return [{{"id": "only", "file": Path("data/in/good.pdf")}}]


@pinfold.flow
def classify(items):
    return archive.map(pinfold.agent("classify").map(items))
"""
_LOOKUP = """
lookups: {page: {tool: flows.classify:first_page, arguments: {file: "{{ item.file }}"}}}
"""
_POLICY = """
max_not_accepted: 0.9
tools: [first_page]
actions: {archive: {max_per_run: 9}}
rules: {named: item.file.name.endsWith(".pdf") && item.file.media_type == "application/pdf"}
"""


@pytest.fixture
def project(project, endpoint, tmp_path):
    project.write("flows/classify.py", _FLOW.format(undone=str(tmp_path / "undone")))
    project.edit("artifacts/agents/classify.yaml", "sees: [text]", "sees: [file]")
    project.append("artifacts/agents/classify.yaml", _LOOKUP)
    project.write("artifacts/prompts/classify.md", "{{ item.file.text() }}, {{ tools.page }}")
    project.write("artifacts/policies/classify.yaml", _POLICY)
    project.edit("params.yaml", "input: data/items.csv", "input: data/in\n    files: [file]")
    write_pdf(project.root / "data/in/good.pdf", "Lovely")
    endpoint.script = lambda request: {
        "label": "positive" if "Lovely, Lovely" in str(request.body) else "negative"
    }
    return project


def results(project, *arguments):
    run = project.json("run", "--out", "out.jsonl", *arguments)
    lines = project.lines("out.jsonl")
    return run, {line["id"]: line["error"] or line["output"]["label"] for line in lines}


@pytest.mark.slow
def test_workers_an_undo_a_repair_and_a_checkout_get_files(project, endpoint, tmp_path):
    folder, cold = project.root / "data/in", {"PINFOLD_CACHE": str(tmp_path / "cache")}
    write_pdf(folder / "locked.pdf", "Secret", password="p")
    (folder / "empty.pdf").touch()
    run, found = results(project.freeze(), "--task-runner", "processes")
    assert (found["good.pdf"], len(endpoint.requests)) == ("positive", 1)
    assert "locked.pdf: is encrypted" in found["locked.pdf"]
    assert "empty.pdf: is empty" in found["empty.pdf"]

    for key in list(project.store.keys(INPUT_FILES)):
        project.store.backend.delete(key)
    assert len(project.json("verify", "--repair", env=cold)["repaired"]) == 2

    shutil.rmtree(folder)
    project.pinfold("undo", run["run_id"], "--yes", env=cold)
    assert (tmp_path / "undone").read_text() == "Lovely"
    assert results(project, "--input", f"run:{run['run_id']}", "--dry-run")[1] == found

    project.pinfold("checkout", run["run_id"], tmp_path / "audit")
    audit = Project(tmp_path / "audit")
    audit.dvc("repro", env={"PINFOLD_CACHE": str(tmp_path / "other")})
    assert audit.lines("build/results.jsonl") == project.lines("out.jsonl")


@pytest.mark.slow
def test_reuse_and_a_suite_see_a_changed_file(project):
    project.write("data/cases.csv", "id,file,expected\n1,in/good.pdf,positive\n")
    project.freeze()

    def observe():
        run, found = results(project, "--reuse", "--dry-run", "--input", "flows.classify:listing")
        return run["reused"], found["only"]

    assert [observe(), observe()] == [(False, "positive"), (True, "positive")]
    before = project.json("eval", status=3)
    write_pdf(project.root / "data/in/good.pdf", "Awful")
    assert observe() == (False, "negative")
    after = project.json("eval", status=3)
    assert (before["pass_rate"], after["pass_rate"]) == (1, 0)
    assert before["suite"] != after["suite"]
    (project.root / "data/in/good.pdf").unlink()
    assert "cases.csv:2: good.pdf: no such file" in project.pinfold("eval", status=2).stderr
