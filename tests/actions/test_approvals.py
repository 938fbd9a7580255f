"""Actions that wait for a person."""

import json
from datetime import timedelta

import pytest
from typer.testing import CliRunner

import pinfold
from pinfold.actions import approvals as holding
from pinfold.actions import undo
from pinfold.cli import app
from pinfold.engine import waiting
from pinfold.errors import PinfoldError, UsageError
from pinfold.flows.waiting import cancel
from pinfold.gate.approval import ApprovalConditions
from pinfold.history import approvals
from pinfold.history.erasure.erase import erase_items
from pinfold.history.erasure.field_match import FieldMatch
from pinfold.prefect_api import events
from pinfold.records.releases import Release
from pinfold.specs import Policy
from pinfold.store import audit, decisions, gc, liveness


@pytest.fixture(scope="module")
def built(tmp_path_factory, shared_endpoint):
    from harness.refunds import Refunds

    with Refunds(tmp_path_factory.mktemp("refunds"), shared_endpoint) as refunds:
        yield refunds


@pytest.fixture
def refunds(built, tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "identity", lambda: "approver@desk")
    monkeypatch.setattr(gc, "SETTLE_SECONDS", 0)
    return built.reset(tmp_path, monkeypatch)


def amounts(results):
    return {item: line["output"] and line["output"]["amount"] for item, line in results.items()}


@pytest.mark.parametrize("flow", ["refunds", "aside"])
def test_the_others_finish_and_each_decision_is_carried_out_once_and_replays(refunds, flow):
    first = refunds.start(flow, {"small": 20, "yes": 500, "no": 600, "less": 700})

    assert (first.status, first.end.waiting.needs) == ("waiting", {"approval": 3})
    assert (refunds.done, list(refunds.results)) == ([("pay", "small", 20)], ["small"])
    assert refunds.resume().start.attempt == 1

    refunds.decide("yes")
    assert (refunds.resume().status, list(refunds.pending)) == ("waiting", ["less", "no"])
    refunds.decide("no", deny=True, reason="a duplicate")
    refunds.decide("less", amount=150)

    assert refunds.resume().status == "succeeded"
    assert refunds.done == [("pay", "small", 20), ("pay", "yes", 500), ("pay", "less", 150)]
    assert amounts(refunds.results) == {"small": 20, "yes": 500, "no": None, "less": 150}
    said = {"step": "pay", "rule": "approval", "message": "approver@desk denied pay: a duplicate"}
    assert refunds.results["no"]["violations"] == [said]
    assert len(refunds.endpoint.requests) == 4
    refunds.store.backend.delete_many(list(refunds.store.keys(decisions.PREFIX)))
    assert refunds.replays()


def test_later_steps_and_an_undo_get_the_correction(refunds):
    refunds.start("twice", {"a": 500, "b": 600})
    refunds.decide("a", amount=150)
    refunds.decide(deny=True)
    run = refunds.resume()

    assert [line["output"] for line in refunds.results.values()] == [{"paid": 150}, None]
    list(undo.undo(undo.in_effect(refunds.store, run.id)))
    assert refunds.undone == [150]


def test_a_condition_that_cannot_be_evaluated_holds_the_action(refunds):
    refunds.start("refunds", {"a": {"text": "20"}, "b": {"text": "20", "flagged": True}})

    assert refunds.done == []
    assert "could not be evaluated" in refunds.pending["a"].reasons[0]
    assert refunds.pending["b"].reasons == ["output.amount > 100.0 || item.flagged"]


def test_a_condition_names_only_what_there_is():
    policy = Policy.model_validate(
        {"actions": {"pay": {"max_per_run": 1, "approve": "output.sum"}}}
    )
    conditions = ApprovalConditions(policy, lambda *keys: "/".join(keys))
    with pytest.raises(UsageError, match=r'actions/pay/approve: there is no "output\.sum"'):
        conditions.check_names({}, {"amount": None}, {})


@pytest.mark.parametrize("flow", ["refunds", "tools"])
def test_nobody_is_asked_where_no_effect_would_follow(refunds, flow):
    assert refunds.start(flow, {"a": 500}, actions=False).status == "succeeded"
    refunds.start(flow, {"a": 500})
    refunds.decide("a")
    refunds.resume()
    done = list(refunds.done)

    assert (refunds.start(flow, {"a": 500}).status, refunds.done) == ("succeeded", done)
    assert refunds.replays()


