"""The files, documents and params that differ between two bundles."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import JsonValue

from pinfold import hashes, retrieval
from pinfold.bundles.bundle import Bundle
from pinfold.records.bundles import File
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
        _file_change(before.root, old.get(path), after.root, new.get(path))
        for path in sorted({*old, *new})
        if old.get(path) != new.get(path)
    ]
    return [*changes, *_param_changes("", before.manifest.params, after.manifest.params)]


def _change_type(in_old: object, in_new: object) -> Literal["added", "removed", "changed"]:
    return "changed" if in_old and in_new else "added" if in_new else "removed"


def _file_change(old_root: Path, old: File | None, new_root: Path, new: File | None) -> FileChange:
    file = new or old
    assert file
    paths = [old_root / old.path if old else None, new_root / new.path if new else None]
    detail: dict[str, Any]
    if file.kind == "index":
        detail = {"documents": _diff_documents(*map(_document_hashes, paths))}
    else:
        detail = {"diff": _text_diff(*map(_read_text, paths))}
    return FileChange(
        kind=file.kind,
        name=file.name,
        path=file.project_path,
        change=_change_type(old, new),
        **detail,
    )


def _read_text(path: Path | None) -> str | None:
    if path is None:
        return ""
    if path.stat().st_size > _TEXT_BYTES or b"\0" in (data := path.read_bytes()):
        return None
    return data.decode("utf-8-sig", errors="replace")


def _text_diff(old: str | None, new: str | None) -> str:
    if old is None or new is None:
        return "(too large to show, or not text)"
    return unified(old, new) or "(only line ends or the encoding differ)"


def unified(old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=2)
    return "\n".join(list(lines)[2:])


def _document_hashes(path: Path | None) -> dict[str, str]:
    documents = retrieval.Index(path).documents() if path else ()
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
