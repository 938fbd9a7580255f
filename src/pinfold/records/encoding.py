"""Encoding records as JSON, and sealing them with a checksum."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pinfold import hashes
from pinfold.errors import DamageError, UsageError

FORMAT = 2
"""The newest that can be read. A record has the oldest that is enough for what it holds."""

Md5 = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Part(BaseModel):
    """A value inside a record."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Record(Part):
    """A value stored under its own key."""

    format: int = 1


R = TypeVar("R", bound=Record)


def now() -> datetime:
    return datetime.now(UTC)


def dumps(value: Any) -> str:
    """Compact JSON that keeps the order of keys, since order can reach a prompt."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def encode(record: Part) -> bytes:
    return dumps(record.model_dump(mode="json")).encode()


def decode(model: type[R], data: bytes, name: str) -> R:
    try:
        fields = json.loads(data)
        check_format(fields["format"], name)
        return model.model_validate(fields)
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise DamageError(f"{name} is not a valid {model.__name__.lower()} record") from error


def check_format(version: int, name: str) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{name} has format {version}, and this Pinfold reads up to format {FORMAT}; "
            "upgrade Pinfold"
        )


def _envelope(body: bytes) -> bytes:
    return b'{"sha256":"%s","record":%s}\n' % (hashes.sha256(body).encode(), body)


_BODY = slice(len(_envelope(b"")) - 2, -2)


def seal(record: Record) -> bytes:
    """Wrap the record and its SHA-256 in one JSON document."""
    return _envelope(encode(record))


def unseal(model: type[R], data: bytes, name: str) -> R:
    if _envelope(data[_BODY]) != data:
        raise DamageError(f"{name} does not match its hash")
    return decode(model, data[_BODY], name)
