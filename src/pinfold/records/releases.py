"""The stored record of a promotion or a rollback."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from pinfold.records.encoding import Part, Record, Sha256


class ReleaseEvidence(Part):
    eval_id: str | None = None
    verdict: str | None = None
    """The verdict of a promotion's eval, or of a rollback's diagnosis."""
    pass_rate: float | None = None
    interval: tuple[float, float] | None = None
    run_id: str | None = None
    """The run whose failure or outputs led to a rollback."""
    diagnosis_id: str | None = None
    accepted_shifts: Annotated[list[str], Field(exclude_if=lambda fields: not fields)] = []
    """The output fields that a promotion is meant to move. No `monitor` of them rolls it back."""


class Release(Record):
    flow: str
    channel: str
    number: int
    kind: Literal["promote", "rollback"]
    bundle_id: Sha256
    previous: Sha256 | None
    commit: str | None
    dirty: bool
    at: datetime
    by: str
    reason: str | None
    overrode: list[str]
    """The objections that `--force` overrode."""
    evidence: ReleaseEvidence
    writer: str
