"""`--budget-usd`, where the cost of a trial is not known."""

from harness.callers import USAGE, completion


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


def test_a_trial_with_no_cache_rate_counts_at_its_upper_bound(project, endpoint):
    project.point_at(endpoint, price={"input": 2, "output": 8}, output_mode="prompted")
    project.freeze().pinfold("run")
    endpoint.requests.clear()
    cached = USAGE | {"prompt_tokens_details": {"cached_tokens": 800}}
    endpoint.script = lambda request: completion(cached)
    ablate = ["ablate", "--run", "latest", "--seed", 1, "--concurrency", 1, "--budget-usd", 0.005]
    project.pinfold(*ablate, status=None)
    assert len(endpoint.requests) == 2
