"""Reading a bundle's lock: `requirements.lock` in pip's format, or else `uv.lock`."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pinfold import yaml_reader
from pinfold.artifacts.catalog import LOCK
from pinfold.environments import uv_lock
from pinfold.records.runs import Distribution

NAMES = (LOCK, uv_lock.NAME)
"""Where a bundle has both, the first is its lock."""
ARCHIVES = (".whl", ".tar.gz", ".zip")

_SOURCE_OPTION = re.compile(
    r"-[if]|--((extra-)?index-url|no-index|find-links|trusted-host|(no|only)-binary)\b"
)
_ARCHIVE_NAME = re.compile(r"(?P<name>.+?)-(?P<version>\d[^-]*)(-.+\.whl|\.tar\.gz|\.zip)")


@dataclass(frozen=True)
class Pin:
    """One requirement of a lock."""

    name: str
    requirement: Requirement
    line: str
    """As uv is given it, with any hashes. It may hold a login, so it is never shown."""

    @property
    def version(self) -> str | None:
        """The one version that it allows, if it names one."""
        if archive := _archive_name(self.requirement.url or ""):
            return archive["version"]
        exact = (each for each in self.requirement.specifier if each.operator in ("==", "==="))
        return next((each.version for each in exact if "*" not in each.version), None)

    @property
    def is_moving(self) -> bool:
        """Whether it names a repository, but no commit of it."""
        url = urlsplit(self.requirement.url or "")
        return "+" in url.scheme and not re.search(r"@[0-9a-f]{40}$", url.path)

    @property
    def wanted(self) -> str:
        """What it asks for, in words that are safe to show."""
        if self.requirement.url:
            return self.version or PurePosixPath(urlsplit(self.requirement.url).path).name
        return str(self.requirement.specifier).lstrip("=")

    def accepts(self, have: Distribution) -> bool:
        if not (url := self.requirement.url):
            return self.requirement.specifier.contains(have.version, prereleases=True)
        if self.version:
            return have.version == self.version
        path, origin = urlsplit(url).path, urlsplit(have.url or "").path
        # For a repository, this compares the commit.
        return (
            PurePosixPath(origin).name.rpartition("@")[2]
            == (PurePosixPath(path).name.rpartition("@")[2])
        )


@dataclass(frozen=True)
class Lock:
    """What a lock asks of this machine. Pinfold and local folders are not among its pins."""

    name: str
    pins: list[Pin]
    options: list[str]
    """The lines that say where packages are found."""
    unread: list[str]
    """The first word of each line that is neither, such as `-r`."""

    @property
    def names(self) -> set[str]:
        return {pin.name for pin in self.pins}

    def versions(self, installed: Mapping[str, Distribution]) -> dict[str, str]:
        """The versions that its packages have among these."""
        return {name: installed[name].version for name in sorted(self.names & installed.keys())}


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def read(root: Path, among: Container[str] = NAMES) -> Lock:
    """The lock in a folder, which is empty if there is none. Only the files `among` count."""
    for name in NAMES:
        if name in among and (root / name).exists():
            return parse(yaml_reader.read_text(root / name, name), name)
    return parse("", LOCK)


def parse(text: str, name: str) -> Lock:
    lock = Lock(name, [], [], [])
    listing = uv_lock.as_requirements(text) if name == uv_lock.NAME else text
    for written in re.sub(r"\\\r?\n", " ", listing).splitlines():
        line = " ".join(re.sub(r"(^|\s)#.*", "", written).split())
        if _SOURCE_OPTION.match(line):
            lock.options.append(line)
        elif requirement := _requirement(line):
            applies = not requirement.marker or requirement.marker.evaluate()
            own = name_of(requirement) == "pinfold" or _is_folder(requirement.url or "")
            if applies and not own:
                lock.pins.append(Pin(name_of(requirement), requirement, line))
        elif line and not _is_folder(line.removeprefix("-e ")):
            lock.unread.append(re.split(r"[\s:]", line)[0])
    return lock


def _requirement(line: str) -> Requirement | None:
    text = line.partition(" --")[0]
    place = text.partition(" ")[0]
    if archive := _archive_name(place):  # A bare path or URL, whose file names the package.
        text = f"{archive['name']} @ {text}"
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def _archive_name(place: str) -> re.Match[str] | None:
    return _ARCHIVE_NAME.fullmatch(PurePosixPath(unquote(urlsplit(place).path)).name)


def _is_folder(place: str) -> bool:
    """A folder's code has no version to restore. The project's own comes from the bundle."""
    return place.startswith(("file:", ".", "/")) and not urlsplit(place).path.endswith(ARCHIVES)


def pins_in(root: Path) -> set[tuple[str, str]]:
    return {(pin.name, str(pin.requirement)) for pin in read(root).pins}
