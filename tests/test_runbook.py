import re
import shlex

import pytest

from harness import production
from harness.production import MISTAKE, PROMPT, filed
from harness.projects import REPOSITORY


@pytest.mark.slow
def test_the_runbook_leads_from_a_bad_release_to_a_good_state(project, endpoint):
    endpoint.script = production.script
    production.add_action(project)
    project.items(["easy"] + ["hard"] * 8)
    production.release(project)
    project.append(PROMPT, MISTAKE)
    production.release(project)
    failed = project.json("run", "--channel", "production", status=1)["run_id"]
    assert filed(project) == {"1": "A negative"}

    said = {}
    page = (REPOSITORY / "docs/runbook.md").read_text()
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        program, *words = shlex.split(line.replace("RUN", failed).replace("ITEM", "2"), True)
        assert program == "pinfold"
        said[words[0]] = project.pinfold(*words).stdout

    assert f"Run {failed}: release" in said["diagnose"]
    assert "pinfold rollback classify --channel production" in said["diagnose"]
    assert f"pinfold undo {failed}\n" in said["rollback"]
    assert f"pinfold run classify --channel production --input run:{failed}\n" in said["rollback"]
    assert "9 of the 9 affected items have another result now" in said["restate"]
    assert MISTAKE in said["diff"]
    assert filed(project) == dict.fromkeys("123456789", "A positive")
