import json
from datetime import timedelta
from unittest import mock

import pytest

from harness.desk import TABLE, answer, ticket
from harness.endpoint import Fail
from harness.erasure import erase, problems, traces
from pinfold.actions import undo as undoing
from pinfold.engine import attempts, delivery, flow_inputs, planner
from pinfold.errors import UsageError
from pinfold.history import totals, undo
from pinfold.history.run_filter import RunFilter
from pinfold.records.encoding import now
from pinfold.store import audit, evidence, runs

TICKETS = {"a": ticket("card"), "b": ticket("parcel", "c3"), "c": ticket("password", "c4")}
"""The change `article` sends `b` to refunds."""


def listed(actions):
    return sorted((each.action, each.key) for each in actions)


@pytest.fixture
def rolled_back(desk):
    """A bad release has run the tickets, and been rolled back. Returns its run."""
    desk.release()
    desk.release("article")
    bad = desk.night(TICKETS)
    desk.release(kind="rollback")
    return bad


def test_it_shows_its_plan_and_then_redoes_only_what_the_release_touched(desk, rolled_back):
    desk.endpoint.requests.clear()
    effects = dict(desk.world.effects)
    plan = desk.restate_plan().report

    assert (plan.items, plan.affected_items, plan.applied) == (3, ["b"], False)
    assert listed(plan.may_undo) == [("file", "b"), ("pay", "c3")]
    assert (desk.endpoint.requests, desk.world.effects) == ([], effects)

    report = desk.restate()

    assert desk.world.log == [("undo", "pay", "c3"), ("undo", "file", "b"), ("do", "file", "b")]
    assert (report.live_calls, len(desk.endpoint.requests), report.errors) == (1, 1, [])
    [restated] = report.runs
    assert desk.rows("output_queue", "run_id")["b"] == ("shipping", restated.run_id)
    assert desk.rows("run_id")["a"] == desk.rows("run_id")["c"] == rolled_back.id

    run = runs.load(desk.store, restated.run_id)
    replayed = desk.launch(planner.replay_job(run, {}, desk.scratch()))
    assert (replayed.divergence, replayed.end.results) == (None, run.end.results)
    checked = audit.Audit(desk.store)
    checked.run(run.id)
    assert checked.problems == []
    assert planner.rerun_job(run, {}, desk.scratch(), actions=False).borrowed is None


def test_the_good_bundles_older_calls_are_reused_from_before_the_time_asked_for(desk):
    desk.release()
    desk.night(TICKETS)
    desk.release("article")
    bad = desk.night(TICKETS)
    desk.release(kind="rollback")

    report = desk.restate(since=bad.began_at)

    assert (report.affected, report.live_calls, report.cost, desk.endpoint.requests) == (
        1,
        0,
        0,
        [],
    )
    # The good run had filed it, so the bad one found that key taken.
    assert desk.world.log == [("undo", "pay", "c3")]
    assert desk.rows("output_queue")["b"] == "shipping"


def test_actions_are_mended_where_a_good_run_has_already_mended_the_results(desk, rolled_back):
    desk.night(TICKETS)
    assert desk.world.effects["file", "b"] == "refunds"

    assert listed(desk.restate_plan().report.to_undo) == [("file", "b"), ("pay", "c3")]
    report = desk.restate()

    assert (report.affected_items, report.live_calls) == (["b"], 0)
    assert desk.world.effects["file", "b"] == "shipping"
    assert ("pay", "c3") not in desk.world.effects


def test_a_new_answer_that_is_the_same_leaves_its_action_alone(desk):
    desk.release()
    desk.night(TICKETS)
    desk.release("model")

    report = desk.restate()

    assert (report.affected, report.live_calls, desk.world.log) == (3, 4, [])


def test_an_edited_item_is_no_reason_to_redo_its_action(desk):
    desk.release()
    desk.night(TICKETS)
    desk.release("limit")
    desk.night({"a": ticket("card lost")})

    assert (desk.restate().affected, desk.world.log) == (0, [])


def test_a_key_that_another_item_relies_on_is_taken_again_for_that_one(desk):
    desk.release("article")
    desk.night({"b": ticket("parcel", "c3")})
    desk.night({"d": ticket("card", "c3")})
    desk.release()

    report = desk.restate()

    assert [step for step in desk.world.log if step[1] == "pay"] == [
        ("undo", "pay", "c3"),
        ("do", "pay", "c3"),
    ]
    assert (report.affected_items, report.errors) == (["b", "d"], [])


