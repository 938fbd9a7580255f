"""`gc --where` leaves no trace of a person, and leaves everybody else's history usable."""

import dataclasses
import itertools
import json
import os
import shutil

import pytest

from harness.erasure import Killed, Killer, contents, erase, problems, traces
from harness.ledgers import SETTINGS
from pinfold import cache
from pinfold.engine import attempts, planner
from pinfold.errors import DamageError, UsageError
from pinfold.experiments import ablation, diagnosis, forks, shadows
from pinfold.experiments.cause_search import TrialBudget
from pinfold.flows import replays
from pinfold.history import cases, compare, queries
from pinfold.history.erasure.field_match import FieldMatch
from pinfold.history.gc import collect_garbage
from pinfold.history.verify import verify_store
from pinfold.recording.reader import Recording
from pinfold.records.bundles import Claim
from pinfold.records.deliveries import Delivery
from pinfold.records.encoding import seal
from pinfold.records.erasures import Erasure, RewriteLock
from pinfold.records.evals import Eval
from pinfold.records.releases import ReleaseEvidence
from pinfold.releases.moves import move_channel
from pinfold.report.rendering import PageLinks
from pinfold.report.run import run_page
from pinfold.specs import Factors
from pinfold.store import Address, Store, channels, evidence, gc, liveness, runs

WHERE = "customer=Quillfeather"
PLANTED = ("Quillfeather", "Zebulon")
DIGITS = "prompt:read#digits"
ROWS = {
    "first": {"text": "1|2", "customer": "Ames", "expected": 1},
    "Zebulon@example.org": {"text": "3 for Zebulon|4", "customer": "Quillfeather", "expected": 9},
    "third": {"text": "5", "customer": "Boyd", "expected": 5},
    "Zebulon's other": {"text": "-6 Zebulon", "customer": "Quillfeather", "expected": 9},
}


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(gc, "SETTLE_SECONDS", 0)


def reload(run):
    return runs.load(run.folder.store, run.id)


def lines(ledgers, run):
    return list(cases.stored_lines(reload(run), ledgers.scratch()))


def input_ids(ledgers, run):
    reload(run).download_input(path := ledgers.scratch() / "input")
    return [json.loads(line)["id"] for line in path.read_bytes().splitlines()]


def assert_replays(ledgers, run):
    job = planner.replay_job(run := reload(run), {}, ledgers.scratch())
    with attempts.prepare(job) as runner:
        result = runner.attempt()
    assert (result.divergence, result.end.results) == (None, run.end.results)


def downstream(ledgers, flow, upstream, rows):
    """A run as `results:FLOW` makes one, of rows that do not have the field."""
    given = SETTINGS.model_dump(exclude_unset=True) | {"input": str(ledgers.table(rows))}
    job = planner.new_job(
        ledgers.store, ledgers.good, flow, given, ledgers.scratch(), actions=False
    )
    taken = job.plan.input.model_copy(update={"from_run": upstream.id})
    plan = job.plan.model_copy(update={"input": taken})
    return ledgers.attempt(dataclasses.replace(job, plan=plan))


def with_files(ledgers, texts):
    """A run in which each customer has a file with this text."""
    folder = ledgers.scratch()
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text)
    table = ledgers.table({n: {"customer": n, "file": str(folder / f"{n}.txt")} for n in texts})
    given = {"input": str(table), "files": ["file"], "retries": 0}
    arguments = ledgers.store, ledgers.good, "pages", given, ledgers.scratch()
    return ledgers.attempt(planner.new_job(*arguments, actions=False))


