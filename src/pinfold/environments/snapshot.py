"""A snapshot of the installed packages, and how it differs from the one that a run recorded."""

import hashlib
import json
import platform
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

from packaging.utils import canonicalize_name

from pinfold.environments.wheels import own_wheel
from pinfold.records.bundles import Blob
from pinfold.records.runs import Distribution, Environment


def current(
    wheel: Blob | None = None, packages: dict[str, Distribution] | None = None
) -> Environment:
    return Environment(
        platform=platform.platform(),
        python=platform.python_version(),
        distributions=packages or installed(),
        pinfold=wheel,
    )


@cache
def installed() -> dict[str, Distribution]:
    return installed_in(sys.path)


def installed_in(folders: Iterable[str]) -> dict[str, Distribution]:
    found: dict[str, Distribution] = {}
    for folder in folders:
        for info in Path(folder).glob("*.*-info") if folder else ():
            # The folder's name is far quicker to read than the metadata inside it.
            name, _, version = info.stem.partition("-")
            about = metadata.Distribution.at(info)
            version = version if info.suffix == ".dist-info" else about.version
            found.setdefault(canonicalize_name(name), _distribution(version, about))
    return dict(sorted(found.items()))


def _distribution(version: str, about: metadata.Distribution) -> Distribution:
    origin = json.loads(about.read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return Distribution(version=version)
    parts = urlsplit(origin["url"])
    login, _, host = parts.netloc.rpartition("@")
    url = urlunsplit((parts.scheme, parts.netloc if login == "git" else host, parts.path, "", ""))
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if inside := origin.get("subdirectory"):
        url += f"#subdirectory={inside}"
    editable = origin.get("dir_info", {}).get("editable", False)
    return Distribution(version=version, url=url, editable=editable)


def differences(
    before: Mapping[str, Distribution], after: Mapping[str, Distribution]
) -> dict[str, tuple[str | None, str | None]]:
    """The versions on each side of every distribution that is not the same on both."""

    def version(side: Mapping[str, Distribution], name: str) -> str | None:
        if (found := side.get(name)) is None:
            return None
        pinned = found.url and "+" in found.url.partition(":")[0]
        return f"{found.version} ({found.url})" if pinned else found.version

    pairs = {name: (version(before, name), version(after, name)) for name in {*before, *after}}
    return {name: pair for name, pair in sorted(pairs.items()) if pair[0] != pair[1]}


def changes_since(recorded: Environment, only: Collection[str] | None = None) -> list[str]:
    """How the packages that a run had differ here, or else the packages named in `only`."""
    now = current()
    changed = differences(recorded.distributions, now.distributions)
    found = [
        f"{name} was {old or 'absent'} and is {new or 'absent'}"
        for name, (old, new) in sorted(changed.items(), key=lambda pair: None in pair[1])
        if (old if only is None else name in only)
    ]
    if only is None and recorded.python != now.python:
        found.insert(0, f"Python was {recorded.python} and is {now.python}")
    if "pinfold" not in changed and recorded.pinfold:
        same = recorded.pinfold.sha256 == hashlib.sha256(own_wheel()).hexdigest()
        found += [] if same else ["pinfold is another build of the same version"]
    return found


def summarise(findings: list[str]) -> str:
    more = f", and {len(findings) - 3} more" if len(findings) > 3 else ""
    return ", ".join(findings[:3]) + more
