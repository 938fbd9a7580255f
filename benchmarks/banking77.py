"""The triage project's `classify` agent on BANKING77: python benchmarks/banking77.py FOLDER

FOLDER holds the data set's train.csv and test.csv. The data is PolyAI's, under CC BY 4.0: Casanueva
et al. (2020), "Efficient Intent Detection with Dual Sentence Encoders", arXiv:2003.04807.
"""

import csv
import json
import random
import shutil
import sys
import time
from pathlib import Path

from rig import rigged
from scipy.stats import binomtest

from harness.projects import Project
from pinfold.retrieval import Index

SAMPLE, SEED = 200, 77

_FLOW = """
import pinfold


@pinfold.flow
def triage(tickets: pinfold.Items) -> pinfold.Results:
    return pinfold.agent("classify").map(tickets)
"""


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def configured(root, data, queries):
    """The agent's prompt, policy, output and model are the template's. Its second step is cut."""
    project = Project.init(root)
    shutil.copy(data / "train.csv", root / "data/examples.csv")
    with (root / "data/cases.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text", "expected"], *(each.values() for each in queries)])
    names = dict.fromkeys(each["category"] for each in read(data / "train.csv"))
    params = {"shop": "a bank", "intents": {name: name.replace("_", " ") for name in names}}
    run = {"input": "data/cases.csv", "concurrency": 2, "timeout": 300}
    project.write("params.yaml", json.dumps({"triage": {"params": params, "run": run}}))
    agent = "artifacts/agents/classify.yaml"
    project.edit(agent, "doc.intent", "doc.category")
    # With nothing retrieved it may choose any intent. Else an empty index would just reject all.
    project.edit(agent, "'intent') }}", "'category') | list or params.intents | list }}")
    # The list of 77 intents is most of each prompt, and need not be read again for each query.
    project.edit("artifacts/models/default.yaml", "150}", "150, extra_body: {cache_prompt: true}}")
    project.write("flows/triage.py", _FLOW)
    project.commit()
    return project


def report(name, right):
    low, high = binomtest(sum(right), len(right)).proportion_ci(method="wilson")
    share = f"{sum(right) / len(right):.1%} ({low:.1%} to {high:.1%})"
    print(f"| {name} | {sum(right):,} of {len(right):,} | {share} |", flush=True)


def main(data):
    tests = read(data / "test.csv")
    queries = random.Random(SEED).sample(tests, SAMPLE)
    with rigged(timed=False) as rig:
        project = configured(rig.folder / "banking77", data, queries)

        def timed(*arguments):
            began = time.perf_counter()
            answer = project.json(*arguments)
            print(f"  {arguments[0]}: {time.perf_counter() - began:.0f} s", flush=True)
            return answer

        def scored(results):
            said = [(line["output"] or {}).get("intent") for line in project.lines(results)]
            return [a == b["category"] for a, b in zip(said, queries, strict=True)]

        timed("build", "indexes")
        index = Index(project.root / "build/indexes/examples.zip")
        print(f"  {sum(1 for _ in index.documents()):,} rows are indexed")

        def found(rows, k):
            hits = (index.search(row["text"], k) for row in rows)
            labels = ({hit["category"] for hit in some} for some in hits)
            return [row["category"] in some for row, some in zip(rows, labels, strict=True)]

        report("nearest neighbour, whole test set", found(tests, 1))
        report("nearest neighbour", nearest := found(queries, 1))
        report("the right intent is among the three retrieved", found(queries, 3))

        run_id = timed("run", "--out", "live.jsonl")["run_id"]
        report("the agent", agent := scored("live.jsonl"))
        wins = sum(ours > theirs for ours, theirs in zip(agent, nearest, strict=True))
        losses = wins - sum(agent) + sum(nearest)
        chance = binomtest(wins, wins + losses).pvalue if wins + losses else 1
        print(f"  right alone: the agent {wins}, the neighbour {losses}; p = {chance:.2g}")

        replayed = timed("replay", run_id, "--out", "replayed.jsonl")
        assert replayed["live_calls"] == 0
        assert project.read("replayed.jsonl") == project.read("live.jsonl")

        timed("fork", run_id, "--without", "index:examples", "--out", "emptied.jsonl")
        report("the agent, with the index emptied", scored("emptied.jsonl"))
        factors = ["--factor", "index:examples", "--factor", "prompt:classify*"]
        print(project.pinfold("ablate", *factors, "--seed", SEED, "--budget", 120).stdout)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
