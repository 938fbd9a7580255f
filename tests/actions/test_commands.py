"""Actions in whole runs, with the root project's queue behind the minimal flow."""

import signal
import sqlite3
from contextlib import closing

import pytest

from harness import shop
from harness.projects import REPOSITORY

FLOW = """
    import os
    import signal

    import pinfold
    from tasks import helpdesk, queue


    @pinfold.action(key=lambda item: item.id, undo=queue.withdraw, check=queue.is_queued)
    def route(item):
        with helpdesk.connect() as database:
            database.execute("INSERT INTO queue VALUES (?, ?, '')", [item.id, item.output["label"]])
        if os.environ.get("DIE_AT") == item.id:
            os.kill(os.getpid(), signal.SIGKILL)


    @pinfold.action(key=lambda item: item.id, irreversible=True)
    def mail(item):
        if "NO_MAIL" in os.environ:
            raise ConnectionError("the line dropped")


    @pinfold.action(key=lambda item: item.id, irreversible=True)
    def pay(item):
        raise AssertionError("this must not be reached")


    @pinfold.flow
    def classify(items: pinfold.Items) -> pinfold.Results:
        if "UNGATED" in os.environ:
            route.map(items)
        labelled = pinfold.agent("classify").map(items)
        if "PAY" in os.environ:
            pay.map(labelled)
        route.map(labelled)
        mail.map(labelled, where=lambda item: item["text"] == "urgent")
        return labelled
"""


@pytest.fixture
def desk(project):
    for name in "tasks/helpdesk.py", "tasks/queue.py":
        project.write(name, (REPOSITORY / name).read_text())
    project.write("flows/classify.py", FLOW)
    allowed = "actions: {route: {max_per_run: 3}, mail: {max_per_run: 1}}\n"
    project.append("artifacts/policies/classify.yaml", allowed)
    project.edit("params.yaml", "concurrency: 8", "concurrency: 1")
    project.items(["one", "two", "three"])
    project.env["HELPDESK_DB"] = project.root.parent / "helpdesk.db"
    return project.freeze()


def queued(desk):
    if not desk.env["HELPDESK_DB"].exists():
        return []
    with closing(sqlite3.connect(desk.env["HELPDESK_DB"])) as database:
        return [key for (key,) in database.execute("SELECT ticket_id FROM queue")]


@pytest.mark.slow
def test_a_killed_run_queues_each_item_once_and_undo_takes_that_back(desk):
    desk.pinfold("run", env={"DIE_AT": "2"}, status=-signal.SIGKILL)
    assert queued(desk) == ["1", "2"]
    run = desk.json("run", "--resume", "latest")["run_id"]
    assert queued(desk) == ["1", "2", "3"]

    assert "To go ahead, add: --yes" in desk.pinfold("undo", run, status=2).stdout
    assert queued(desk) == ["1", "2", "3"]
    # The undo is the run's own code, whatever has become of the working tree.
    desk.edit("tasks/queue.py", "DELETE FROM", "NO LONGER")
    undone = desk.json("undo", run, "--yes")["undone"]
    desk.edit("tasks/queue.py", "NO LONGER", "DELETE FROM")
    assert ([each["key"] for each in undone], queued(desk)) == (["3", "2", "1"], [])
    assert "has no action in effect" in desk.pinfold("undo", run).stdout
    assert "some or all actions" in desk.pinfold("show", run).stdout
    assert "has been undone" in desk.pinfold("run", "--resume", run, status=2).error

    desk.freeze()
    desk.write("cases.csv", "id,text,expected\n1,one,positive\n")
    assert desk.json("eval", "--cases", "cases.csv", status=3)["pass_rate"] == 1
    for command in ["replay", run], ["rerun", run], ["run", "--dry-run"]:
        desk.pinfold(*command)
    assert queued(desk) == []
    desk.pinfold("run")
    assert queued(desk) == ["1", "2", "3"]
    assert desk.json("verify")["ok"]


def test_a_rule_on_a_mapped_action_is_refused_rather_than_passed_over(desk):
    desk.append("artifacts/policies/classify.yaml", "tool_rules: {route: {never: 'false'}}\n")
    assert "would not hold route.map back" in desk.freeze().json("run", status=2)["reason"]
    assert queued(desk) == []


def test_one_failed_action_of_a_model_fails_the_run(project, endpoint, tmp_path):
    endpoint.script, the_shop = shop.script, shop.Shop(project, tmp_path / "world")
    project.edit("tasks/shop.py", 'happen("refund", order)', "1 / 0")
    project.edit("artifacts/policies/classify.yaml", "accepted: 0", "accepted: 1")
    failed = project.freeze().json("run", "--input", the_shop.orders([10, 11]), status=1)
    assert "refund failed" in failed["reason"]


def test_a_run_acts_only_on_gated_results_as_far_as_its_policy_allows(desk):
    desk.items(["urgent", "two", "three", "four"])
    refused = desk.json("run", env={"UNGATED": "1"}, status=2)
    assert "takes only the Results of an agent" in refused["reason"]
    refused = desk.json("run", env={"PAY": "1"}, status=2)
    assert "does not allow the action pay" in refused["reason"]
    assert queued(desk) == []

    capped = desk.json("run", env={"NO_MAIL": "1"}, status=1)
    assert capped["reason"] == "route: it has reached its cap of 3 for a run"
    assert queued(desk) == ["1", "2", "3"]
    run = capped["run_id"]
    promised = desk.pinfold("show", run, "--guarantees").stdout
    assert "It sets off no action but" in promised

    undone = desk.pinfold("undo", run, "--yes", status=1).stdout
    assert "Undid 3 of 4 actions" in undone
    assert "pinfold settle mail 1 --in-effect" in undone
    assert "will not be taken again" in desk.pinfold("settle", "mail", "1", "--in-effect").stdout
    report = desk.json("undo", run, "--yes", status=1)
    assert report["planned"] == [{"action": "mail", "key": "1", "item": "1", "reversible": False}]
    assert [each["result"] for each in report["remaining"]] == ["irreversible"]
    assert queued(desk) == []
