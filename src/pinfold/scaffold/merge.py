"""Merging a template's lines into an existing file, without changing any line of it."""

import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pinfold import yaml_reader
from pinfold.errors import UsageError

PROJECT_FOLDERS = ("artifacts", "data", "evals", "flows", "tasks")


def merge_file(path: str, theirs: bytes, ours: bytes) -> bytes | None:
    """The user's file with the template's missing lines added, or None to leave it unchanged."""
    if path not in _MERGERS:
        return None
    try:
        text = theirs.decode().replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8, so cannot be extended; save it as UTF-8") from None
    ended = text if text.endswith("\n") or not text else f"{text}\n"
    result = _MERGERS[path](path, ended, ours.decode())
    if result == ended:
        return None
    return result.replace("\n", "\r\n" if b"\r\n" in theirs else "\n").encode()


def add_stages(theirs: bytes, stages: str) -> bytes:
    """dvc.yaml with these stages after its last."""
    text = theirs.decode().replace("\r\n", "\n").removesuffix("\n") + "\n"
    result = _append_entries("dvc.yaml", text, "stages", stages)
    return result.replace("\n", "\r\n" if b"\r\n" in theirs else "\n").encode()


def _merge_patterns(path: str, theirs: str, ours: str) -> str:
    missing = [line for line in ours.splitlines() if line not in theirs.splitlines()]
    return theirs + "".join(f"{line}\n" for line in missing if line and not line.startswith("#"))


def _merge_attributes(path: str, theirs: str, ours: str) -> str:
    # The template's rule is for every file, which would renormalise a whole repository.
    scoped = "".join(f"{folder}/** text=auto eol=lf\n" for folder in PROJECT_FOLDERS)
    # A PDF can look like text to git, and has byte offsets that other line endings would break.
    scoped += "data/**/*.pdf binary\n"
    return theirs if ours in theirs else _merge_patterns(path, theirs, scoped)


def _merge_params(path: str, theirs: str, ours: str) -> str:
    [flow] = _parse_mapping(path, ours)
    if flow in _parse_mapping(path, theirs):
        return theirs
    body = re.sub(r"\A# yaml-language-server:.*\n", "", ours)
    return _verify_merge(path, theirs, f"{theirs}\n{body}")


def _merge_stages(path: str, theirs: str, ours: str) -> str:
    if "pinfold build bundle" in theirs:
        return theirs
    stages = _block(ours, "stages")
    for name in _parse_mapping(path, theirs).get("stages") or ():
        stages = re.sub(rf"^{re.escape(name)}:", f"pinfold-{name}:", stages, flags=re.MULTILINE)
    return _append_entries(path, theirs, "stages", stages)


def _merge_deployments(path: str, theirs: str, ours: str) -> str:
    if "pinfold.pull" in theirs:
        return theirs
    entries = _block(ours, "deployments")
    # Each gets its own pull step, since the file's is theirs.
    entries = re.sub(r"(?m)^(- name: .*\n)", r"\1  pull: [pinfold.pull: {}]\n", entries)
    return _append_entries(path, theirs, "deployments", entries)


def _parse_mapping(path: str, text: str) -> dict[str, Any]:
    data = yaml_reader.parse(text, path).data
    if not isinstance(data, dict):
        raise UsageError(f"{path} must be a mapping of keys to values; fix it first")
    return data


def _block(text: str, key: str) -> str:
    """The dedented entries under `key`, which is a template's last top-level key."""
    return textwrap.dedent(text.partition(f"{key}:\n")[2])


def _append_entries(path: str, theirs: str, key: str, entries: str) -> str:
    """Append `entries` under a top-level key, indented like those that are there."""
    found = re.search(rf"^\ufeff?{key}:[ \t]*(#.*)?\n((?:(?:[ #-].*)?\n)*)", theirs, re.MULTILINE)
    if found is None:
        return _verify_merge(path, theirs, f"{theirs}\n{key}:\n{textwrap.indent(entries, '  ')}")
    first = re.search(r"^( *)[^\s#]", found[2], re.MULTILINE)
    indented = textwrap.indent(entries, first[1] if first else "  ")
    end = found.start(2) + len(re.sub(r"(?:^(?:#.*)?\n)*\Z", "", found[2], flags=re.MULTILINE))
    return _verify_merge(path, theirs, f"{theirs[:end]}\n{indented}{theirs[end:]}")


def _verify_merge(path: str, theirs: str, result: str) -> str:
    """Return `result` if it is valid YAML that still has all of the user's data."""

    def contains(whole: Any, part: Any) -> bool:
        if isinstance(part, dict) and isinstance(whole, dict):
            return all(key in whole and contains(whole[key], each) for key, each in part.items())
        if isinstance(part, list) and isinstance(whole, list):
            return whole[: len(part)] == part
        return part is None or bool(whole == part)

    before = _parse_mapping(path, theirs)
    with suppress(UsageError):
        if contains(_parse_mapping(path, result), before):
            return result
    raise UsageError(
        f"{path} is laid out so that lines cannot be added to it; write it in block style, with "
        "no {…} or […] at the top, or give Pinfold a subfolder: pinfold init agents"
    )


_MERGERS: dict[str, Callable[[str, str, str], str]] = {
    ".gitignore": _merge_patterns,
    ".dvcignore": _merge_patterns,
    ".gitattributes": _merge_attributes,
    "params.yaml": _merge_params,
    "dvc.yaml": _merge_stages,
    "prefect.yaml": _merge_deployments,
}
