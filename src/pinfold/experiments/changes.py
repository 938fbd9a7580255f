"""The difference between two bundles, split into changes that can each be applied alone."""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pinfold import yaml_reader
from pinfold.artifacts.catalog import LOCK, path_of
from pinfold.bundles import diff, git
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import PARAMS, Project
from pinfold.environments import lockfile, overlays
from pinfold.errors import UsageError
from pinfold.experiments.factors import Factor
from pinfold.experiments.variants import Variant, join_sections, split_sections
from pinfold.records.bundles import BundleFile

Splitter = Callable[[str], Mapping[str, Any]]
"""Splits a file's text into named pieces."""
Sides = tuple[str, str]
"""A file's text in the good bundle, and in the bad."""

_GROUPS = ("rules", "checks")
_FROM_BAD = "taken from the bad bundle"


@dataclass(frozen=True)
class Change:
    factor: Factor
    paths: list[str]
    diff: str
    piece: Callable[[str], Any] = str
    """Extracts the changed piece from the text of `paths[0]`."""


@dataclass(frozen=True)
class Culprit:
    """A change that a bisection blamed, with the commit that made it, if one did."""

    factor: str
    path: str
    diff: str
    commit: str | None
    subject: str | None


def base_variant(good: Bundle, bad: Bundle) -> Variant:
    """The good bundle with the bad one's new files and packages, which nothing uses as yet."""
    variant, old = Variant(good), {file.path for file in good.manifest.files}
    for file in bad.manifest.files:
        if file.path not in old and not (_is_checked(file) or _is_generated(file)):
            variant.take(bad, file)
    before, after = (lockfile.read(each.root) for each in (good, bad))
    if before != after:
        variant.put(LOCK, _mix_locks(before, after, ()))
    return variant


def _is_checked(file: BundleFile) -> bool:
    # A build checks every agent and flow, used or not, so adding or removing one is a change.
    return file.kind == "agent" or file.path.startswith("flows/")


def _is_generated(file: BundleFile) -> bool:
    return file.is_frozen or file.path in lockfile.NAMES


def find_changes(good: Bundle, bad: Bundle, flow: str) -> list[Change]:
    old = {file.path: file for file in good.manifest.files}
    shown = {change.path: change for change in diff.compare(good, bad)}
    found: list[Change] = []
    for file in filter(_is_checked, [*good.manifest.files, *bad.manifest.files]):
        if (change := shown.get(file.path)) and change.change != "changed":
            found.append(_file_change(bad, file, change))
    rebuilt = (file for file in bad.manifest.files if old.get(file.path, file) != file)
    with_an_index = [pointer for file in rebuilt for pointer in _embedder_files(bad, file)]
    for file in bad.manifest.files:
        if old.get(file.path, file) == file or _is_generated(file):
            continue
        if split_changes := {"prompt": _prompt_changes, "policy": _policy_changes}.get(file.kind):
            a, b = (yaml_reader.read_text(each.root / file.path, file.path) for each in (good, bad))
            found += split_changes(file, (a, b))
        elif file.kind != "index-spec" and file not in with_an_index:
            found.append(_file_change(bad, file, shown[file.path]))
    return [*found, *_package_changes(good, bad), *_param_changes(good, bad, flow)]


def _embedder_files(bundle: Bundle, file: BundleFile) -> list[BundleFile]:
    """An index works only with the pointer that it was built with, so the two are one change."""
    name = bundle.catalog.indexes[file.name].model if file.kind == "index" else None
    return [each for each in bundle.manifest.files if (each.kind, each.name) == ("model", name)]


def _file_change(bad: Bundle, file: BundleFile, shown: diff.FileChange) -> Change:
    def take(variant: Variant) -> None:
        if shown.change == "removed":
            variant.drop(file.path)
        else:
            for each in [file, *_embedder_files(bad, file)]:
                variant.take(bad, each)

    name = f"{file.kind}:{file.name}"
    factor, paths, text = Factor(name, _FROM_BAD, take), [file.path], shown.diff
    if shown.documents is not None:
        paths = [bad.catalog.indexes[file.name].source, path_of("index-spec", file.name)]
        paths += [each.path for each in _embedder_files(bad, file)]
        listed = [f"documents {how}: {', '.join(ids[:20])}" for how, ids in shown.documents if ids]
        text = "\n".join(listed)
    return Change(factor, paths, text)


def _piece_changes(
    path: str, split: Splitter, sides: Sides, name: Callable[[str], str], apply: Callable[..., None]
) -> Iterator[Change]:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False)

    def piece(key: str, text: str) -> Any:
        return split(text).get(key)

    before, after = map(split, sides)
    for key in {**before, **after}:
        if before.get(key) != after.get(key):
            factor = Factor(name(key), _FROM_BAD, partial(apply, key, after))
            texts = (shown(side[key]) if key in side else "" for side in (before, after))
            yield Change(factor, [path], diff.unified(*texts), partial(piece, key))


