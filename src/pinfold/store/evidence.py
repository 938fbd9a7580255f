"""Evals and experiments in the store, filed by flow and bundle, newest first."""

from typing import Any, TypeVar

from pinfold.records.diagnoses import Diagnosis
from pinfold.records.encoding import now
from pinfold.records.evals import Eval
from pinfold.records.evidence import Evidence
from pinfold.records.experiments import Attribution, Shadow
from pinfold.records.impacts import Impact
from pinfold.store.liveness import identity
from pinfold.store.objects import Store
from pinfold.store.runs import newest_first

E = TypeVar("E", bound=Evidence)

PREFIXES: dict[type[Evidence], str] = {
    Eval: "evals",
    Diagnosis: "experiments/diagnoses",
    Attribution: "experiments/attributions",
    Shadow: "experiments/shadows",
    Impact: "experiments/plans",
}


def header(record_id: str, flow: str, bundle_id: str) -> dict[str, Any]:
    """The fields that every eval and experiment begins with."""
    made = {"at": now(), "by": identity()}
    return {"id": record_id, "flow": flow, "bundle_id": bundle_id, **made}


def add(store: Store, record: E) -> E:
    name = f"{newest_first(record.at)}-{record.id}.json"
    store.create(f"{PREFIXES[type(record)]}/{record.flow}/{record.bundle_id}/{name}", record)
    return record


def for_bundle(store: Store, kind: type[E], flow: str, bundle_id: str) -> list[E]:
    return store.read_all(f"{PREFIXES[kind]}/{flow}/{bundle_id}/", kind)


def list_all(store: Store, kind: type[E]) -> list[E]:
    found = store.read_all(f"{PREFIXES[kind]}/", kind)
    return sorted(found, key=lambda each: each.at, reverse=True)
