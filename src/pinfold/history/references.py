"""The bundle that a word means: a run, a channel, a bundle id, or a commit."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pinfold.bundles import git, transfer
from pinfold.bundles.project import Project
from pinfold.bundles.workspace import Origin
from pinfold.engine import planner
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import UsageError, suggest
from pinfold.store import Store, channels, runs

WORKING_TREE = "."
_SHORTEST_ID = 4


@dataclass(frozen=True)
class Named:
    title: str
    pinned: PinnedBundle
    run: runs.Run | None = None


def bundle_ids(store: Store, start: str) -> list[str]:
    if not re.fullmatch("[0-9a-f]{1,64}", start):
        return []
    return [key.split("/")[1].removesuffix(".json") for key in store.keys(f"bundles/{start}")]


def from_channel(
    store: Store, project: Project | None, flow: str, channel: str, scratch: Path
) -> PinnedBundle:
    release = channels.current(store, flow, channel)
    bundle = transfer.materialise(store, release.bundle_id, scratch / "bundle")
    return PinnedBundle(bundle, Origin(release.commit, release.dirty), project, channel=channel)


def flow_of_channel(store: Store, flow: str | None, channel: str) -> str:
    """The flow may be left out where only one has this channel."""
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
) -> Named:
    """`run:`, `channel:`, `bundle:` or `rev:` in front settles a word that could be several."""
    kind, colon, rest = name.partition(":")
    if not (colon and kind in ("run", "channel", "bundle", "rev")):
        kind, rest = "", name
    meanings = {
        title: load
        for title, load in _meanings(rest, store, project, flow, scratch)
        if title.startswith(kind)
    }
    if not meanings:
        raise UsageError(f'"{name}" is no run, channel, bundle or commit here; see: pinfold runs')
    if len(meanings) > 1:
        raise UsageError(f'"{name}" could be {" or ".join(meanings)}; write one of those')
    [(title, load)] = meanings.items()
    return Named(title.replace(":", " ", 1), *load())


def _meanings(
    name: str, store: Store, project: Project | None, flow: str | None, scratch: Path
) -> Iterator[tuple[str, Callable[[], tuple[PinnedBundle, runs.Run | None]]]]:
    def stored(bundle_id: str, origin: Origin) -> PinnedBundle:
        return PinnedBundle(
            transfer.materialise(store, bundle_id, scratch / "bundle"), origin, project
        )

    def of_run(run_id: str) -> tuple[PinnedBundle, runs.Run]:
        run = runs.load(store, run_id)
        return stored(run.plan.bundle_id, Origin(run.plan.commit, run.plan.dirty)), run

    def of_bundle(bundle_id: str) -> tuple[PinnedBundle, None]:
        return stored(bundle_id, Origin(None, dirty=True)), None

    def of_channel() -> tuple[PinnedBundle, None]:
        return from_channel(store, project, flow_of_channel(store, flow, name), name, scratch), None

    if len(name) >= _SHORTEST_ID:
        with suppress(UsageError):
            run_id = runs.resolve(store, name)
            yield f"run:{run_id}", lambda: of_run(run_id)
        for found in bundle_ids(store, name):
            yield f"bundle:{found[:12]}", partial(of_bundle, found)
    if any(channel == name for _, channel in channels.names(store)):
        yield f"channel:{name}", of_channel
    if project and name == WORKING_TREE:
        yield "the working tree", lambda: (planner.pin(project, None, scratch), None)
    elif project and (commit := git.commit_of(project.root, name)):
        yield f"rev:{commit[:12]}", lambda: (planner.pin(project, commit, scratch), None)
