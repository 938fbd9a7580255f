"""Normalising and matching column names."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

from pydantic import JsonValue

from pinfold.errors import UsageError, suggest


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """Normalise a header: "Customer ID" is `customer_id`."""
    visible = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", header))
    return re.sub(r"[\s-]+", "_", visible.strip().casefold())


def match_columns(
    fields: dict[str, JsonValue], needs: Collection[str], where: str
) -> dict[str, JsonValue]:
    """Rename the id and each needed column to the caller's spelling."""
    wanted = dict.fromkeys(["id", *needs])
    spellings: dict[str, list[str]] = {}
    for want in wanted:
        if want in fields:
            continue
        found = [key for key in fields if column_name(key) == column_name(want)]
        if len(found) > 1:
            raise UsageError(
                f'{where}: both "{found[0]}" and "{found[1]}" could be the column "{want}"; '
                "rename one"
            )
        if found:
            spellings.setdefault(found[0], [found[0]] if found[0] in wanted else []).append(want)
        elif want in needs:
            raise missing_column(want, fields, where)
    if not spellings:
        return fields
    return {new: value for key, value in fields.items() for new in spellings.get(key, [key])}


def missing_column(need: str, found: Collection[str], where: str) -> UsageError:
    shown = [name[:40] for name in found][:20]
    listing = ", ".join(shown) + (", …" if len(found) > len(shown) else "")
    advice = suggest(need, found)
    if not advice.endswith("?"):
        advice = f'add it, or rename a column to "{need}"'
    return UsageError(f'{where}: no column "{need}" (found: {listing or "none"}); {advice}')
