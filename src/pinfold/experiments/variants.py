"""Deriving a new bundle from another by editing its files, sections, params and variation."""

import copy
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pinfold import hashes, yaml_reader
from pinfold.bundles import builder
from pinfold.bundles.bundle import Bundle, variation_of
from pinfold.records.bundles import MANIFEST, BundleFile, Kind, Manifest
from pinfold.records.encoding import encode
from pinfold.records.variation import VARIATION, Variation

OPENING = ""
"""The slug of the text before a prompt's first heading."""
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})")


class Variant:
    """An editable copy of a bundle. Unchanged files are hard-linked, so an index costs nothing."""

    def __init__(self, base: Bundle) -> None:
        self.base, self.flows = base, base.manifest.flows
        self.params: dict[str, Any] = copy.deepcopy(base.manifest.params)
        self.variation = variation_of(base).model_copy(deep=True)
        self.notes: dict[str, dict[str, Any]] = {}
        """State shared by the edits to one file, by path."""
        self._files: dict[str, tuple[Path, BundleFile] | bytes] = {
            file.path: (base.root, file) for file in base.manifest.files
        }

    def path(self, kind: Kind, name: str) -> str:
        return next(f.path for f in self.base.manifest.files if (f.kind, f.name) == (kind, name))

    def put(self, path: str, content: str | bytes) -> None:
        self._files[path] = content.encode() if isinstance(content, str) else content

    def take(self, source: Bundle, file: BundleFile) -> None:
        self._files[file.path] = (source.root, file)

    def drop(self, path: str) -> None:
        del self._files[path]

    @contextmanager
    def editing(self, path: str) -> Iterator[dict[str, Any]]:
        """Edit a YAML file's data, which is written back as JSON."""
        entry = self._files[path]
        content = entry if isinstance(entry, bytes) else (entry[0] / path).read_bytes()
        data: Any = yaml_reader.parse(yaml_reader.decode(content, path), path).data
        yield data
        self.put(path, json.dumps(data, indent=2, ensure_ascii=False))

    def write(self, folder: Path) -> Bundle:
        if self.variation != Variation():
            self.put(VARIATION, encode(self.variation))
        files = []
        for path, entry in sorted(self._files.items()):
            if isinstance(entry, bytes):
                hashes.save([entry], folder / path)
                files.append(builder.describe(folder, path))
            else:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                os.link(entry[0] / path, folder / path)
                files.append(entry[1])
        manifest = Manifest(flows=self.flows, params=self.params, files=files)
        hashes.save([encode(manifest)], folder / MANIFEST)
        return Bundle(folder, manifest)


def split_sections(prompt: str) -> dict[str, str]:
    """Split a prompt at its `## ` headings, by slug. Concatenated, the parts equal the prompt."""
    sections, slug, fence = {OPENING: ""}, OPENING, ""
    for line in prompt.splitlines(keepends=True):
        if found := _FENCE.match(line):
            fence = found[1] if not fence else "" if found[1].startswith(fence) else fence
        elif not fence and line.startswith("## "):
            slug = stem = re.sub(r"\W+", "-", line[3:].casefold()).strip("-") or "section"
            number = 1
            while slug in sections:
                slug = f"{stem}-{(number := number + 1)}"
        sections[slug] = sections.get(slug, "") + line
    return sections


def join_sections(sections: dict[str, str]) -> str:
    *earlier, last = [text for text in sections.values() if text] or [""]
    return "".join(text if text.endswith("\n") else f"{text}\n" for text in earlier) + last
