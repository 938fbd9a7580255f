"""The `pinfold` logger, and how Pinfold's own processes show logs on standard error."""

import logging
import sys
from collections.abc import Callable

from pinfold import credentials

logger = logging.getLogger("pinfold")
scrub: Callable[[str], str] = credentials.redact
"""Takes secrets out of each line that is shown. A run adds those of its variables."""


class StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, since a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self._prefix(record) + scrub(self.format(record)), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)

    def _prefix(self, record: logging.LogRecord) -> str:
        if record.name != logger.name:
            return f"{record.levelname.lower()}: {record.name}: "
        return "warning: " if record.levelno >= logging.WARNING else ""


_handler = StderrHandler()


def to_stderr(level: int = logging.INFO) -> None:
    """Show Pinfold's records from `level` up, and any other record that no handler takes.

    The root logger is left alone, so that `logging.basicConfig` works in a project's code.
    """
    logger.addHandler(_handler)
    logger.setLevel(level)
    logger.propagate = False
    logging.lastResort = _handler
