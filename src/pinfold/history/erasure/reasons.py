"""Free text about a run or an experiment, which may quote any of its items in any form."""

import re
from collections.abc import Collection

from pinfold.records.erasures import ERASED

_OWN_WORDS = re.compile(
    r"it was interrupted|the cases ran out|the flow timed out or was cancelled"
    r"|rejected by [\w.-]+(, [\w.-]+)*"
)
_STEP_FAILED = re.compile(
    r"(\S+: [\d,]+ of [\d,]+ items were not accepted(?:, and its policy allows [\d.]+%)?)"
    r"(?: \(first error: (.*)\))?",
    re.DOTALL,
)
_STEP_STOPPED = re.compile(r"[\w#-]+: (.*)", re.DOTALL)


def without_quotes(reason: str, harmless: Collection[str]) -> str:
    """Keep only what is Pinfold's own words, or among the `harmless` messages of other items."""
    if _OWN_WORDS.fullmatch(reason) or reason in harmless:
        return reason
    if failed := _STEP_FAILED.fullmatch(reason):
        kept = failed[2] is None or failed[2] in harmless
        return reason if kept else f"{failed[1]} (first error: {ERASED})"
    stopped = _STEP_STOPPED.fullmatch(reason)
    return reason if stopped and stopped[1] in harmless else ERASED
