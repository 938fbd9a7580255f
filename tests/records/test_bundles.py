import copy
import hashlib

import pytest
from pydantic import ValidationError

from pinfold.records.bundles import BundleFile, Flow, Manifest

STORED = (
    '{"format":1,"flows":{"f":{"entrypoint":"flows.f:f","agents":["a"],"needs":["text"]}},'
    '"params":{"f.params":{"b":1,"a":"é"}},'
    f'"files":[{{"md5":"{"0" * 32}","sha256":"{"0" * 64}","size":1,'
    '"path":"tasks/a.py","kind":"code","name":"tasks/a.py"}]}'
)
FIELDS = Manifest.model_validate_json(STORED).model_dump()

OTHER_VALUES = {
    Manifest: {"format": 0, "flows": {}, "params": {"f.params": {"a": "é", "b": 1}}, "files": []},
    Flow: {"entrypoint": "flows.g:f", "agents": [], "needs": []},
    BundleFile: {
        "md5": "1" * 32,
        "sha256": "1" * 64,
        "size": 2,
        "path": "b",
        "kind": "data",
        "name": "b",
    },
}
NOT_HASHED = {Manifest: set(), Flow: set(), BundleFile: set()}
"""A field belongs here only if it cannot change behaviour."""


@pytest.mark.parametrize("model", OTHER_VALUES)
def test_every_field_of_a_manifest_is_hashed_or_excluded_on_purpose(model):
    assert model.model_fields.keys() == OTHER_VALUES[model].keys() | NOT_HASHED[model]
    for name, value in OTHER_VALUES[model].items():
        fields = copy.deepcopy(FIELDS)
        parts = {Manifest: fields, Flow: fields["flows"]["f"], BundleFile: fields["files"][0]}
        parts[model][name] = value
        assert Manifest(**fields).id != Manifest(**FIELDS).id, name


def test_a_manifest_of_format_1_keeps_its_id():
    assert Manifest(**FIELDS).id == hashlib.sha256(STORED.encode()).hexdigest()


@pytest.mark.parametrize("path", ["../a", "/a", "a/../../b", "", "."])
def test_no_file_of_a_bundle_lies_outside_it(path):
    with pytest.raises(ValidationError, match="leaves the bundle's folder"):
        BundleFile(**FIELDS["files"][0] | {"path": path})
