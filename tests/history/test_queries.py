"""The typed values below the command line, and the JSON that it makes of them."""

import pydantic
import pytest

from pinfold.history import listing, queries
from pinfold.history.serialization import to_json
from pinfold.store import runs


def test_the_command_line_writes_the_values_that_python_gets(project):
    ran = project.json("run")
    run = runs.find(project.store, ran["run_id"])
    [summary], details = listing.list_runs(project.store, 5), queries.run_details(run)
    history = queries.item_history(run, "1")

    assert (summary.status, summary.counts.accepted) == ("succeeded", ran["counts"]["accepted"])
    assert [step.outcome.status for step in history.steps] == ["accepted"]
    assert project.json("runs") == {"runs": [to_json(summary)]}
    assert project.json("show", "--item", "1") == to_json(details) | {"item": to_json(history)}
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        details.status = "failed"

    assert ran["started_at"] == details.started_at.isoformat()
    assert ran["ended_at"].endswith("+00:00")
    assert not ran.keys() & {"has_results", "undo_begun"}
