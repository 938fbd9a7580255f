import hashlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from pinfold.errors import ServiceError, UsageError
from pinfold.models.weights import Fetched, fetch, is_pinned
from pinfold.specs import Weights

COMMIT = "c0" * 20
FILES = {"onnx/model.onnx": b"weights", "tokenizer.json": b"{}", "other.bin": b"other"}
SHA256 = hashlib.sha256(b"weights").hexdigest()
MODEL = Weights(name="acme/model", revision=COMMIT)


class Hub(ThreadingHTTPServer):
    """As much of Hugging Face as a download needs."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[tuple[str, str]] = []
        self.failure: int | None = None

    def downloads(self) -> list[str]:
        return [path.split("/", 5)[-1] for method, path in self.requests if method == "GET"]


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_HEAD(self) -> bytes:
        self.server.requests.append((self.command, self.path))
        _, _, repository, _, revision, file = self.path.split("/", 5)
        status, error = self.server.failure or 200, ""
        if repository != "model":
            status, error = 401, "RepoNotFound"
        elif revision not in ("main", COMMIT):
            status, error = 404, "RevisionNotFound"
        elif file not in FILES:
            status, error = 404, "EntryNotFound"
        content = FILES[file] if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-HF-Warning", "unauthenticated; Please set a HF_TOKEN")
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self) -> None:
        self.wfile.write(self.do_HEAD())

    def log_message(self, format: str, *args: object) -> None:
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        # This process has read its environment already.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield server
        server.shutdown()


@pytest.mark.parametrize("revision", [COMMIT, "main", None])
def test_only_the_named_files_are_downloaded(hub: Hub, revision: str | None) -> None:
    weights = Weights(name="acme/model", revision=revision, sha256=SHA256)
    fetched = fetch(weights, "onnx/model.onnx", ["tokenizer.json"])
    assert fetched == Fetched(fetched.folder, fetched.folder / "onnx/model.onnx", SHA256)
    assert (fetched.folder / "tokenizer.json").read_bytes() == b"{}"
    assert hub.downloads() == ["onnx/model.onnx", "tokenizer.json"]


def test_a_named_file_takes_the_place_of_the_default(hub: Hub) -> None:
    fetched = fetch(MODEL.model_copy(update={"file": "other.bin"}), "onnx/model.onnx")
    assert fetched.file.read_bytes() == b"other"
    assert hub.downloads() == ["other.bin"]


def test_a_cached_commit_needs_no_request_and_says_nothing(
    hub: Hub, capsys: pytest.CaptureFixture[str]
) -> None:
    first = fetch(MODEL, "onnx/model.onnx", ["tokenizer.json"])
    hub.requests.clear()
    capsys.readouterr()
    assert fetch(MODEL, "onnx/model.onnx", ["tokenizer.json"]) == first
    assert hub.requests == []
    assert capsys.readouterr() == ("", "")


def test_a_cached_branch_works_while_the_hub_is_down(hub: Hub) -> None:
    first = fetch(Weights(name="acme/model"), "onnx/model.onnx", ["tokenizer.json"])
    hub.failure = 503
    assert fetch(Weights(name="acme/model"), "onnx/model.onnx", ["tokenizer.json"]) == first


def test_eight_processes_download_once_and_print_one_line(hub: Hub) -> None:
    script = f"""
from pinfold import log
from pinfold.models.weights import Weights, fetch
log.to_stderr()
print(fetch({MODEL!r}, "onnx/model.onnx", ["tokenizer.json"]).sha256)
"""
    telemetry = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK")
    env = {name: value for name, value in os.environ.items() if name not in telemetry}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for _ in range(8)
    ]
    outputs, messages = zip(*(process.communicate() for process in processes), strict=True)
    assert "".join(messages) == "Downloading acme/model\n"
    assert outputs == (f"{SHA256}\n",) * 8
    assert hub.downloads() == ["onnx/model.onnx", "tokenizer.json"]


def test_other_bytes_are_refused_with_both_hashes() -> None:
    with pytest.raises(UsageError, match=f'{SHA256}.*{"0" * 64}.*update "sha256"'):
        fetch(MODEL.model_copy(update={"sha256": "0" * 64}), "onnx/model.onnx")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (Weights(name="acme/modle"), 'acme/modle is not a folder.*check "name"'),
        (Weights(name="./no/such/folder"), "neither a folder nor a Hugging Face repository"),
        (Weights(name="acme/model", revision="v9"), 'has no revision "v9"'),
        (Weights(name="acme/model", file="x.onnx"), 'has no file "x.onnx"'),
    ],
)
def test_an_unknown_name_is_the_users_to_mend(weights: Weights, message: str) -> None:
    with pytest.raises(UsageError, match=message):
        fetch(weights, "onnx/model.onnx")


def test_a_failing_hub_is_a_service_error(hub: Hub) -> None:
    hub.failure = 503
    with pytest.raises(ServiceError, match=r"could not download onnx/model\.onnx of acme/model"):
        fetch(MODEL, "onnx/model.onnx")


def test_an_unreachable_hub_is_a_service_error(hub: Hub) -> None:
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ServiceError, match="Try again"):
        fetch(MODEL, "onnx/model.onnx")


def test_a_folder_is_used_as_it_is(hub: Hub, tmp_path: Path) -> None:
    (tmp_path / "model.bin").write_bytes(b"weights")
    weights = Weights(name=str(tmp_path))
    assert fetch(weights, "model.bin") == Fetched(tmp_path, tmp_path / "model.bin", SHA256)
    with pytest.raises(UsageError, match=r'has no file "config\.json"'):
        fetch(weights, "model.bin", ["config.json"])
    assert hub.requests == []


def test_a_pin_is_a_hash_and_either_a_commit_or_a_folder(tmp_path: Path) -> None:
    assert is_pinned(Weights(name="acme/model", revision=COMMIT, sha256=SHA256))
    assert is_pinned(Weights(name=str(tmp_path), sha256=SHA256))
    assert not is_pinned(Weights(name="acme/model", revision="main", sha256=SHA256))
    assert not is_pinned(Weights(name="acme/model", revision=COMMIT))
    assert not is_pinned(Weights(name=str(tmp_path)))
