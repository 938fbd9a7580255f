"""A channel is a numbered sequence of releases, and moving it is creating the next number."""

import re

from pinfold.errors import DamageError, UsageError
from pinfold.records.releases import Release
from pinfold.specs import NAME
from pinfold.store.objects import Store

DEFAULT = "production"


def _prefix(flow: str, channel: str) -> str:
    if invalid := [name for name in (flow, channel) if not re.fullmatch(NAME, name)]:
        raise UsageError(f'"{invalid[0]}" is not a name; use letters, digits, - and _')
    return f"channels/{flow}/{channel}/"


def names(store: Store) -> list[tuple[str, str]]:
    """Each flow and channel that has a release."""
    found = (key.split("/") for key in store.keys("channels/"))
    return list(dict.fromkeys((flow, channel) for _, flow, channel, _ in found))


def head(store: Store, flow: str, channel: str) -> Release | None:
    key = max(store.keys(_prefix(flow, channel)), default=None)
    return store.read(key, Release) if key else None


def current(store: Store, flow: str, channel: str) -> Release:
    if release := head(store, flow, channel):
        return release
    raise UsageError(
        f"the channel {channel} of {flow} has no release yet; make one: "
        f"pinfold promote {flow} --channel {channel}"
    )


def history(store: Store, flow: str, channel: str) -> list[Release]:
    """A channel's releases, oldest first."""
    releases = store.read_all(_prefix(flow, channel), Release)
    for number, release in enumerate(releases, 1):
        if release.number != number:
            raise DamageError(f"release {number} of {flow}'s channel {channel} is missing")
    return releases


def all_releases(store: Store) -> list[Release]:
    return store.read_all("channels/", Release)


def append(store: Store, release: Release) -> bool:
    """Store a release. False if another one took its number first."""
    key = f"{_prefix(release.flow, release.channel)}{release.number:06d}.json"
    return store.create(key, release)
