"""One suite for every place that a store can be."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pinfold.errors import ServiceError
from pinfold.store import Address, s3
from pinfold.store.backend import Missing
from pinfold.store.objects import in_parallel


def make(request, s3_fixture):
    if request.param == "folder":
        return Address(str(request.getfixturevalue("tmp_path") / "store")).backend()
    return request.getfixturevalue(s3_fixture).store().backend


@pytest.fixture(params=["folder", "s3"])
def backend(request):
    return make(request, "bucket")


@pytest.fixture(params=["folder", "s3"])
def locking_backend(request):
    return make(request, "minio_bucket")


def get(backend, key):
    return b"".join(backend.read(key))


@pytest.mark.parametrize("content", [b"", b"ab" * (1 << 20)], ids=["empty", "chunks"])
def test_what_is_created_is_read_back_and_never_replaced(backend, content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    for key, source in ("a/bytes é+%", content), ("a/file", tmp_path / "file"):
        assert backend.create(key, source)
        assert not backend.create(key, b"later")
        assert (get(backend, key), backend.size(key)) == (content, len(content))


def test_a_key_can_be_repaired_and_deleted_twice(backend):
    backend.create("key", b"damaged")
    backend.overwrite("key", b"mended")
    assert get(backend, "key") == b"mended"
    backend.delete("key")
    backend.delete("key")
    assert backend.size("key") is None
    assert not list(backend.list(""))
    with pytest.raises(Missing, match="key is missing"):
        get(backend, "key")


def test_keys_are_listed_by_prefix_in_byte_order(backend):
    keys = ["runs/a-1", "runs/a/1", "runs/a0", "runs/b", "runsets/1"]
    for key in reversed(keys):
        backend.create(key, b"abc")
    for prefix in "", "runs", "runs/", "runs/a", "runs/a/", "absent/":
        listed = [(each.key, each.size) for each in backend.list(prefix, page=2)]
        assert listed == [(key, 3) for key in keys if key.startswith(prefix)]


def test_a_listing_goes_past_a_thousand_keys(backend):
    keys = [f"many/{n:04}" for n in range(1001)]
    in_parallel(lambda key: backend.create(key, b""), keys)
    assert [each.key for each in backend.list("many/")] == keys


def test_of_eight_racing_creators_exactly_one_wins(locking_backend):
    start = threading.Barrier(8)

    def race(key, writer):
        start.wait()
        return locking_backend.create(key, bytes([writer]) * 1000)

    with ThreadPoolExecutor(8) as pool:
        for key in map(str, range(10)):
            won = list(pool.map(race, [key] * 8, range(8)))
            assert sum(won) == 1
            assert get(locking_backend, key) == bytes([won.index(True)]) * 1000


def test_a_very_large_file_is_created_once(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "_MULTIPART_BYTES", 1)
    (file := tmp_path / "file").write_bytes(b"large")
    backend = bucket.store().backend
    assert [backend.create("key", file), backend.create("key", file)] == [True, False]
    assert get(backend, "key") == b"large"


def test_only_an_undamaged_neighbour_is_copied_on_the_server(minio_bucket):
    backend, md5 = minio_bucket.store().backend, hashlib.md5(b"right").hexdigest()
    for key in "right", "wrong":
        minio_bucket.client.put_object(Bucket=minio_bucket.name, Key=key, Body=key.encode())
    for key in "wrong", "absent", "right":
        assert backend.copy("copy", f"{minio_bucket.url}/{key}", md5) == (key == "right")
    assert get(backend, "copy") == b"right"


def test_a_download_that_breaks_off_goes_on_from_where_it_was():
    content = bytes(range(256)) * 10_000

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            rest = content[int(self.headers.get("Range", "0").strip("bytes=-")) :]
            self.send_response(200)
            self.send_header("Content-Length", str(len(rest)))
            self.end_headers()
            self.wfile.write(rest[:1_500_000])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {"endpointurl": f"http://127.0.0.1:{server.server_port}"}
        try:
            assert get(Address("s3://team", options).backend(), "key") == content
        finally:
            server.shutdown()


def test_a_place_that_cannot_be_used_says_why(minio_bucket, tmp_path):
    (tmp_path / "file").touch()
    options = {"endpointurl": minio_bucket.endpoint_url}
    stranger = options | {"access_key_id": "mistyped", "secret_access_key": "mistyped"}
    for address, message in [
        (Address(str(tmp_path / "file")), "cannot use the store at .*: Not a directory"),
        (Address("s3://absent", options), 'the bucket "absent" does not exist; create it'),
        (Address(minio_bucket.url, stranger), "InvalidAccessKeyId .* check the AWS credentials"),
    ]:
        with pytest.raises(ServiceError, match=message):
            address.backend().create("key", b"")
