import re

import pytest

from harness.manual import follow
from pinfold.store import runs


@pytest.mark.slow
def test_dvc_compares_three_prompts_on_two_models_with_one_agent(project, endpoint, monkeypatch):
    monkeypatch.setenv("SMALL_MODEL", "little")
    project.write("data/cases.csv", "text,expected\na,positive\nb,positive\n")

    def answer(request):
        knows = request.text == "a" or request.body["model"] == "little"
        return {"label": "positive" if knows and "Sarcasm" in request.system else "negative"}

    endpoint.script = answer
    _, printed = follow("docs/comparing.md", project.root, endpoint)

    header, _, *lines = (re.split(r" *\| *", line) for line in printed["dvc"].strip().splitlines())
    rows = [dict(zip(header, line, strict=True)) for line in lines[2:]]
    chosen = [(row["classify.params.model"], row["classify.params.prompt"]) for row in rows]
    assert chosen[:2] == [("small", "careful"), ("default", "careful")]
    assert [row["pass_rate"] for row in rows] == ["1", "0.5", "0", "0", "0", "0"]
    assert len({(each.body["model"], each.system) for each in endpoint.requests}) == 6
    store = project.store
    made = [*runs.newest(store), *runs.newest(store, "trials")]
    assert {runs.load(store, each).plan.actions for each in made} == {False}
