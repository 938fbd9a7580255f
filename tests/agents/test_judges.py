"""Agents as a policy's checks, and agents whose model and prompt come from a param."""

import pytest

from harness.judged import JUDGE, POLICY, Judged
from pinfold.bundles import transfer
from pinfold.engine import attempts, planner
from pinfold.errors import UsageError
from pinfold.experiments import changes, factor_discovery, factors, forks
from pinfold.experiments.impact import planning
from pinfold.gate import guarantees
from pinfold.history.current_items import CurrentItems
from pinfold.recording.reader import Recording
from pinfold.records.releases import ReleaseEvidence
from pinfold.releases import moves
from pinfold.specs import Factors
from pinfold.store import channels

JUDGED, PLAUSIBLE = "artifacts/policies/judged.yaml", "artifacts/agents/plausible.yaml"


@pytest.fixture(scope="module")
def built(tmp_path_factory, shared_endpoint):
    with Judged(tmp_path_factory.mktemp("judged"), shared_endpoint) as project:
        yield project


@pytest.fixture
def shop(built, tmp_path):
    return built.reset(tmp_path)


def run(shop, flow, *texts, pinned=None):
    """The run and its outcomes by text, once it has replayed to its bytes with no request."""
    ran = shop.run(flow, shop.table({text: text for text in texts}), pinned)
    sent = len(shop.endpoint.requests)
    with attempts.prepare(planner.replay_job(ran, {}, shop.scratch())) as runner:
        replayed = runner.attempt()
    assert (replayed.divergence, replayed.end.results) == (None, ran.end.results)
    assert len(shop.endpoint.requests) == sent
    return ran, {each.item: each for each in Recording.of(ran).outcomes() if each.item}


def asked(ran, item):
    recording = Recording.of(ran)
    return [call.name for call in recording.calls(recording.steps[0], item)]


def test_a_judge_sees_only_outputs_that_pass_the_rest_and_its_violation_is_repaired(shop):
    ran, outcomes = run(shop, "judged", "7", "500", "999", "-1")

    assert (outcomes["7"].output, asked(ran, "7")) == ({"amount": 7}, ["default", "second"])
    assert (outcomes["500"].output, asked(ran, "500")) == (
        {"amount": 42},
        ["default", "second"] * 2,
    )
    assert [(each.rule, each.message) for each in outcomes["999"].violations] == [
        ("modest", "too much")
    ]
    # The same output is not put to the judge twice.
    assert asked(ran, "999") == ["default", "second", "default"]
    assert asked(ran, "-1") == ["default", "default"]
    [step] = ran.end.steps
    assert step.usage == Recording.of(ran).usage()
    assert step.usage.model_calls == len(shop.endpoint.requests) == 11
    assert (step.catches["modest"], step.answered_by) == (2, {"scripted-2026-01-01": 4})


def test_a_judge_that_is_down_errors_the_item_and_a_resume_asks_only_the_judge(shop):
    ran, outcomes = run(shop, "judged", "503")
    down = outcomes["503"]
    assert (down.status, down.failure.kind, down.violations) == ("errored", "service", [])
    assert ran.end.exit_status == 4

    shop.endpoint.reset()
    shop.endpoint.script = lambda request: {"score": 5}
    resumed = shop.attempt(planner.stored_job(ran, {}, shop.scratch()))
    assert resumed.end.counts.accepted == 1
    assert [each.body["model"] for each in shop.endpoint.requests] == ["second"]


def test_a_judge_s_own_mistakes_use_its_repairs_and_never_reject_the_output(shop):
    shop.change(JUDGED, repairs=0)
    ran, outcomes = run(shop, "judged", "13", "14", pinned=shop.build())

    assert (outcomes["14"].status, outcomes["14"].catches) == ("accepted", ["plausible/schema"])
    assert (outcomes["13"].status, outcomes["13"].violations) == ("errored", [])
    assert "the judge plausible gave no verdict (schema: " in outcomes["13"].failure.message
    assert ran.end.steps[0].catches["schema"] == 0


def test_a_judge_is_held_to_the_limits_and_the_budget_of_what_it_judges(shop):
    shop.change(JUDGED, limits={"model_calls": 3})
    ran, outcomes = run(shop, "judged", "500", pinned=shop.build())
    assert [each.rule for each in outcomes["500"].violations] == ["limits.model_calls"]
    assert len(asked(ran, "500")) == 3

    shop.endpoint.requests.clear()
    shop.change(JUDGED, limits={}, budget={"tokens": 1})
    _, outcomes = run(shop, "judged", "7", pinned=shop.build())
    assert outcomes["7"].failure.message == "the run's budget of 1 tokens is spent"
    assert [each.body["model"] for each in shop.endpoint.requests] == ["scripted"]


