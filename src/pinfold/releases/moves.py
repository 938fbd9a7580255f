"""Moving a channel to another bundle, by compare-and-swap on its release number."""

import secrets
from collections.abc import Sequence
from typing import Literal

from pinfold.bundles.workspace import Origin
from pinfold.errors import PinfoldError
from pinfold.prefect_api import events
from pinfold.records.encoding import now
from pinfold.records.releases import Release, ReleaseEvidence
from pinfold.secrets import Secrets
from pinfold.store import Store, channels, liveness


class MoveRefused(PinfoldError):
    """A promotion or rollback was refused, and the channel is unchanged."""


class ChannelConflict(MoveRefused):
    """Another writer moved the channel first."""


def move_channel(
    store: Store,
    flow: str,
    channel: str,
    seen: Release | None,
    kind: Literal["promote", "rollback"],
    bundle_id: str,
    origin: Origin,
    reason: str | None,
    evidence: ReleaseEvidence,
    overrode: Sequence[str] = (),
) -> Release:
    release = Release(
        flow=flow,
        channel=channel,
        number=seen.number + 1 if seen else 1,
        kind=kind,
        bundle_id=bundle_id,
        previous=seen.bundle_id if seen else None,
        commit=origin.commit,
        dirty=origin.dirty,
        at=now(),
        by=liveness.identity(),
        reason=Secrets.from_env().clean(reason),
        overrode=list(overrode),
        evidence=evidence,
        writer=secrets.token_hex(8),
    )
    if not channels.append(store, release):
        head = channels.current(store, flow, channel)
        raise ChannelConflict(
            f"the channel {channel} of {flow} moved meanwhile: release {head.number} is "
            f"{head.bundle_id[:12]}, by {head.by}. Nothing was changed; see: pinfold history"
        )
    happening = "promoted" if kind == "promote" else "rolled-back"
    events.emit(f"release.{happening}", flow, channel, release.model_dump(mode="json"))
    return release
