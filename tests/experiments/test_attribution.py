"""Ablate, bisect, fork and shadow, against a model that reacts only to what it is sent."""

import hashlib
import re
from collections import Counter

import pytest

from harness.endpoint import Fail, Say
from pinfold.experiments import queries
from pinfold.records.encoding import encode
from pinfold.records.experiments import Attribution
from pinfold.report import site
from pinfold.store import Address, Store, evidence

PROMPT = "artifacts/prompts/classify.md"
SECTIONS = "".join(f"## Part {n}\n\nword-{n}.\n\n" for n in range(12))


class Noise:
    """One answer in ten is the other one. It follows from the request and how often that has
    come, so that the order in which parallel trials arrive cannot make a test flaky."""

    def __init__(self):
        self.seen = Counter()

    def __call__(self, request, works):
        key = request.system + request.text
        self.seen[key] += 1
        unlucky = hashlib.sha256(f"{key}{self.seen[key]}".encode()).digest()[0] < 26
        return {"label": "positive" if works != unlucky else "negative"}


def _cases(project):
    project.write(
        "data/cases.csv",
        "id,text,expected\n" + "".join(f"{n},case {n},positive\n" for n in range(40)),
    )


def _causes(report):
    return sorted((sorted(each["factors"]), each["relation"]) for each in report["causes"])


@pytest.mark.slow
def test_ablate_names_a_redundant_pair_and_a_needed_tool(project, endpoint):
    _cases(project)
    project.write(PROMPT, SECTIONS)
    project.write(
        "tasks/tools.py",
        "def facts() -> str:\n    return 'f'\n\n\ndef plan() -> str:\n    return 'p'\n",
    )
    project.append(
        "artifacts/agents/classify.yaml",
        """
        tools: [tasks.tools:facts]
        lookups: {plan: {tool: "tasks.tools:plan"}}
        message: "{{ item.text }} {{ tools.plan }}"
        """,
    )
    project.append("artifacts/policies/classify.yaml", "tools: [facts, plan]")
    noise = Noise()

    def script(request):
        if "facts" in request.tools and not request.results:
            return Say(calls=[("facts", {})])
        told = "word-3." in request.system or "word-8." in request.system
        return noise(request, told and bool(request.results))

    endpoint.script = script
    done = project.freeze().pinfold("ablate", "--seed", 1, "--json")
    report, paid = done.json, len(endpoint.requests)

    assert "at most 200 trials, and so at most 2,000 model calls" in done.stderr
    assert report["verdict"] == "found"
    [stored] = evidence.list_all(project.store, Attribution)
    assert report["experiment_id"] == stored.id
    assert _causes(report) == [
        (["prompt:classify#part-3", "prompt:classify#part-8"], "all"),
        (["tool:facts"], "any"),
    ]
    effects = {each["factor"]: each for each in report["effects"]}
    assert effects["tool:plan"]["state"] == "cannot run"
    assert (
        effects["prompt:classify#part-0"]["state"],
        effects["prompt:classify#part-0"]["tokens"],
    ) == ("unknown", 5)
    assert effects["tool:facts"]["interval"][0] < 0.8 < effects["tool:facts"]["interval"][1]
    assert [probe["factors"] for probe in report["probes"][:3]] == [[], [], []]
    assert evidence.list_all(project.store, Attribution)[0].trials == report["trials"]
    assert project.json("runs")["runs"] == []

    resumed = project.pinfold("ablate", "--seed", 1)
    assert "only changing all of these together makes trials fail" in resumed.stdout
    assert "is not ruled out. To go on, add: --seed 1 --thorough" in resumed.stdout
    assert len(endpoint.requests) == paid
    listed = {each["factor"]: each for each in project.json("factors")["factors"]}
    assert listed["tool:facts"]["ablation"]["state"] == "matters"


