"""A run that waits. Here a tool stands for whatever has no answer yet."""

import sys
from dataclasses import replace
from datetime import timedelta

import pytest

import pinfold
from pinfold.engine import planner, waiting
from pinfold.errors import UsageError
from pinfold.flows.waiting import cancel
from pinfold.recording.reader import Recording
from pinfold.recording.tools import current_tape
from pinfold.recording.waiting import Pending
from pinfold.store import gc, runs

A, B = pinfold.agent("a"), pinfold.agent("b")


class Waits:
    """`open` has the "AGENT ID" that wait, and for what."""

    def __init__(self, flows):
        self.flows, self.open, self.asked, self.down = flows, {}, [], set()
        flows.acted.clear()

        def ask(key):
            self.asked.append(key)
            if key in self.down:
                raise ConnectionError
            if key in self.open:
                raise Pending(self.open[key], {"about": key})
            return 0 if "bad" in key and key.startswith("a") else 1

        self.ask = lambda key: current_tape().call("tool", "ask", key, lambda: ask(key))

    def run(self, body, rows, **open):
        self.open = {key.replace("_", " "): kind for key, kind in open.items()}
        self.ran = self.flows.run(body, rows, self.ask)
        return self.ran

    def resume(self):
        self.asked.clear()
        return self.flows._attempt(self.ran.job)

    @property
    def stored(self):
        return runs.load(self.flows.store, self.ran.end.run_id)

    @property
    def acted(self):
        return [each.id for each in self.flows.acted]


@pytest.fixture
def waits(flows):
    return Waits(flows)


def acting(items):
    return sys.modules["flows.classify"].act.map(B.map(A.map(items)))


def test_the_others_finish_and_the_run_then_ends_as_if_it_had_never_waited(waits):
    first = waits.run(acting, "xyz", a_y="approval")

    assert (first.end.status, first.end.exit_status, first.end.format) == ("waiting", 5, 2)
    assert first.end.waiting.needs == {"approval": 1}
    assert list(first.by_id) == sorted(waits.acted) == ["x", "z"]
    [question] = Recording.of_last_attempt(waits.stored).questions("approval")
    assert (question.step, question.item, question.request) == ("a", "y", {"about": "a y"})
    with pytest.raises(UsageError, match="is waiting"):
        waits.flows.replay(first)

    waits.open.clear()
    last = waits.resume()

    assert (last.end.status, waits.asked, len(waits.acted)) == ("succeeded", ["a y", "b y"], 3)
    assert waits.flows.replay(last).lines == last.lines == waits.run(acting, "xyz").lines


def test_a_later_agent_asks_in_the_same_round_but_no_action_is_taken_before_a_batch_ends(waits):
    first = waits.run(acting, "xyz", a_y="batch", b_x="batch")

    assert (first.end.waiting.needs, first.end.results, waits.acted) == ({"batch": 2}, None, [])


def parts(items):
    return A.map(items.split(lambda _: [{}, {}]))


def escalated(items):
    first = A.map(items)
    return first.merge(B.map(first.rejected))


def counted(items):
    first = A.map(items)
    try:
        most = len(first)
    except Exception:
        most = 0
    return B.map(first, where=lambda _: most == 2)


@pytest.mark.parametrize(
    ("body", "open", "finished"),
    [
        (parts, "a bad/2", ["x/1", "x/2"]),
        (lambda items: B.map(parts(items).join("parts", allow_failed=True)), "a x/1", ["bad"]),
        (escalated, "a bad", ["x"]),
        (escalated, "b bad", ["x"]),
        (lambda items: B.map(A.map(items).group()), "a x", None),
        (lambda items: B.map(A.map(items), where=lambda _: pinfold.random() < 2), "a bad", None),
        (counted, "a x", None),
    ],
)
def test_no_shape_of_flow_goes_on_with_half_of_what_it_needs(waits, body, open, finished):
    first = waits.run(body, ["x", "bad"], **{open: "approval"})
    assert first.end.status == "waiting"
    assert (list(first.by_id) if first.end.results else None) == finished

    waits.open.clear()
    last = waits.resume()

    assert waits.flows.replay(last).lines == last.lines == waits.run(body, ["x", "bad"]).lines


def test_a_failed_call_is_not_made_again_in_each_round_but_is_by_a_resume_after_the_end(waits):
    waits.down = {"a x"}
    waits.run(A.map, "xy", a_y="batch")
    waits.open.clear()

    assert (waits.resume().statuses["x"], waits.asked) == ("errored", ["a y"])
    assert (waits.resume().statuses["x"], waits.asked) == ("errored", ["a x"])


def test_past_its_deadline_what_still_waits_fails(waits, monkeypatch):
    first = waits.run(acting, "xy", a_y="approval")
    assert waits.resume().end.waiting.deadline == first.end.waiting.since + timedelta(days=7)
    monkeypatch.setattr(waiting, "now", lambda: first.end.waiting.deadline)

    last = waits.resume()

    assert (last.end.status, last.statuses) == ("failed", {"x": "accepted", "y": "errored"})
    assert "no approval by the run's deadline" in last.end.reason
    assert waits.flows.replay(last).lines == last.lines


def test_gc_keeps_it_until_it_is_cancelled(waits):
    run_id = waits.run(A.map, "x", a_x="approval").end.run_id
    store, everything = waits.flows.store, gc.Retention(days=0, last=0)
    assert run_id not in gc.survey(store, everything).runs
    with pytest.raises(UsageError, match=f"pinfold cancel {run_id}"):
        gc.survey(store, replace(everything, erase=run_id))

    cancel(planner.stored_job(waits.stored, {}, waits.ran.job.scratch / "cancel"))

    assert (waits.stored.status, waits.stored.end.waiting) == ("interrupted", None)
    assert run_id in gc.survey(store, everything).runs
