import csv
import re

import pytest

from harness.manual import follow
from harness.projects import REPOSITORY

DATA = REPOSITORY / "src/pinfold/templates/minimal/data"


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server")
def test_the_tutorials_mistake_is_rolled_back_unaided_and_then_repaired(endpoint, tmp_path):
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
    assert "240 of 240 items affected" in printed["plan"]
    assert re.search(r"classify.label +negative +33.3% +-[234]\d", printed["plan"])
    assert "Rolled production back" in printed["watch"]
    assert "80 of the 240 affected items have another result now" in printed["restate"]
    assert "That took 0 model calls" in printed["restate"]
    assert [line["output"]["label"] for line in project.lines("labels.jsonl")] == [*labels.values()]
    assert "plan-" in project.read("pinfold-report/index.html")