@pytest.mark.parametrize("arrives", ["before the plan", "after the plan", "before a backfill"])
def test_a_newer_version_of_an_item_is_never_overwritten(desk, arrives):
    def newer():
        return desk.night({"b": ticket("invoice", "c3")})

    desk.release()
    latest, since = (newer(), now()) if arrives == "before a backfill" else (None, None)
    desk.release("article")
    dated = desk.table(TICKETS).rename(desk.folder / "old.jsonl")
    desk.night(str(dated).replace("old", "{scheduled:old}"), at=now() - timedelta(days=1))
    desk.release(kind="rollback")
    latest = newer() if arrives == "before the plan" else latest
    plan = desk.restate_plan(since=since)
    latest = latest or newer()
    desk.endpoint.requests.clear()
    desk.restate(plan)

    assert desk.rows("output_queue", "run_id")["b"] == ("accounts", latest.id)


def test_what_a_bad_release_did_to_an_earlier_version_is_listed(desk, rolled_back):
    desk.night({"b": ticket("invoice", "c3")})

    report = desk.restate()

    assert (listed(report.left), desk.world.log) == ([("file", "b"), ("pay", "c3")], [])
    assert "an earlier version" in report.left[0].detail


def test_what_is_irreversible_is_listed_and_stays(desk):
    desk.release("article", "mailing")
    desk.night(TICKETS)
    desk.release("", "mailing")

    report = desk.restate()

    assert (listed(report.irreversible), report.errors) == ([("mail", "b")], [])
    assert (desk.world.log, desk.rows("output_queue")["b"]) == ([], "shipping")
    again = desk.restate()
    assert (again.affected, listed(again.irreversible)) == (0, [("mail", "b")])


def test_no_undo_mends_the_results_and_lists_the_actions(desk, rolled_back):
    report = desk.restate(undoes=False)

    assert (listed(report.left), desk.world.log) == ([("file", "b"), ("pay", "c3")], [])
    assert desk.rows("output_queue")["b"] == "shipping"
    assert listed(desk.restate().undone) == [("file", "b"), ("pay", "c3")]


def test_an_item_whose_undo_fails_gets_no_second_effect(desk, rolled_back):
    desk.world.fails = lambda *step: step == ("undo", "pay", "c3")

    report = desk.restate()

    assert 'pay "c3" could not be undone' in report.errors[0]
    assert (report.runs, desk.world.log, desk.rows("run_id")["b"]) == ([], [], rolled_back.id)


def test_what_was_undone_before_an_undo_failed_is_listed_and_then_redone(desk):
    desk.release("article", "filed_groups")
    desk.night({"a": ticket("parcel"), "b": ticket("parcel", "c3")})
    desk.release("", "filed_groups")
    desk.world.fails = lambda *_: bool(desk.world.log)

    report = desk.restate()

    assert listed(report.to_take) == listed(report.undone) == [desk.world.log[0][1:]]
    desk.world.fails = lambda *_: False
    [(_, key)] = desk.world.effects
    undoing.settle(desk.store, "file", key, in_effect=True)
    assert (desk.restate().errors, desk.endpoint.requests) == ([], [])
    assert desk.world.effects == {("file", "a"): "shipping", ("file", "b"): "shipping"}


def test_a_redo_that_failed_is_done_by_the_next_restate(desk, rolled_back):
    desk.world.fails = lambda *step: step == ("do", "file", "b")
    assert desk.restate().exit_status == 1
    desk.world.fails = lambda *_: False
    undoing.settle(desk.store, "file", "b", in_effect=False)

    assert (desk.restate().taken["file"], desk.world.effects["file", "b"]) == (1, "shipping")


class Down:
    def append(self, _):
        raise ConnectionError("the CRM is down")


@pytest.mark.parametrize("change", ["tool", "model"])
def test_an_item_that_errors_only_now_keeps_its_row_and_its_actions(desk, change):
    desk.release()
    desk.night({"a": ticket("card")})
    desk.release(change)
    desk._world.lookups, desk.endpoint.script = Down(), lambda _: Fail(500)

    report = desk.restate()

    assert "1 item of run" in report.errors[0]
    assert (desk.world.log, desk.rows("status")) == ([], {"a": "accepted"})
    assert desk.restate_plan().report.affected == 1


def test_the_plan_names_a_new_action_where_the_answer_is_known(desk):
    desk.release("limit")
    desk.night({"a": ticket("card", amount=100)})
    desk.release()

    assert listed(desk.restate_plan().report.to_take) == [("pay", "c0")]
    report = desk.restate()
    assert (report.taken, report.to_take) == ({"file": 0, "pay": 1}, [])


def test_a_models_noise_is_no_reason_to_redo_an_action(desk):
    desk.release()
    desk.night({"a": ticket("card")})
    desk.release("limit")
    desk.endpoint.script = lambda x: {"text": "Hi"} if "Write" in x.system else answer(x)
    desk.night({"a": ticket("card")})

    assert (desk.restate().affected, desk.world.log) == (0, [])


@pytest.mark.parametrize("later", ["after the plan", "with actions off"])
def test_a_later_run_does_not_hide_wrong_actions(desk, rolled_back, later):
    plan = desk.restate_plan() if later == "after the plan" else None
    desk.night(TICKETS, plan={"actions": bool(plan)})

    report = desk.restate(plan)

    assert ("pay", "c3") in listed(report.left)
    assert bool(report.errors) == bool(plan)


@pytest.mark.parametrize("flow", ["desk", "labels"])
def test_an_outage_replaces_no_answer_and_undoes_nothing(desk, flow):
    desk.release("", flow)
    desk.night(TICKETS)
    desk.release("model", flow)
    rows = desk.rows("output", "run_id")
    desk.endpoint.script = lambda _: Fail(429, code="insufficient_quota")

    report = desk.restate()

    assert (report.exit_status, desk.world.log, desk.rows("output", "run_id")) == (4, [], rows)
    desk.endpoint.script = answer
    assert (desk.restate().errors, len(set(desk.rows("run_id").values()))) == ([], 1)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("where", ["launch", "deliver"])
def test_it_goes_on_after_a_kill_and_pays_for_no_call_twice(desk, rolled_back, where, monkeypatch):
    def die(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(desk if where == "launch" else delivery, where, die)
        desk.restate()
    assert desk.rows("run_id")["b"] == rolled_back.id

    report = desk.restate()

    assert (report.errors, desk.endpoint.requests) == ([], [])
    assert desk.world.effects["file", "b"] == desk.rows("output_queue")["b"] == "shipping"


def test_a_restatement_is_resumed_as_any_run_and_still_borrows(desk):
    desk.release("", "desk")
    desk.night(TICKETS)
    desk.release("limit")
    desk.night({"d": ticket("card", "c4", 100)})
    desk.release(kind="rollback")
    jobs = []

    def begin_only(job):
        jobs.append(job)
        attempts.begin(job)
        raise Killed

    with pytest.raises(Killed):
        desk.restate(launch=begin_only)
    desk.endpoint.requests.clear()
    run = runs.load(desk.store, jobs[0].plan.run_id)
    end = desk.launch(planner.stored_job(run, {}, desk.scratch())).end

    assert (end.status, end.live_calls, desk.world.effects["pay", "c4"]) == ("succeeded", 0, "paid")


def test_the_items_of_an_undone_run_get_their_actions_again(desk, rolled_back):
    undo.undo_run(rolled_back, lambda _: True)

    report = desk.restate()

    assert (report.affected, report.live_calls) == (3, 1)
    assert sorted(desk.world.effects) == [
        ("file", "a"),
        ("file", "b"),
        ("file", "c"),
        ("pay", "c0"),
    ]


def test_a_run_that_a_person_undid_stays_undone_unless_its_bundle_was_rolled_back(desk):
    desk.release()
    undo.undo_run(desk.night(TICKETS), lambda _: True)
    desk.release("article")

    report = desk.restate()

    assert (report.affected, desk.world.effects) == (0, {})
    assert "has been undone" in report.notes[0]


def test_it_stops_where_the_channel_has_moved_since_the_plan(desk, rolled_back):
    plan = desk.restate_plan()
    desk.release("tone")
    desk.world.log.clear()

    with pytest.raises(UsageError, match="has moved to release 4"):
        desk.restate(plan)
    assert desk.world.log == []


def test_incremental_runs_and_later_flows_go_by_the_restated_items(desk, caplog):
    desk.release("article")
    source = str(desk.table(TICKETS))
    desk.night(source, incremental=True)
    desk.release()
    desk.restate()

    assert desk.night(source, incremental=True).plan.input.skipped == 3
    found = flow_inputs.find_runs(desk.store, "results:desk", "production")
    rows = flow_inputs.rows(found, "results:desk", (), desk.scratch())
    queues = {row.id: row.fields["route"]["queue"] for row in rows}
    assert queues == {"a": "refunds", "b": "shipping", "c": "accounts"}
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


@pytest.mark.parametrize("later", ["a try-out", "undelivered"])
def test_a_run_that_did_not_write_the_table_does_not_hide_its_row(desk, rolled_back, later):
    if later == "a try-out":
        desk.night(TICKETS, str(desk.folder / "look.jsonl"), plan={"skips_output": True})
    else:
        with mock.patch.object(delivery, "deliver"):
            desk.night(TICKETS)

    desk.restate()

    assert desk.rows("output_queue")["b"] == "shipping"


def test_a_file_is_rewritten_whole_unless_a_later_run_has_it_or_its_items(desk):
    def queues(name):
        lines = map(json.loads, (desk.folder / name).read_text().splitlines())
        return [line["output"]["queue"] for line in lines]

    desk.release("article", "labels")
    for name, ids in ("own", "ab"), ("overtaken", "cd"), ("shared", "ef"), ("shared", "dg"):
        rows = dict(zip(ids, [ticket("parcel"), ticket("card")], strict=True))
        desk.night(rows, output=str(desk.folder / f"{name}.jsonl"))
    desk.release("", "labels")

    report = desk.restate()

    assert (report.affected_items, report.live_calls) == (["a", "c", "e", "d"], 4)
    assert queues("own.jsonl") == queues("shared.jsonl") == ["shipping", "refunds"]
    assert queues("overtaken.jsonl") == ["refunds", "refunds"]
    assert [*report.stale_files.values()] == [str(desk.folder / "overtaken.jsonl")]


def test_parts_are_restated_with_their_item_and_only_the_changed_one_is_asked(desk):
    desk.release("article", "parts")
    desk.night({"a": ticket("card|parcel"), "b": ticket("card|invoice")})
    desk.release("", "parts")

    report = desk.restate()

    assert (report.affected_items, report.live_calls) == (["a"], 1)
    assert desk.world.log == [("undo", "file", "a/2"), ("do", "file", "a/2")]


def test_a_group_is_restated_with_all_its_members(desk):
    desk.release("article", "customers")
    desk.night({"a": ticket("card"), "b": ticket("parcel"), "c": ticket("card", "c3")})
    desk.release("", "customers")

    report = desk.restate()

    assert (report.affected_items, report.live_calls, report.runs[0].output) == (["b"], 1, TABLE)
    assert json.loads(desk.rows("output")["c0"]) == {"queues": ["refunds", "shipping"]}


def test_a_group_that_lacks_a_member_is_left_and_said_to_be(desk):
    desk.release("article", "customers")
    desk.night({"a": ticket("card"), "b": ticket("parcel")})
    desk.night({"a": ticket("invoice", "c3")})
    desk.release("", "customers")

    report = desk.restate()

    assert report.runs == []
    assert "its groups need all its items" in report.notes[0]


def test_the_few_items_that_a_new_rule_rejects_do_not_fail_the_run_that_restates_them(desk):
    desk.release("strict", "labels")
    desk.night(TICKETS | {"d": ticket("card")})
    desk.release("strict rule", "labels")

    report = desk.restate()

    assert (report.changed_items, report.runs[0].status, report.errors) == (["c"], "succeeded", [])


def test_totals_count_each_call_once_and_erasure_reaches_plans_and_restatements(desk, rolled_back):
    desk.endpoint.requests.clear()
    evidence.add(desk.store, desk.plan("gold model", sample=3).impact)
    calls = rolled_back.end.usage.model_calls + len(desk.endpoint.requests)
    calls += desk.restate().live_calls

    by_kind = {x.kind: x.model_calls for x in totals.totals(desk.store, ["kind"], RunFilter())}
    assert (by_kind["rehearsal"], by_kind["restate"], sum(by_kind.values())) == (1, 0, calls)

    erase(desk.store, "customer=c3")
    assert [key for key in traces(desk.store, '"c3"') if "/store/" in key] == []
    assert problems(desk.store) == []
