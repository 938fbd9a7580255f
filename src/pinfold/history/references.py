"""Resolving a reference to a bundle: a run, a channel, a bundle id, a commit or `.`."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pinfold.bundles import git, transfer
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import Project
from pinfold.bundles.workspace import Origin
from pinfold.engine import planner
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import UsageError, suggest
from pinfold.records.releases import Release
from pinfold.store import Store, channels, runs

WORKING_TREE = "."
_SHORTEST_ID = 4
_BUNDLE_ID = re.compile("[0-9a-f]{1,64}")


@dataclass(frozen=True)
class Reference:
    title: str
    bundle: Bundle
    commit: str | None = None
    run: runs.Run | None = None


def from_channel(
    store: Store, project: Project | None, flow: str, channel: str, scratch: Path
) -> PinnedBundle:
    return of_release(store, project, channels.current(store, flow, channel), scratch)


def of_release(
    store: Store, project: Project | None, release: Release, scratch: Path
) -> PinnedBundle:
    bundle = transfer.materialise(store, release.bundle_id, scratch / "bundle")
    origin = Origin(release.commit, release.dirty)
    return PinnedBundle(bundle, origin, project, channel=release.channel)


def candidate(
    store: Store, flow: str | None, revision: str | None, channel: str | None, scratch: Path
) -> PinnedBundle:
    """The bundle to release: the working tree's, a commit's, or what another channel has."""
    if channel is None:
        return planner.pin(Project.find(), revision, scratch, flow)
    if revision:
        raise UsageError("--rev and --from each name a bundle; give one")
    flow = flow_of_channel(store, flow, channel)
    return from_channel(store, Project.nearest(), flow, channel, scratch)


def flow_of_channel(store: Store, flow: str | None, channel: str) -> str:
    """Choose the flow of a channel. It may be left out where only one flow has that channel."""
    known = channels.names(store)
    flows = {each: None for each, name in known if name == channel}
    if not flows:
        others = f" ({suggest(channel, {name for _, name in known})})" if known else ""
        raise UsageError(
            f"the channel {channel} has no release yet{others}; make one: "
            f"pinfold promote --channel {channel}"
        )
    return planner.choose_flow(flow, flows)


def resolve(
    name: str, store: Store, project: Project | None, flow: str | None, scratch: Path
) -> Reference:
    """Load what `name` refers to. A `run:`, `channel:`, `bundle:` or `rev:` prefix says which."""
    kind, colon, rest = name.partition(":")
    if not (colon and kind in ("run", "channel", "bundle", "rev")):
        kind, rest = "", name
    candidates = _candidates(rest, store, project, flow, scratch)
    matches = {title: load for title, load in candidates if title.startswith(kind)}
    if not matches:
        raise UsageError(f'"{name}" is no run, channel, bundle or commit here; see: pinfold runs')
    if len(matches) > 1:
        raise UsageError(f'"{name}" could be {" or ".join(matches)}; write one of those')
    [(title, load)] = matches.items()
    return load(title.replace(":", " ", 1))


def _candidates(
    name: str, store: Store, project: Project | None, flow: str | None, scratch: Path
) -> Iterator[tuple[str, Callable[[str], Reference]]]:
    """Yield each thing that `name` could mean, with a function that loads it under a title."""

    def load_bundle(bundle_id: str, title: str) -> Reference:
        return Reference(title, transfer.materialise(store, bundle_id, scratch / "bundle"))

    def load_run(run_id: str, title: str) -> Reference:
        run = runs.load(store, run_id)
        return replace(load_bundle(run.plan.bundle_id, title), commit=run.plan.commit, run=run)

    def load_channel(title: str) -> Reference:
        release = channels.current(store, flow_of_channel(store, flow, name), name)
        return replace(load_bundle(release.bundle_id, title), commit=release.commit)

    def load_revision(project: Project, commit: str | None, title: str) -> Reference:
        pinned = planner.pin(project, commit, scratch, flow)
        return Reference(title, pinned.bundle, pinned.origin.commit)

    if len(name) >= _SHORTEST_ID:
        with suppress(UsageError):
            run_id = runs.resolve(store, name)
            yield f"run:{run_id}", partial(load_run, run_id)
        for key in store.keys(f"bundles/{name}") if _BUNDLE_ID.fullmatch(name) else ():
            bundle_id = key.split("/")[1].removesuffix(".json")
            yield f"bundle:{bundle_id[:12]}", partial(load_bundle, bundle_id)
    if any(channel == name for _, channel in channels.names(store)):
        yield f"channel:{name}", load_channel
    if project and name == WORKING_TREE:
        yield "the working tree", partial(load_revision, project, None)
    elif project and (commit := git.commit_of(project.root, name)):
        yield f"rev:{commit[:12]}", partial(load_revision, project, commit)