def _prompt_changes(file: BundleFile, sides: Sides) -> Iterator[Change]:
    before, after = map(split_sections, sides)
    shared = before.keys() & after.keys()

    def split(text: str) -> dict[str, str]:
        # A section is the same whether or not a blank line follows it.
        found = {slug: each.rstrip() for slug, each in split_sections(text).items()}
        return found | {"(order)": "\n".join(slug for slug in found if slug in shared)}

    def apply(key: str, _: object, variant: Variant) -> None:
        taken = variant.notes.setdefault(file.path, {})
        taken[key] = True
        first, second = (after, before) if "(order)" in taken else (before, after)
        order = list(first)
        for place, slug in enumerate(second):
            if slug not in order:
                order.insert(order.index(list(second)[place - 1]) + 1, slug)
        mixed = {slug: (after if slug in taken else before).get(slug, "") for slug in order}
        variant.put(file.path, join_sections(mixed))

    name = f"prompt:{file.name}"
    return _piece_changes(file.path, split, sides, lambda key: f"{name}#{key}".rstrip("#"), apply)


def _policy_changes(file: BundleFile, sides: Sides) -> Iterator[Change]:
    def split(text: str) -> dict[str, Any]:
        data: Any = yaml_reader.parse(text, file.path).data
        rules = {f"{group} {k}": v for group in _GROUPS for k, v in data.pop(group, {}).items()}
        return rules | dict(data)

    def apply(key: str, after: Mapping[str, Any], variant: Variant) -> None:
        with variant.editing(file.path) as data:
            group, _, last = key.rpartition(" ")
            _copy_key(data.setdefault(group, {}) if group else data, last, after, key)

    def name(key: str) -> str:
        group, _, last = key.rpartition(" ")
        return f"{'rule' if group else 'policy'}:{file.name}.{last}"

    return _piece_changes(file.path, split, sides, name, apply)


def _package_changes(good: Bundle, bad: Bundle) -> Iterator[Change]:
    """A change for each package that the bad lock has at another version, or has dropped."""
    before, after = (lockfile.read(each.root) for each in (good, bad))

    def apply(name: str, variant: Variant) -> None:
        taken = variant.notes.setdefault(LOCK, {})
        taken[name] = True
        variant.put(LOCK, _mix_locks(before, after, taken))

    def pinned(name: str, lock: lockfile.Lock) -> str:
        return "".join(f"{name} {pin.wanted}\n" for pin in lock.pins if pin.name == name)

    def piece(name: str, text: str) -> str:
        return pinned(name, lockfile.parse(text, after.name))

    for name in sorted(before.names):
        if (old := pinned(name, before)) != (new := pinned(name, after)):
            factor = Factor(f"package:{name}", _FROM_BAD, partial(apply, name))
            if not overlays.enabled():
                factor = Factor(factor.name, "--env current uses the installed packages", None)
            yield Change(factor, [after.name], diff.unified(old, new), partial(piece, name))


def _mix_locks(good: lockfile.Lock, bad: lockfile.Lock, taken: Container[str]) -> str:
    """The good lock, with the bad one's pins for the packages that are taken or new."""
    old = good.names
    pins = [pin for pin in good.pins if pin.name not in taken]
    pins += [pin for pin in bad.pins if pin.name in taken or pin.name not in old]
    return "\n".join([*dict.fromkeys([*good.options, *bad.options]), *(pin.line for pin in pins)])


def _param_changes(good: Bundle, bad: Bundle, flow: str) -> Iterator[Change]:
    def split(text: str) -> dict[str, Any]:
        data: Any = yaml_reader.parse(text, PARAMS).data
        return dict(data.get(flow, {}).get("params") or {})

    def apply(key: str, after: Mapping[str, Any], variant: Variant) -> None:
        _copy_key(variant.params.setdefault(f"{flow}.params", {}), key, after, key)

    before, after = (
        json.dumps({flow: {"params": each.manifest.flow_params(flow)}}) for each in (good, bad)
    )
    return _piece_changes(PARAMS, split, (before, after), lambda key: f"param:{key}", apply)


def _copy_key(target: dict[str, Any], name: str, source: Mapping[str, Any], key: str) -> None:
    if key in source:
        target[name] = source[key]
    else:
        target.pop(name, None)


def blame(project: Project, change: Change, good: str | None, bad: str | None) -> Culprit:
    """Find the last commit between the two that altered this very piece."""
    culprit = partial(Culprit, change.factor.name, change.paths[0], change.diff)
    if not (good and bad):
        return culprit(None, None)

    def piece_at(commit: str) -> Any:
        text = git.text_at(project.root, commit, change.paths[0])
        try:
            return text and change.piece(yaml_reader.decode(f"{text}\n".encode(), commit))
        except (UsageError, AttributeError):
            return None

    paths = [path + ending for path in change.paths for ending in ("", ".dvc")]
    span = f"{good}..{bad}"
    log = git.try_run(project.root, "log", "--no-merges", "--format=%H %s", span, "--", *paths)
    for commit, _, subject in (line.partition(" ") for line in (log or "").splitlines()):
        whole = change.piece is str or git.text_at(project.root, commit, change.paths[0]) is None
        if whole or piece_at(commit) != piece_at(f"{commit}^"):
            return culprit(commit, subject)
    return culprit(None, None)