@pytest.mark.parametrize(
    ("flow", "left"),
    [
        ("pages", ["first/1", "first/2", "third/1"]),
        ("invoices", ["first", "third"]),
        ("tolerant", ["first", "third"]),
        ("escalated", ["first", "third"]),
        ("accounts", ["Ames", "Boyd"]),
        ("folders", ["first", "third"]),
        ("summarised", ["first", "third"]),
    ],
)
def test_parts_joins_and_groups_go_and_the_rest_replays(ledgers, flow, left):
    store, run = ledgers.store, ledgers.run(flow, ledgers.table(ROWS))
    before, history = lines(ledgers, run), queries.item_history(run, "third").steps
    paid = Recording.of(run).usage()
    assert traces(store, *PLANTED)

    report = erase(store, WHERE)

    assert (report.deleted, report.erased, report.runs, report.mentions) == (True, 2, [run.id], [])
    assert (traces(store, *PLANTED), problems(store)) == ([], [])
    after = reload(run)
    assert (after.erased, input_ids(ledgers, run)) == (2, ["first", "third"])
    assert lines(ledgers, run) == [line for line in before if line["id"] in left]
    assert after.end.counts.total == len(left)
    assert queries.item_history(after, "third").steps == history
    assert (after.end.usage, Recording.of(after).usage()) == (run.end.usage, paid)
    assert "erased on" in run_page(after, PageLinks())
    assert_replays(ledgers, run)


def test_a_group_goes_whole_and_its_other_members_are_not_taken_for_failures(ledgers):
    rows = {"a": "1", "b": "2 Zebulon", "c": "3", "d": "-4 Zebulon", "e": "5"}
    customers = dict(zip(rows, "xxyyz", strict=True))
    rows = {
        key: {"text": text, "customer": customers[key], "gone": "Zebulon" in text}
        for key, text in rows.items()
    }
    run = ledgers.run("accounts", ledgers.table(rows))

    assert erase(ledgers.store, "gone=true").groups == 2  # `y` had only left `d` out.

    assert [line["id"] for line in lines(ledgers, run)] == ["z"]
    assert input_ids(ledgers, run) == ["a", "c", "e"]
    assert str(cases.count(reload(run))) == "1 accepted, 0 rejected, 0 errored"
    assert queries.item_history(reload(run), "a").usage.model_calls == 1
    assert_replays(ledgers, run)


def test_an_item_whose_id_looks_like_a_part_or_a_group_of_the_person_stays(ledgers):
    rows = {"7": {"text": "1", "customer": "8"}, "8": {"text": "2", "customer": "x"}}
    run = ledgers.run("accounts", ledgers.table(rows | {"7/1": {"text": "3", "customer": "y"}}))
    erase(ledgers.store, "id=7")
    assert {line["id"]: line["output"]["amount"] for line in lines(ledgers, run)} == {
        "x": 2,
        "y": 3,
    }
    assert_replays(ledgers, run)


def test_forks_evals_and_experiments_lose_the_person_and_keep_their_verdicts(ledgers):
    store, table = ledgers.store, ledgers.table(ROWS)
    run = ledgers.run("invoices", table)
    ledgers.attempt(forks.job(run, [], [DIGITS], "Zebulon@example.org", ledgers.scratch())[0])
    record = ledgers.evaluate("accounts", table, threshold=0.8)
    target = ablation.run_input(run, {}, None, (), ledgers.scratch())
    ablation.ablate(store, target, Factors(), [DIGITS], (), TrialBudget(8), 1)
    shadows.shadow(run, 1, TrialBudget(8), [DIGITS], (), ledgers.scratch())
    diagnosis.diagnose(run, None)

    report = erase(store, WHERE)

    assert (traces(store, *PLANTED), problems(store)) == ([], [])
    kinds = {key.split("/")[key.startswith("exp")] for key in report.records}
    assert (report.erased, kinds) == (2, {"evals", "attributions", "shadows", "diagnoses"})
    [after] = evidence.list_all(store, Eval)
    assert sorted(case.id for case in after.cases) == ["(erased)", "Ames", "Boyd"]
    assert [case.passed for case in after.cases] == [case.passed for case in record.cases]
    assert after.model_dump(exclude={"cases"}) == record.model_dump(exclude={"cases"})


