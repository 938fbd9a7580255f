import csv
import re
import shlex
import subprocess

import pytest

from harness.projects import REPOSITORY, Project

DATA = REPOSITORY / "src/pinfold/templates/minimal/data"


@pytest.mark.cold
@pytest.mark.usefixtures("prefect_server")
def test_the_tutorial_leads_from_init_to_the_culprit_and_back(endpoint, tmp_path):
    with (DATA / "cases.csv").open(newline="") as file:
        labels = {row["text"]: row["expected"] for row in csv.DictReader(file)}

    def obedient(request):
        label = labels.get(request.text, "negative")
        return {
            "label": "neutral" if label == "negative" and "Never use" in request.system else label
        }

    endpoint.script = obedient
    identity = "GIT_AUTHOR_NAME=t GIT_COMMITTER_NAME=t EMAIL=t@localhost"
    setting = f"export {identity} MODEL=scripted MODEL_URL={endpoint.url}/v1\n"
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    project, printed = Project(tmp_path), {}
    for command in re.findall(r"cat .*?\nEOF\n|[^\n]+\n", script, re.DOTALL):
        if command.startswith("pinfold "):
            arguments = shlex.split(command)[1:]
            printed[arguments[0]] = project.pinfold(*arguments).stdout
        elif command.startswith("cd "):
            project = Project(project.root / command.split()[1])
        else:
            subprocess.run(["sh", "-ec", setting + command], cwd=project.root, check=True)

    assert "identical" in printed["replay"]
    assert "changing this makes trials fail: prompt:classify#caution" in printed["bisect"]
    assert "Soften the labels" in printed["bisect"]
    assert {line["output"]["label"] for line in project.lines("friday.jsonl")} == {"neutral"}
    assert {line["output"]["label"] for line in project.lines("monday.jsonl")} == {"negative"}
    assert "The caution section hides complaints" in project.read("pinfold-report/index.html")
