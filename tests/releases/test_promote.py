import pytest

from harness import production
from harness.production import PROMPT
from pinfold.records.encoding import now
from pinfold.records.evals import Eval
from pinfold.store import channels, evidence


def history(project):
    return channels.history(project.store, "classify", "production")


def test_only_a_pass_promotes_and_the_first_decided_verdict_stands(project, endpoint):
    production.add_suite(project)
    commit = project.commit()
    endpoint.script = lambda request: {"label": "furious"}
    refused = project.json("promote", status=1)
    assert "its eval failed" in refused["error"]
    assert (refused["promoted"], refused["previous"], history(project)) == (False, None, [])

    [failed] = evidence.list_all(project.store, Eval)

    def pretend(verdict, **changes):
        fresh = {"id": f"{verdict}ed", "at": now(), "verdict": verdict}
        evidence.add(project.store, failed.model_copy(update=fresh | changes))

    endpoint.reset()
    pretend("pass")
    project.pinfold("gc", "--keep-days", 0, "--yes")
    assert "its eval failed" in project.pinfold("promote", status=1).error

    assert "needs a reason" in project.pinfold("promote", "--force", status=2).error
    force = ("promote", "--force", "--reason", "the suite is wrong", "--accept-shift")
    assert '"lable" is no enumerated' in project.pinfold(*force, "lable", status=2).error
    forced = project.json(*force, "label")
    [release] = history(project)
    assert release.evidence.accepted_shifts == ["label"]
    assert (release.reason, release.evidence.eval_id) == ("the suite is wrong", failed.id)
    assert release.overrode == ["its eval failed: the pass rate is below the target of 90%"]
    assert forced["tag"] == "pinfold/classify/production/1"
    assert project.git("rev-parse", forced["tag"]) == release.commit == commit
    assert production.event_about("pinfold.release.promoted", writer=release.writer)
    assert "live on production already" in project.pinfold("promote").stdout

    project.append(PROMPT, "Be brief.")
    project.freeze()
    second = project.json("promote", "--channel", "other", "--force", "--reason", "?")
    assert second["overrode"] == ["it has no verdict on this suite"]
    pretend("undecided", bundle_id=second["bundle_id"])
    pretend("pass", bundle_id=second["bundle_id"])  # No trial is left to show its packages.
    passed = project.json("eval")["eval_id"]
    endpoint.reset()
    project.append(PROMPT, "This edit is on no channel.")
    promoted = project.pinfold("promote", "--from", "other")
    assert "+Be brief." in promoted.stderr
    assert "eval: pass, at 100%" in promoted.stdout
    assert history(project)[-1].evidence.eval_id == passed

    project.pinfold("rollback")
    refusal = project.pinfold("promote", "--from", "other", status=1).error
    assert "release 3 rolled it back" in refusal
    assert (len(history(project)), endpoint.requests) == (3, [])


def test_an_uncommitted_suite_and_an_undecided_bundle_are_refused(project):
    production.add_suite(project, cases=2)
    project.commit()
    project.append("evals/classify.yaml", "# Gentler.\n")
    assert "evals/classify.yaml has uncommitted" in project.pinfold("promote", status=1).error
    project.commit()
    assert "its eval is undecided" in project.pinfold("promote", status=1).error
    assert history(project) == []


def test_a_dirty_bundle_is_refused_before_any_eval(project, endpoint):
    project.append(PROMPT, "Be brief.")
    project.freeze().git("reset", "-q", "--soft", "HEAD~")
    assert "it has uncommitted edits" in project.pinfold("promote", status=1).error
    assert (history(project), endpoint.requests) == ([], [])


@pytest.mark.parametrize("shared", [True, False])
def test_damage_stops_a_promotion_only_where_the_new_bundle_has_it(project, shared):
    store = project.store
    live = store.manifest(production.release(project))
    path = "tasks/schemas.py" if shared else PROMPT
    [file] = [each for each in live.files if each.path == path]
    store.backend.overwrite(file.key, b"x" * file.size)
    project.append(PROMPT, "Be brief.")
    done = project.freeze().pinfold("promote", "--force", "--reason", "?", status=int(shared))
    assert ("so it was not promoted" in done.stderr) == shared
    assert len(history(project)) == (1 if shared else 2)
