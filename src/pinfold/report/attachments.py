"""Files as a page shows them: by name, type, size and hash, and never by their content."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pinfold import hashes
from pinfold.documents.file import File
from pinfold.recording import inline_files
from pinfold.report.formatting import as_text, file_size

_KEYS = {"name", "media_type", "size", "sha256"}
_LINE_OF_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{76}")
_REFERENCE = re.compile(r"<file sha256:([0-9a-f]{64}), (\d+) bytes(?:, ([\w/]+))?>")


def describe(file: Mapping[str, Any]) -> str:
    content = f"sha256:{file['sha256']}" if file["sha256"] else f"not stored: {file.get('problem')}"
    facts = [file["name"], file["media_type"], file["size"] and file_size(file["size"]), content]
    return ", ".join(filter(None, facts))


def without_content(value: Any) -> Any:
    """A JSON value with a line of text for each file, and for any binary data in base64."""
    match value:
        case File():
            return describe(value)
        case str() if _LINE_OF_BASE64.search(value):
            return inline_files.by_hash(value, ())
        case {"base64": str(digits)} if len(value) == 1 and _LINE_OF_BASE64.match(digits):
            with suppress(ValueError):
                data = base64.b64decode(digits, validate=True)
                return f"<file sha256:{hashes.sha256(data)}, {len(data)} bytes>"
        case dict():
            return {key: without_content(each) for key, each in value.items()}
        case list():
            return [without_content(each) for each in value]
    return value


def sent_with(request: dict[str, Any], known: Mapping[str, File]) -> Iterator[str]:
    """Describe a model request's files. An SDK's have only the name that `known` has by hash."""
    turns = request.get("messages")
    for turn in turns if isinstance(turns, list) else ():
        match turn:
            case {"files": list(files)}:
                yield from (describe(x) for x in files if isinstance(x, dict) and x.keys() >= _KEYS)
    for sha256, size, kind in dict.fromkeys(_REFERENCE.findall(as_text(request))):
        unnamed = {"name": "", "media_type": kind, "size": int(size), "sha256": sha256}
        yield describe(known.get(sha256, unnamed))