@pytest.mark.slow
def test_bisect_names_two_changes_that_are_harmless_apart_and_none_between_equals(
    project, endpoint
):
    _cases(project)
    project.write(PROMPT, SECTIONS)
    good = project.freeze().json("run")
    commits = {}
    for n in range(9):
        project.edit(PROMPT, f"word-{n}.", f"edited-{n}.")
        commits[n] = project.commit(f"Reword part {n}")
    project.append("artifacts/policies/classify.yaml", "rules: {said: \"output.label != ''\"}")
    project.edit("params.yaml", "params: {}", "params: {shop: Acme}")
    project.edit(PROMPT, "word-11.", "{{ params.shop }}")
    project.commit()
    project.edit(
        "flows/classify.py",
        ".map(items)",
        '.map(items.with_field("text", lambda i: i["text"] + "!"))',
    )
    shouting = project.commit("Add emphasis")
    bad = project.freeze().json("run")
    noise = Noise()
    endpoint.script = lambda r: noise(r, not ("edited-4." in r.system and r.text.endswith("!")))
    sides = ["--good", good["run_id"], "--bad", bad["run_id"], "--seed", 1]

    report = project.json("bisect", *sides)

    assert len(report["effects"]) == 12
    assert _causes(report) == [(["code:flows/classify.py", "prompt:classify#part-4"], "all")]
    culprits = {each["factor"]: each for each in report["culprits"]}
    assert culprits["prompt:classify#part-4"]["commit"] == commits[4]
    assert "-word-4.\n+edited-4." in culprits["prompt:classify#part-4"]["diff"]
    assert (
        culprits["code:flows/classify.py"]["commit"],
        culprits["code:flows/classify.py"]["subject"],
    ) == (shouting, "Add emphasis")

    endpoint.script = lambda request: noise(request, True)
    alike = project.json("bisect", *sides[:-1], 2)
    assert (alike["verdict"], alike["causes"], alike["culprits"]) == ("none", [], [])

    endpoint.script = lambda request: Fail(400)
    assert project.json("bisect", *sides[:-1], 3, "--budget", 2, status=4)["stopped"]


def test_a_wide_bound_that_an_earlier_release_stored_as_idle_is_shown_as_unknown(tmp_path):
    store, bundle = Store(Address(str(tmp_path))), "b" * 64
    bounds = {"tool:wide": 0.72, "tool:narrow": 0.3}
    record = Attribution(
        **evidence.header("0123456789abcdef", "classify", bundle),
        kind="ablate",
        seed=1,
        verdict="none",
        complete=True,
        baseline=(3, 3),
        causes=[],
        effects=[
            {"factor": name, "state": "idle", "effect": 0, "interval": (-most, 0.1), "bound": most}
            for name, most in bounds.items()
        ],
        probes=[{"factors": list(bounds), "case": "1", "passed": True, "run_id": "0"}],
    )
    evidence.add(store, record)

    listed = queries._ablation_effects(store, "classify", bundle)
    page = site.single_page(store, record.id)()

    shown = {name: (each.state, each.bound) for name, each in listed.items()}
    assert shown == {"tool:wide": ("unknown", None), "tool:narrow": ("idle", 0.3)}
    assert re.findall(r'<div data-state="(\w+)">\s*<div><code>(.*?)<', page) == [
        ("unknown", "tool:wide"),
        ("idle", "tool:narrow"),
    ]
    assert "For 1 factor, an effect above 30 points is not ruled out" in page
    assert list(map(encode, evidence.list_all(store, Attribution))) == [encode(record)]


@pytest.fixture
def two_agents(project, endpoint):
    """`second` repeats the plan that its lookup found. A rule makes it mend its first answer."""
    project.write("tasks/tools.py", "def plan() -> dict:\n    return {'mood': 'positive'}\n")
    project.write(
        "artifacts/prompts/second.md",
        "SECOND\n\n## Mood\n\n{{ tools.plan.mood }}\n\n## Filler\n\nblah\n",
    )
    project.write(
        "artifacts/agents/second.yaml",
        """
        instructions: second
        policy: second
        sees: [text, classify]
        lookups: {plan: {tool: "tasks.tools:plan"}}
        output: tasks.schemas:Sentiment
        """,
    )
    project.write(
        "artifacts/policies/second.yaml",
        "{tools: [plan], max_not_accepted: 1, rules: {upbeat: \"output.label != 'negative'\"}}",
    )
    project.edit(
        "flows/classify.py",
        'pinfold.agent("classify").map(items)',
        'pinfold.agent("second").map(pinfold.agent("classify").map(items))',
    )

    def script(request):
        moods = [each for each in ("positive", "negative") if f"\n{each}\n" in request.system]
        return {"label": moods[0] if moods else "neutral"}

    endpoint.script = script
    project.run = project.freeze().json("run", "--out", "real.jsonl")
    endpoint.requests.clear()
    return project


def _of_first_agent(endpoint):
    return [each for each in endpoint.requests if not each.system.startswith("SECOND")]


