"""Reading a document of any supported type."""

from dataclasses import dataclass
from pathlib import Path

from pinfold.documents import docx, html, limits, media_types, pdf
from pinfold.documents.errors import UnreadableDocument
from pinfold.documents.plain import decode
from pinfold.tables.limits import file_size


@dataclass(frozen=True)
class DocumentText:
    media_type: str
    pages: list[str]
    """A PDF's pages, with "" for one that has no text. Any other type is one page."""
    title: str | None = None
    """That of an HTML page."""

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, self.pages))


def read(path: Path, name: str, *, encoding: str | None = None) -> DocumentText:
    """The text of a file, which is never blank. Raises `UnreadableDocument`.

    `name` is what messages call the file, and its ending helps to tell the type. `encoding` is
    that of plain text, and of HTML that declares none; by default it is detected.
    """
    kind, title = media_types.media_type(path, name), None
    with media_types.opened(path, name) as file:
        if not (size := file_size(file)):
            raise UnreadableDocument(f"{name}: is empty; save or download it again")
        limit = limits.MAX_TEXT_BYTES if kind.startswith("text/") else limits.MAX_FILE_BYTES
        limits.check(size, limit, "bytes", name)
        match kind:
            case media_types.PDF:
                pages = pdf.read_pages(file, name)
            case media_types.DOCX:
                pages = [docx.read_text(file, name)]
            case media_types.HTML:
                text, title = html.read_text_and_title(file.read(), name, encoding)
                pages = [text]
            case media_types.MARKDOWN | media_types.PLAIN:
                pages = [decode(file.read(), name, encoding)]
            case _:
                raise UnreadableDocument(
                    f"{name}: no text can be read from {kind}; "
                    "save it as PDF with a text layer, HTML, docx, Markdown or plain text"
                )
    limits.check(sum(map(len, pages)), limits.MAX_TEXT_CHARACTERS, "characters", name)
    if not any(page.strip() for page in pages):
        raise UnreadableDocument(f"{name}: has no text; check that it is the file that you meant")
    return DocumentText(kind, pages, title)