def test_an_eval_whose_trials_are_gone_and_a_forced_release_lose_the_name(ledgers):
    store, table = ledgers.store, ledgers.table(ROWS)
    record = ledgers.evaluate("escalated", table, threshold=0.8)
    assert any("Zebulon" in case.id for case in record.cases)
    collect_garbage(store, gc.Retention(days=0), bool)
    ledgers.run("pages", table)
    origin, reason = ledgers.good.origin, "Quillfeather was misread"
    arguments = "pages", "production", None, "promote", ledgers.good.bundle.id, origin, reason
    move_channel(store, *arguments, ReleaseEvidence(), ["Zebulon@example.org errored"])

    erase(store, WHERE)

    assert (traces(store, *PLANTED), problems(store)) == ([], [])
    release = channels.current(store, "pages", "production")
    assert (release.reason, release.overrode) == ("(erased) was misread", ["(erased) errored"])


def test_an_experiment_given_again_does_not_count_an_erased_trial_as_a_failure(ledgers):
    judge = ledgers.judge("escalated", ledgers.table({"a": {"text": "1", "expected": 1}}))
    target = ablation.suite_input("escalated", ledgers.good.bundle, SETTINGS, judge)
    arguments = ledgers.store, target, Factors(), [DIGITS], (), TrialBudget(4), 1
    before = ablation.ablate(*arguments)
    erase(ledgers.store, "id=a")
    assert ablation.ablate(*arguments).baseline == before.baseline != (0, 0)


def test_it_follows_results_into_other_flows_and_their_copies(ledgers):
    first = ledgers.run("summarised", ledgers.table(ROWS))
    second = downstream(ledgers, "invoices", first, {"third": "5", "all": "9 with Zebulon"})
    third = downstream(ledgers, "pages", second, {"third": "5", "all": "Zebulon's 9"})
    fork = ledgers.attempt(forks.job(third, [], [DIGITS], "all", ledgers.scratch())[0])
    unrelated = ledgers.run("pages", ledgers.table({"all": "9"}))

    report = erase(ledgers.store, WHERE)

    assert (traces(ledgers.store, *PLANTED), problems(ledgers.store)) == ([], [])
    assert report.erased == 2
    left = [input_ids(ledgers, each) for each in (second, third, fork, unrelated)]
    assert left == [["third"], ["third"], [], ["all"]]
    assert "erased on" in run_page(reload(fork), PageLinks())


def test_it_warns_of_a_run_whose_origin_is_gone(ledgers, caplog):
    first = ledgers.run("summarised", ledgers.table(ROWS))
    second = downstream(ledgers, "invoices", first, {"all": "9"})
    collect_garbage(ledgers.store, gc.Retention(erase=first.id), bool)
    assert erase(ledgers.store, WHERE).erased == 0
    assert f"such as {second.id}" in caplog.text


def test_files_go_from_the_store_and_the_cache_unless_another_item_has_them(ledgers):
    store = ledgers.store
    run = with_files(ledgers, {"Quillfeather": "1 Zebulon", "Ames": "2", "Boyd": "2"})
    assert [each for each in traces(store, "Zebulon") if "/cache/files/" in each]

    assert erase(store, WHERE).files == 1
    assert traces(store, *PLANTED) == []

    report = erase(store, "customer=Ames")
    assert (report.files, [(m.item, m.has) for m in report.mentions]) == (
        0,
        [("Boyd", "the same file")],
    )
    assert (problems(store), reload(run).erased) == ([], 2)
    assert_replays(ledgers, run)


def test_what_killed_processes_left_goes_too(ledgers):
    store, run = ledgers.store, ledgers.run("pages", ledgers.table(ROWS))
    data = store.get(run.folder.input_key)
    for key in "runs/0123456789abcdef/input.jsonl", f"{run.folder.work}1", "files/sha256/ab/c":
        store.backend.create(key, data)
    (cache.folder("journals") / f"{run.id}.0001-a-000009.jsonl").write_bytes(data)
    (ledgers.folder / "store/.drafts/left").write_bytes(data)
    delivery = Delivery(run_id=run.id, attempt=1, channel=None, as_of=store.steady_time())
    others = {"deliveries/a/1.json": seal(delivery), "incremental/pages/state": b"{}"}
    for key, content in others.items():
        store.backend.create(key, content)

    erase(store, WHERE)

    assert (traces(store, *PLANTED), problems(store)) == ([], [])
    assert {key: store.get(key) for key in others} == others


