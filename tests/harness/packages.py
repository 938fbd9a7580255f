"""Tiny wheels, so that a test of environments needs no index."""

import zipfile

STAMPED_FLOW = """
import pinfold
import stamper


@pinfold.flow
def classify(items: pinfold.Items) -> pinfold.Results:
    return pinfold.agent("classify").map(items.with_field("text", lambda _: stamper.STAMP))
"""
"""The model is sent the version of `stamper` that the flow has."""


def wheel(folder, version, name="stamper", files=None):
    """The path of a new wheel in `folder`/wheels."""
    info = f"{name}-{version}.dist-info"
    files = (files or {f"{name}.py": f"STAMP = 'v{version}'\n"}) | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    (folder / "wheels").mkdir(exist_ok=True)
    path = folder / f"wheels/{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(zipfile.ZipInfo(member), text)
    return path


def install(folder, version, name="stamper", files=None):
    """Such a wheel, installed in `folder`/VERSION, which is returned for PYTHONPATH."""
    with zipfile.ZipFile(wheel(folder, version, name, files)) as archive:
        archive.extractall(folder / version)
    return folder / version


def lock(folder, *pins):
    """The text of a lock whose packages come from `folder`/wheels alone."""
    return "\n".join(["--no-index", f"--find-links {folder / 'wheels'}", *pins, ""])
