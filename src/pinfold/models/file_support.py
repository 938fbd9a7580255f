"""Which files a model takes, as far as that is known with no call and no key."""

import re
from functools import cache

from pinfold.documents.file import File
from pinfold.errors import UsageError
from pinfold.models.attachments import kind_of
from pinfold.specs import Pointer

_TEXT_ONLY = re.compile(
    r"gpt-3\.?5|gpt-4(-0314|-0613|-32k|$)|\bo[13]-mini|gpt-oss|claude-(v?2|instant)"
    r"|nova-micro|titan-text|deepseek[-.](chat|reasoner|r1)"
)
"""Well-known models that Pydantic AI's profiles do not mark."""


def check_accepted(pointer: Pointer, file: File, where: str) -> None:
    if (kind := kind_of(file)) is None or kind in _accepted(pointer):
        return
    fix = "name a model that can"
    if (pointer.provider, kind) == ("azure", "pdf"):
        fix = 'set "provider" to azure-responses'
    elif pointer.accepts is not None or _TEXT_ONLY.search(pointer.name):
        fix += f', or list {kind} in "accepts" if this one does'
    if kind == "pdf":
        fix += "; or let the agent see only a field that holds file.text()"
    what = "an image" if kind == "image" else "a PDF"
    raise UsageError(f"{where}: {pointer.name} cannot take {what}, such as {file.name}; {fix}")


def _accepted(pointer: Pointer) -> frozenset[str]:
    if pointer.accepts is not None:
        return frozenset(pointer.accepts)
    return _known_to_accept(pointer.provider, pointer.name)


@cache
def _known_to_accept(provider: str, name: str) -> frozenset[str]:
    if provider == "local" or _TEXT_ONLY.search(name):
        return frozenset()
    from pinfold.models.providers import connecting

    return connecting.file_kinds(Pointer(provider=provider, name=name))
