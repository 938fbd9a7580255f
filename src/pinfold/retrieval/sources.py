"""Reading an index's documents from a table or a folder, and fingerprinting them."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple, NoReturn

from pydantic import JsonValue

from pinfold import documents, hashes, tables, yaml_reader
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.specs import IndexSpec

_TEXT_ENDINGS = (".md", ".txt")
_ENDINGS = (*_TEXT_ENDINGS, ".pdf", ".html", ".htm", ".docx")
_NOT_PROSE = re.compile(r"\A---\n.*?^---$|^(```|~~~).*?^\1", re.DOTALL | re.MULTILINE)
_HEADING = re.compile(r"^ {0,3}#{1,6}[ \t]+(\S.*)$|^(\S.*)\n=+[ \t]*$", re.MULTILINE)


class SourceDocument(NamedTuple):
    id: str
    text: str
    fields: Mapping[str, JsonValue]


class IndexSource(NamedTuple):
    documents: Sequence[SourceDocument]
    columns: Sequence[str]
    """Every field that some document has."""
    fingerprint: str
    """The hash of the spec and of exactly the bytes that were read."""


class _Listing(NamedTuple):
    files: dict[str, Path]
    """The files to read in a fixed order, by their paths in the project."""
    skipped: dict[str, str]
    """Why each other entry that is not hidden is left out."""


def fingerprint(spec: IndexSpec, root: Path) -> str:
    """The SHA-256 of a spec and its sources as they are now. It shows a stale index."""
    with _read_errors(spec):
        return _fingerprint(spec, _list(spec, root).files)


def read(spec: IndexSpec, root: Path) -> IndexSource:
    with _read_errors(spec), tempfile.TemporaryDirectory(prefix="pinfold-") as folder:
        listing = _list(spec, root)
        for name, reason in listing.skipped.items():
            logger.warning(f"the index skips {name}: {reason}")
        # Hash and parse a copy, since someone may save the source between the two.
        copies = {name: Path(folder, name) for name in listing.files}
        for name, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, copy)
        if spec.source in copies:
            found = list(_table_documents(spec, copies[spec.source]))
            columns = list(dict.fromkeys(key for row in found for key in row.fields))
        else:
            found, columns = list(_folder_documents(spec, copies)), ["title"]
        return IndexSource(found, columns, _fingerprint(spec, copies))


def _list(spec: IndexSpec, root: Path) -> _Listing:
    source = root / spec.source
    if source.is_file():
        return _Listing({spec.source: source}, {})
    if not source.is_dir():
        raise UsageError(
            f'{spec.source}: no such file or folder; correct the index\'s "source", '
            f"or run dvc pull if DVC keeps it"
        )
    paths: list[Path] = []
    for folder, folders, names in os.walk(source, onerror=_fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += [Path(folder, name) for name in names if not name.startswith(".")]
        paths += filter(Path.is_symlink, (Path(folder, name) for name in folders))
    listing = _Listing({}, {})
    for name, path in sorted((path.relative_to(root).as_posix(), path) for path in paths):
        if path.is_dir():
            listing.skipped[name] = "is a link to a folder; copy the folder here"
        elif name.lower().endswith(_ENDINGS):
            listing.files[name] = path
        else:
            listing.skipped[name] = f"its ending is none of {', '.join(_ENDINGS)}"
    return listing


def _fingerprint(spec: IndexSpec, files: Mapping[str, Path]) -> str:
    digests = {name: hashes.sha256_chunks(hashes.chunks(path)) for name, path in files.items()}
    # Without the defaults, a key that a later version adds makes no index stale.
    content = [spec.model_dump(mode="json", exclude_defaults=True), digests]
    return hashes.sha256(json.dumps(content, sort_keys=True).encode())


def _table_documents(spec: IndexSpec, table: Path) -> Iterator[SourceDocument]:
    for row in tables.read(table, name=spec.source, needs=[spec.text], encoding=spec.encoding):
        text = row.fields[spec.text]
        if not isinstance(text, str | None):
            raise UsageError(
                f'{spec.source}:{row.line}: "{spec.text}" must be text; put it in quotes, '
                f'or name another column in the index\'s "text"'
            )
        others = {key: value for key, value in row.fields.items() if key not in ("id", spec.text)}
        yield SourceDocument(row.id, text or "", others)


def _folder_documents(spec: IndexSpec, files: Mapping[str, Path]) -> Iterator[SourceDocument]:
    owners: dict[str, str] = {}
    for name, path in files.items():
        place = PurePosixPath(name).relative_to(spec.source)
        if name.lower().endswith(_TEXT_ENDINGS):
            text = yaml_reader.read_text(path, name, spec.encoding)
            page, title = str(place.with_suffix("")), _title(text)
        else:
            try:
                document = documents.read(path, name, encoding=spec.encoding)
            except documents.UnreadableDocument as error:
                logger.warning(f"the index skips {error}")
                continue
            # With its ending, since terms.pdf often lies beside terms.docx or terms.md.
            page, text, title = str(place), document.text, document.title
        if owners.setdefault(page, name) != name:
            raise UsageError(f'{owners[page]} and {name} both have the id "{page}"; rename one')
        yield SourceDocument(page, text, {"title": title or path.stem})


def _title(text: str) -> str | None:
    # A comment in front matter or in a code block looks like a heading.
    heading = _HEADING.search(_NOT_PROSE.sub("", text))
    return heading and re.sub(r"\s#+$", "", (heading[1] or heading[2]).strip()).strip()


def _fail(error: OSError) -> NoReturn:
    raise error


@contextmanager
def _read_errors(spec: IndexSpec) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename or spec.source}: {error.strerror or error}; "
            f"fix it, or move it out of the index's source"
        ) from error
