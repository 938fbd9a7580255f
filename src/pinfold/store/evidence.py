"""Evals and experiments in the store, filed by flow and bundle, newest first."""

from typing import TypeVar

from pinfold.records.experiments import Attribution, Diagnosis, Eval, Evidence, Shadow
from pinfold.store.objects import Store, in_parallel
from pinfold.store.runs import newest_first

E = TypeVar("E", bound=Evidence)

_PLACES: dict[type[Evidence], str] = {
    Eval: "evals",
    Diagnosis: "experiments/diagnoses",
    Attribution: "experiments/attributions",
    Shadow: "experiments/shadows",
}


def add(store: Store, record: Evidence) -> None:
    name = f"{newest_first(record.at)}-{record.id}.json"
    store.create(f"{_PLACES[type(record)]}/{record.flow}/{record.bundle_id}/{name}", record)


def about(store: Store, kind: type[E], flow: str, bundle_id: str) -> list[E]:
    return _read(store, kind, f"{_PLACES[kind]}/{flow}/{bundle_id}/")


def every(store: Store, kind: type[E]) -> list[E]:
    found = _read(store, kind, f"{_PLACES[kind]}/")
    return sorted(found, key=lambda each: each.at, reverse=True)


def _read(store: Store, kind: type[E], prefix: str) -> list[E]:
    return in_parallel(lambda key: store.read(key, kind), store.keys(prefix))
