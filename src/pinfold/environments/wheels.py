"""The running Pinfold as a wheel, which each run stores."""

import base64
import hashlib
import io
import threading
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path

_building = threading.Lock()


def wheel_name(version: str) -> str:
    return f"pinfold-{version}-py3-none-any.whl"


def own_wheel() -> bytes:
    """The running Pinfold as a wheel, however it was installed. Equal files give equal bytes."""
    with _building:  # Trials that start together would each build it.
        return _build()


@cache
def _build() -> bytes:
    package, about = Path(__file__).parents[1], metadata.distribution("pinfold")
    info = f"pinfold-{about.version}.dist-info"
    paths = sorted(file.relative_to(package) for file in package.rglob("*") if file.is_file())
    contents = {
        f"pinfold/{path.as_posix()}": (package / path).read_bytes()
        for path in paths
        if "__pycache__" not in path.parts and path.parts[0] != "templates"
    }
    headers = (about.read_text("METADATA") or "").partition("\n\n")[0].rstrip()
    contents[f"{info}/METADATA"] = f"{headers}\n".encode()
    contents[f"{info}/entry_points.txt"] = (about.read_text("entry_points.txt") or "").encode()
    contents[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: pinfold\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [f"{name},sha256={_wheel_hash(data)},{len(data)}" for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in contents.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _wheel_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
