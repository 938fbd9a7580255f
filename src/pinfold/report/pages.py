"""A template made into one self-contained page, which may fetch nothing."""

import base64
import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.records.releases import Release
from pinfold.report import axes, figures

OVERVIEW = "index.html"


def name_of(kind: str, identifier: str) -> str:
    return f"{kind}-{identifier}.html"


def release_id(release: Release) -> str:
    return f"{release.flow}.{release.channel}.{release.number}"


@dataclass(frozen=True)
class Place:
    """Where a page lies among others. One that stands alone has no name, and links nowhere."""

    name: str | None = None
    neighbours: Collection[str] = ()

    def link(self, kind: str, identifier: str | None) -> str | None:
        name = name_of(kind, identifier or "")
        return name if name in self.neighbours else None


class _Asset(NamedTuple):
    text: Markup
    hash: str
    """By which the Content-Security-Policy allows this text, and no other, to take effect."""


def render(template: str, place: Place, /, **context: Any) -> str:
    return _templates().get_template(template).render(place=place, made=now(), **context)


def macro(template: str, name: str) -> Any:
    return getattr(_templates().get_template(template).module, name)


@cache
def _asset(name: str) -> _Asset:
    text = (resources.files(__package__) / "assets" / name).read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return _Asset(Markup(text), f"sha256-{digest}")


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pinfold.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(asset=_asset, axes=axes, overview=OVERVIEW)
    environment.filters.update(
        clipped=figures.clipped,
        counted=counted,
        duration=figures.duration,
        fate=figures.fate,
        money=figures.money,
        number=figures.number,
        percent=figures.percent,
        plain=figures.plain,
        points=figures.points,
        release_id=release_id,
        when=figures.when,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return environment
