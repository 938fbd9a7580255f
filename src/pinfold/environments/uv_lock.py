"""Translating `uv.lock` to pip's format. `uv export` would need the project, and not its bundle."""

import tomllib
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, urlsplit

from packaging.markers import Marker

from pinfold.errors import UsageError

NAME = "uv.lock"
_FORMAT = 1

_Package = dict[str, Any]


def as_requirements(text: str) -> str:
    """What the project needs on this machine, without its extras and dependency groups."""
    try:
        lock = tomllib.loads(text)
        if lock["version"] != _FORMAT:
            raise UsageError(f"{NAME} has format {lock['version']}; upgrade Pinfold")
        needed = _needed(lock.get("package", []))
        return "\n".join(dict.fromkeys(line for each in needed for line in _lines(each)))
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{NAME} cannot be read ({error}); write it again: uv lock") from None


def _needed(packages: list[_Package]) -> Iterator[_Package]:
    def is_project(package: _Package) -> bool:
        return "." in (package["source"].get("editable"), package["source"].get("virtual"))

    def find(edge: dict[str, Any]) -> _Package:
        # An edge has a version and a source only where the lock has several of that name.
        keys = edge.keys() & {"name", "version", "source"}
        [found] = (each for each in packages if all(each.get(key) == edge[key] for key in keys))
        return found

    # A workspace with no project at its root has only members.
    roots = list(filter(is_project, packages)) or [p for p in packages if "metadata" in p]
    waiting, seen = [(each, "") for each in roots], set()
    while waiting:
        package, extra = waiting.pop()
        if (package["name"], extra) in seen:
            continue
        seen.add((package["name"], extra))
        yield package
        optional = package.get("optional-dependencies", {})
        for edge in optional.get(extra, []) if extra else package.get("dependencies", []):
            if "marker" not in edge or Marker(edge["marker"]).evaluate():
                waiting += [(find(edge), each) for each in ["", *edge.get("extra", [])]]


def _lines(package: _Package) -> Iterator[str]:
    name, source = package["name"], package["source"]
    files = [*package.get("wheels", []), package.get("sdist", {})]
    hashes = "".join(f" --hash={file['hash']}" for file in files if "hash" in file)
    if index := source.get("registry"):
        yield f"--extra-index-url {index}" if "://" in index else f"--find-links {index}"
        yield f"{name}=={package['version']}{hashes}"
    elif repository := source.get("git"):
        url = urlsplit(repository)
        inside = "".join(f"#subdirectory={d}" for d in parse_qs(url.query).get("subdirectory", []))
        yield f"{name} @ git+{url.scheme}://{url.netloc}{url.path}@{url.fragment}{inside}"
    elif place := source.get("url") or source.get("path"):
        inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        yield f"{name} @ {place}{inside}{hashes}"