def test_a_fork_of_the_second_agent_makes_no_live_call_for_the_first(two_agents, endpoint):
    project, parent = two_agents, two_agents.run["run_id"]

    fork = project.json("fork", parent, "--without", "prompt:second#mood", "--out", "fork.jsonl")

    assert (fork["parent"], fork["purpose"], fork["live_calls"], fork["actions"]) == (
        parent,
        "fork",
        5,
        False,
    )
    assert fork["agreement"]["changed"][0]["after"]["output"] == {"label": "neutral"}
    project.pinfold("replay", fork["run_id"], "--out", "again.jsonl")
    assert project.read("again.jsonl") == project.read("fork.jsonl")

    gloomy = ["--set", "result:plan={mood: negative}", "--item", "2"]
    assert project.json("fork", parent, *gloomy)["counts"] == {
        "accepted": 0,
        "rejected": 1,
        "errored": 0,
    }
    unruled = project.pinfold("fork", parent, *gloomy, "--without", "rule:second.upbeat")
    assert "label: negative" in unruled.stdout
    fallback = project.json("fork", parent, "--set", "step:second={label: negative}")
    assert (fallback["live_calls"], fallback["agreement"]["same"]) == (0, 0)
    assert _of_first_agent(endpoint) == []
    assert "cannot run" in project.pinfold("fork", parent, "--without", "tool:plan", status=2).error


def test_a_resumed_fork_leaves_the_real_runs_output_alone(project, endpoint):
    project.items(["one", "two"])
    project.pinfold("run", "--out", "real.jsonl")
    real = project.read("real.jsonl")
    endpoint.script = lambda request: Fail(400)
    project.pinfold("fork", "latest", "--set", "param:default.temperature=0.7", status=4)

    endpoint.script = lambda request: {"label": "negative"}
    resumed = project.json("run", "--resume", "latest")

    assert (resumed["purpose"], resumed["counts"]["accepted"]) == ("fork", 2)
    assert project.read("real.jsonl") == real


def test_an_argument_that_would_have_no_effect_is_refused(two_agents, endpoint):
    heat = "param:default.temperature"
    mistakes = {
        f"fork latest --set {heat}=hot": "takes a number",
        f"ablate --run latest --factor prompt:* --set {heat}=0.5": f"add: --factor {heat}",
        "ablate other --run latest": 'leave out the flow "other"',
        "factors other --run latest": 'leave out the flow "other"',
        "run other --resume latest": 'leave out the flow "other"',
        "run --channel prod": "pinfold promote --channel prod",
        "run --scheduler tcp://127.0.0.1:1 --task-runner threads": "--scheduler needs Dask",
    }
    for command, message in mistakes.items():
        assert message in two_agents.pinfold(*command.split(), status=2).error
    assert not endpoint.requests


def test_an_undecided_ablation_goes_on_as_it_says(two_agents, endpoint):
    ablate = ["ablate", "--run", "latest", "--factor", "prompt:second#*"]
    said = two_agents.pinfold(*ablate, "--budget", 2, status=3).stdout
    advice = re.search(r"add: (\S+) (\d+) with a larger --budget", said).groups()

    further = two_agents.json(*ablate, *advice, "--budget", 3, "--concurrency", 2, status=3)

    assert further["trials"] == len(endpoint.requests) == 3


@pytest.mark.slow
def test_one_item_of_a_run_is_explained_with_no_labels(two_agents, endpoint):
    only = [f"--factor={each}" for each in ("prompt:second#*", "result:*", "rule:*")]
    item = ["--run", "latest", "--item", "1", "--seed", 1]

    report = two_agents.json("ablate", *item, *only, "--thorough")

    assert _causes(report) == [(["prompt:second#mood", "result:plan"], "any")]
    others = [each for each in report["effects"] if each["state"] != "matters"]
    assert {(each["state"], each["bound"] <= 0.3) for each in others} == {("idle", True)}
    assert _of_first_agent(endpoint) == []
    assert len(endpoint.requests) == report["trials"]

    endpoint.script = lambda request: Fail(400)
    down = two_agents.json("ablate", "--run", "latest", "--seed", 2, status=4)
    assert (down["verdict"], down["causes"]) == ("undecided", [])


@pytest.mark.slow
def test_shadows_add_up_for_a_bundle_and_show_what_was_never_tested(two_agents, endpoint):
    project = two_agents
    project.items(range(20))
    run_id = project.json("run")["run_id"]
    before = {key: project.store.get(key) for key in project.store.keys(f"runs/{run_id}/")}
    options = ["--share", 1, "--factor", "prompt:second#mood", "--budget", 30]

    assert len(project.json("shadow", run_id, *options)["pairs"]) == 15

    listed = {each["factor"]: each for each in project.json("factors", "--run", run_id)["factors"]}
    shadow = listed["prompt:second#mood"]["shadow"]
    assert (shadow["state"], shadow["items"], listed["prompt:second#filler"]["tested"]) == (
        "matters",
        15,
        False,
    )
    assert before == {key: project.store.get(key) for key in project.store.keys(f"runs/{run_id}/")}
