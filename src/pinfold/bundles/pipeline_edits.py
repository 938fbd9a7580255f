"""Small edits to the text of dvc.yaml, which keep its comments and layout.

Each tries the likely places in turn, and takes the one that parses to exactly the data intended.
"""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pinfold import yaml_reader
from pinfold.errors import UsageError


def parse(text: str) -> Any:
    return yaml_reader.parse(text.replace("\r\n", "\n").lstrip("\ufeff"), "dvc.yaml").data


def set_always_changed(text: str, stage: str) -> str | None:
    """None where the stage sets it already, or is not written out as a block of its own."""
    wanted = parse(text)
    definition = wanted["stages"].get(stage)
    if definition is None or "always_changed" in definition:
        return None
    definition["always_changed"] = True
    opening = rf"^ +{re.escape(stage)}:[ \t]*(?:#.*?)?(\r?\n)(?=(?:\s*#.*\n)*\s*?^( +)\S)"
    edits = (
        f"{text[: each.end()]}{each[2]}always_changed: true{each[1]}{text[each.end() :]}"
        for each in re.finditer(opening, text, re.MULTILINE)
    )
    return _that_parses_to(wanted, edits)


def replace_dep(text: str, stage: str, dep: str, paths: Sequence[str]) -> str | None:
    """None where the stage does not list the dep in so many words."""
    wanted = parse(text)
    deps = [each.rstrip("/") for each in wanted["stages"].get(stage, {}).get("deps", ())]
    if dep not in deps or not paths:
        return None
    place = deps.index(dep)
    wanted["stages"][stage]["deps"][place : place + 1] = paths
    newline = "\r\n" if "\r\n" in text else "\n"
    edits = []
    for each in re.finditer(rf"""(^ *- +)?(["']?){re.escape(dep)}/?\2""", text, re.MULTILINE):
        lead = each[1] or ""
        listed = (newline + lead if lead else ", ").join(map(scalar, paths))
        edits.append(f"{text[: each.start()]}{lead}{listed}{text[each.end() :]}")
    return _that_parses_to(wanted, edits)


def scalar(path: str) -> str:
    return path if re.fullmatch(r"[A-Za-z_][\w./-]*", path) else json.dumps(path)


def _that_parses_to(wanted: Any, texts: Iterable[str]) -> str | None:
    for text in texts:
        with suppress(UsageError):
            if parse(text) == wanted:
                return text
    return None
