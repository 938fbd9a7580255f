"""The files, documents and params that differ between two bundles."""

import difflib
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Literal

from pydantic import JsonValue

from pinfold import hashes, retrieval, yaml_reader
from pinfold.bundles.bundle import Bundle
from pinfold.errors import UsageError
from pinfold.records.bundles import BundleFile
from pinfold.records.encoding import Part, dumps

_TEXT_BYTES = 1 << 20


class Documents(Part):
    added: list[str]
    dropped: list[str]
    edited: list[str]


class FileChange(Part):
    kind: str
    """A kind of file in a bundle, or `param`."""
    name: str
    path: str
    change: Literal["added", "removed", "changed"]
    diff: str = ""
    documents: Documents | None = None


def compare(before: Bundle, after: Bundle) -> list[FileChange]:
    old, new = ({file.path: file for file in each.manifest.files} for each in (before, after))
    changes = [
        _file_change(before, old.get(path), after, new.get(path))
        for path in sorted({*old, *new})
        if old.get(path) != new.get(path)
    ]
    return [*changes, *_param_changes("", before.manifest.params, after.manifest.params)]


def _change_type(in_old: object, in_new: object) -> Literal["added", "removed", "changed"]:
    return "changed" if in_old and in_new else "added" if in_new else "removed"


def _file_change(
    before: Bundle, old: BundleFile | None, after: Bundle, new: BundleFile | None
) -> FileChange:
    file = new or old
    assert file
    entry = partial(FileChange, kind=file.kind, name=file.name, path=file.project_path)
    if file.kind == "index":
        documents = _diff_documents(_document_hashes(before, old), _document_hashes(after, new))
        return entry(change=_change_type(old, new), documents=documents)
    diff = _text_diff(_read_text(before, old), _read_text(after, new))
    return entry(change=_change_type(old, new), diff=diff)


def _read_text(bundle: Bundle, file: BundleFile | None) -> str | None:
    if file is None:
        return ""
    if file.size > _TEXT_BYTES:
        return None
    data = (bundle.root / file.path).read_bytes()
    # An artifact is shown as a run reads it. Only the project knows how its other files are read.
    if file.kind not in ("code", "data"):
        with suppress(UsageError):
            return yaml_reader.decode(data, file.path)
    return None if b"\0" in data else data.decode("utf-8-sig", errors="replace")


def _text_diff(old: str | None, new: str | None) -> str:
    if old is None or new is None:
        return "(too large to show, or not text)"
    return unified(old, new) or "(only line ends or the encoding differ)"


def unified(old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=2)
    return "\n".join(list(lines)[2:])


def _document_hashes(bundle: Bundle, file: BundleFile | None) -> dict[str, str]:
    documents = retrieval.Index(bundle.root / file.path).documents() if file else ()
    return {str(each["id"]): hashes.digest(each) for each in documents}


def _diff_documents(old: dict[str, str], new: dict[str, str]) -> Documents:
    return Documents(
        added=[each for each in new if each not in old],
        dropped=[each for each in old if each not in new],
        edited=[each for each in new if each in old and old[each] != new[each]],
    )


def _param_changes(
    prefix: str, old: dict[str, JsonValue], new: dict[str, JsonValue]
) -> Iterator[FileChange]:
    def shown(side: dict[str, JsonValue], key: str) -> str:
        return json.dumps(side[key], indent=1, ensure_ascii=False) if key in side else ""

    for key in {**old, **new}:
        before, after, name = old.get(key), new.get(key), prefix + key
        if (key in old) == (key in new) and dumps(before) == dumps(after):
            continue
        # Equal mappings that still differ are in another order, which a prompt may show.
        if isinstance(before, dict) and isinstance(after, dict) and before != after:
            yield from _param_changes(f"{name}.", before, after)
        else:
            lines = unified(shown(old, key), shown(new, key)).splitlines()
            yield FileChange(
                kind="param",
                name=name,
                path="params.yaml",
                change=_change_type(key in old, key in new),
                diff="\n".join(line for line in lines if not line.startswith("@@")),
            )
