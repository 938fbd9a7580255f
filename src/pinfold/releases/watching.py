"""One round of the watcher: notice a bad release, prove it, and roll it back.

It keeps no state but the store's, so any number may run, and one may be killed at any point. It
imports none of the channel's code: trials, undoing and reprocessing are child processes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pinfold import progress
from pinfold.errors import PinfoldError
from pinfold.orchestration import events, processes
from pinfold.records.experiments import Diagnosis
from pinfold.records.releases import Evidence, Release
from pinfold.releases import lineage, rolling_back
from pinfold.releases.moving import Moved
from pinfold.store import Store, channels, evidence, runs

RUNS_WATCHED = 200


@dataclass
class Round:
    diagnoses: list[Diagnosis] = field(default_factory=list)
    rollback: Release | None = None
    mended: list[dict[str, Any]] = field(default_factory=list)


def known_good_for(store: Store, run: runs.Run) -> str | None:
    """The release before the run's bundle. For a bundle that was never released, the live one."""
    plan = run.plan
    history = channels.history(store, plan.flow, plan.channel or channels.DEFAULT)
    for length in reversed(range(1, len(history) + 1)):
        if history[length - 1].bundle_id == plan.bundle_id:
            good = lineage.Lineage.of(history[:length]).known_good
            return good.bundle_id if good else None
    return history[-1].bundle_id if history else None


def watch(
    store: Store, flow: str, channel: str, scratch: Path, *, undo: bool, reprocess: bool
) -> Round:
    channels.current(store, flow, channel)
    history, outcome = channels.history(store, flow, channel), Round()
    live, good = history[-1], lineage.Lineage.of(history).known_good
    made = [run for run in _runs_of(store, live) if run.start.started_at >= live.at]
    suspects = _suspects(made, _runs_of(store, good) if good else [])
    on_record = {
        (d.run_id, d.attempt): d for d in evidence.about(store, Diagnosis, flow, live.bundle_id)
    }
    for run, why in suspects:
        found = on_record.get((run.id, run.start.attempt))
        if found is None:
            from pinfold.experiments.diagnosing import diagnose

            found = diagnose(run, good.bundle_id if good else None, scratch / run.id)
            outcome.diagnoses.append(found)
            said = found.model_dump(
                mode="json", include={"run_id", "verdict", "finding", "new_rules"}
            )
            events.emit("alarm", flow, channel, said | {"bundle_id": live.bundle_id, "why": why})
        if found.verdict != "release" or found.new_rules:
            continue
        grounds = Evidence(verdict=found.verdict, run_id=run.id, diagnosis_id=found.id)
        try:
            outcome.rollback = rolling_back.roll_back(store, history, reason=why, evidence=grounds)
        except Moved as moved:
            progress.note(str(moved))
            break
        except PinfoldError as error:
            events.emit("alarm", flow, channel, {"run_id": run.id, "why": f"no rollback: {error}"})
            raise
        outcome.mended = [_mend(each, undo=undo, reprocess=reprocess) for each, _ in suspects]
        break
    return outcome


def _runs_of(store: Store, release: Release) -> list[runs.Run]:
    """The channel's own runs on a release's bundle, oldest first."""
    found = rolling_back.runs_on(store, release.flow, release.bundle_id, RUNS_WATCHED)
    return [
        run for run in reversed(found) if run.plan.channel == release.channel and run.plan.actions
    ]


def _suspects(made: Sequence[runs.Run], before: Sequence[runs.Run]) -> list[tuple[runs.Run, str]]:
    alarmed = {run.id for run in _alarms(made, before)}
    return [
        (run, f"run {run.id} {run.status}" if broken else f"the pass rate fell in run {run.id}")
        for run in made
        if (broken := run.status in ("failed", "crashed")) or run.id in alarmed
    ]


def _alarms(made: Sequence[runs.Run], before: Sequence[runs.Run]) -> Iterator[runs.Run]:
    """Runs that succeeded, yet in which the gate's pass rate is seen to have dropped."""
    from pinfold.stats import monitor

    def gated(run: runs.Run) -> tuple[int, int]:
        """Passes and verdicts. An errored item is no verdict."""
        counts = run.end.counts if run.end and run.status == "succeeded" else None
        return (counts.accepted, counts.accepted + counts.rejected) if counts else (0, 0)

    # A first release has nothing to be held against but its own first run.
    healthy, watched = (
        (before, made) if any(gated(run)[1] for run in before) else (made[:1], made[1:])
    )
    passes, items = (sum(gated(run)[part] for run in healthy) for part in (0, 1))
    if not (rate := monitor.healthy_rate(passes, items)):
        return
    watcher = monitor.Monitor(rate)
    for run in watched:
        passes, items = gated(run)
        # Spread evenly through the run, so that sorted input does not look like a sudden drop.
        spread = ((n + 1) * passes // items > n * passes // items for n in range(items))
        if sum(map(watcher.add, spread)) and passes < items:
            yield run


def _mend(run: runs.Run, *, undo: bool, reprocess: bool) -> dict[str, Any]:
    """With a worker's rights. The input is not processed again unless the undo is complete."""
    plan = run.plan
    done: dict[str, Any] = {"run_id": run.id, "undone": None, "reprocessed_as": None, "error": None}
    place: dict[str, Any] = {"store": run.folder.store.address, "env": processes.worker_variables()}
    try:
        if undo:
            undone = processes.command("undo", run.id, options={"yes": True}, **place)["undone"]
            done["undone"] = len(undone)
        if reprocess:
            options = {
                "channel": plan.channel,
                "input": f"run:{run.id}" if plan.input.read else plan.input.source,
                "at": plan.scheduled_for,
                "out": run.start.settings.get("output"),
                "concurrency": run.start.settings.get("concurrency"),
                "rate_limit": run.start.settings.get("rate_limit"),
            }
            again = processes.command("run", plan.flow, options=options, **place)
            done["reprocessed_as"] = again["run_id"]
    except PinfoldError as error:
        done["error"] = str(error)
        why = f"run {run.id} was not made good: {error}"
        events.emit("alarm", plan.flow, plan.channel or "", {"run_id": run.id, "why": why})
    return done
