"""The text layer of a PDF, page by page. pypdf keeps a reader's state to that reader."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from pinfold.documents import limits
from pinfold.documents.errors import UnreadableDocument, parser_errors
from pinfold.errors import require
from pinfold.log import logger

_PAGES_NAMED = 20


def read_pages(file: BinaryIO, name: str) -> list[str]:
    with _opened(file, name) as pages:
        limits.check(len(pages), limits.MAX_PAGES, "pages", name)
        _check_content_size(pages, name)
        texts = _extract(pages, name)
    _report_pages_without_text(texts, name)
    return texts


def count_pages(file: BinaryIO, name: str) -> int:
    with _opened(file, name) as pages:
        if not pages:
            raise UnreadableDocument(f"{name}: has no pages; save or download it again")
        return len(pages)


@contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[Sequence[Any]]:
    pypdf = require("pypdf", extra="documents", purpose=f"Reading {name}")
    # By default it salvages what it can of a damaged stream, and the page comes out short.
    no_salvage = pypdf.apply_configuration(zlib_maximum_recovery_input_length=0)
    with parser_errors(name, "a PDF"), no_salvage:
        try:
            # It tries the empty password, which opens a file that only restricts printing.
            reader = pypdf.PdfReader(file)
            pages = reader.pages
            if len(pages) < (_entry(reader.root_object["/Pages"], "/Count") or 0):
                raise pypdf.errors.PdfReadError("pypdf has passed over a damaged page")
            yield pages
        except pypdf.errors.FileNotDecryptedError:
            raise UnreadableDocument(f"{name}: is encrypted; save it with no password") from None
        except pypdf.errors.LimitReachedError as error:
            raise UnreadableDocument(
                f"{name}: is damaged, or unpacks to too much ({error}); save or download it again"
            ) from error


def _check_content_size(pages: Sequence[Any], name: str) -> None:
    """Unpacking is quick and parsing is slow, so all is unpacked before any is parsed."""
    size, seen = 0, set[int]()
    for page in pages:
        for stream in [*_contents(page), *_forms(page, seen)]:
            size += len(stream.get_data())
            limits.check(size, limits.MAX_UNPACKED_BYTES, "bytes of content once unpacked", name)


def _contents(page: Any) -> list[Any]:
    contents = _entry(page, "/Contents")
    streams = [each.get_object() for each in contents] if isinstance(contents, list) else [contents]
    return [each for each in streams if hasattr(each, "get_data")]


def _forms(owner: Any, seen: set[int]) -> Iterator[Any]:
    """The forms, which are reusable pieces of content, that a page or another form can draw."""
    objects = _entry(_entry(owner, "/Resources"), "/XObject")
    for key in objects if isinstance(objects, dict) else ():
        form = _entry(objects, key)
        if _entry(form, "/Subtype") == "/Form" and id(form) not in seen:
            seen.add(id(form))
            yield form
            yield from _forms(form, seen)


def _entry(dictionary: Any, key: str) -> Any:
    # Only `[]` follows a reference to another object; `get` does not.
    return dictionary[key] if isinstance(dictionary, dict) and key in dictionary else None


def _extract(pages: Sequence[Any], name: str) -> list[str]:
    operators = 0

    def count(*_: object) -> None:
        nonlocal operators
        operators += 1
        limits.check(operators, limits.MAX_PDF_OPERATORS, "drawing operators", name)

    # Counted afterwards, since pypdf swallows what is raised inside a form.
    texts = (page.extract_text(visitor_operand_after=count) for page in pages)
    # A font's own table can yield half a surrogate pair, which UTF-8 cannot hold.
    texts = (text.encode(errors="replace").decode().strip() for text in texts)
    # Without its font, a page comes out as replacement characters.
    return [text if text.replace("\ufffd", "").strip() else "" for text in texts]


def _report_pages_without_text(texts: Sequence[str], name: str) -> None:
    advice = "if it is a scan, add a text layer with OCR"
    if not any(texts):
        raise UnreadableDocument(f"{name}: has no text on any page; {advice}")
    if blank := [str(number) for number, text in enumerate(texts, 1) if not text]:
        named = ", ".join(blank[:_PAGES_NAMED]) + (", …" if blank[_PAGES_NAMED:] else "")
        noun = "pages" if blank[1:] else "page"
        logger.warning(f"{name}: has no text on {noun} {named} of {len(texts)}; {advice}")