def test_a_function_agent_gets_the_judge_s_message_as_feedback(shop):
    ran, outcomes = run(shop, "own_code", "500")
    assert (outcomes["500"].output, asked(ran, "500")) == ({"amount": 5}, ["second"] * 2)


def test_a_judge_may_be_a_function(shop):
    shop.change(PLAUSIBLE, function="flows.judged:rate", instructions=None, message=None)
    ran, outcomes = run(shop, "judged", "500", pinned=shop.build())
    assert (outcomes["500"].output, asked(ran, "500")) == ({"amount": 42}, ["default"] * 2)


def test_a_judge_is_sent_the_item_s_file_if_it_sees_it(shop):
    shop.change("artifacts/agents/careful.yaml", sees=["file"], message="7")
    shop.change("artifacts/agents/halve.yaml", sees=["file"])
    shop.change(PLAUSIBLE, sees=["file", "output"])
    (folder := shop.scratch()).joinpath("note.txt").write_text("The source.")
    assert shop.run("judged", folder, shop.build()).end.counts.accepted == 1
    assert ["The source." in each.text for each in shop.endpoint.requests] == [True, True]


def test_a_computed_output_is_judged_and_costed(shop):
    ran, outcomes = run(shop, "computed", "7", "500", "503", "-1")

    assert {text: (each.status, each.output) for text, each in outcomes.items()} == {
        "7": ("accepted", {"amount": 7}),
        "500": ("rejected", None),
        "503": ("errored", None),
        "-1": ("rejected", None),
    }
    assert outcomes["503"].failure.kind == "service"
    assert ran.end.usage == Recording.of(ran).usage()
    assert ran.end.usage.model_calls == 2


@pytest.mark.parametrize("flow", ["judged", "computed"])
def test_a_judge_s_missing_key_stops_a_run_before_it_starts(shop, flow):
    shop.project.append("artifacts/models/second.yaml", "api_key_env: KEY_OF_THE_JUDGE\n")
    with pytest.raises(UsageError, match=r"second.yaml:\d+: .*KEY_OF_THE_JUDGE"):
        shop.run(flow, shop.table({"1": "7"}), shop.build())


def _check(**keys):
    return {"checks": {"modest": POLICY["checks"]["modest"] | keys}}


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        (JUDGED, _check(judge="plausibel"), 'plausibel.yaml; did you mean "plausible"?'),
        (JUDGED, _check(require="verdict.scor > 1"), 'there is no "verdict.scor"'),
        (JUDGED, _check(message="{{ verdict.why }}"), "why"),
        (JUDGED, {"checks": {"modest": {"judge": "plausible"}}}, '"require" is missing'),
        (JUDGED, {"limits": {"model_calls": 1}}, "no item could pass with fewer than 2"),
        (PLAUSIBLE, {"sees": ["text"], "message": "Hi"}, 'is to judge; add "output"'),
        (PLAUSIBLE, {"policy": "judged"}, "give plausible a policy with no judge, or none"),
        (PLAUSIBLE, {"sees": ["output", "file"]}, 'a judge of careful cannot see "file"'),
        (PLAUSIBLE, {"message": JUDGE["message"].replace("amount", "amont")}, "amont"),
        (PLAUSIBLE, {"model": "{{ params.judge }}"}, "judged.params.judge in params.yaml"),
        (PLAUSIBLE, {"model": "{{ item.text }}"}, 'or "{{ params.KEY }}"'),
        (
            "params.yaml",
            {"other": {"params": {"promt": "read", "models": {"main": "default"}}}},
            'chosen.yaml:1: "instructions" comes from other.params.prompt in params.yaml, which '
            'is missing; did you mean "promt"?',
        ),
        (
            "params.yaml",
            {"other": {"params": {"prompt": "read", "models": {"main": "secnd"}}}},
            "other.params.models.main in params.yaml: there is no artifacts/models/secnd.yaml",
        ),
        (
            "params.yaml",
            {"other": {"params": {"prompt": "read.md", "models": {"main": "default"}}}},
            "which must be a name of letters",
        ),
    ],
)
def test_the_build_refuses_a_mistake(shop, path, keys, message):
    shop.change(path, **keys)
    assert message in shop.refusal()


def test_a_dollar_budget_needs_the_price_of_a_judge_or_a_chosen_model(shop):
    shop.change(JUDGED, budget={"usd": 1})
    shop.project.edit("artifacts/models/second.yaml", "price:", "# price:")
    assert 'give artifacts/models/second.yaml a "price"' in shop.refusal()


