"""Rendering a template as one self-contained page, which may fetch nothing."""

import base64
import hashlib
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from pinfold import credentials
from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.records.releases import Release
from pinfold.report import charts, formatting
from pinfold.report.attachments import without_content
from pinfold.report.calls import passages

OVERVIEW = "index.html"


def file_name(kind: str, identifier: str) -> str:
    return f"{kind}-{identifier}.html"


def release_id(release: Release) -> str:
    return f"{release.flow}.{release.channel}.{release.number}"


@dataclass(frozen=True)
class PageLinks:
    """A page's file name and the pages that it may link to. A lone page has neither."""

    name: str | None = None
    targets: Collection[str] = ()

    def to(self, kind: str, identifier: str | None) -> str | None:
        name = file_name(kind, identifier or "")
        return name if name in self.targets else None


class _Asset(NamedTuple):
    text: Markup
    hash: str
    """Listed in the Content-Security-Policy, which then allows this text and no other."""


def render(template: str, links: PageLinks, /, **context: Any) -> str:
    return _templates().get_template(template).render(links=links, made=now(), **context)


def macro(template: str, name: str) -> Any:
    return getattr(_templates().get_template(template).module, name)


def _redacted(value: object) -> object:
    """A run's input, and all that an earlier Pinfold stored, has credentials as they came."""
    return credentials.redact(value) if type(value) is str else value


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
        finalize=_redacted,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(asset=_asset, axes=charts, overview=OVERVIEW)
    filters = inspect.getmembers(formatting, inspect.isfunction)
    environment.filters.update(filters, counted=counted, passages=passages, release_id=release_id)
    environment.filters.update(without_content=without_content)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return environment
