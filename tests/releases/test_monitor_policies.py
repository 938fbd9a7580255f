"""A `monitor` that could never work is refused, and counted values do not outlive an erasure."""

import pytest

from harness.erasure import erase, problems, traces
from harness.reviews import texts
from pinfold.artifacts.catalog import Catalog
from pinfold.errors import UsageError
from pinfold.history import shares
from pinfold.store import runs


def test_a_monitor_of_no_enumerated_field_stops_the_build(reviews):
    with pytest.raises(UsageError, match=r'label.yaml:1: "lable" is no enumerated.*"label"'):
        reviews.bundle(policy="monitor: {lable: {max_shift: 0.1}}")


def test_a_judge_has_no_monitor(reviews, tmp_path):
    root = reviews.bundle().bundle.copy(tmp_path / "copy").root
    (root / "artifacts/policies/it.yaml").write_text("checks: {a: {judge: label, require: 'true'}}")
    with pytest.raises(UsageError, match="give label a policy with no monitor"):
        Catalog.read(root).judges_of("it")


def test_a_computed_output_is_counted_by_its_schema(reviews):
    reviews.flow = "letters"
    reviews.release()
    run = reviews.night([{"text": each, "customer": each} for each in texts(1, 1)])
    assert run.end.steps[-1].values == {"label": {"positive": 0, "negative": 0, "neutral": 2}}


def test_an_erased_items_value_leaves_the_counts(reviews):
    reviews.flow = "topics"
    reviews.release()
    reviews.night(["billing"] * 20)
    reviews.release("Be brief.")
    run = reviews.night(["billing"] * 5 + ["Zelda Quill-9"] * 15)
    [found] = reviews.watch().diagnoses
    assert ["Zelda Quill-9"] in [each.values for each in found.shift.values]

    erase(reviews.store, "text=Zelda Quill-9")
    assert (traces(reviews.store, "Zelda Quill"), problems(reviews.store)) == ([], [])
    [left] = shares.ShareReader().of(runs.load(reviews.store, run.id)).fields
    assert (left.outputs, left.counts) == (5, {"billing": 5})