def test_guarantees_call_a_verdict_an_opinion(shop):
    bundle = shop.good.bundle
    said = guarantees.describe(bundle.catalog, bundle.root, ["careful"])["careful"]
    computed = guarantees.describe_computed(
        bundle.catalog.policies["judged"], bundle.root, merges=False
    )
    for sentences in said, computed:
        [about] = [each for each in sentences if "modest" in each]
        assert about.startswith("The check modest is an opinion, which may be wrong.")
    assert "Its judges make at most 10 model calls through Pinfold for each output." in computed


def test_an_ablation_leaves_a_judge_alone_unless_it_is_named(shop):
    found = factor_discovery.discover(shop.good.bundle, "judged")
    own = {each.name: each for each in found if each.reaches_judge}
    assert set(own) == {"prompt:plausible#task", "model:second", "param:second.temperature"}
    assert all(each.loosens_gate and each.agents == {"careful"} for each in own.values())
    assert own.keys().isdisjoint(each.name for each in factors.select(found, Factors()))


def fork(shop, ran, *settings):
    shop.endpoint.requests.clear()
    job, _ = forks.job(ran, settings, [], None, shop.scratch())
    return shop.attempt(job)


def test_a_fork_with_another_bar_for_the_judge_makes_no_call(shop):
    ran, _ = run(shop, "judged", "999")
    forked = fork(shop, ran, ("rule:judged.modest", "verdict.score >= 1"))
    assert (forked.end.counts.accepted, shop.endpoint.requests) == (1, [])


def sent(shop):
    return [(each.body["model"], each.system[:6]) for each in shop.endpoint.requests]


def test_each_flow_runs_one_agent_with_the_model_and_prompt_that_its_params_choose(shop):
    ran, _ = run(shop, "chosen", "7")
    run(shop, "other", "7")
    assert sent(shop) == [("second", "Strong"), ("scripted", "## Dig")]

    fork(shop, ran, ("param:prompt", "read"))
    assert sent(shop) == [("second", "## Dig")]
    with pytest.raises(UsageError, match=r"there is no artifacts/prompts/raed\.md"):
        fork(shop, ran, ("param:prompt", "raed"))


def test_factors_and_changes_follow_the_params(shop):
    found = {each.name: each.how for each in factor_discovery.discover(shop.good.bundle, "chosen")}
    assert found == {
        "prompt:strong": "removed",
        "step:chosen": "the only step",
        "model:second": "set to default",
        "param:second.temperature": "set to 0",
        "param:prompt": "no other value is declared",
        "param:models": 'set to {"main":"second","note":""}',
    }
    shop.project.edit("params.yaml", '"strong"', '"read"')
    shop.project.write("artifacts/prompts/read.md", shop.good.bundle.catalog.prompts["read"])
    [change] = changes.find_changes(shop.good.bundle, shop.build().bundle, "chosen")
    assert change.factor.name == "param:prompt"


@pytest.mark.parametrize(
    ("flow", "path", "old", "new", "affected"),
    [
        ("chosen", "params.yaml", '"second"', '"default"', 2),
        ("judged", "artifacts/prompts/plausible.md", "Judge it", "Judge it well", 1),
        ("computed", "artifacts/prompts/plausible.md", "Judge it", "Judge it well", 1),
    ],
)
def test_plan_prices_another_model_or_judge_with_no_call(shop, flow, path, old, new, affected):
    shop.project.write("artifacts/prompts/read.md", shop.good.bundle.catalog.prompts["read"])
    live, store = shop.good, shop.store
    with transfer.publishing(live.bundle, store, None):
        release = "promote", live.bundle.id, live.origin, None, ReleaseEvidence()
        moves.move_channel(store, flow, "production", None, *release)
    given = {"input": str(shop.table({"1": "7", "2": "-1"}))}
    shop.attempt(planner.new_job(store, live, flow, given, shop.scratch(), actions=True))
    shop.endpoint.requests.clear()
    shop.project.edit(path, old, new)

    bundle, releases = shop.build().bundle, channels.history(store, flow, "production")
    items = CurrentItems(store, releases, bundle.id, None)
    impact = planning.plan(store, releases[-1], bundle, items, sample=None, causes=False).impact

    assert (impact.affected, impact.live_calls, shop.endpoint.requests) == (affected, affected, [])
    assert impact.cost > 0


def test_a_param_that_the_stage_does_not_list_is_not_called_missing(shop):
    shop.project.edit("dvc.yaml", ", other.params]", "]")
    try:
        assert 'add "other.params" to the params of the bundle stage' in shop.refusal()
    finally:
        shop.project.edit("dvc.yaml", "[chosen.params]", "[chosen.params, other.params]")
