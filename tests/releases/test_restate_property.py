"""`plan` and `restate` against the plain way to know: running everything again."""

import os
import random

import pytest

from harness.desk import CHANGES, TOPICS, ticket
from pinfold.history import cases
from pinfold.recording.reader import Recording
from pinfold.records.recording import FLOW

BUNDLES = ["", *CHANGES, "article tone limit", "gold tool rule", "gold model"]


def draw_tickets(draw, ids):
    def text():
        return " ".join([draw.choice(TOPICS), *draw.sample(["now", "please", "down", ""] * 3, 1)])

    return {n: ticket(text(), f"c{draw.randrange(5)}", draw.choice([10, 100])) for n in ids}


def answered(desk):
    return sum("down" not in request.text for request in desk.endpoint.requests)


def requests_and_results(run, scratch):
    """By item, read from a run's own records."""
    found = {line["id"]: [line] for line in cases.stored_lines(run, scratch)}
    recording = Recording.of(run)
    for outcome in (each for each in recording.outcomes() if each.step != FLOW):
        calls = (each for each in recording.calls_of(outcome) if each.kind != "retrieval")
        found[outcome.item] += [(each.kind, each.name, each.request) for each in calls]
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("PINFOLD_TESTS_EXAMPLES", 5))))
def test_plan_names_what_a_full_rerun_changes_and_restate_ends_as_it_does(desk, seed, monkeypatch):
    draw, home = random.Random(seed), desk.folder
    old, new = draw.sample(BUNDLES, 2)
    tickets, before = {}, {}
    desk.release(old)
    for night in range(draw.randint(1, 3)):
        # Each night has new tickets, and some of the earlier ones again.
        again = {key: tickets[key] for key in draw.sample(sorted(tickets), len(tickets) // 3)}
        fresh = draw_tickets(draw, [f"t{night}{n}" for n in range(5)])
        tickets |= fresh
        before |= requests_and_results(desk.night(again | fresh), desk.scratch())
    desk.endpoint.requests.clear()

    planned = desk.plan(new, causes=False)
    assert desk.endpoint.requests == []
    desk.release(new)
    report = desk.restate()
    restated = desk.rows(), desk.world.effects
    assert report.live_calls == len(desk.endpoint.requests)
    paid, touched = answered(desk), {key for *_, key in desk.world.log}
    errored = {item for item, status in desk.rows("status").items() if status == "errored"}
    assert set(desk.restate_plan().report.affected_items) <= errored

    monkeypatch.setenv("DW", f"sqlite:///{home}/rerun.db")
    (home / "rerun").mkdir()
    desk.reset(home / "rerun").release(new)
    after = requests_and_results(desk.night(tickets), desk.scratch())
    differing = {item for item in tickets if before[item] != after[item]}

    assert {item for each in planned.affected.values() for item in each} == differing
    assert (planned.impact.items, planned.impact.affected) == (len(tickets), len(differing))
    assert restated == (desk.rows(), desk.world.effects)
    assert paid <= answered(desk)
    assert touched <= differing | {tickets[item]["customer"] for item in differing}
