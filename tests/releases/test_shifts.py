"""What the watcher does about valid answers that have changed, and about a spent budget."""

from datetime import timedelta

import pytest

from harness.endpoint import Raw
from harness.reviews import MONITOR, SOFT, texts
from pinfold.errors import ServiceError
from pinfold.experiments.shifts import comparison
from pinfold.history import compare, shares
from pinfold.history.references import Reference
from pinfold.prefect_api import events
from pinfold.records.encoding import now
from pinfold.records.restatements import Restatement
from pinfold.releases import recovery
from pinfold.report import site
from pinfold.store import runs


@pytest.fixture
def alarms(reviews, monkeypatch):
    found = []

    def emit(name, flow, channel, payload):
        found.extend([payload] if name == "alarm" else [])

    monkeypatch.setattr(events, "emit", emit)
    return found


@pytest.fixture
def recovered(monkeypatch):
    """The ids of the runs that a rollback hands on to be made good."""
    found = []
    monkeypatch.setattr(
        recovery, "recover", lambda bad, *_, **__: found.extend(x.id for x in bad) or []
    )
    return found


def verdicts(seen):
    return [each.verdict for each in seen.diagnoses]


def after_a_good_night(reviews, *bad, good=MONITOR, **more):
    first = reviews.release(policy=good)
    reviews.night(texts(16, 4))
    reviews.release(*bad, **more)
    return first


def test_small_runs_add_up_to_a_rollback_that_names_them_all(reviews, alarms, recovered):
    good = after_a_good_night(reviews, SOFT)
    nights = [reviews.night(texts(10, 2)).id]
    assert (verdicts(reviews.watch()), reviews.calls) == ([], 0)
    nights += [reviews.night([f"{each} {n}" for each in texts(10, 2)]).id for n in (1, 2)]

    seen = reviews.watch()
    [found] = seen.diagnoses
    assert (seen.rollback.bundle_id, seen.rollback.evidence.diagnosis_id) == (
        good.bundle_id,
        found.id,
    )
    assert (
        seen.rollback.reason == f"the shares of label.label moved in the 3 runs up to {nights[2]}"
    )
    shifts = {each.values[0]: each for each in found.shift.values}
    assert (shifts["negative"].before, shifts["negative"].now) == ((16, 20), (0, 36))
    assert (
        shifts["negative"].by_release.interval[1]
        < -0.1
        < 0.1
        < shifts["neutral"].by_release.interval[0]
    )
    assert (recovered, [each["verdict"] for each in alarms]) == (nights, ["release"])


def test_with_no_monitor_it_raises_one_alarm_and_pays_once(reviews, alarms):
    after_a_good_night(reviews, SOFT, "", good="")
    reviews.night(texts(16, 4))
    seen = reviews.watch()
    assert (verdicts(seen), seen.rollback, len(alarms)) == (["release"], None, 1)
    reviews.night(texts(17, 3))
    assert (verdicts(reviews.watch()), reviews.calls, len(alarms)) == ([], 0, 1)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (MONITOR, {"policy": ""}),
        (MONITOR, {"policy": MONITOR.replace("0.1", "0.99")}),
        ("", {"policy": MONITOR}),
        (MONITOR, {"agent": "renamed"}),
    ],
    ids=["deleted", "loosened", "added", "agent renamed"],
)
def test_the_stricter_monitor_of_the_two_bundles_counts(reviews, good, bad):
    after_a_good_night(reviews, SOFT, good=good, **bad)
    reviews.night(texts(24, 1))
    seen = reviews.watch()
    assert (bool(seen.rollback), seen.unwatched) == (True, [])


def test_a_person_accepts_a_shift_beforehand_or_by_promoting_it_again(reviews):
    after_a_good_night(reviews, SOFT)
    reviews.night(texts(24, 1))
    assert reviews.watch().rollback
    reviews.release(SOFT)
    reviews.night(texts(24, 1))
    seen = reviews.watch()
    assert (verdicts(seen), seen.rollback) == (["release"], None)

    reviews.release(accepted_shifts=["label"])
    reviews.night(texts(24, 1))
    seen = reviews.watch()
    assert (verdicts(seen), seen.rollback) == (["release"], None)


def test_a_moved_input_is_told_from_a_moved_model_and_neither_rolls_back(reviews):
    reviews.release()
    reviews.night(texts(20, 20))
    reviews.release("Be brief.")
    reviews.night(texts(40, 0))
    seen = reviews.watch()
    assert (verdicts(seen), seen.rollback) == (["input"], None)
    reviews.night(texts(20, 0))
    assert (verdicts(reviews.watch()), reviews.calls) == ([], 0)

    reviews.model = lambda label: "neutral"
    reviews.night(texts(20, 20))
    seen = reviews.watch()
    assert (verdicts(seen), seen.rollback) == (["environment"], None)
    assert seen.diagnoses[0].shift.values[0].by_model.estimate == 1


def test_a_few_items_prove_nothing_however_often_they_run(reviews):
    after_a_good_night(reviews, SOFT)
    for _ in range(4):
        reviews.night(texts(4, 1))
    seen = reviews.watch()
    assert (verdicts(seen), seen.rollback, reviews.calls) == (["undecided"], None, 10)
    reviews.night(texts(4, 1))
    assert verdicts(reviews.watch()) == []


def test_with_no_history_a_monitored_field_is_checked_once_and_quietly(reviews, alarms):
    reviews.release()
    reviews.release("Be brief.")
    reviews.night(texts(25, 25))
    assert (verdicts(reviews.watch()), alarms) == (["unchanged"], [])
    assert (verdicts(reviews.watch()), reviews.calls) == ([], 0)


def test_trials_that_an_outage_cut_short_are_tried_again_after_a_wait(reviews, monkeypatch):
    def down(label):
        raise ServiceError("no answer")

    after_a_good_night(reviews, SOFT)
    reviews.night(texts(24, 1))
    reviews.model, working = down, reviews.model
    [found] = reviews.watch().diagnoses
    assert (found.verdict, found.shift.state) == ("undecided", "interrupted")
    reviews.model = working
    assert verdicts(reviews.watch()) == []
    monkeypatch.setattr(comparison, "now", lambda: now() + timedelta(minutes=16))
    assert reviews.watch().rollback


def test_a_restatement_is_no_sample_of_production(reviews):
    after_a_good_night(reviews, "Be brief.")
    reviews.night(texts(0, 30), restates=Restatement(run_id="0" * 16))
    assert (verdicts(reviews.watch()), reviews.calls) == ([], 0)
    last = reviews.night(texts(1, 1))
    assert [each.items for each in shares.with_earlier(last)] == [20, 2]


@pytest.mark.slow
def test_parts_and_groups_are_tried_as_whole_cases(reviews):
    reviews.flow = "letters"
    rows = [{"text": "negative|negative", "customer": f"c{n // 2}"} for n in range(40)]
    reviews.release()
    reviews.night(rows[:10])
    reviews.release(SOFT)
    assert not reviews.night(rows).end.reason
    seen = reviews.watch()
    first = seen.diagnoses[0].shift.values[0]
    assert (bool(seen.rollback), first.now[1], first.by_release.pairs) == (True, 80, 20)


def test_show_diff_and_the_report_give_the_shares_with_stored_counts_or_without(reviews):
    reviews.release()
    old = reviews.night(texts(3, 1))
    reviews.release(SOFT)
    new = reviews.night(texts(3, 1))
    assert new.end.steps[0].values == {"label": {"positive": 1, "negative": 0, "neutral": 3}}
    steps = [each.model_copy(update={"values": None}) for each in old.end.steps]
    uncounted = runs.Run(old.folder, old.start, old.end.model_copy(update={"steps": steps}))
    assert shares.ShareReader().of(uncounted) == shares.ShareReader().of(old)

    over_time = [each.fields[0].shares["negative"] for each in shares.with_earlier(new)]
    assert over_time == [0.75, 0]
    sides = (Reference("run", reviews.live.bundle, run=run) for run in (uncounted, new))
    changes = [(x.value, x.before, x.after) for x in compare.diff_references(*sides).shares]
    assert changes == [("negative", 0.75, 0), ("neutral", 0, 0.75), ("positive", 0.25, 0.25)]
    assert f"75% of 4: run {old.id[:8]}" in site.single_page(reviews.store, None)()
    assert "in 4 accepted outputs" in site.single_page(reviews.store, new.id)()


@pytest.mark.parametrize(
    ("prompt", "tokens", "items", "verdict", "rules"),
    [
        ("Think at length.", 2000, 8, "release", []),
        pytest.param("Be brief.", 2000, 30, "input", [], marks=pytest.mark.slow),
        pytest.param("Be brief.", 300, 8, "release", ["ask.budget.tokens"], marks=pytest.mark.slow),
    ],
    ids=["costlier", "more items", "lower budget"],
)
def test_a_spent_budget_is_the_release_only_where_the_good_one_had_enough(
    reviews, prompt, tokens, items, verdict, rules
):
    def script(request):
        used = 1000 if "length" in request.system else 100
        usage = {"prompt_tokens": used - 5, "completion_tokens": 5, "total_tokens": used}
        message = {"role": "assistant", "content": '{"label": "positive"}'}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        reply = {"id": "1", "object": "chat.completion", "created": 1, "model": "scripted"}
        return Raw(reply | {"choices": [choice], "usage": usage})

    reviews.flow, reviews.endpoint.script = "priced", script
    reviews.release(policy="budget: {tokens: 2000}")
    reviews.release(prompt, f"budget: {{tokens: {tokens}}}")
    assert "budget" in reviews.night(texts(0, items)).end.reason
    seen = reviews.watch()
    [found] = seen.diagnoses
    assert (found.verdict, found.new_rules) == (verdict, rules), found.finding
    assert f"{items * 100:,} tokens on the known-good one" in found.finding
    assert bool(seen.rollback) == (verdict == "release" and not rules)
