"""`plan` and `restate` on BANKING77, once 20 examples are relabelled.

    python benchmarks/relabelling.py FOLDER

FOLDER holds the data set's train.csv and test.csv. The data is PolyAI's, under CC BY 4.0: Casanueva
et al. (2020), "Efficient Intent Detection with Dual Sentence Encoders", arXiv:2003.04807.
The scripted model gives the answer of the nearest example that it is shown.
"""

import csv
import json
import random
import sys
import time
from pathlib import Path

from banking77 import SEED, configured, read
from rig import rigged

from harness.endpoint import Endpoint

RELABELLED = 20


def nearest(request):
    shown = [each["content"] for each in request.body["messages"] if each["role"] == "assistant"]
    return json.loads(shown[-1])


def relabel(path):
    rows, draw = read(path), random.Random(SEED)
    intents = sorted({row["category"] for row in rows})
    for row in draw.sample(rows, RELABELLED):
        row["category"] = draw.choice([each for each in intents if each != row["category"]])
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


def main(data):
    queries = read(data / "test.csv")
    with rigged() as rig, Endpoint() as endpoint:
        endpoint.script = nearest
        project = configured(rig.folder / "banking77", data, queries)
        project.point_at(endpoint)
        project.edit("params.yaml", '"concurrency": 2', '"concurrency": 32')
        project.commit()

        def timed(*arguments):
            began, before = time.perf_counter(), len(endpoint.requests)
            answer = project.json(*arguments)
            seconds, calls = time.perf_counter() - began, len(endpoint.requests) - before
            print(f"{arguments[0]}: {seconds:.1f} s, {calls:,} model calls", flush=True)
            return answer

        def asked():
            return {json.dumps(each.body, sort_keys=True) for each in endpoint.requests}

        timed("promote", "--force", "--reason", "The first")
        timed("run", "--channel", "production", "--out", "labels.jsonl")
        first, before = asked(), project.lines("labels.jsonl")
        relabel(project.root / "data/examples.csv")
        project.commit("Relabel")
        print("Building the index and the bundle again")
        timed("run", "--dry-run", "--limit", "1")

        plan = timed("plan")
        share = plan["affected"] / plan["items"]
        print(f"  {plan['affected']:,} of {plan['items']:,} affected ({share:.1%})")
        timed("promote", "--force", "--reason", "Relabelled")
        restated = timed("restate", "--yes")
        saved = len(queries) - restated["live_calls"]
        print(f"  {saved:,} calls saved ({saved / len(queries):.1%})")
        print(f"  {len(restated['changed_items'])} results changed")

        endpoint.requests.clear()
        timed("run", "--channel", "production", "--out", "full.jsonl")
        assert project.read("labels.jsonl") == project.read("full.jsonl")
        new = sum(json.dumps(each.body, sort_keys=True) not in first for each in endpoint.requests)
        pairs = zip(before, project.lines("full.jsonl"), strict=True)
        assert new == plan["affected"], new
        assert sum(old != now for old, now in pairs) == len(restated["changed_items"])
        print("A full rerun differs in as many requests, and gives the restated file's bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
