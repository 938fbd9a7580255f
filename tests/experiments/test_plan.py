from collections import Counter
from datetime import timedelta

import pytest

from harness.desk import answer, ticket
from harness.endpoint import Fail
from pinfold.errors import ServiceError, UsageError
from pinfold.experiments.impact import sampling
from pinfold.history import current_items, plan_examples
from pinfold.report import impact as wording
from pinfold.report.rendering import PageLinks

TICKETS = {
    "a": ticket("card", "c1", 100),
    "b": ticket("parcel", "c2"),
    "c": ticket("password", "c3"),
    "d": ticket("parcel now", "c4"),
}


@pytest.fixture
def night(desk):
    desk.release()
    run = desk.night(TICKETS)
    desk.endpoint.requests.clear()
    desk.world.lookups.clear()
    desk.world.log.clear()
    return run


def test_it_says_which_change_affects_which_items_and_calls_or_stores_nothing(desk, night):
    keys = set(desk.store.keys(""))

    planned = desk.plan("article tone limit")

    impact = planned.impact
    assert planned.affected == {night.id: ["a", "b", "d"]}
    assert [(each.change, each.items, each.documents) for each in impact.changes] == [
        ("index:articles", 2, {"articles#parcel": 2}),
        ("prompt:reply", 1, {}),
        ("param:limit", 1, {}),
    ]
    assert (desk.endpoint.requests, desk.world.log, desk.world.lookups) == ([], [], [])
    assert set(desk.store.keys("")) == keys


def test_its_cost_is_what_restating_then_pays(desk, night):
    impact = desk.plan("model", causes=False).impact
    desk.release("model")
    report = desk.restate()

    assert impact.live_calls == report.live_calls == 5
    assert impact.cost == pytest.approx(report.cost, rel=0.02)


def test_a_rule_or_a_param_changes_results_with_no_call_needed(desk, night):
    impact = desk.plan("rule").impact

    assert (impact.affected, impact.known, impact.live_calls, impact.cost) == (1, 1, 0, 0)
    assert wording.summary(impact)[1] == "Redoing them takes no model call."


def test_a_tool_whose_code_changed_is_called_again(desk, night):
    impact = desk.plan("gold tool rule").impact

    assert set(desk.world.lookups) == {"c1", "c2", "c3", "c4"}
    alone = {each.change: each.items for each in impact.changes}
    assert alone["code:tasks/tiers.py"] == 1


def test_so_is_one_of_the_same_name_from_another_module(desk, night):
    assert desk.plan("swap", causes=False).affected == {night.id: ["b", "c", "d"]}


def test_an_item_counts_once_in_its_latest_version_and_older_runs_are_owned_up_to(
    desk, night, monkeypatch
):
    later = desk.night({"b": ticket("card"), "e": ticket("parcel")})

    planned = desk.plan("article", causes=False)
    assert (planned.impact.items, planned.impact.has_older) == (5, False)
    assert planned.affected == {night.id: ["d"], later.id: ["e"]}

    monkeypatch.setattr(current_items, "RECENT", timedelta())
    recent = desk.plan("article", causes=False).impact
    assert (recent.items, recent.affected) == (2, 1)
    assert " since " in wording.summary(recent)[0]


def test_rows_with_no_ids_in_two_files_are_different_items(desk):
    desk.release("", "labels")
    for name, text in ("monday", "parcel"), ("tuesday", "card"), ("copy", "card"):
        (path := desk.folder / f"{name}.csv").write_text(f"text,customer,amount\n{text},c0,1\n")
        desk.night(str(path), output=None)

    impact = desk.plan("article", causes=False).impact

    assert (impact.items, impact.affected) == (2, 1)


def test_items_that_the_candidate_cannot_run_are_affected_and_it_says_why(desk):
    desk.release("", "labels")
    run = desk.night({"a": ticket("parcel"), "b": ticket("card")})

    impact = desk.plan("language", causes=False).impact

    assert (impact.affected, impact.known) == (2, 0)
    assert f"cannot run the 2 items of run {run.id}" in impact.notes[0]
    assert 'has no "language"' in impact.notes[0]


def test_a_sample_tells_the_change_from_the_models_noise(desk):
    asked = Counter()

    def noisy(request):
        asked[request.system] += 1
        return answer(request) if asked[request.system] % 5 else {"queue": "urgent"}

    desk.release("", "labels")
    desk.night({f"t{n}": ticket("parcel <b>`|" if n < 30 else "card") for n in range(40)})
    desk.endpoint.script = noisy

    impact = desk.plan("article", sample=20).impact

    sample = impact.sample
    assert (sample.size, sample.of, sample.fields) == (20, 30, ["route.queue"])
    assert (sample.candidate_differs, impact.usage.model_calls) == (20, 40)
    assert sample.current_differs == 4
    assert sample.changed.estimate == 24
    shifts = {each.value: each for each in sample.shifts}
    assert shifts["shipping"].recorded == 0.75
    assert shifts["shipping"].shift.interval[1] < 0 < shifts["refunds"].shift.interval[0]
    assert sample.cost_before == pytest.approx(impact.usage.cost / 40 * 30, rel=0.05)

    examples = plan_examples.examples(desk.store, impact, 5)
    assert [(x.recorded[0]["output"]["queue"], x.noise) for x in examples] == [
        ("shipping", False)
    ] * 5
    assert r"`` text: parcel <b>`\|, customer: c0, amount: 10 ``" in wording.markdown(
        impact, examples
    )
    page = wording.impact_page(desk.store, impact, PageLinks())
    assert "parcel &lt;b&gt;" in page
    assert "<b>`" not in page


def test_free_text_is_compared_only_where_it_is_named(desk, night):
    assert desk.plan("tone", sample=5).impact.sample.candidate_differs == 0
    assert desk.plan("tone", sample=5, fields=["text"]).impact.sample.candidate_differs == 1
    with pytest.raises(UsageError, match='no output has "txet"'):
        desk.plan("tone", sample=5, fields=["txet"])


def test_an_outage_is_no_change(desk, night):
    desk.endpoint.script = lambda x: Fail(500) if "now" in x.text else answer(x)
    impact = desk.plan("article", sample=5).impact
    assert (impact.sample.size, impact.sample.of) == (1, 2)
    assert "leaves out 1 item with no answer" in impact.notes[0]

    desk.endpoint.script = lambda _: Fail(500)
    with pytest.raises(ServiceError, match="no sampled item got an answer"):
        desk.plan("article", sample=5)


def test_a_candidate_that_only_repeats_itself_better_changes_nothing():
    same, other = ({"a": frozenset([("label", value)])} for value in "xy")
    answers = [sampling.SampledCase(same, other, same)] * 50

    assert sampling.changed(answers, 100).model_dump() == {"estimate": 0, "interval": (0, 0)}
    assert [x.shift.estimate for x in sampling.shifts(answers, Counter(), 100, 200)] == [0.5, -0.5]
