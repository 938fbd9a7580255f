"""Adding a template's lines to a file that a repository already has. No line of it is changed."""

import re
import textwrap
from collections.abc import Callable
from typing import Any

from pinfold import yaml_reader
from pinfold.errors import UsageError

_OUR_FOLDERS = ("artifacts", "data", "evals", "flows", "tasks")


def joined(path: str, theirs: bytes, ours: bytes) -> bytes | None:
    """Their file with what it lacks, or None where it is to be left as it is."""
    if path not in _JOINERS:
        return None
    try:
        text = theirs.decode().replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UsageError(
            f"{path} is not UTF-8, so nothing can be added to it; save it so"
        ) from None
    ended = text if text.endswith("\n") or not text else f"{text}\n"
    result = _JOINERS[path](path, ended, ours.decode())
    if result == ended:
        return None
    return result.replace("\n", "\r\n" if b"\r\n" in theirs else "\n").encode()


def _patterns(path: str, theirs: str, ours: str) -> str:
    missing = [line for line in ours.splitlines() if line not in theirs.splitlines()]
    return theirs + "".join(f"{line}\n" for line in missing if line and not line.startswith("#"))


def _attributes(path: str, theirs: str, ours: str) -> str:
    """The template's rule is for every file, which would renormalise a whole repository."""
    scoped = "".join(f"{folder}/** text=auto eol=lf\n" for folder in _OUR_FOLDERS)
    return theirs if ours in theirs else _patterns(path, theirs, scoped)


def _params(path: str, theirs: str, ours: str) -> str:
    [flow] = _data(path, ours)
    return (
        theirs
        if flow in _data(path, theirs)
        else _checked(path, theirs, f"{theirs}\n{_body(ours)}")
    )


def _stages(path: str, theirs: str, ours: str) -> str:
    if "pinfold build bundle" in theirs:
        return theirs
    stages = _block(ours, "stages")
    for name in _data(path, theirs).get("stages") or ():
        stages = re.sub(rf"^{re.escape(name)}:", f"pinfold-{name}:", stages, flags=re.MULTILINE)
    return _extended(path, theirs, "stages", stages)


def _deployments(path: str, theirs: str, ours: str) -> str:
    if "pinfold.pull" in theirs:
        return theirs
    # Each gets its own pull step, since the file's is theirs.
    own = re.sub(
        r"^(- name: .*\n)",
        r"\1  pull: [pinfold.pull: {}]\n",
        _block(ours, "deployments"),
        flags=re.MULTILINE,
    )
    return _extended(path, theirs, "deployments", own)


def _data(path: str, text: str) -> dict[str, Any]:
    data = yaml_reader.parse(text, path).data
    if not isinstance(data, dict):
        raise UsageError(f"{path} must be a mapping of keys to values; mend it first")
    return data


def _body(text: str) -> str:
    return re.sub(r"\A# yaml-language-server:.*\n", "", text)


def _block(text: str, key: str) -> str:
    """What lies under the last top-level key of a template."""
    return textwrap.dedent(text.partition(f"{key}:\n")[2])


def _extended(path: str, theirs: str, key: str, entries: str) -> str:
    """With `entries` after the last of those under a top-level key, indented like them."""
    found = re.search(rf"^\ufeff?{key}:[ \t]*(#.*)?\n((?:(?:[ #-].*)?\n)*)", theirs, re.MULTILINE)
    if found is None:
        return _checked(path, theirs, f"{theirs}\n{key}:\n{textwrap.indent(entries, '  ')}")
    first = re.search(r"^( *)[^\s#]", found[2], re.MULTILINE)
    indented = textwrap.indent(entries, first[1] if first else "  ")
    end = found.start(2) + len(re.sub(r"(?:^(?:#.*)?\n)*\Z", "", found[2], flags=re.MULTILINE))
    return _checked(path, theirs, f"{theirs[:end]}\n{indented}{theirs[end:]}")


def _checked(path: str, theirs: str, result: str) -> str:
    def holds(whole: Any, part: Any) -> bool:
        if isinstance(part, dict) and isinstance(whole, dict):
            return all(key in whole and holds(whole[key], each) for key, each in part.items())
        if isinstance(part, list) and isinstance(whole, list):
            return whole[: len(part)] == part
        return part is None or bool(whole == part)

    before = _data(path, theirs)
    try:
        if holds(_data(path, result), before):
            return result
    except UsageError:
        pass
    raise UsageError(
        f"{path} is laid out so that lines cannot be added to it; write it in block style, with "
        "no {…} or […] at the top, or give Pinfold a subfolder: pinfold init agents"
    )


_JOINERS: dict[str, Callable[[str, str, str], str]] = {
    ".gitignore": _patterns,
    ".dvcignore": _patterns,
    ".gitattributes": _attributes,
    "params.yaml": _params,
    "dvc.yaml": _stages,
    "prefect.yaml": _deployments,
}
