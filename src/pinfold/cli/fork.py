"""`pinfold fork`: repeat a run with some factors changed."""

from typing import Annotated

from typer import Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
from pinfold.cli.diff import print_agreement
from pinfold.cli.run import finish_run


@command()
def fork(
    run: options.RunArg,
    settings: options.SetOpt = None,
    without: Annotated[
        list[str] | None, Option(metavar="FACTOR", help="Leave this factor out. Repeatable.")
    ] = None,
    item: options.ItemOpt = None,
    out: options.OutOpt = None,
) -> Output:
    """Repeat a run with a change, and compare the results.

    Only the calls that the change affects run live, and no action is taken.
    """
    from pinfold import cache
    from pinfold.engine import outputs
    from pinfold.experiments import forks
    from pinfold.flows import launcher
    from pinfold.history.compare import compare_results
    from pinfold.prefect_api import server
    from pinfold.store import runs

    parent, values = options.find_run(run), [forks.parse_setting(each) for each in settings or ()]
    with cache.scratch() as scratch, server.connection() as ready:
        if out:
            outputs.check_writable(out, scratch)
        job, changes = forks.job(parent, values, without or (), item, scratch)
        attempt = launcher.run_live(job, ready)
        agreement = compare_results(parent, runs.load(job.store, job.plan.run_id))

        def render() -> None:
            terminal.line("With " + "; ".join(f"{each.name} {each.how}" for each in changes) + ":")
            shared = agreement.model_copy(update={"only_before": 0}) if agreement else None
            print_agreement(shared, ("as it ran", "forked"))

        return finish_run(job, attempt, out, render, agreement=agreement)
