"""Filling a store with many whole runs, without making each."""

from datetime import timedelta

from pinfold.store import runs
from pinfold.store.objects import in_parallel


def copy_run(run, count):
    """The ids of so many copies of an ended run of one attempt. Each began just before it."""
    source = run.folder
    names = {key.removeprefix(source.prefix) for key in source.store.keys(source.prefix)}
    files = {name: source.store.get(source.prefix + name) for name in names - {*source.records()}}
    then = run.start.started_at - timedelta(seconds=1)

    def add(run_id):
        folder = runs.RunFolder(source.store, run_id)
        for name, data in files.items():
            folder.store.backend.create(folder.prefix + name, data)
        plan = run.plan.model_copy(update={"run_id": run_id})
        folder.begin(start := run.start.model_copy(update={"plan": plan, "started_at": then}))
        earlier = {"start-1.json": folder.marker("start-1.json", start).sha256}
        folder.finish(plan, run.end.model_copy(update={"run_id": run_id, "earlier": earlier}))
        return run_id

    return in_parallel(add, [runs.new_id() for _ in range(count)])
