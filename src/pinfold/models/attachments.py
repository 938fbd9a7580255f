"""The files that go to a model with a message, and reading them to be sent.

Nothing here is read before a request is live, so a replay needs no file's bytes.
"""

import io
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pinfold.documents import images, media_types, pdf
from pinfold.documents.errors import UnreadableDocument
from pinfold.documents.file import File
from pinfold.specs import Pointer

Kind = Literal["image", "pdf"]

CHARACTERS_PER_PAGE = 6_000
"""An image or a page counts as this much text, about 1,500 tokens, until its usage is known."""

_MAX_BYTES: dict[str, dict[Kind, int]] = {
    "anthropic": {"image": 5 << 20, "pdf": 24_000_000},  # A request of 32 MB, in base64.
    "bedrock": {"image": 3_750_000, "pdf": 4_500_000},
}
_USUAL_MAX_BYTES: dict[Kind, int] = {"image": 20_000_000, "pdf": 50_000_000}


class Binary(NamedTuple):
    data: bytes
    media_type: str


def kind_of(file: File) -> Kind | None:
    """None for a file that goes as its text, which any model can read."""
    if file.media_type in images.MEDIA_TYPES:
        return "image"
    return "pdf" if file.media_type == media_types.PDF else None


class Attachments:
    """The files of the fields that are a file or a list of files, for one item."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.files = [
            (field, file)
            for field, value in fields.items()
            for file in (value if isinstance(value, list) else [value])
            if isinstance(file, File)
        ]
        self.parts: list[str | Binary] = []
        """What the model is sent, once `load` has run."""
        self.characters = 0
        """The length of a text that would take as many tokens as `parts`."""

    @property
    def references(self) -> list[dict[str, Any]]:
        """What stands for the files in a recorded request, and so in its key."""
        return [{"field": field, **file} for field, file in self.files]

    def load(self, pointer: Pointer) -> None:
        """Read and check the files. It blocks, and raises `UnreadableDocument`."""
        read = [_read(file, pointer) for _, file in self.files]
        for (field, file), (part, characters) in zip(self.files, read, strict=True):
            # A lone file needs no label, and a path such as cats/1.png may give the answer away.
            self.parts += [f"{field}: {file.name}", part] if self.files[1:] else [part]
            self.characters += characters


def _read(file: File, pointer: Pointer) -> tuple[str | Binary, int]:
    if file.media_type == media_types.UNKNOWN:
        raise UnreadableDocument(
            f"{file.name}: is damaged, or of a type that no model is sent; save it as PNG, JPEG, "
            "GIF, WebP, PDF, HTML, docx, Markdown or plain text"
        )
    if (kind := kind_of(file)) is None:
        return (text := file.text()), len(text)
    limit = pointer.max_file_bytes or _MAX_BYTES.get(pointer.provider, _USUAL_MAX_BYTES)[kind]
    if file.size > limit:
        raise UnreadableDocument(
            f"{file.name}: has {file.size:,} bytes, and {pointer.name} takes {limit:,}; make it "
            'smaller, or set "max_file_bytes" in the pointer if the model takes more'
        )
    data, pages = file.read_bytes(), 1
    if kind == "pdf":
        with io.BytesIO(data) as content:  # Closed, or the parser's cycles would keep the bytes.
            pages = pdf.count_pages(content, file.name)
    else:
        images.check_whole(data, file.media_type, file.name)
    return Binary(data, file.media_type), pages * CHARACTERS_PER_PAGE