def test_another_item_that_names_the_person_stays_and_is_reported(ledgers):
    run = ledgers.run("pages", ledgers.table(ROWS | {"gossip": "8, says QUILLFEATHER."}))
    for report in erase(ledgers.store, WHERE), erase(ledgers.store, WHERE):
        assert [(m.run_id, m.item) for m in report.mentions] == [(run.id, "gossip")]
    assert (report.erased, report.deleted) == (0, False)
    assert len(list(ledgers.store.keys("erasures/"))) == 1


def test_a_plan_changes_nothing_and_the_record_says_what_was_done(ledgers):
    store, run = ledgers.store, ledgers.run("pages", ledgers.table(ROWS))
    before = contents(store)
    plan = erase(store, WHERE, lambda plan: False)
    assert (plan.deleted, plan.erased, contents(store)) == (False, 2, before)

    record = store.read(key := erase(store, WHERE).record, Erasure)
    assert (record.field, record.items, record.runs) == ("customer", 2, [run.id])
    assert record.by == liveness.identity()
    store.backend.delete(key)
    assert problems(store) == [f"the record of an erasure is missing ({key})"]


def test_verify_still_finds_damage_to_each_key_of_an_erased_run(ledgers):
    store, run = ledgers.store, ledgers.run("pages", ledgers.table(ROWS))
    before = contents(store)
    erase(store, WHERE)
    for key, data in contents(store).items():
        if run.id in key:
            store.backend.overwrite(key, before.get(key, data[:-2]))
            assert problems(store), key
            store.backend.overwrite(key, data)
    store.backend.delete(runs.end_marker(run.plan, 1, erased=True))
    assert verify_store(store, None, repair=True).ok


def test_damage_is_refused_and_not_sealed_over(ledgers):
    store, run = ledgers.store, ledgers.run("pages", ledgers.table(ROWS))
    store.backend.delete(run.folder.segments()[0].key)
    before = contents(store)
    with pytest.raises(DamageError, match=r"recording is missing.*nothing was erased"):
        erase(store, WHERE)
    assert contents(store) == before


def test_an_erased_run_is_rerun_forked_compared_and_read_but_not_resumed_or_reused(ledgers):
    store, run = ledgers.store, ledgers.run("escalated", ledgers.table(ROWS))
    erase(store, WHERE)
    run = reload(run)

    with pytest.raises(UsageError, match=f"cannot be resumed.*--input run:{run.id}"):
        ledgers.attempt(planner.resume_job(run, {}, ledgers.scratch()))
    assert replays._ended_attempts(planner.stored_job(run, {}, ledgers.scratch())) == []
    rerun = ledgers.attempt(planner.rerun_job(run, {}, ledgers.scratch(), actions=False))
    fork = ledgers.attempt(forks.job(run, [], ["prompt:read#manners"], None, ledgers.scratch())[0])
    for each in rerun, fork, ledgers.run("escalated", f"run:{run.id}"):
        agreement = compare.compare_results(run, each)
        assert (agreement.same, agreement.compared, each.erased) == (2, 2, 0)
    assert (traces(store, *PLANTED), problems(store)) == ([], [])


def test_a_run_that_changes_or_begins_after_the_plan_stops_the_erasure(ledgers):
    store, run = ledgers.store, ledgers.run("pages", ledgers.table(ROWS))

    def resume(plan):
        return ledgers.attempt(planner.resume_job(run, {}, ledgers.scratch()))

    with pytest.raises(UsageError, match="has changed since the plan"):
        erase(store, WHERE, resume)
    with pytest.raises(UsageError, match="has taken such an item since the plan"):
        erase(store, WHERE, lambda plan: ledgers.run("pages", f"run:{run.id}"))
    assert (reload(run).erased, list(store.keys("rewriting/"))) == (0, [])

    assert erase(store, WHERE, lambda plan: ledgers.run("pages", ledgers.table({"a": "1"}))).deleted
    assert (traces(store, *PLANTED), problems(store)) == ([], [])


