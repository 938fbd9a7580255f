"""Read-only questions about a channel: its releases, and the runs that a rollback affects."""

from datetime import datetime

from pinfold.history import references
from pinfold.history.serialization import NotInJson, PublicRecord, RecordResult
from pinfold.records.encoding import Part
from pinfold.records.releases import Release
from pinfold.releases import recovery, rollback
from pinfold.store import Store, channels
from pinfold.store.runs import RunStatus

_MOST_RUNS = 20


class ChannelHistory(Part):
    flow: str
    channel: str
    live: PublicRecord[Release] | None
    releases: list[PublicRecord[Release]]


class AffectedRun(Part):
    """A run on a rolled-back bundle, with the commands that undo it and run its input again."""

    run_id: str
    status: RunStatus
    undo: str
    again: str
    started_at: NotInJson[datetime]


class RollbackReport(RecordResult):
    record: NotInJson[Release]
    runs: list[AffectedRun]
    more_runs: bool


def channel_history(
    store: Store, flow: str | None, channel: str, at: datetime | None = None
) -> ChannelHistory:
    """List a channel's releases, oldest first, and the one that is live now or was live `at`."""
    flow = references.flow_of_channel(store, flow, channel)
    releases = channels.history(store, flow, channel)
    live = next((each for each in reversed(releases) if at is None or each.at <= at), None)
    return ChannelHistory(flow=flow, channel=channel, live=live, releases=releases)


def rollback_report(store: Store, release: Release) -> RollbackReport:
    """List the newest runs on the bundle that `release` took off its channel."""
    assert release.previous
    found = rollback.runs_on(store, release.flow, release.channel, release.previous, _MOST_RUNS + 1)
    listed = found[:_MOST_RUNS]
    affected = [
        AffectedRun(
            run_id=run.id,
            status=run.status,
            started_at=run.start.started_at,
            **recovery.manual_commands(run, release.channel, listed),
        )
        for run in listed
    ]
    return RollbackReport(record=release, runs=affected, more_runs=len(found) > _MOST_RUNS)
