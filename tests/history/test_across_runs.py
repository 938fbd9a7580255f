"""Filters, an item's history and cost totals, each held against what the model was asked."""

import os
import re
import shutil
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest

from compatibility.stored_release import StoredRelease
from harness import production
from harness.ledgers import SETTINGS
from harness.projects import Project
from harness.stock import copy_run
from pinfold import cache
from pinfold.engine import planner
from pinfold.errors import UsageError
from pinfold.experiments import ablation, forks, shadows
from pinfold.experiments.cause_search import TrialBudget
from pinfold.history.listing import list_runs
from pinfold.history.run_filter import RunFilter, parse_since
from pinfold.history.totals import parse_keys, totals
from pinfold.records.encoding import Record
from pinfold.specs import Factors
from pinfold.store import Address, Store, audit, gc, item_index, liveness, runs


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))


def ids(store, limit=None, item=None, **only):
    return [each.run_id for each in list_runs(store, limit, RunFilter(**only), item)]


def handled(store, item):
    [run] = list_runs(store, None, item=item)
    return run.item


def named(versions, kind):
    return [each.name for each in versions.artifacts if each.kind == kind]


def crash(run):
    """Leave the run as if its process had been killed before it wrote its results."""
    backend = run.folder.store.backend
    for key in (
        f"{run.folder.prefix}end-1.json",
        run.folder.results_key(1),
        runs.end_marker(run.plan, 1),
    ):
        backend.delete(key)


def erase(store, run_id):
    retention = gc.Retention(erase=run_id)
    with mock.patch.object(gc, "SETTLE_SECONDS", 0):
        gc.sweep(store, retention, gc.survey(store, retention))


def test_filters_reach_past_any_number_of_newer_runs(ledgers):
    store, source = ledgers.store, ledgers.table({"a": "1"})
    old = ledgers.run(
        "pages", source, planner.PinnedBundle(**vars(ledgers.good) | {"channel": "b"})
    )
    copy_run(old, 3)
    new = [ledgers.run("escalated", source) for _ in range(3)][::-1]
    store.create(new[1].folder.undone_key, Record())

    assert ids(store, 1, flow="pages") == ids(store, 1, channel="b") == [old.id]
    assert ids(store, 2, item="a") == ids(store, 2) == [each.id for each in new[:2]]
    assert len(ids(store, flow="pages", item="a")) == 4
    assert ids(store, flow="pages", channel="production") == []
    assert ids(store, since=new[1].start.started_at) == [each.id for each in new[:2]]
    assert [each.undone for each in list_runs(store, 3)] == [False, True, False]


def test_since_takes_a_day_a_time_or_an_age():
    assert parse_since("2026-03-01T02:00+01:00") == datetime(2026, 3, 1, 1, tzinfo=UTC)
    midnight = datetime(2026, 3, 1).astimezone()
    assert parse_since("2026-03-01") == parse_since(date(2026, 3, 1)) == midnight
    assert abs(parse_since("2d") - parse_since(timedelta(hours=48))) < timedelta(minutes=1)
    for wrong in "yesterday", "99999999999d", 7:
        with pytest.raises(UsageError, match="an age such as"):
            parse_since(wrong)
    with pytest.raises(UsageError, match='did you mean "flow"'):
        parse_keys("day,flows")


def test_an_item_names_only_the_prompts_that_handled_it(ledgers):
    ledgers.run("escalated", ledgers.table({"1": "5", "11": "-5", 'é"\\': "down"}))
    cheap, escalated = handled(ledgers.store, "1"), handled(ledgers.store, "11")
    assert (cheap.status, cheap.steps, named(cheap, "prompt")) == ("accepted", ["read"], ["read"])
    assert (escalated.steps, named(escalated, "prompt")) == (["read", "strong"],) * 2
    assert (escalated.models, named(escalated, "model")) == (["scripted-2026-01-01"], ["default"])
    failed = handled(ledgers.store, 'é"\\')
    assert (failed.status, failed.steps, failed.models) == ("errored", ["read"], [])


def test_an_item_includes_its_parts_and_its_group(ledgers):
    ledgers.run("folders", ledgers.table({"x/a": "1|2", "x/b": "3", "y/c": "4|-1"}))
    whole = handled(ledgers.store, "x/a")
    assert (whole.status, named(whole, "prompt")) == ("accepted", ["read"])
    assert whole.steps == [step.name for step in runs.find(ledgers.store, "latest").end.steps]
    assert handled(ledgers.store, "y/c").status == "rejected"


def test_no_run_is_missed_and_none_is_invented(ledgers, monkeypatch):
    monkeypatch.setattr(item_index, "STORED_FROM", 2)
    store, rows = ledgers.store, {"ada-lovelace": "1", "b": "2"}
    stored, lost, damaged, killed = (
        ledgers.run("escalated", ledgers.table(rows)) for _ in range(4)
    )
    small, other = (ledgers.run("escalated", ledgers.table({each: "1"})) for each in rows)
    store.backend.delete(f"{lost.folder.prefix}item-digests")
    key = f"{damaged.folder.prefix}item-digests"
    store.backend.overwrite(key, store.get(key)[:-8] + bytes(8))
    crash(killed)
    expected = [each.id for each in (small, killed, damaged, lost, stored)]

    writes = dict.fromkeys(["create", "overwrite", "delete", "delete_many"], None)
    with mock.patch.multiple(store.backend, **writes):
        assert ids(store, item="ada-lovelace") == expected
    assert list_runs(store, None, item="ada-lovelace")[1].item.status is None
    cached = sorted(cache.folder("item-digests").glob("*/*"))
    assert len(cached) == 6
    assert not any(b"lovelace" in each for each in (*map(Path.read_bytes, cached), store.get(key)))
    for size, file in enumerate(cached):
        os.truncate(file, 8 * size)
    assert ids(store, item="ada-lovelace") == expected
    (examination := audit.Audit(store)).check_all()
    assert examination.problems == []

    erase(store, stored.id)
    assert ids(store, item="ada-lovelace") == expected[:-1]
    assert not [name for name in store.keys("") if stored.id in name]
    assert len(list(cache.folder("item-digests").glob("*/*"))) == 5
    with mock.patch.object(item_index.ItemIndex, "may_have", return_value=True):
        assert other.id not in ids(store, item="ada-lovelace")


def test_a_search_reads_no_run_without_the_item_twice_and_no_large_input(ledgers, monkeypatch):
    monkeypatch.setattr(item_index, "STORED_FROM", 2)
    store, run = ledgers.store, ledgers.run("escalated", ledgers.table({"a": "1", "b": "2"}))
    with mock.patch.object(store.backend, "read", wraps=store.backend.read) as read:
        assert ids(store, item="c") == ids(store, item="d") == []
    keys = [call.args[0].removeprefix(run.folder.prefix) for call in read.call_args_list]
    assert keys == ["start-1.json", "item-digests"]


def test_a_run_whose_input_is_damaged_is_named_every_time(ledgers):
    run = ledgers.run("escalated", ledgers.table({"a": "1"}))
    ledgers.store.backend.overwrite(run.folder.input_key, b"rot")
    with mock.patch("pinfold.history.listing.logger") as logger:
        assert ids(ledgers.store, item="a") == ids(ledgers.store, item="a") == []
    assert [run.id in call.args[0] for call in logger.warning.call_args_list] == [True, True]


def test_the_runs_of_release_2816551_are_found_and_totalled(tmp_path, endpoint):
    old = StoredRelease("release-2816551", tmp_path, endpoint)
    store = Store(Address(str(old.store_folder)))
    item = re.search(r'"id":"(.*?)"', store.get(f"runs/{old.runs['first']}/input.jsonl").decode())[
        1
    ]
    having = [
        run_id
        for run_id in runs.newest(store)
        if f'{{"id":"{item}"'.encode() in store.get(f"runs/{run_id}/input.jsonl")
    ]
    found = {each.run_id: each.item for each in list_runs(store, None, item=item)}
    assert list(found) == having
    assert named(found[old.runs["first"]], "index") == ["articles"]
    by_kind = {each.kind: each for each in totals(store, ["kind"], RunFilter())}
    assert (by_kind["run"].unfinished, by_kind["fork"].runs) == (1, 1)
    assert by_kind["fork"].model_calls == runs.load(store, old.runs["fork"]).end.live_calls


def test_totals_count_each_call_that_was_paid_for_once(ledgers):
    store, requests, paid = ledgers.store, ledgers.endpoint.requests, {}

    def note(kind):
        paid[kind] = paid.get(kind, 0) + len(requests)
        requests.clear()

    source = ledgers.table({n: {"text": f"-{n}", "expected": int(n)} for n in "123"})
    run = ledgers.run("escalated", source)
    crash(ledgers.run("escalated", source))
    ledgers.attempt(planner.stored_job(ledgers.run("pages", source), {}, ledgers.scratch()))
    note("run")
    change = [("prompt:strong", "Strong and brief.")]
    fork = ledgers.attempt(forks.job(run, change, (), None, ledgers.scratch())[0])
    assert fork.end.usage.model_calls > len(requests) > 0
    note("fork")
    evaluated = ledgers.evaluate("escalated", source)
    note("eval")
    for _ in range(2):  # The second finds every trial done, and stores their usage again.
        target = ablation.run_input(run, {}, None, (), ledgers.scratch())
        record = ablation.ablate(
            store, target, Factors(), ["prompt:strong"], (), TrialBudget(12), 1
        )
    assert record.usage.model_calls > len(requests) > 0
    note("ablate")
    shadows.shadow(run, 1, TrialBudget(4), ["prompt:strong"], (), ledgers.scratch())
    note("shadow")

    found = totals(store, ["kind"], RunFilter())
    assert {each.kind: each.model_calls for each in found} == paid
    assert all(
        each.cost == pytest.approx((each.input_tokens + each.output_tokens) / 1000)
        for each in found
    )
    [whole] = totals(store, ["day"], RunFilter())
    assert (whole.runs, whole.evals, whole.experiments, whole.unfinished) == (4, 1, 2, 1)
    assert [each.runs for each in totals(store, [], RunFilter(flow="pages"))] == [1]
    assert [each.kind for each in totals(store, ["kind"], RunFilter(channel="production"))] == [
        "run"
    ]
    assert totals(store, [], RunFilter(since=datetime.now(UTC))) == []

    erase(store, evaluated.cases[0].runs[0])
    assert totals(store, ["kind"], RunFilter()) == found
    erase(store, run.id)
    by_kind = {each.kind: each for each in totals(store, ["kind"], RunFilter())}
    assert (by_kind["fork"].cost, by_kind["fork"].model_calls) == (None, paid["fork"])


def test_the_trials_of_an_eval_that_was_killed_count_too(ledgers):
    ledgers.evaluate("escalated", ledgers.table({n: {"text": n, "expected": int(n)} for n in "12"}))
    shutil.rmtree(ledgers.folder / "store/evals")
    [total] = totals(ledgers.store, ["kind"], RunFilter())
    assert (total.kind, total.model_calls) == ("trial", len(ledgers.endpoint.requests))
    assert total.cost > 0


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"name": "Zoë O'Neil", "email": "z@example.org"}, "Zoë O'Neil <z@example.org>"),
        ({"name": "Zoë"}, "Zoë <{user}@{host}>"),
        ({"email": "z@example.org"}, "{user} <z@example.org>"),
        ({}, "{user}@{host}"),
    ],
)
def test_the_identity_is_what_git_has_of_it(project, monkeypatch, config, expected):
    for key, value in config.items():
        project.git("config", f"user.{key}", value)
    monkeypatch.setenv("PINFOLD_PROJECT", str(project.root))
    assert liveness.identity() == expected.format(**dict(liveness.this_process()))
    assert liveness.is_this_process(liveness.with_git_identity())


def test_runs_releases_and_evals_name_the_git_identity(project):
    project.git("config", "user.name", "Test Author")
    project.git("config", "user.email", "author@example.org")
    production.add_suite(project)
    project.commit()
    ran, evaluated = project.json("run", "--limit", "1"), project.json("eval")
    project.pinfold("promote")
    names = {ran["started_by"], evaluated["by"], project.json("history")["releases"][0]["by"]}
    assert names == {"Test Author <author@example.org>"}
    assert ran["skipped"] == 0


def test_the_command_says_what_was_skipped_undone_and_not_known(ledgers):
    given = SETTINGS.model_dump(exclude_unset=True) | {"input": str(ledgers.table({"a": "1"}))}
    job = planner.new_job(
        ledgers.store, ledgers.good, "pages", given, ledgers.scratch(), actions=True
    )
    taken = job.plan.input.model_copy(update={"skipped": 1200, "from_run": "0123456789abcdef"})
    run = ledgers.attempt(replace(job, plan=job.plan.model_copy(update={"input": taken})))
    ledgers.store.create(run.folder.undone_key, Record())
    reader = Project(ledgers.scratch())
    reader.env = {"PINFOLD_STORE": ledgers.store.backend.url}

    shown = reader.pinfold("show").stdout
    assert "1,200 items skipped as unchanged" in shown
    assert "the results of run 0123456789abcdef" in shown
    assert reader.pinfold("runs").stdout.rstrip().endswith("undone")
    [total] = reader.json("runs", "--by", "day,flow")["totals"]
    assert (total["flow"], total["cost"]) == ("pages", run.end.usage.cost)
    crash(run)
    assert "at least $" in reader.pinfold("runs", "--by", "flow").stdout
    assert 'No run had an item "b"' in reader.pinfold("runs", "--item", "b").stdout
