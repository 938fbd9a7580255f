"""Binding a check to its options, which are validated against its type hints before a run."""

import inspect
import re
import typing
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, PydanticUserError, TypeAdapter, ValidationError, ValidationInfo

from pinfold.artifacts import code
from pinfold.errors import UsageError, suggest
from pinfold.gate.draft import Draft
from pinfold.gate.field_paths import ROOTS
from pinfold.specs import Check, Reference


def _validate_path(path: str, info: ValidationInfo) -> str:
    root, *keys = path.split(".")
    fields = typing.cast(Collection[str], info.context)
    if root not in ROOTS:
        advice = f'did you mean "output.{path}"?' if root in fields else suggest(root, ROOTS)
        raise ValueError(f'a path cannot begin with "{root}"; {advice}')
    if root == "output" and keys and keys[0] not in fields:
        raise ValueError(f'no output field is "{keys[0]}"; {suggest(keys[0], fields)}')
    return path


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"this is not a regular expression ({error})") from None
    return pattern


def _validate_function(reference: str) -> str:
    if not inspect.isfunction(code.resolve(reference, reference)):
        raise ValueError(f"{reference} must be a function that only reads")
    return reference


DraftPath = Annotated[str, AfterValidator(_validate_path)]
Pattern = Annotated[str, AfterValidator(_validate_pattern)]
ToolReference = Annotated[Reference, AfterValidator(_validate_function)]


def bind_check(check: Check, where: str, fields: Collection[str]) -> Callable[[Draft], object]:
    """The check with its options applied, as they were written. `fields` are the output's."""
    function = code.resolve(check.use, where)
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"{where}: {check.use} must be a plain function of a pinfold.Draft")
    try:
        inspect.signature(function).bind(None, **check.options)
    except TypeError as error:
        raise UsageError(f'{where}: the "options" do not fit {check.use}: {error}') from None
    for name, value in check.options.items():
        try:
            # An annotation that is missing, or that Pydantic cannot read, forbids nothing.
            with suppress(KeyError, NameError, TypeError, PydanticUserError):
                hint = typing.get_type_hints(function, include_extras=True)[name]
                TypeAdapter(hint).validate_python(value, context=fields)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f'{where}: the option "{name}": {reason}') from None
        except UsageError as error:
            raise UsageError(f'{where}: the option "{name}": {error}') from None
    return lambda draft: function(draft, **check.options)