def test_a_key_that_is_undone_at_the_last_moment_is_not_taken_unasked(refunds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(holding.Approvals, "_is_done", lambda *_: True)
        assert "needs approval" in refunds.start("refunds", {"a": 500}).end.reason

    assert (refunds.resume().status, refunds.done) == ("waiting", [])


def test_a_models_actions_wait_together_and_are_corrected_together(refunds):
    refunds.start("tools", {"ann": 20, "bo": 500, "cy": 600})

    assert refunds.done == [("notify", "ann", None), ("transfer", "ann", 20)]
    shown = [(each.name, each.arguments) for each in refunds.pending["bo"].actions]
    assert shown == [("notify", {"to": "bo"}), ("transfer", {"to": "bo", "amount": 500})]
    with pytest.raises(UsageError, match="positive: this must hold"):
        refunds.decide("bo", amount=-1)
    with pytest.raises(UsageError, match="several of its actions"):
        refunds.decide("bo", to="me")

    refunds.decide("bo", **{"arguments.amount": 150})
    refunds.resume()
    assert [each.rule for each in refunds.pending["bo"].refused] == ["told"]
    refunds.decide("bo", amount=150)
    refunds.decide("cy", deny=True)
    refunds.resume()

    assert refunds.done[2:] == [("notify", "bo", None), ("transfer", "bo", 150)]
    assert amounts(refunds.results) == {"ann": 20, "bo": 150, "cy": None}
    assert refunds.replays()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"amount": -5}, "positive: this must hold"),
        ({"amount": "lots"}, "schema: amount: 'lots' is not of type"),
        ({"amount": 20_000}, "greater than the maximum"),
        ({"amount": float("inf")}, "finite"),
        ({"method": "cash"}, "choices: method must be one of"),
        ({"amont": 5}, 'did you mean "amount"'),
        ({"amount.cents": 5}, "there is no field"),
    ],
)
def test_a_correction_that_is_sure_to_fail_is_refused_at_once(refunds, changes, message):
    refunds.start("refunds", {"a": 500})

    with pytest.raises(UsageError, match=message):
        refunds.decide("a", **changes)
    assert not any(refunds.store.keys(decisions.PREFIX))


def test_a_correction_that_the_whole_gate_refuses_is_put_before_a_person_again(refunds):
    refunds.start("refunds", {"a": 500})
    for amount, rule in (3000, "covered"), (150.4, "whole"):
        refunds.decide("a", amount=amount)

        assert (refunds.resume().status, refunds.done) == ("waiting", [])
        assert [each.rule for each in refunds.pending["a"].refused] == [rule]

    refunds.decide("a", method="voucher")

    # The flow's `where` pays no voucher.
    assert (refunds.resume().status, refunds.done) == ("succeeded", [])
    assert refunds.results["a"]["output"] == {"amount": 500, "method": "voucher"}
    assert refunds.replays()


def test_of_two_who_decide_at_once_one_wins_and_the_other_is_told(refunds):
    run = refunds.start("refunds", {"a": 500})
    first, second = (
        approvals.Ballot(run, approvals.DecisionRequest(deny=x)) for x in (True, False)
    )

    assert (len(first.cast().denied), (late := second.cast()).approved) == (1, [])
    assert "a was already denied by approver@desk" in str(late.error)
    assert "already denied" in str(refunds.decide("a").error)
    assert (refunds.resume().status, refunds.done) == ("succeeded", [])


def test_a_decision_covers_only_what_was_shown(refunds, monkeypatch):
    proposal = holding.Approvals._proposal
    with monkeypatch.context() as patch:
        modest = {"output": {"amount": 101.0}}
        patch.setattr(
            holding.Approvals, "_proposal", lambda *x: proposal(*x).model_copy(update=modest)
        )
        refunds.start("refunds", {"a": 500})
    shown = refunds.pending["a"]
    refunds.decide("a")

    assert (refunds.resume().status, refunds.done) == ("waiting", [])
    assert (shown.output["amount"], refunds.pending["a"].output["amount"]) == (101, 500)
    with pytest.raises(UsageError, match="what you saw may have changed"):
        approvals.Ballot(refunds.stored, approvals.DecisionRequest(requests={shown.request_id}))


def test_no_decision_is_taken_once_the_wait_is_over(refunds, monkeypatch):
    deadline = refunds.start("aside", {"a": 500}).end.waiting.deadline
    ballot = approvals.Ballot(refunds.stored, approvals.DecisionRequest())
    with monkeypatch.context() as patch:
        patch.setattr(refunds.store, "steady_time", lambda: deadline + timedelta(seconds=1))
        patch.setattr(waiting, "now", lambda: deadline)
        with pytest.raises(UsageError, match="took decisions until"):
            refunds.decide("a")
        refunds.attempt(refunds.job)
    assert (refunds.stored.status, refunds.results["a"]["status"]) == ("failed", "errored")

    assert list(refunds.resume() and refunds.pending) == ["a"]
    cancel(refunds.job)
    with pytest.raises(UsageError, match="nothing for a person to decide"):
        ballot.cast()
    assert not any(refunds.store.keys(decisions.PREFIX))


def test_after_a_rollback_only_a_later_word_sets_off_an_action(refunds):
    refunds.release(refunds.older)
    refunds.release(refunds.good)
    refunds.start("refunds", {"early": 500, "late": 600, "no": 700})
    refunds.decide("early")
    refunds.decide("no", deny=True)
    refunds.release(refunds.older, "rollback")

    assert list(refunds.pending) == ["early", "late"]
    assert (
        "rolled back in release 3 of production: it overpays" in refunds.pending["late"].reasons[1]
    )
    refunds.decide("late")
    assert (refunds.resume().status, refunds.done) == ("waiting", [("pay", "late", 600)])

    refunds.decide("early")
    assert (refunds.resume().status, refunds.done[1:]) == ("succeeded", [("pay", "early", 500)])
    assert refunds.replays()


@pytest.mark.parametrize("ending", ["approved", "promoted again"])
def test_a_rollback_also_holds_what_needed_nobody_and_what_was_approved_but_not_done(
    refunds, monkeypatch, ending
):
    refunds.release(refunds.older)
    refunds.release(refunds.good)
    with monkeypatch.context() as patch:
        patch.setattr("pinfold.actions.runner.ActionRunner.once", None)
        refunds.start("refunds", {"small": 20, "large": 500})
        refunds.decide("large")
        assert refunds.resume().status == "failed"
    refunds.release(refunds.older, "rollback")

    assert (refunds.resume().status, refunds.done) == ("waiting", [])
    assert list(refunds.pending) == ["large", "small"]
    refunds.decide() if ending == "approved" else refunds.release(refunds.good)

    assert (refunds.resume().status, len(refunds.done)) == ("succeeded", 2)
    assert refunds.replays()


@pytest.mark.parametrize(
    ("moves", "number"),
    [
        ("a B c", None),
        ("a B <a", 3),
        ("a B c <a", 4),
        ("a B c <B", None),
        ("a B c d <c", None),
        ("a B <a c <a", 3),
        ("a B <a B", None),
        ("a c <a", None),
    ],
)
def test_a_bundle_is_rolled_back_by_a_move_to_before_it(moves, number):
    history = [
        Release.model_construct(
            number=position, kind="rollback" if "<" in each else "promote", bundle_id=each[-1]
        )
        for position, each in enumerate(moves.split(), 1)
    ]
    found = decisions._rollback_of("B", history)
    assert (found and found.number) == number


@pytest.mark.parametrize("approver_has_a_server", [True, False])
def test_an_event_tells_of_each_request_and_decision_once_and_of_nothing_in_it(
    refunds, monkeypatch, approver_has_a_server
):
    monkeypatch.setattr(events, "has_server", lambda: approver_has_a_server)
    with monkeypatch.context() as patch:
        patch.setattr(events, "emit", lambda *_: False)
        refunds.start("refunds", {"secret-a": 512, "secret-b": 612})
    refunds.resume()
    refunds.resume()
    assert refunds.decide("secret-a", reason="secret", amount=3000).goes_on == approver_has_a_server
    refunds.resume()
    refunds.resume()

    told = [
        (name, payload.get("new"), payload["pending"]) for name, _, _, payload in refunds.events
    ]
    requested, decided = "approval.requested", "approval.decided"
    assert told == [(requested, 2, 2), (decided, None, 1), (requested, 1, 2)]
    assert "secret" not in str(refunds.events)


def test_verify_erasure_and_gc_know_decisions(refunds):
    run = refunds.start("refunds", {"annabel": 500, "bob": 600})
    refunds.decide(reason="agreed")
    refunds.resume()
    store = refunds.store

    erase_items(store, FieldMatch.parse("id=annabel"), lambda _: True)

    [key] = store.keys(decisions.PREFIX)
    assert b"annabel" not in b"".join(map(store.get, store.keys("")))
    assert refunds.replays()
    store.backend.overwrite(key, store.get(key).replace(b"agreed", b"forged"))
    (checked := audit.Audit(store)).check_all()
    assert [(each.key, each.runs) for each in checked.problems] == [(key, [run.id])]

    nothing = gc.Retention(days=0, last=0)
    gc.sweep(store, nothing, gc.survey(store, nothing))
    assert not any(store.keys(decisions.PREFIX))


def test_the_command_and_the_client_need_only_the_store(refunds, monkeypatch):
    run = refunds.start("refunds", {"a": 500, "b": "600\x1b[2K\u202e", "c": 700, "d": 800})
    monkeypatch.setenv("PINFOLD_STORE", str(refunds.folder / "store"))
    monkeypatch.chdir(refunds.folder)

    def approve(*words):
        return CliRunner().invoke(app, ["approve", run.id, *words])

    listing = approve().stdout
    assert all(each in listing for each in ("output.amount", "500.0", "|| item.flagged", "a wants"))
    assert not {"\x1b", "\u202e"} & set(listing)
    for words in ["--deny"], ["--all", "--item=a"], ["--item=a", "--set=x"], ["--item=z"]:
        assert approve(*words).exit_code == 2
    assert "for one request" in approve("--all", "--set=amount=150").stderr

    report = json.loads(approve("--item=a", "--set=amount=150", "--reason=ok", "--json").stdout)
    assert [len(report[key]) for key in ("approved", "denied", "pending")] == [1, 0, 3]
    decision = report["approved"][0]["decision"]
    assert (decision["changes"], decision["reason"]) == ({"output.amount": 150}, "ok")
    assert approve("--item=a", "--deny").exit_code == 1

    client = pinfold.Client(refunds.folder / "store")
    b, c, d = client.approvals(run.id)
    client.approve(run.id, b, set={"amount": 160})
    client.deny(run.id, "c")
    with pytest.raises(PinfoldError, match="c was already denied"):
        client.approve(run.id, [c, d])
    assert client.approve(run.id, []).pending == []

    refunds.resume()
    assert amounts(refunds.results) == {"a": 150, "b": 160, "c": None, "d": 800}
    assert "waits for no person" in approve().stdout


def test_a_denial_neither_fails_the_run_nor_is_tried_again(refunds):
    refunds.start("escalated", {"a": 500})
    refunds.decide(deny=True)

    assert (refunds.resume().status, refunds.done) == ("succeeded", [])
    assert refunds.results["a"]["status"] == "rejected"


def test_a_computed_output_is_corrected_through_its_own_gate(refunds):
    refunds.start("totals", {"a": "80|90"})
    with pytest.raises(UsageError, match="positive"):
        refunds.decide("a", amount=0)
    refunds.decide("a", amount=80)

    assert (refunds.resume().status, refunds.done) == ("succeeded", [("pay", "a", 80)])
    assert amounts(refunds.results) == {"a": 80}
    assert refunds.replays()


def test_restate_leaves_what_a_person_corrected_and_says_what_now_waits(refunds):
    refunds.release(refunds.good)
    refunds.start("refunds", {"corrected": 500, "small": 20})
    refunds.decide("corrected", amount=150)
    refunds.resume()
    refunds.release(refunds.older)
    refunds.endpoint.script = lambda _: {"amount": 500}

    report = refunds.restate(refunds.older)

    assert (refunds.undone, report.exit_status) == ([20], 5)
    assert [(each.item, each.detail) for each in report.left] == [
        ("corrected", "a person corrected it")
    ]
    assert "it waits for approval of 1 item" in report.errors[0]
    assert refunds.restate(refunds.older).runs == []


def test_a_later_run_of_a_corrected_item_says_that_its_output_is_not_the_one_acted_on(
    refunds, caplog
):
    refunds.start("refunds", {"a": 500})
    refunds.decide("a", amount=150)
    first = refunds.resume()

    refunds.start("refunds", {"a": 500})

    assert f"a person corrected pay for the item a in run {first.id}" in caplog.text
