"""The errors for a file that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.errors import PinfoldError, UsageError


class UnreadableDocument(UsageError):
    """The fault is in this file, which the message names. A missing extra is not such a fault."""


class FileNotFetched(PinfoldError):
    """The fault is in the store, so a later try may get the file."""


@contextmanager
def parser_errors(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # On damaged input, the parsers raise errors of every type.
        raise UnreadableDocument(
            f"{name}: is damaged, or is not {kind}; save or download it again"
        ) from error
