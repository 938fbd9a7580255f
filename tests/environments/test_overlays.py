"""Building a lock's packages, with the real uv and wheels on disk."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import psutil
import pytest

from harness import packages
from pinfold import hashes
from pinfold.environments import installer, overlays, snapshot
from pinfold.environments.installer import BuildFailed
from pinfold.errors import UsageError


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))

    def build(*pins, text=None):
        (tmp_path / "requirements.lock").write_text(text or packages.lock(tmp_path, *pins))
        return overlays.for_bundle(tmp_path)

    yield build
    snapshot.installed.cache_clear()


def printed(overlay, code):
    variables = os.environ | overlays.variables(overlay)
    return subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).strip()


def test_only_what_differs_is_built_and_once_however_many_ask(build, tmp_path, monkeypatch):
    met = f"pydantic=={snapshot.installed()['pydantic'].version}"
    assert build(met) is None
    packages.wheel(tmp_path, "0.8.10", "tabulate")
    (tmp_path / "requirements.lock").write_text(packages.lock(tmp_path, met, "tabulate==0.8.10"))
    calls, real = [], installer.uv
    monkeypatch.setattr(installer, "uv", lambda *a, **k: (calls.append(a), real(*a, **k)))
    with ThreadPoolExecutor(4) as pool:
        [overlay] = set(pool.map(overlays.for_bundle, [tmp_path] * 4))
    assert len(calls) == 1
    assert list(snapshot.installed_in([str(overlay)])) == ["tabulate"]
    assert printed(overlay, "import tabulate; print(tabulate.STAMP)") == "v0.8.10"


def test_a_process_in_one_overlay_starts_another_with_none_of_it(build, tmp_path, monkeypatch):
    packages.wheel(tmp_path, "1.0"), packages.wheel(tmp_path, "1.0", "other")
    first, second = build("stamper==1.0"), build("other==1.0")
    for name, value in overlays.variables(first).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(first)
    snapshot.installed.cache_clear()
    assert (build("stamper==1.0"), overlays.variables(first)) == (first, {})
    assert "stamper" not in overlays.packages(second)
    code = "from importlib.util import find_spec as f; print(bool(f('stamper')), bool(f('other')))"
    assert (printed(second, code), printed(None, code)) == ("False True", "False False")


def test_a_killed_build_leaves_nothing_that_is_taken_for_an_overlay(build, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        (tmp_path / "requirements.lock").write_text("stamper==1.0\n")
        index = {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{silent.getsockname()[1]}/simple"}
        code = "import pathlib, pinfold.environments.overlays as o; o.for_bundle(pathlib.Path())"
        builder = psutil.Popen([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | index)
        with silent.accept()[0]:
            [uv] = builder.children()
            builder.kill()
            builder.wait()
            assert list(tmp_path.glob("cache/overlays/*/draft-*"))
            monkeypatch.setenv("UV_FIND_LINKS", str(packages.wheel(tmp_path, "1.0").parent))
            monkeypatch.setenv("UV_OFFLINE", "1")
            overlay = build(text="stamper==1.0\n")  # While the first one's uv still lives.
            uv.kill()
    assert printed(overlay, "import stamper; print(stamper.STAMP)") == "v1.0"
    assert not list(tmp_path.glob("cache/overlays/*/draft-*"))


def test_a_wheel_in_the_bundle_is_known_by_its_content(build, tmp_path):
    for stamp in "first", "second":
        wheel = packages.wheel(tmp_path, "1.0", files={"stamper.py": f"STAMP = {stamp!r}"})
        for text in f"./wheels/{wheel.name}", "--no-index\n-f wheels\nstamper==1.0":
            assert printed(build(text=text), "import stamper; print(stamper.STAMP)") == stamp


def test_packages_work_as_they_would_in_site_packages(build, tmp_path, monkeypatch):
    """A .pth file is read, a backport hides nothing, and a package may have two distributions."""
    installed = packages.install(tmp_path, "3", "plugin", {"shared/plugin.py": ""})
    monkeypatch.syspath_prepend(installed)
    snapshot.installed.cache_clear()
    files = {"shared/__init__.py": "", "more.pth": "more\n", "more/far.py": "", "argparse.py": ""}
    packages.wheel(tmp_path, "1.0", files=files)
    overlay = build("stamper==1.0", "plugin==3")
    assert printed(overlay, "import far, shared.plugin, argparse; print(argparse.SUPPRESS)")


def test_a_wheel_must_have_the_locks_hash(build, tmp_path):
    digest = hashes.hash_file(packages.wheel(tmp_path, "1.0")).sha256
    assert build(f"stamper==1.0 --hash=sha256:{digest}")
    with pytest.raises(BuildFailed, match="Hash mismatch"):
        build(f"stamper==1.0 --hash=sha256:{'0' * 64}")


def test_a_lock_with_two_versions_of_a_package_is_refused(build, tmp_path):
    packages.wheel(tmp_path, "0.8.10", "tabulate")
    with pytest.raises(BuildFailed, match=r"contradicts itself: tabulate is 0\.8\.10, not 0\."):
        build("tabulate==0.8.10", f"tabulate=={snapshot.installed()['tabulate'].version}")


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    "lock",
    [
        "--index-url http://me:hunter2@{host}/simple\nstamper==1.0",
        "stamper @ http://hunter2@{host}/stamper-1.0-py3-none-any.whl?signature=hunter2",
    ],
)
def test_no_login_is_shown_or_left_in_the_cache(build, tmp_path, capfd, lock):
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(BuildFailed, match="stamper is not installed") as failure:
            build(text=lock.format(host=f"127.0.0.1:{server.server_port}"))
        server.shutdown()
    assert "127.0.0.1" in str(failure.value)
    left = [each.read_text() for each in (tmp_path / "cache").rglob("*") if each.is_file()]
    assert "hunter2" not in "".join([str(failure.value), *capfd.readouterr(), *left])


def test_a_machine_can_choose_its_installed_packages(build, tmp_path, monkeypatch):
    packages.wheel(tmp_path, "1.0")
    build("stamper==1.0")
    with pytest.raises(UsageError, match="started without the packages"):
        overlays.check_active(tmp_path)
    monkeypatch.setenv("PINFOLD_ENV", "current")
    assert build("stamper==1.0") is None
    monkeypatch.setenv("PINFOLD_ENV", "curent")
    with pytest.raises(UsageError, match="set it to locked or current"):
        build("stamper==1.0")
