"""What is installed around a run: noting it, and comparing it with a record or a lock."""

import base64
import hashlib
import io
import json
import platform
import sys
import zipfile
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

import pinfold
from pinfold import handwritten, progress
from pinfold.artifacts.catalog import LOCK
from pinfold.errors import UsageError
from pinfold.records.bundles import Blob
from pinfold.records.runs import Distribution, Environment


def current(wheel: Blob | None = None) -> Environment:
    return Environment(
        platform=platform.platform(),
        python=platform.python_version(),
        distributions=installed(),
        pinfold=wheel,
    )


@cache
def installed() -> dict[str, Distribution]:
    found: dict[str, Distribution] = {}
    for folder in sys.path:
        for info in Path(folder).glob("*.*-info") if folder else ():
            # The folder's name is far quicker to read than the metadata inside it.
            name, _, version = info.stem.partition("-")
            about = metadata.Distribution.at(info)
            version = version if info.suffix == ".dist-info" else about.version
            found.setdefault(canonicalize_name(name), _described(version, about))
    return dict(sorted(found.items()))


def _described(version: str, about: metadata.Distribution) -> Distribution:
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


def locked(lock: str) -> Iterator[Requirement]:
    """The requirements of a lock file that apply on this machine."""
    for line in lock.replace("\\\n", " ").splitlines():
        try:
            requirement = Requirement(line.partition(" #")[0].partition(" --")[0].strip())
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate():
            yield requirement


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def misfits(lock: str, *, absent_too: bool) -> list[str]:
    """Each way in which what is installed is not what the lock says."""
    found = []
    for wanted in locked(lock):
        name = name_of(wanted)
        if (have := installed().get(name)) is None:
            found += [f"{name} is not installed"] if absent_too else []
        elif not wanted.specifier.contains(have.version, prereleases=True):
            found.append(f"{name} is {have.version}, not {str(wanted.specifier).lstrip('=')}")
    return found


def _lock_in(root: Path) -> str:
    return handwritten.read_text(root / LOCK, LOCK) if (root / LOCK).exists() else ""


def pins_in(root: Path) -> set[tuple[str, str]]:
    return {(name_of(each), str(each)) for each in locked(_lock_in(root))}


def warn_of_misfits(root: Path) -> None:
    if found := misfits(_lock_in(root), absent_too=False):
        progress.warn(f"the packages differ from {LOCK}: {in_brief(found)}")


def check_fits(root: Path) -> None:
    """Nobody reads a scheduled run's warnings. Pinfold's own extras say when they are missed."""
    own = map(Requirement, metadata.requires("pinfold") or ())
    optional = {f"{name_of(each)} is not installed" for each in own if each.marker}
    if found := [each for each in misfits(_lock_in(root), absent_too=True) if each not in optional]:
        raise UsageError(
            f"the bundle's {LOCK} does not fit this worker: {in_brief(found)}; install that lock "
            "here, or give the deployment a work pool that has it"
        )


def check_same(recorded: Environment, root: Path) -> None:
    """A run records one environment, so its workers must have that one, where the lock cares."""
    cared_for = {"pinfold", *map(name_of, locked(_lock_in(root)))}
    if found := since(recorded, cared_for):
        raise UsageError(
            f"the worker on {platform.node()} differs from the flow's process: {in_brief(found)}; "
            "install the same packages on both"
        )


def since(recorded: Environment, only: Collection[str] | None = None) -> list[str]:
    """Each way in which this environment is not a run's: in all, or in some packages alone."""
    now = current()
    changed = differences(recorded.distributions, now.distributions)
    found = [
        f"{name} was {old or 'absent'} and is {new or 'absent'}"
        for name, (old, new) in sorted(changed.items(), key=lambda pair: None in pair[1])
        if only is None or name in only
    ]
    if only is None and recorded.python != now.python:
        found.insert(0, f"Python was {recorded.python} and is {now.python}")
    if "pinfold" not in changed and recorded.pinfold:
        same = recorded.pinfold.sha256 == hashlib.sha256(own_wheel()).hexdigest()
        found += [] if same else ["pinfold is another build of the same version"]
    return found


def wheel_name(version: str) -> str:
    return f"pinfold-{version}-py3-none-any.whl"


@cache
def own_wheel() -> bytes:
    """The running Pinfold as a wheel, however it was installed. Equal files give equal bytes."""
    package, about = Path(pinfold.__file__).parent, metadata.distribution("pinfold")
    info = f"pinfold-{about.version}.dist-info"
    contents = {
        f"pinfold/{path.as_posix()}": (package / path).read_bytes()
        for path in sorted(
            file.relative_to(package) for file in package.rglob("*") if file.is_file()
        )
        if "__pycache__" not in path.parts and path.parts[0] != "templates"
    }
    headers = (about.read_text("METADATA") or "").partition("\n\n")[0]
    contents[f"{info}/METADATA"] = f"{headers}\n".encode()
    contents[f"{info}/entry_points.txt"] = (about.read_text("entry_points.txt") or "").encode()
    contents[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: pinfold\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [f"{name},sha256={_wheel_hash(data)},{len(data)}" for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in contents.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _wheel_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def in_brief(findings: list[str]) -> str:
    more = f", and {len(findings) - 3} more" if len(findings) > 3 else ""
    return ", ".join(findings[:3]) + more
