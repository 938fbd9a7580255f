"""The common checks of fact, for a policy's `checks`.

Each takes a `pinfold.Draft` and returns None, or a message that quotes nothing from the output.
A path such as `output.lines.amount` begins as it would in a rule, and goes through every list.
The first line of each docstring, filled in with the options, is the guarantee that is shown.
"""

import asyncio
import inspect
import re
from collections.abc import Sequence
from decimal import Decimal

from pydantic import NonNegativeFloat

from pinfold.artifacts import code
from pinfold.gate import field_paths, pii
from pinfold.gate.check_options import DraftPath, Pattern, ToolReference
from pinfold.gate.draft import Draft
from pinfold.recording import tools
from pinfold.records.recording import coded

__all__ = ["cited", "exists", "no_leaks", "quoted", "reconciles"]

_WITHIN_A_WORD = (
    r"(?<=[a-z0-9])[a-z0-9]",
    r"(?<=[0-9])[.,][0-9]",
    r"(?<=[0-9][.,])[0-9]",
    r"(?<=n)'t",
)
_EDGE = f"(?!{'|'.join(_WITHIN_A_WORD)})"
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def cited(draft: Draft, *, field: DraftPath, among: DraftPath = "retrieved.id") -> str | None:
    """Every citation in {field} is one of {among}."""
    known = set(map(str, field_paths.values(draft, among)))
    if all(str(each) in known for each in field_paths.values(draft, field)):
        return None
    return coded(f"cited:{field}", f"{field} cites a document that you were not given")


def quoted(
    draft: Draft,
    *,
    field: DraftPath,
    source: DraftPath = "retrieved.text",
    cites: DraftPath | None = None,
) -> str | None:
    """Every quotation in {field} stands word for word in {source}.

    Case, spacing and the style of quotation marks may differ. With `cites`, the path of a
    document's id, a quotation must be in the very document that is cited beside it.
    """
    beside = source.rpartition(".")[0] + ".id"
    for quotations, ids in field_paths.paired(draft, field, cites or field):
        if cites is None:
            texts = field_paths.values(draft, source)
        else:
            texts = [
                text
                for own, [its_id] in field_paths.paired(draft, source, beside)
                if str(its_id) in map(str, ids)
                for text in own
            ]
        if not all(any(_occurs_in(each, text) for text in texts) for each in quotations):
            return coded(f"quoted:{field}", f"{field} is not word for word in its source")
    return None


def exists(draft: Draft, *, field: DraftPath, tool: ToolReference) -> str | None:
    """Every value of {field} is one that {tool} finds.

    The tool is called with each value, and recorded. It says no with None, False or an empty
    result. If it raises, the item is errored: an outage says nothing about the output.
    """
    look_up = tools.tool(code.resolve(tool, tool))
    for value in field_paths.values(draft, field):
        found = look_up(value)
        if inspect.iscoroutine(found):
            found = asyncio.run(found)
        if found is False or found in (None, "", [], (), {}):
            return coded(f"exists:{field}", f"{field} names something that does not exist")
    return None


def reconciles(
    draft: Draft,
    *,
    total: DraftPath,
    parts: DraftPath | Sequence[DraftPath],
    tolerance: NonNegativeFloat = 0,
    correct: bool = False,
) -> str | None:
    """The total in {total} is the sum of {parts}, to within {tolerance}.

    The sum is in decimal arithmetic. With `correct`, it takes the place of a wrong total, which
    must then be a field of the output itself.
    """
    parts = [parts] if isinstance(parts, str) else parts
    derived = sum(Decimal(str(each)) for path in parts for each in field_paths.values(draft, path))
    [claimed] = field_paths.values(draft, total) or [None]
    if claimed is not None and abs(Decimal(str(claimed)) - derived) <= Decimal(str(tolerance)):
        return None
    if not correct:
        listed = ", ".join(parts)
        return coded(f"reconciles-{total}:{listed}", f"{total} must be the sum of {listed}")
    # A Decimal field is text in JSON, and so keeps every digit.
    number = int(derived) if derived == int(derived) else float(derived)
    draft.correct(
        total.removeprefix("output."), str(derived) if isinstance(claimed, str) else number
    )
    return None


def no_leaks(
    draft: Draft,
    *,
    patterns: Sequence[Pattern] = (),
    given: Sequence[DraftPath] = ("prompt", "item", "retrieved", "tools", "calls.result", "params"),
) -> str | None:
    """No email, phone, card, IBAN or id matching {patterns:or} appears unless in {given:or}.

    `patterns` are regular expressions for your own record ids. Narrow `given` where the agent is
    shown something that it must not pass on, such as other customers' tickets as examples.
    """
    said = _joined(draft.output)
    known = _joined([field_paths.values(draft, path) for path in given])
    leaks = pii.find_leaks(said, known)
    if any(_matches(each, said) - _matches(each, known) for each in patterns):
        leaks.append("a record id")
    if not leaks:
        return None
    kinds = " and ".join(leaks)
    return coded(f"leaks:{kinds}", f"the answer holds {kinds} that you were not given to pass on")


def _occurs_in(quotation: str, source: str) -> bool:
    """Whole words only: "3" is not in "30", "3,000" or "3.5", nor "can" in "can't"."""
    quotation, source = (
        " ".join(pii.normalize(each).translate(_STRAIGHT_QUOTES).casefold().split())
        for each in (quotation, source)
    )
    if not quotation or quotation not in source:
        return False
    return bool(re.search(_EDGE + re.escape(quotation) + _EDGE, source))


def _joined(value: object) -> str:
    return pii.normalize("\n".join(field_paths.texts(value)))


def _matches(pattern: str, text: str) -> set[str]:
    return {found[0] for found in re.finditer(pattern, text, re.MULTILINE)}
