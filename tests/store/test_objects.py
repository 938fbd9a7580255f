import threading

import pytest

from harness.services import eventually
from pinfold import hashes
from pinfold.errors import DamageError, UsageError
from pinfold.records.bundles import Blob, Claim, Manifest
from pinfold.store import Address, Store
from pinfold.store.objects import bundle_key


@pytest.fixture
def store(tmp_path):
    return Store(Address(str(tmp_path / "store")))


@pytest.fixture
def blobs(tmp_path):
    (file := tmp_path / "file").write_text("content")
    return {Blob(**hashes.hash_file(file)._asdict()): file}


def test_a_write_whose_reply_was_lost_still_counts_as_the_writers_own(bucket):
    store, statuses = bucket.store(), []
    store.probe()

    def send_the_first_again(response, attempts, **_):
        statuses.append(response[0].status_code)
        return 0 if attempts == 1 else None

    store.backend._s3.meta.events.register_first("needs-retry.s3.PutObject", send_the_first_again)
    assert store.create("release", Claim(keys=["mine"]))
    assert statuses == [200, 412]
    assert not store.create("release", Claim(keys=["another's"]))
    assert store.read("release", Claim).keys == ["mine"]


def test_a_store_that_ignores_the_condition_is_refused_every_time(bucket):
    for _ in range(2):
        store = bucket.store()
        store.backend._s3.meta.events.register(
            "before-sign.s3.PutObject",
            lambda request, **_: request.headers.__delitem__("If-None-Match"),
        )
        with pytest.raises(UsageError, match="ignores conditional writes"):
            store.create("release", Claim(keys=[]))
    assert bucket.keys() == ["pinfold/store.json"]


def test_an_object_is_uploaded_once_to_dvcs_own_address(store, blobs):
    assert [store.upload(blobs), store.upload(blobs)] == [1, 0]
    assert store.get("files/md5/9a/0364b9e99bb480dd25e1f0284c8555") == b"content"


def test_a_writer_does_not_refer_to_an_object_that_is_cut_short(store, blobs):
    [blob] = blobs
    store.backend.create(blob.key, b"cont")
    assert store.upload(blobs) == 1
    assert store.get(blob.key) == b"content"


def test_damaged_bytes_are_refused_and_not_left_behind(store, blobs, tmp_path):
    [blob] = blobs
    store.backend.create(blob.key, b"contant")
    with pytest.raises(DamageError, match="does not match its hash"):
        store.download(blob.key, blob.sha256, tmp_path / "target")
    assert not (tmp_path / "target").exists()


def test_an_edited_manifest_is_refused(store):
    store.add_manifest(manifest := Manifest(flows={}, params={"n": 1}, files=[]))
    assert store.manifest(manifest.id).params == {"n": 1}
    key = bundle_key(manifest.id)
    store.backend.overwrite(key, store.get(key).replace(b'"n":1', b'"n":2'))
    with pytest.raises(DamageError, match="does not match its hash"):
        store.manifest(manifest.id)


def test_a_writer_announces_its_keys_and_waits_out_a_sweep_of_them(store):
    store.create("sweeps/1.json", Claim(keys=["a"]))
    with store.claiming(["b"]):
        [claim] = store.keys("claims/")
        assert store.read(claim, Claim).keys == ["b"]
    sweeps_seen = []

    def write():
        with store.claiming(["a"]):
            sweeps_seen.append(list(store.keys("sweeps/")))

    (writer := threading.Thread(target=write, daemon=True)).start()
    eventually(lambda: list(store.keys("claims/")))
    store.backend.delete("sweeps/1.json")
    writer.join()
    assert sweeps_seen == [[]]
    assert not list(store.keys("claims/"))
