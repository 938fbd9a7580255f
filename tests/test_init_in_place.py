import subprocess

import pytest

from harness.projects import REPOSITORY, Project
from pinfold import yaml_reader
from pinfold.errors import UsageError
from pinfold.scaffold import merge

THEIRS = {
    "README.md": "# Ours\n",
    "pyproject.toml": '[project]\nname = "ours"\n',
    ".gitignore": "*.log",
    "params.yaml": "# Learning rate\ntrain:\n    rate: 1e-5\n",
    "dvc.yaml": "stages:\n    run:  # ours\n        cmd: echo ${train.rate} > out.txt\n"
    "        outs: [out.txt]\n\n# Pictures\nplots: []\n",
    "prefect.yaml": "pull:\n- prefect.deployments.steps.set_working_directory: {directory: .}\n"
    "deployments:\n- name: etl\n  entrypoint: flows/etl.py:etl\n",
    "flows/etl.py": "import a_package_that_only_their_worker_has\nfrom prefect import flow\n",
}


@pytest.mark.usefixtures("prefect_server")
def test_a_repository_with_its_own_dvc_and_flows_gets_what_it_lacks_and_loses_nothing(
    endpoint, tmp_path
):
    project = Project(tmp_path)
    project.git("init", "-q")
    project.dvc("init", "-q")
    for path, text in THEIRS.items():
        project.write(path, text)
    before = project.commit()

    made = project.json("init", ".", "--template", "minimal")

    assert made["kept"] == ["README.md", "pyproject.toml"]
    changed = [line.split("\t") for line in project.git("diff", "--numstat", before).splitlines()]
    assert {path for _, removed, path in changed if removed != "0"} == {".gitignore"}
    assert project.read(".gitignore").startswith("*.log\n")
    assert project.git("status", "--porcelain") == ""
    assert list(yaml_reader.parse(project.read("dvc.yaml"), "").data["stages"]) == [
        "run",
        "bundle",
        "pinfold-run",
    ]
    etl, nightly = yaml_reader.parse(project.read("prefect.yaml"), "").data["deployments"]
    assert ("pull" in etl, nightly["pull"]) == (False, [{"pinfold.pull": {}}])

    again = project.json("init", ".", "--template", "minimal")
    assert (again["files"], again["extended"], again["committed"]) == ([], [], False)
    project.point_at(endpoint)
    project.dvc("repro")
    assert project.read("out.txt") == "1e-05\n"
    assert len(project.lines("build/results.jsonl")) == 5


OURS = (REPOSITORY / "dvc.yaml").read_bytes()


@pytest.mark.parametrize(
    "theirs", [b"", b"stages:\n", b"vars: [a: 1]", b"\xef\xbb\xbfstages:\r\n  a: {cmd: b}\r\n"]
)
def test_stages_are_added_to_any_block_style_file(theirs):
    result = merge.merge_file("dvc.yaml", theirs, OURS)

    assert result.startswith(theirs)
    stages = yaml_reader.parse(yaml_reader.decode(result, ""), "").data["stages"]
    assert list(stages)[-3:] == ["index", "bundle", "run"]


def test_git_leaves_the_bytes_of_a_pdf_alone_in_a_repository_with_its_own_attributes(tmp_path):
    merged = merge.merge_file(".gitattributes", b"*.sh eol=lf\n", b"* text=auto eol=lf\n")
    (tmp_path / ".gitattributes").write_bytes(merged)
    ask = "git init -q && git check-attr text data/a.pdf data/in/b.pdf data/c.csv d.csv"
    said = subprocess.check_output(ask, shell=True, cwd=tmp_path, text=True).split()[2::3]
    assert said == ["unset", "unset", "auto", "unspecified"]


def test_a_file_that_cannot_take_more_lines_is_named():
    with pytest.raises(UsageError, match=r"dvc\.yaml is laid out"):
        merge.merge_file("dvc.yaml", b"stages: {a: {cmd: b}}\n", OURS)