def test_a_run_in_progress_a_claim_and_another_erasure_are_waited_for(ledgers):
    store, run = ledgers.store, ledgers.run("pages", ledgers.table(ROWS))
    store.create("claims/a.json", Claim(keys=[run.folder.input_key]))
    with pytest.raises(UsageError, match="is being started"):
        erase(store, WHERE)
    store.backend.delete("claims/a.json")

    elsewhere = liveness.this_process().model_copy(update={"namespace": "another", "host": "far"})
    store.create(
        lock := "rewriting/lock-000001.json", RewriteLock(by=elsewhere, runs=[run.id], writer="w")
    )
    for attempt in (
        lambda: erase(store, WHERE),
        lambda: collect_garbage(store, gc.Retention(erase=run.id), bool),
        lambda: ledgers.attempt(planner.resume_job(run, {}, ledgers.scratch())),
    ):
        with pytest.raises(UsageError, match="an erasure is under way on far"):
            attempt()
    os.utime(ledgers.folder / "store" / lock, (0, 0))

    attempts.begin(planner.resume_job(run, {}, ledgers.scratch()))
    with pytest.raises(UsageError, match="is still running"):
        erase(store, WHERE)
    run.folder.finish(run.plan, run.end.model_copy(update={"attempt": 2, "results": None}))
    assert erase(store, WHERE).deleted
    assert (traces(store, *PLANTED), problems(store)) == ([], [])


def small_history(ledgers):
    first = ledgers.run("summarised", ledgers.table(ROWS))
    downstream(ledgers, "pages", first, {"third": "5", "all": "9 with Zebulon"})
    with_files(ledgers, {"Quillfeather": "1 Zebulon", "Ames": "2"})
    return first


def assert_given_again_it_ends_well(store, run_id):
    found = problems(store)
    assert found in ([], ["an erasure is unfinished (rewriting/commit.json)"])
    if found:
        with pytest.raises(UsageError, match="is unfinished"):
            runs.RunFolder(store, run_id).check_not_erased()
        with pytest.raises(UsageError, match="is unfinished"):
            collect_garbage(store, gc.Retention(), bool)
    erase(store, WHERE)
    assert (traces(store, *PLANTED), problems(store)) == ([], [])
    assert list(store.keys("rewriting/")) == []
    assert [each.items for each in store.read_all("erasures/", Erasure)] == [3]
    assert runs.load(store, run_id).erased == 2
    return bool(found)


@pytest.mark.slow
def test_killed_at_any_write_and_given_again_it_leaves_no_trace(ledgers, tmp_path):
    run, unfinished = small_history(ledgers), []
    for writes in itertools.count():
        copy = shutil.copytree(ledgers.folder / "store", tmp_path / str(writes))
        Killer(dying := Store(Address(str(copy))), writes)
        try:
            erase(dying, WHERE)
            break
        except Killed:
            unfinished.append(assert_given_again_it_ends_well(Store(Address(str(copy))), run.id))
    assert min(unfinished.count(True), unfinished.count(False)) > 20


def test_killed_half_way_on_s3_and_given_again_it_leaves_no_trace(ledgers, bucket):
    ledgers.store = bucket.store()
    run = small_history(ledgers)
    Killer(dying := bucket.store(), 35)
    with pytest.raises(Killed):
        erase(dying, WHERE)
    assert assert_given_again_it_ends_well(ledgers.store, run.id)
    assert_replays(ledgers, run)


@pytest.mark.parametrize(
    ("where", "fields", "matches"),
    [
        ("customer_id=C-17", {"Customer ID": " C-17 "}, True),
        ("customer_id=C-17", {"customer_id": "C-170"}, False),
        ("customer_id=C-17", {"note": "C-17"}, False),
        ("n=17", {"n": 17.0}, True),
        ("n=17", {"n": "017"}, False),
        ("to=a=b", {"to": ["c", "a=b"]}, True),
        ("name=Zoe\u0308", {"name": "Zo\xeb"}, True),
        ("buyer.id=4", {"buyer": {"id": 4}}, True),
        ("id=4", {"product": {"id": 4}}, False),
        ("id=row", {}, True),
    ],
)
def test_a_value_matches_whole_however_the_table_spelled_it(where, fields, matches):
    assert FieldMatch.parse(where).matches({"id": "row", "fields": fields}) == matches
