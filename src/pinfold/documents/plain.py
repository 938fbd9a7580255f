"""Decoding a document that is text, as tables and prompts are decoded."""

import io

from pinfold.documents.errors import UnreadableDocument
from pinfold.errors import UsageError
from pinfold.tables.decoding import open_text


def decode(content: bytes, name: str, encoding: str | None) -> str:
    try:
        return open_text(io.BytesIO(content), name, encoding).read().lstrip("\ufeff")
    except UsageError as error:
        raise UnreadableDocument(str(error)) from None
