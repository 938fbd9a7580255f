"""The JSON that `--json` promises for a result, where it differs from a plain Pydantic dump."""

from dataclasses import asdict, is_dataclass
from datetime import datetime
from typing import Annotated, Any, TypeVar

from pydantic import Field, PlainSerializer, SerializerFunctionWrapHandler, model_serializer

from pinfold.records.diagnoses import Diagnosis
from pinfold.records.encoding import Part, Record
from pinfold.records.evals import Eval
from pinfold.records.evidence import Evidence
from pinfold.records.impacts import Impact
from pinfold.records.releases import Release

T = TypeVar("T")


def to_json(value: Any) -> Any:
    """Convert a result for `json.dumps`. A stored record loses its storage-only fields."""
    if isinstance(value, Release):
        return value.model_dump(mode="json", exclude={"format", "writer"})
    if isinstance(value, Evidence):
        # Its own id gets a key like those of the ids that it refers to.
        keys = {Eval: "eval_id", Diagnosis: "diagnosis_id", Impact: "plan_id"}
        key = keys.get(type(value), "experiment_id")
        fields = value.model_dump(mode="json", exclude={"format", "id", "exit_status"})
        return {key: value.id} | fields
    if isinstance(value, Part):
        return value.model_dump(mode="json")
    return asdict(value) if is_dataclass(type(value)) else str(value)


NotInJson = Annotated[T, Field(exclude=True)]
PublicRecord = Annotated[T, PlainSerializer(to_json)]
IsoTime = Annotated[datetime, PlainSerializer(datetime.isoformat, when_used="json")]
"""Written with +00:00, where Pydantic would write Z."""


class RecordResult(Part):
    """A stored record and what is derived from it, dumped together as one flat object."""

    record: NotInJson[Record]

    @model_serializer(mode="wrap")
    def _flatten(self, dump: SerializerFunctionWrapHandler) -> Any:
        return to_json(self.record) | dump(self)
