"""Erasing what belongs to no item: a run's reason, and the calls of the flow's own code."""

import pytest

import pinfold
from harness.erasure import erase, problems, traces
from harness.flows import Flows, write_project
from pinfold.errors import UsageError
from pinfold.experiments import diagnosis
from pinfold.history.replay import replay_run
from pinfold.recording.reader import Recording
from pinfold.records.recording import FLOW
from pinfold.store import runs

ROWS = {"1": {"name": "Ada Ames"}, "2": {"name": "Zebulon Quillfeather"}}
WHERE = "name=Zebulon Quillfeather"


@pytest.fixture(scope="module")
def flows(built_minimal, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    with Flows(write_project(built_minimal.copy(folder / "project")), folder) as flows:
        yield flows


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))


def erased(flows, ran):
    report = erase(flows.store, WHERE)
    assert (traces(flows.store, "Zebulon", "nolubeZ"), problems(flows.store)) == ([], [])
    assert report.mentions == []
    return runs.load(flows.store, ran.end.run_id)


@pinfold.tool
def look_up(text: str) -> int:
    return len(text)


def test_the_flows_own_calls_go_where_they_have_a_word_of_the_persons(flows):
    def body(items):
        look_up("settings")
        return pinfold.agent("a").map(items, where=lambda item: look_up(item["name"].split()[0]))

    run = erased(flows, ran := flows.run(body, ROWS))
    asked = [call.request["text"] for call in Recording.of(run).calls(FLOW, "")]
    assert asked == ["settings", "Ada"]
    assert flows.replay(ran).end.results == run.end.results


def test_what_a_flow_raised_goes_in_whatever_form_it_quoted_the_person(flows):
    def body(items):
        raise ValueError([*items][1]["name"][::-1])

    run = erased(flows, flows.run(body, ROWS))
    assert (run.status, run.end.reason) == ("failed", "(erased)")
    with pytest.raises(UsageError, match="the reason why it failed has been erased"):
        replay_run(run, None, None, None)


@pytest.mark.parametrize(("fails", "kept"), [("1", True), ("2", False)])
def test_a_first_error_stays_only_if_it_is_another_items(flows, fails, kept):
    def check(item):
        if item.id == fails:
            raise ValueError(item["name"][::-1])
        return 1

    ran = flows.run(lambda items: pinfold.agent("a").map(items.with_field("n", check)), ROWS)
    run = erased(flows, ran)
    without = "n: 1 of 2 items were not accepted (first error: (erased))"
    assert run.end.reason == (ran.end.reason if kept else without)
    if not kept:
        found = diagnosis.diagnose(run, None)
        assert (found.verdict, "erased" in found.finding) == ("undecided", True)


def test_an_item_that_the_flow_gave_the_persons_name_is_reported(flows):
    def body(items):
        names = [item["name"] for item in items]
        return pinfold.agent("a").map(items.with_field("everybody", lambda item: names))

    run_id = flows.run(body, {"1": {"name": "Ada Ames"}, "2": {"name": "Bo Boyd"}}).end.run_id
    [mention] = erase(flows.store, "name=Bo Boyd").mentions
    assert (mention.run_id, mention.item, mention.has) == (run_id, "1", "one of their values")
