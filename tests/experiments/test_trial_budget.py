"""`--budget-usd`, where the cost of a trial is not known."""

from types import SimpleNamespace

from harness.callers import completion
from pinfold.experiments.cause_search import TrialBudget
from pinfold.records.recording import Usage


def test_a_reply_with_no_usage_stops_an_experiment_and_its_resumption(project, endpoint):
    project.point_at(endpoint, price={"input": 2, "output": 8}, output_mode="prompted")
    project.freeze().pinfold("run")
    endpoint.requests.clear()
    endpoint.script = lambda request: completion(None)
    ablate = ["ablate", "--run", "latest", "--seed", 1, "--concurrency", 1, "--budget-usd", 1]
    for _ in range(2):
        error = project.pinfold(*ablate, status=2).error
        assert "--budget-usd cannot be enforced: scripted reported no token usage" in error
        assert len(endpoint.requests) == 1


def test_an_unpriced_trial_resets_nothing_that_was_spent():
    usage = Usage(cost=0.6) + Usage(cost=None) + Usage(cost=0.6)
    assert TrialBudget(10, usd=1).is_spent(SimpleNamespace(usage=usage))
