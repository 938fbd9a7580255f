import pytest

from pinfold import cache
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.errors import DamageError

PROMPT = "artifacts/prompts/classify.md"


@pytest.fixture
def bundle(project):
    return Bundle.open(project.root / "build/bundle")


def publish(bundle, store):
    with transfer.publishing(bundle, store, None):
        pass


def test_an_unchanged_bundle_uploads_nothing(bundle, bucket):
    store, written = bucket.store(), []
    publish(bundle, store)
    assert set(store.keys("files/")) == {file.key for file in bundle.manifest.files}
    create = store.backend.create
    store.backend.create = lambda key, content: written.append(key) or create(key, content)
    publish(bundle, store)
    assert [key.partition("/")[0] for key in written] == ["claims"]


def test_a_bundle_comes_back_whole_even_where_the_cache_is_damaged(bundle, bucket, tmp_path):
    publish(bundle, store := bucket.store())
    for name in "first", "second":
        copy = transfer.materialise(store, bundle.id, tmp_path / name)
        assert Bundle.open(copy.root).id == bundle.id
        for file in bundle.manifest.files:
            assert (copy.root / file.path).read_bytes() == (bundle.root / file.path).read_bytes()
        for file in bundle.manifest.files:
            (cache.folder("objects") / file.sha256).write_text("damaged")


def test_damage_in_the_store_is_named_by_its_file(bundle, project, tmp_path):
    publish(bundle, store := project.store)
    [prompt] = [file for file in bundle.manifest.files if file.path == PROMPT]
    store.backend.overwrite(prompt.key, b"x" * prompt.size)
    with pytest.raises(DamageError, match=f"{PROMPT} of bundle {bundle.id[:12]}: .* its hash"):
        transfer.materialise(store, bundle.id, tmp_path / "copy")


def test_an_edit_to_the_built_bundle_is_not_copied(bundle, tmp_path):
    (bundle.root / PROMPT).write_text("edited in place")
    with pytest.raises(DamageError, match="does not match its manifest"):
        bundle.copy(tmp_path / "copy")
