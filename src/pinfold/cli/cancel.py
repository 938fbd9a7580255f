"""`pinfold cancel`: stop a run that waits."""

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
from pinfold.progress import counted


@command()
def cancel(run: options.RunArg) -> Output:
    """Stop a run that waits, and cancel its batches."""
    from pinfold import cache
    from pinfold.engine import planner
    from pinfold.flows import waiting
    from pinfold.prefect_api.waiting import wake
    from pinfold.store import runs

    found = options.find_run(run)
    was = found.status
    with cache.scratch() as scratch:
        batches = waiting.cancel(planner.stored_job(found, {}, scratch))
    wake(runs.load(found.folder.store, found.id))

    def render() -> None:
        state = "is cancelled" if was == "waiting" else f"was not waiting, but {was}"
        terminal.line(f"Run {found.id} {state}. {counted(batches, 'open batch')} cancelled.")

    return Output({"run_id": found.id, "cancelled": was == "waiting", "batches": batches}, render)
