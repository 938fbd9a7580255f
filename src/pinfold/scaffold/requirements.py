"""A new project's requirements, pinned to the versions that are installed now."""

from collections.abc import Iterable
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pinfold.environments import snapshot
from pinfold.errors import UsageError

_EXTRA = "local"


def pinfold_requirement() -> str:
    """Pinfold by URL. It is on no index, so its bare name could find someone else's package."""
    url = snapshot.installed()["pinfold"].url
    if url is None:
        raise UsageError(
            "cannot tell where Pinfold was installed from, so a project cannot depend "
            "on it; install it by the path of its wheel or clone, or by its git URL"
        )
    return f"pinfold[{_EXTRA}] @ {url}"


def pin_installed() -> tuple[list[str], list[str]]:
    """Pins for Pinfold's installed dependencies, and requirements for those not installed."""
    found: set[str] = set()
    lacking: set[str] = set()
    seen: set[tuple[str, str]] = set()

    def visit(name: str, extras: Iterable[str]) -> None:
        for extra in {"", *extras}:
            if (name, extra) in seen:
                continue
            seen.add((name, extra))
            for wanted in map(Requirement, metadata.requires(name) or ()):
                if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
                    continue
                needed = canonicalize_name(wanted.name)
                if (have := snapshot.installed().get(needed)) is None:
                    lacking.add(f"{needed}{wanted.specifier}")
                    continue
                if needed != "pinfold":
                    found.add(f"{needed}=={have.version}")
                visit(needed, wanted.extras)

    visit("pinfold", [_EXTRA])
    return sorted(found), sorted(lacking)
