import csv

import pytest

from harness.manual import follow
from harness.projects import REPOSITORY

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
    project, printed = follow("docs/tutorial.md", tmp_path, endpoint)

    assert "identical" in printed["replay"]
    assert "changing this makes trials fail: prompt:classify#caution" in printed["bisect"]
    assert "Soften the labels" in printed["bisect"]
    assert {line["output"]["label"] for line in project.lines("friday.jsonl")} == {"neutral"}
    assert {line["output"]["label"] for line in project.lines("monday.jsonl")} == {"negative"}
    assert "The caution section hides complaints" in project.read("pinfold-report/index.html")
