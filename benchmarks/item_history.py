"""`runs --item` on a store of 1,000 runs, against 100, with the index cached and without."""

import shutil
import sys
from functools import partial

from rig import Table, alternating, rigged

from harness.stock import copy_run
from pinfold import cache
from pinfold.store import runs

ROUNDS = 5
ITEMS = 100


def stocked(rig, count):
    """Only the oldest three runs have the item, so that the search goes through all."""
    project = rig.project(f"items-{count}").build()
    for items, copies in (ITEMS + 1, 2), (ITEMS, count - 4):
        run_id = project.json("run", "--input", rig.items(items))["run_id"]
        copy_run(runs.load(project.store, run_id), copies)
    assert sum(1 for _ in runs.newest(project.store)) == count
    assert len(project.json("runs", "--item", ITEMS)["runs"]) == 3
    return project


def search(rig, project, *, cached):
    if not cached:
        shutil.rmtree(cache.folder("item-digests"))
    return rig.pinfold(project, "runs", "--item", ITEMS)


def main():
    table = Table()
    with rigged() as rig:
        stores = {count: stocked(rig, count) for count in (1000, 100)}
        for cached, when, target in (True, "", 3), (False, ", the first time on a machine", None):
            searches = {n: partial(search, rig, each, cached=cached) for n, each in stores.items()}
            what = f"`runs --item` with 1,000 runs, against 100{when}"
            table.seconds(what, alternating(searches, ROUNDS), at_most=target)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
