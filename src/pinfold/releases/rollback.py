"""`pinfold rollback`: returning a channel to an earlier release, using only the store."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from pinfold.bundles.workspace import Origin
from pinfold.environments import overlays
from pinfold.environments.installer import BuildFailed
from pinfold.errors import DamageError, UsageError
from pinfold.records.releases import Release, ReleaseEvidence
from pinfold.releases.lineage import ReleaseLineage
from pinfold.releases.moves import MoveRefused, move_channel
from pinfold.store import Store, runs
from pinfold.store.objects import in_parallel


def roll_back(
    store: Store,
    history: Sequence[Release],
    *,
    to: str | None = None,
    reason: str | None = None,
    evidence: ReleaseEvidence | None = None,
    force: bool = False,
) -> Release:
    """Move the channel back. Refused if it has moved since `history` was read."""
    live = history[-1]
    target = _find_release(history, to) if to else ReleaseLineage.from_history(history).known_good
    if target is None:
        raise MoveRefused(
            f"the channel {live.channel} of {live.flow} has no earlier release to return to, so "
            "nothing was changed; promote a fix instead"
        )
    if target.bundle_id == live.bundle_id:
        raise MoveRefused(f"bundle {live.bundle_id[:12]} is live already, so nothing was changed")
    _check_files_exist(store, target)
    if not force:
        _check_environment_builds(store, target)
    origin = Origin(target.commit, target.dirty)
    evidence = evidence or ReleaseEvidence()
    return move_channel(
        store, live.flow, live.channel, live, "rollback", target.bundle_id, origin, reason, evidence
    )


def _find_release(history: Sequence[Release], name: str) -> Release:
    if name.isdecimal() and len(name) < 6 and 1 <= int(name) <= len(history):
        return history[int(name) - 1]
    found = {each.bundle_id: each for each in history if each.bundle_id.startswith(name)}
    if len(found) != 1:
        many = "more than one bundle" if found else "no release"
        raise UsageError(f'"{name}" names {many} of this channel; see: pinfold history')
    return found.popitem()[1]


def _check_files_exist(store: Store, target: Release) -> None:
    # Sizes only: a rollback must not wait for a large index. Each run checks the hashes.
    try:
        files = store.manifest(target.bundle_id).files
        sizes = in_parallel(lambda file: store.backend.size(file.key), files)
        for file, size in zip(files, sizes, strict=True):
            if size != file.size:
                raise DamageError(f"{file.path} is {'missing' if size is None else 'damaged'}")
    except DamageError as error:
        raise DamageError(
            f"release {target.number} (bundle {target.bundle_id[:12]}) is incomplete: {error}. "
            "Nothing was changed; try pinfold verify --repair, or name another with --to"
        ) from None


def _check_environment_builds(store: Store, target: Release) -> None:
    try:
        with overlays.stored_lock(store, target.bundle_id) as folder:
            overlays.for_bundle(folder)
    except BuildFailed as error:
        raise MoveRefused(
            f"release {target.number} (bundle {target.bundle_id[:12]}) may not run: its {error}. "
            "Nothing was changed. A worker that has run it has its packages still; to roll back "
            "without this check, add: --force"
        ) from None


def runs_on(store: Store, flow: str, channel: str, bundle_id: str, most: int) -> list[runs.Run]:
    """The newest runs on a bundle, leaving out dry runs and those of other channels."""
    newest = runs.newest(store, f"bundles/{bundle_id}/{flow}", page=most)
    made: list[runs.Run] = []
    while some := list(islice(newest, most - len(made))):
        found = filter(None, in_parallel(partial(runs.load_unless_damaged, store), some))
        made += [run for run in found if _serves(run, channel)]
    return made


def _serves(run: runs.Run, channel: str) -> bool:
    if run.plan.actions:
        return run.plan.channel in (channel, None)
    return run.plan.channel == channel and run.start.settings.get("actions") is False
