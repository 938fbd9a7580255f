"""What a run stores, and what it asks of S3. These are counts, so each is taken once."""

import gzip
import re
import sys
from collections import Counter
from contextlib import closing
from urllib.parse import unquote

from rig import Table, rigged

from harness import services
from harness.proxy import Proxy
from pinfold.store import runs

_ACTING = """
import pinfold


@pinfold.action(key=lambda item: item.id, undo=lambda item: None)
def file(item: pinfold.Item) -> None:
    pass


@pinfold.flow
def classify(items: pinfold.Items) -> pinfold.Results:
    return file.map(pinfold.agent("classify").map(items))
"""


def recording_bytes(project, turns):
    """Of one conversation: as stored, and unpacked, since compression would hide repeats."""
    project.items([f"{turns} turns"])
    run = runs.load(project.store, project.json("run")["run_id"])
    assert run.end.live_calls == turns
    segments = [run.folder.segment(name) for name in run.end.segments]
    return sum(map(len, segments)), sum(len(gzip.decompress(each)) for each in segments)


def requests(rig, project, proxy, items):
    proxy.requests.clear()
    run_id = project.json("run", "--input", rig.items(items))["run_id"]
    kinds = Counter()
    for (method, path), count in proxy.requests.items():
        written = "write" if method == "PUT" else "other"
        found = re.search("[/=]pinfold/(ledger|files|bundles)/", unquote(path))
        part = found[1] if found else "run"
        kinds[part, written] += count
    stored = sum(each.size for each in project.store.backend.list(f"runs/{run_id}/"))
    print(f"  {items} items: {kinds.total()} requests, {stored / items:.0f} B an item, {kinds}")
    return kinds


def main():
    table = Table()
    with rigged() as rig, closing(Proxy(services.s3())) as proxy:
        project = rig.project("storage", proxy.url).build()
        long, short = (recording_bytes(project, turns) for turns in (100, 10))
        for form, *sizes in zip(("stored", "unpacked"), long, short, strict=True):
            table.row(f"100 turns against 10: bytes {form}", *sizes, "B", at_most=12)

        many, few = (requests(rig, project, proxy, items) for items in (2000, 200))
        what = "S3 requests for 4,000 model calls against 400"
        table.row(what, many.total(), few.total(), "requests", at_most=2)
        uploads = many["files", "write"] + many["bundles", "write"]
        table.missed += bool(uploads)
        print(f"  uploads of an unchanged bundle: {uploads}")

        project.write("flows/classify.py", _ACTING)
        project.append("artifacts/policies/classify.yaml", "actions: {file: {max_per_run: 200}}")
        project.build().pinfold("run", "--dry-run")
        acting = requests(rig, project, proxy, 200)
        ledger = acting["ledger", "write"] + acting["ledger", "other"]
        print(f"  the ledger's requests for each action: {ledger / 200:.2f}")
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
