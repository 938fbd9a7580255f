"""Size limits for documents, so that a broken or hostile file fails early."""

from pinfold.documents.errors import UnreadableDocument

MAX_FILE_BYTES = 100_000_000
"""Of a PDF or a Word file, most of which may be images that are never unpacked."""
MAX_TEXT_BYTES = 16_000_000
"""Of a text or HTML file."""
MAX_TEXT_CHARACTERS = 16_000_000
"""Of the text that comes out of any file."""
MAX_UNPACKED_BYTES = 50_000_000
"""Of a Word file's XML, or of the content streams of a PDF's pages."""
MAX_PAGES = 2_000
MAX_PDF_OPERATORS = 5_000_000
"""A small PDF can draw one form over and over."""


def check(amount: int, limit: int, unit: str, name: str) -> None:
    if amount > limit:
        raise UnreadableDocument(f"{name}: has over {limit:,} {unit}; split it into smaller files")
