"""Each option of a DVC remote is honoured or refused, here and in every other process."""

import base64
import os
import pickle
import secrets
import subprocess
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

import pytest
from dvc.config_schema import REMOTE_SCHEMAS

from harness import services
from harness.proxy import Proxy
from pinfold.bundles.project import Project, store_address
from pinfold.errors import ServiceError, UsageError
from pinfold.processes import children
from pinfold.secrets import Secrets
from pinfold.store import Address, Store, address, s3
from pinfold.store.objects import in_parallel

KEY = base64.b64encode(b"k" * 32).decode()


class MockS3(ThreadingHTTPServer):
    """It keeps each request's headers. `answer(method, query)` gives a status and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.headers = f"http://127.0.0.1:{self.server_port}", []
        self.answer = lambda method, query: (200, "")
        Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def backend(self, bucket="team", **options):
        return Address(f"s3://{bucket}", {"endpointurl": self.url} | options).backend()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.headers.append(self.headers)
        query = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        status, body = self.server.answer(self.command, query)
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_PUT = do_HEAD = do_POST = do_GET


@pytest.fixture
def mock_s3():
    with MockS3() as server:
        yield server
        server.shutdown()


def project_with(root, **options):
    (root / ".dvc").mkdir()
    (root / "dvc.yaml").touch()
    lines = "".join(f'{name} = "{value}"\n' for name, value in options.items())
    config = f"[core]\nremote = r\n['remote \"r\"']\nurl = s3://team\n{lines}"
    (root / ".dvc/config").write_text(config)
    return Project(root)


def honoured(place):
    return {name: value for name, value in place.options.items() if name in address.OPTIONS}


def test_each_option_that_dvc_knows_is_accounted_for():
    known = {str(name) for name in REMOTE_SCHEMAS["s3"]} - {"url"}
    assert known == {*address.OPTIONS, *address.NOTHING_TO_DO, "version_aware", "worktree"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version_aware": True}, 'cannot honour the option "version_aware"'),
        ({"acl": "private", "grant_read": "id=a"}, "acl and grant_read exclude each other"),
        ({"sse_customer_key": KEY, "sse_kms_key_id": "a"}, "exclude each other"),
        ({"sse_customer_key": "abcde"}, "sse_customer_key is not in base64"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        store_address(project_with(tmp_path, **options)).backend()


def test_a_versioned_remote_is_no_obstacle_to_a_store_elsewhere(tmp_path, mock_s3, monkeypatch):
    monkeypatch.setenv("PINFOLD_STORE", "s3://other")
    project = project_with(tmp_path, version_aware=True, endpointurl=mock_s3.url)
    assert store_address(project).backend().create("key", b"")


def test_a_url_takes_no_secret_and_no_malformed_value():
    with pytest.raises(UsageError, match=r'"sse_customer_key"; set PINFOLD_SSE_SECRET_KEY$'):
        Address.parse(f"s3://team?sse_customer_key={KEY}", {})
    with pytest.raises(UsageError, match="use_ssl must be true or false"):
        Address.parse("s3://team?use_ssl=no", {})


def test_the_customers_key_and_the_grants_are_sent(mock_s3, tmp_path):
    grants = {f"grant_{name}": f"id={name}" for name in ("read", "read_acp", "write_acp")}
    backend = mock_s3.backend(sse_customer_key=KEY, grant_full_control="id=all", **grants)
    (tmp_path / "file").write_text("results")
    backend.create("key", b"record")
    backend.overwrite("key", tmp_path / "file")
    backend.size("key")
    list(backend.read("key"))
    sent = [each["x-amz-server-side-encryption-customer-key"] for each in mock_s3.headers]
    assert sent == [KEY] * 4
    for put in mock_s3.headers[:2]:
        names = ("read", "read-acp", "write-acp", "full-control")
        assert [put[f"x-amz-grant-{name}"] for name in names] == [*grants.values(), "id=all"]


def test_an_anonymous_remote_signs_nothing(mock_s3):
    mock_s3.backend(allow_anonymous_login=True).size("key")
    assert "Authorization" not in mock_s3.headers[0]


def test_jobs_limits_the_requests_in_flight(mock_s3):
    backend, seen, in_flight = mock_s3.backend(jobs=1), [], []

    def answer(method, query):
        in_flight.append(method)
        time.sleep(0.01)
        seen.append(len(in_flight))
        in_flight.pop()
        return 200, ""

    mock_s3.answer = answer
    in_parallel(backend.size, "abcdefgh")
    assert seen == [1] * 8


@pytest.fixture
def full_address(tmp_path):
    options = {"acl": "private", "ssl_verify": False, "use_ssl": False, "region": "eu-west-3"}
    options |= {"connect_timeout": 7, "read_timeout": 9, "credentialpath": tmp_path / "keys"}
    return store_address(project_with(tmp_path, sse_customer_key=KEY, **options))


def test_a_child_command_gets_every_option_and_the_key_only_as_a_secret(full_address):
    variables = full_address.variables()
    assert [name for name in variables if KEY[:40] in variables[name]] == [address.CUSTOMER_KEY]
    # Commit 2816551 may be the child, and refuses a URL with any option that it does not know.
    assert variables["PINFOLD_STORE"] == "s3://team/pinfold?region=eu-west-3"
    with mock.patch.dict(os.environ, variables):
        child = store_address(None)
        assert KEY not in Secrets.from_env().scrub(f"it said {KEY}")
    implied = {"sse_customer_algorithm": "AES256", "allow_anonymous_login": False}
    assert implied | honoured(child) == implied | honoured(full_address)


@pytest.mark.parametrize("own", ["", "s3://team/pinfold?endpointurl=http://127.0.0.1:1"])
def test_a_worker_gets_the_options_but_not_the_key_and_will_not_go_without(full_address, own):
    assert KEY[:40] not in full_address.public_url
    assert full_address.withheld == address.CUSTOMER_KEY
    with mock.patch.dict(os.environ, PINFOLD_STORE=own):
        address.adopt_store(full_address.public_url)
        with pytest.raises(UsageError, match="set PINFOLD_SSE_SECRET_KEY"):
            store_address(None).backend()
        os.environ[address.CUSTOMER_KEY] = KEY
        options = store_address(None).options
    assert (options["acl"], options["sse_customer_key"]) == ("private", KEY)
    if not own:
        assert honoured(full_address).items() - options.items() == {("allow_anonymous_login", 0)}


@pytest.mark.parametrize("login", ["profile", "keys"])
def test_a_child_with_a_workers_keys_never_signs_as_the_releaser(
    tmp_path, mock_s3, monkeypatch, login
):
    (tmp_path / "keys").write_text("[r]\naws_access_key_id=releaser\naws_secret_access_key=s\n")
    options = {
        "profile": {"profile": "r", "credentialpath": tmp_path / "keys"},
        "keys": {"access_key_id": "releaser", "secret_access_key": "s"},
    }[login]
    project = project_with(tmp_path, endpointurl=mock_s3.url, **options)
    parent = store_address(project)

    def signer(place):
        place.backend().size("key")
        return mock_s3.headers[-1]["Authorization"].partition("Credential=")[2].partition("/")[0]

    with mock.patch.dict(os.environ, parent.variables()):
        assert signer(store_address(None)) == "releaser"
    monkeypatch.setenv("PINFOLD_WORKER_AWS_ACCESS_KEY_ID", "worker")
    monkeypatch.setenv("PINFOLD_WORKER_AWS_SECRET_ACCESS_KEY", "s")
    assert signer(parent) == "releaser"
    env = children.worker_environment()
    with mock.patch.dict(os.environ, env | parent.variables(env), clear=True):
        # A command outside the project, one inside it, and a trial, which is sent the address.
        places = store_address(None), store_address(project), pickle.loads(pickle.dumps(parent))
        assert [signer(each) for each in places] == ["worker"] * 3


def test_a_bucket_with_object_lock_takes_writes_and_says_what_it_keeps(
    minio_bucket, tmp_path, monkeypatch, capsys
):
    name, client = f"locked-{secrets.token_hex(4)}", minio_bucket.client
    client.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
    client.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=lock)
    backend = Address(f"s3://{name}", {"endpointurl": minio_bucket.endpoint_url}).backend()
    sent = []
    for operation in "PutObject", "UploadPart":
        backend._s3.meta.events.register(
            f"before-send.s3.{operation}",
            lambda request, **_: sent.append("Content-MD5" in request.headers),
        )
    monkeypatch.setattr(s3, "_MULTIPART_BYTES", 1)
    (tmp_path / "large").write_bytes(large := os.urandom(9 << 20))
    assert backend.create("small", b"record")
    assert backend.create("large", tmp_path / "large")
    assert sent == [True] * 3
    assert b"".join(backend.read("large")) == large
    backend.delete_many(["small", "large"])
    assert not list(backend.list(""))
    assert "has versioning, so it keeps what was deleted" in capsys.readouterr().err


def test_a_429_is_retried(bucket):
    with closing(Proxy(bucket.endpoint_url)) as proxy:
        faults = iter([None, *["rate limit"] * 5])
        proxy.spoil = lambda method, path: next(faults, None)
        Store(Address(bucket.url, {"endpointurl": proxy.url})).probe()
    assert proxy.requests == {("PUT", f"/{bucket.name}/store.json"): 7}


def test_a_directory_bucket_is_listed_by_whole_folders_and_in_order(mock_s3):
    keys = ["runs/b/1", "runs/ab/start-2", "runs/a", "runs/ab/end-1", "runs/ab/start-1"]

    def answer(method, query):
        if "session" in query:
            login = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
            login += "<SessionToken>c</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
            return 200, f"<R><Credentials>{login}</Credentials></R>"
        if (prefix := query["prefix"]) and not prefix.endswith("/"):
            return 400, "<Error><Code>InvalidRequest</Code></Error>"
        rests = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
        inner = {each.partition("/")[0] for each in rests if "/" in each and "delimiter" in query}
        stat = "<Size>1</Size><LastModified>2025-01-01T00:00:00Z</LastModified>"
        found = [
            f"<Contents><Key>{prefix}{each}</Key>{stat}</Contents>"
            for each in rests
            if each.partition("/")[0] not in inner
        ] + [f"<CommonPrefixes><Prefix>{prefix}{each}/</Prefix></CommonPrefixes>" for each in inner]
        return 200, f"<R>{''.join(found)}</R>"

    mock_s3.answer = answer
    backend = mock_s3.backend("team--use1-az4--x-s3")
    for prefix in "", "ru", "runs/", "runs/a", "runs/ab/start-":
        listed = [each.key for each in backend.list(prefix)]
        assert listed == sorted(key for key in keys if key.startswith(prefix))


def test_a_refusal_carries_the_services_own_message(mock_s3, tmp_path):
    said = "<Code>AccessDenied</Code><Message>no right to kms:GenerateDataKey</Message>"
    backend = mock_s3.backend()
    (tmp_path / "output").write_text("results")
    mock_s3.answer = lambda method, query: (
        (200, f"<R><Error><Key>a</Key>{said}</Error></R>")
        if "delete" in query
        else (403, f"<Error>{said}</Error>")
    )
    for request in (
        lambda: backend.overwrite("key", tmp_path / "output"),
        lambda: backend.create("key", b""),
        lambda: backend.size("key"),
        lambda: backend.delete_many(["a"]),
    ):
        with pytest.raises(ServiceError, match=r"AccessDenied.*no right to kms:") as refusal:
            request()
        assert "network" not in str(refusal.value)


def test_a_missing_sso_login_is_named(mock_s3, tmp_path):
    settings = {"start_url": mock_s3.url, "region": "us-east-1", "account_id": 1, "role_name": "r"}
    lines = "".join(f"sso_{name} = {value}\n" for name, value in settings.items())
    (tmp_path / "config").write_text(f"[profile team]\n{lines}")
    with pytest.raises(UsageError, match=r"Error loading SSO Token.*aws sso login"):
        mock_s3.backend(profile="team", configpath=str(tmp_path / "config")).size("key")


@pytest.fixture
def tls_minio(minio_bucket, tmp_path):
    """MinIO takes a customer's key only over TLS."""
    (certs := tmp_path / "certs").mkdir()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=s3 -keyout private.key -out public.crt"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *names], cwd=certs, check=True)
    (tmp_path / "data/team").mkdir(parents=True)
    place = f"127.0.0.1:{services.free_port()}"
    login = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    command = ["minio", "server", tmp_path / "data", "--address", place, "--certs-dir", certs]
    with subprocess.Popen(command, env=os.environ | login, stdout=subprocess.DEVNULL) as process:
        try:
            services.eventually(lambda: services.answers(f"http://{place}"))
            yield {"endpointurl": f"https://{place}", "ssl_verify": str(certs / "public.crt")}
        finally:
            process.kill()


@pytest.mark.slow
def test_what_is_stored_needs_the_key_and_what_was_stored_without_it_still_opens(tls_minio):
    plain = Address("s3://team", tls_minio).backend()
    keyed = Address("s3://team", tls_minio | {"sse_customer_key": KEY}).backend()
    plain.create("earlier", b"old")
    keyed.create("later", b"new")
    assert not keyed.create("later", b"newer")
    for key, content in ("earlier", b"old"), ("later", b"new"):
        assert (b"".join(keyed.read(key)), keyed.size(key)) == (content, 3)
    assert keyed.size("absent") is None
    with pytest.raises(ServiceError, match="Server Side Encryption"):
        plain.size("later")
