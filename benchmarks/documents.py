"""What runs over PDFs of 3 MB store, and their peak memory. Nothing is timed."""

import os
import shutil
import sys
import tempfile
from unittest import mock

import pypdf
from rig import Table, rigged

from harness.documents import write_pdf

FILES, RUNS, FILE_BYTES = 100, 10, 3_000_000

_FLOW = """
import pinfold


@pinfold.flow
def classify(items: pinfold.Items) -> pinfold.Results:
    read = items.with_field("text", lambda item: item["file"].text())
    return pinfold.agent("classify").map(read)
"""


def write_folder(folder, count):
    """Random bytes stand for a scan's images. They do not compress, and no two files are alike."""
    for number in range(count):
        path = write_pdf(folder / f"{number:04d}.pdf", f"Invoice {number}")
        writer = pypdf.PdfWriter(clone_from=path)
        writer.add_attachment("scan", os.urandom(FILE_BYTES))
        writer.write(path)
    return folder


def main():
    table = Table()
    with rigged() as rig:
        project = rig.project("documents")
        project.write("flows/classify.py", _FLOW)
        project.edit("artifacts/agents/classify.yaml", "sees: [text]", "sees: [text, file]")
        project.edit("params.yaml", "concurrency: 32", "concurrency: 8")
        project.build()

        def peak(*arguments, calls):
            """With an empty cache, so that every file comes from the store."""
            with (
                tempfile.TemporaryDirectory(dir=rig.folder) as cache,
                mock.patch.dict(os.environ, PINFOLD_CACHE=cache),
            ):
                return rig.pinfold(project, *arguments, calls=calls).megabytes

        def run(folder, count):
            return peak("run", "--input", folder, calls=2 * count)

        def replay(folder):
            shutil.rmtree(folder)
            return peak("replay", "latest", calls=0)

        few = write_folder(rig.folder / "few", FILES)
        size = sum(each.stat().st_size for each in few.iterdir())
        first, *_ = [run(few, FILES) for _ in range(RUNS)]
        stored = sum(each.size for each in project.store.backend.list(""))
        what = f"{RUNS} runs over {FILES} files: the whole store, against the files"
        table.row(what, stored / 1e6, size / 1e6, "MB", at_most=1.1)
        replayed = replay(few)

        many = write_folder(rig.folder / "many", 10 * FILES)
        what = f"of {10 * FILES:,} files against {FILES}: peak memory"
        table.row(f"`run` {what}", run(many, 10 * FILES), first, "MB", at_most=1.3)
        table.row(f"`replay` {what}", replay(many), replayed, "MB", at_most=1.3)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
