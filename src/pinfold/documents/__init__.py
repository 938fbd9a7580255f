"""The text of PDF, HTML, Word and plain-text files. Safe to call from many threads.

The parsers come with the `documents` extra, and are imported when a file first needs one.
"""

from pinfold.documents.errors import UnreadableDocument
from pinfold.documents.media_types import media_type
from pinfold.documents.reader import DocumentText, read

__all__ = ["DocumentText", "UnreadableDocument", "media_type", "read"]
