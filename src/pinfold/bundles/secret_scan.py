"""Refusing a secret before it enters a bundle, where it would be stored for good."""

import re
from collections.abc import Iterable
from pathlib import Path

from pinfold import credentials, hashes
from pinfold.errors import UsageError
from pinfold.secrets import Secrets

_KEY_FILE = re.compile(
    r"(.*/)?(\.env(\.(?!example|sample|template).+)?|\.envrc|\.netrc|\.pgpass|\.pypirc"
    r"|\.git-credentials|\.aws/credentials|id_(rsa|ecdsa|ed25519)|[^/]+\.(p12|pfx))"
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\[rn])+[A-Za-z0-9+/]{40}")
_LONGEST_SECRET_BYTES = 16 << 10


def check_files(secrets: Secrets, root: Path, paths: Iterable[str]) -> None:
    for path in paths:
        if _KEY_FILE.fullmatch(path):
            raise UsageError(f"{path} would be stored in the bundle; list it in .dvcignore")
        tail, lines_before, is_text = b"", 0, True
        for part in hashes.chunks(root / path):
            data, is_text = tail + part, is_text and b"\0" not in part
            text = data.decode(errors="replace")
            if found := _first_secret(secrets, path, text):
                line = lines_before + text.count("\n", 0, found[0]) + 1
                raise UsageError(f"{path}:{line} {found[1]}" if is_text else f"{path} {found[1]}")
            tail = data[-_LONGEST_SECRET_BYTES:]
            lines_before += data.count(b"\n") - tail.count(b"\n")


def check_derived(secrets: Secrets, name: str, text: str, source: Path | None = None) -> None:
    """Check text that the build made. `source` is a file that it is a part of, for the line."""
    if not (found := _first_secret(secrets, name, text)):
        return
    lines = source.read_text(errors="replace").split("\n") if source else []
    for number, line in enumerate(lines, 1):
        on_line = _first_secret(secrets, name, line)
        # The file may also have secrets in parts that are not bundled.
        if on_line and text.startswith(line[on_line[0] :][:4], found[0]):
            raise UsageError(f"{name}:{number} {found[1]}")
    raise UsageError(f"{name} {found[1]}")


def _first_secret(secrets: Secrets, name: str, text: str) -> tuple[int, str] | None:
    """Where a secret begins, and what to say of it."""
    stored = "and would be stored in the bundle"
    fix = "read it from the environment instead"
    if name.endswith(".lock"):
        fix = "take it out of the URL, and give it to the installer by .netrc or a git helper"
    if key := _PRIVATE_KEY.search(text):
        fix = "move the key out, or list the file in .dvcignore"
        return key.start(), f"holds a private key, {stored}; {fix}"
    if variable := secrets.locate(text):
        return variable[1], f"holds the value of {variable[0]}, {stored}; {fix}"
    if found := credentials.find_in_source(text):
        what = "a credential in a URL or a connection string"
        return found[0].start, f"holds {what}, {stored}; {fix}. In an example, write ${{PASSWORD}}"
    return None
