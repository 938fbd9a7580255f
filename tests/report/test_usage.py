"""What a run's page and summary say of unknown usage, cached tokens and fallbacks."""

from playwright.sync_api import expect

from harness.bench import GOOD
from harness.endpoint import Fail
from pinfold.records.recording import Usage


def test_a_page_gives_what_is_known_the_cached_share_and_the_fallback(scribe, visit):
    cached = Usage(model_calls=1, input_tokens=1000, cache_read_tokens=800, cost=0.002)
    changes = {
        "mute": {"usage": Usage(model_calls=1, cost=None, calls_without_usage=1)},
        "cached": {"usage": cached, "fallbacks": ["spare"]},
    }
    usual = scribe.answer

    def answer(row, cost):
        calls, outcome = usual(row, cost)
        return calls, outcome.model_copy(update=changes[row["id"]])

    scribe.answer = answer
    run = scribe.run(dict.fromkeys(changes, "Hello"), scribe.bundle())
    scribe.report()

    page = visit(next((scribe.folder / "pinfold-report").glob(f"*-{run}.html")))
    stats = page.locator(".stats")
    expect(stats).to_contain_text("at least $0.0020")
    expect(stats).to_contain_text(
        "at least 1,000 tokens (80% of input cached); 1 call with no usage"
    )
    expect(page.locator("#steps")).to_contain_text("the fallback spare answered on 1 of 2 items")
    expect(page.locator("#item")).to_contain_text("tokens unknown, cost unknown")


def test_the_summary_and_show_name_the_fallback_that_answered(project, endpoint):
    project.point_at(endpoint)
    project.write("artifacts/models/spare.yaml", project.read("artifacts/models/default.yaml"))
    project.point_at(endpoint, name="down", fallback=["spare"])
    outage = Fail(503, {"Retry-After": "0"})
    endpoint.script = lambda request: outage if request.body["model"] == "down" else GOOD
    project.freeze()
    for command in "run", "show":
        said = project.pinfold(command).stdout
        assert "classify: the fallback spare answered on 5 of 5 items" in said
