"""The difference between two bundles, cut into the smallest changes that can be made apart."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pinfold import yaml_reader
from pinfold.artifacts.catalog import path_of
from pinfold.bundles import diff, git
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import PARAMS, Project
from pinfold.errors import UsageError
from pinfold.experiments import sections
from pinfold.experiments.factors import Factor
from pinfold.experiments.variants import Variant
from pinfold.records.bundles import FROZEN, File

Pieces = Callable[[str], Mapping[str, Any]]
"""Cuts a file's text into named pieces."""

_GROUPS = ("rules", "checks")


@dataclass(frozen=True)
class Change:
    factor: Factor
    paths: list[str]
    diff: str
    piece: Callable[[str], Any] = str
    """What this change is about, from the text of `paths[0]`."""


def common_ground(good: Bundle, bad: Bundle) -> Variant:
    """The good bundle with the bad one's new files, which do nothing until a change names them."""
    variant, old = Variant(good), {file.path for file in good.manifest.files}
    for file in bad.manifest.files:
        if file.path not in old and not (_is_checked(file) or file.path.startswith(f"{FROZEN}/")):
            variant.take(bad, file)
    return variant


def _is_checked(file: File) -> bool:
    """A build checks every agent and flow, used or not, so adding or removing one is a change."""
    return file.kind == "agent" or file.path.startswith("flows/")


def between(good: Bundle, bad: Bundle, flow: str) -> list[Change]:
    old = {file.path: file for file in good.manifest.files}
    shown = {change.path: change for change in diff.compare(good, bad)}
    found: list[Change] = []
    for file in filter(_is_checked, [*good.manifest.files, *bad.manifest.files]):
        if (change := shown.get(file.path)) and change.change != "changed":
            found.append(_whole(bad, file, change))
    for file in bad.manifest.files:
        if old.get(file.path, file) == file or file.path.startswith(f"{FROZEN}/"):
            continue
        if file.kind == "prompt":
            found += _prompt(good, bad, file)
        elif file.kind == "policy":
            found += _policy(good, bad, file)
        elif file.kind != "index-spec":
            found.append(_whole(bad, file, shown[file.path]))
    return [*found, *_params(good, bad, flow)]


def _text(bundle: Bundle, path: str) -> str:
    return yaml_reader.read_text(bundle.root / path, path)


def _whole(bad: Bundle, file: File, shown: diff.Change) -> Change:
    def take(variant: Variant) -> None:
        if shown.change == "removed":
            variant.drop(file.path)
        else:
            variant.take(bad, file)

    name = f"{file.kind}:{file.name}"
    if file.kind == "lock":
        return Change(
            Factor(name, "all trials use the packages installed here", None),
            [file.path],
            shown.diff,
        )
    if shown.documents is None:
        return Change(Factor(name, "taken from the bad bundle", take), [file.path], shown.diff)
    paths = [bad.catalog.indexes[file.name].source, path_of("index-spec", file.name)]
    listed = [f"documents {how}: {', '.join(ids[:20])}" for how, ids in shown.documents if ids]
    return Change(Factor(name, "taken from the bad bundle", take), paths, "\n".join(listed))


def _pieces(
    path: str,
    cut: Pieces,
    sides: tuple[str, str],
    name: Callable[[str], str],
    apply: Callable[..., None],
) -> Iterator[Change]:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False)

    def piece(key: str, text: str) -> Any:
        return cut(text).get(key)

    before, after = map(cut, sides)
    for key in {**before, **after}:
        if before.get(key) != after.get(key):
            factor = Factor(name(key), "taken from the bad bundle", partial(apply, key, after))
            texts = (shown(side[key]) if key in side else "" for side in (before, after))
            yield Change(factor, [path], diff.unified(*texts), partial(piece, key))


def _prompt(good: Bundle, bad: Bundle, file: File) -> Iterator[Change]:
    sides = _text(good, file.path), _text(bad, file.path)
    before, after = map(sections.split, sides)
    shared = [
        [slug for slug in one if slug in other] for one, other in ((before, after), (after, before))
    ]

    def cut(text: str) -> dict[str, str]:
        """A section is the same whether or not a blank line parts it from the next."""
        found = {slug: each.rstrip() for slug, each in sections.split(text).items()}
        return found | {"(order)": "\n".join(slug for slug in found if slug in shared[0])}

    def apply(key: str, _: object, variant: Variant) -> None:
        taken = variant.notes.setdefault(file.path, {})
        taken[key] = True
        first, second = (after, before) if "(order)" in taken else (before, after)
        order = list(first)
        for place, slug in enumerate(second):
            if slug not in order:
                order.insert(order.index(list(second)[place - 1]) + 1, slug)
        mixed = {slug: (after if slug in taken else before).get(slug, "") for slug in order}
        variant.put(file.path, sections.join(mixed))

    return _pieces(
        file.path, cut, sides, lambda key: f"prompt:{file.name}#{key}".rstrip("#"), apply
    )


def _policy(good: Bundle, bad: Bundle, file: File) -> Iterator[Change]:
    def cut(text: str) -> dict[str, Any]:
        data: Any = yaml_reader.parse(text, file.path).data
        rules = {
            f"{group} {name}": each
            for group in _GROUPS
            for name, each in data.pop(group, {}).items()
        }
        return rules | dict(data)

    def apply(key: str, after: Mapping[str, Any], variant: Variant) -> None:
        with variant.editing(file.path) as data:
            group, _, last = key.rpartition(" ")
            _assign(data.setdefault(group, {}) if group else data, last, after, key)

    def name(key: str) -> str:
        group, _, last = key.rpartition(" ")
        return f"{'rule' if group else 'policy'}:{file.name}.{last}"

    return _pieces(file.path, cut, (_text(good, file.path), _text(bad, file.path)), name, apply)


def _params(good: Bundle, bad: Bundle, flow: str) -> Iterator[Change]:
    def cut(text: str) -> dict[str, Any]:
        data: Any = yaml_reader.parse(text, PARAMS).data
        return dict(data.get(flow, {}).get("params") or {})

    def apply(key: str, after: Mapping[str, Any], variant: Variant) -> None:
        _assign(variant.params.setdefault(f"{flow}.params", {}), key, after, key)

    before, after = (
        json.dumps({flow: {"params": each.manifest.flow_params(flow)}}) for each in (good, bad)
    )
    return _pieces(PARAMS, cut, (before, after), lambda key: f"param:{key}", apply)


def _assign(target: dict[str, Any], name: str, source: Mapping[str, Any], key: str) -> None:
    if key in source:
        target[name] = source[key]
    else:
        target.pop(name, None)


def commit_of(
    project: Project, change: Change, good: str | None, bad: str | None
) -> tuple[str, str] | None:
    """The last commit between the two that altered this very piece, and its subject."""
    if not (good and bad):
        return None

    def piece_at(commit: str) -> Any:
        text = git.text_at(project.root, commit, change.paths[0])
        try:
            return text and change.piece(yaml_reader.decode(f"{text}\n".encode(), commit))
        except (UsageError, AttributeError):
            return None

    paths = [path + ending for path in change.paths for ending in ("", ".dvc")]
    log = git.ask(
        project.root, "log", "--no-merges", "--format=%H %s", f"{good}..{bad}", "--", *paths
    )
    for commit, _, subject in (line.partition(" ") for line in (log or "").splitlines()):
        whole = change.piece is str or git.text_at(project.root, commit, change.paths[0]) is None
        if whole or piece_at(commit) != piece_at(f"{commit}^"):
            return commit, subject
    return None
