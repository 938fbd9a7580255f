"""`pinfold replay`: executing a stored run again, and reporting whether it diverged."""

from pathlib import Path

from pinfold import cache
from pinfold.engine import outputs, planner
from pinfold.errors import UsageError
from pinfold.history import checkout
from pinfold.history.serialization import NotInJson
from pinfold.recording.divergence import Divergence
from pinfold.records.encoding import Part
from pinfold.records.erasures import ERASED
from pinfold.records.runs import End
from pinfold.store.runs import Run
from pinfold.threads import in_thread


class ReplayReport(Part):
    run_id: str
    identical: bool
    """Never true once items have been erased. With no `divergence`, the others' results match."""
    erased: int
    live_calls: int
    divergence: Divergence | None
    on_stored_wheel: bool
    end: NotInJson[End]
    """The end record that the replay would have stored."""


def replay_run(
    run: Run, out: str | None, concurrency: int | None, sources: Path | None
) -> ReplayReport:
    """Replay a run. Its results are written to `out` only if they match the stored ones."""
    if run.end and not run.end.results and run.end.reason == ERASED:
        raise UsageError(
            f"run {run.id} has no results, and the reason why it failed has been erased, so a "
            f"replay has no ending to compare; see what is left: pinfold show {run.id}"
        )
    with cache.scratch() as scratch:
        if out:
            outputs.check_writable(out, scratch)
        planning = in_thread(lambda: planner.replay_job(run, {"concurrency": concurrency}, scratch))
        # Prefect takes about as long to import as a distant store takes to answer.
        from pinfold.flows import replays
        from pinfold.prefect_api import server

        job = planning.result()
        if sources:
            checkout.check_sources(job.bundle.manifest, sources)
        with server.connection(fall_back=True) as ready:
            attempt = replays.replay(job, ready)
        if out and attempt.end.results and not attempt.divergence:
            outputs.write_results(job.results, out, run.folder.store)
    return ReplayReport(
        run_id=run.id,
        identical=attempt.divergence is None and not run.erasures,
        erased=run.erased,
        live_calls=attempt.end.live_calls,
        divergence=attempt.divergence,
        on_stored_wheel=attempt.on_stored_wheel,
        end=attempt.end,
    )
