"""Hashing bytes, values and files. SHA-256 verifies content; MD5 only locates it in DVC."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

CHUNK = 1 << 20
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


class Hashes(NamedTuple):
    md5: str
    sha256: str
    size: int


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(value: object) -> str:
    """A short hash of a JSON value, whatever the order of its keys."""
    return sha256(_CANONICAL.encode(value).encode())[:24]


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def sha256_chunks(parts: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()


def hash_file(path: Path) -> Hashes:
    md5, sha, size = hashlib.md5(usedforsecurity=False), hashlib.sha256(), 0
    for chunk in chunks(path):
        md5.update(chunk)
        sha.update(chunk)
        size += len(chunk)
    return Hashes(md5.hexdigest(), sha.hexdigest(), size)


def save(parts: Iterable[bytes], target: Path) -> str:
    """Write `parts` to `target`, and return the SHA-256 of exactly what was written."""
    target.parent.mkdir(parents=True, exist_ok=True)
    hashed = hashlib.sha256()
    with target.open("wb") as file:
        for part in parts:
            hashed.update(part)
            file.write(part)
    return hashed.hexdigest()
