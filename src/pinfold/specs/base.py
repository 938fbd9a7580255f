"""What every spec shares: its strictness, and the types of its fields."""

import re
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
)


def _matching(pattern: str, expected: str) -> AfterValidator:
    # The value stays out of the message: it may be a key pasted into the wrong place.
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {expected}")
        return text

    return AfterValidator(check)


def _inside_project(path: str) -> str:
    if "://" in path:
        raise ValueError("must be a file that a commit pins; bring it in with: dvc import-url")
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError("must be a path inside the project, such as data/examples.csv")
    return PurePosixPath(path).as_posix()


def _text_codec(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("must be a text encoding, such as cp1251 or shift_jis") from None
    return name


NAME = r"\w[\w-]*"
Name = Annotated[str, _matching(NAME, "a name of letters, digits, - and _, with no file ending")]
PARAM = r"\{\{\s*params\.(\w+(?:\.\w+)*)\s*\}\}"
NameOrParam = Annotated[
    str,
    _matching(
        f"{NAME}|{PARAM}",
        'a name of letters, digits, - and _, with no file ending, or "{{ params.KEY }}"',
    ),
]
Reference = Annotated[
    str, _matching(r"\w+(\.\w+)*:\w+", 'a module and a name in it, such as "tasks.tools:lookup"')
]
EnvVarName = Annotated[
    str, _matching(r"[A-Z_][A-Z0-9_]*", "the name of an environment variable, never the key itself")
]
Sha256Hex = Annotated[str, _matching(r"[0-9a-f]{64}", "a SHA-256: 64 hexadecimal digits")]
SchedulerAddress = Annotated[
    str, _matching(r"(tcp|tls)://[^\s/@]+:\d+", "an address such as tcp://127.0.0.1:8786")
]
ProjectPath = Annotated[str, AfterValidator(_inside_project)]
# Left out of a dump when it is not set, so that digests and stored settings stay as they were.
Encoding = Annotated[
    Annotated[str, AfterValidator(_text_codec)] | None, Field(exclude_if=lambda name: name is None)
]
Proportion = Annotated[float, Field(ge=0, le=1)]


class Spec(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )
