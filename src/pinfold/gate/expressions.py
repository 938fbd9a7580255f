"""Conditions written in CEL, compiled and checked for unknown names before a run starts."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import cel

from pinfold.artifacts.variables import Shape
from pinfold.errors import UsageError, suggest
from pinfold.gate.cel_functions import ADDED, REPLACED

_BUILT_IN = {"bytes", "contains", "double", "dyn", "endsWith", "startsWith", "type", "uint"}
_TYPES = {"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "uint"}
_KNOWN = {*_BUILT_IN, *REPLACED, *(name.rpartition(".")[2] for name in ADDED)}
_NAMESPACES = {name.partition(".")[0] for name in ADDED if "." in name}
_QUOTE = "'''|\"\"\"|'|\""
# A comment, a raw string or a string.
_TEXT = re.compile(
    rf"//[^\n]*|\b[bB]?[rR]({_QUOTE}).*?\1|(?:\b[bB])?({_QUOTE})(?:\\.|[^\\])*?\2", re.DOTALL
)
_TEXT_OR_CALL = re.compile(rf"{_TEXT.pattern}|\b\w+(?=(?:\s|//[^\n]*\n)*\()", re.DOTALL)
_ALIASES = {name: f"standard_{name}" for name in REPLACED}
_LOOP_VARIABLE = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(\s*(\w+)")
_PATH = re.compile(r"(?<![\w.])(?<!has\()[A-Za-z_]\w*(?:\.[A-Za-z_]\w*\b(?!\s*\())+")

# It logs each failure of a Python function, even one that `||` absorbs. `holds` reports the rest.
logging.getLogger("cel").addHandler(logging.NullHandler())


class ConditionError(Exception):
    """A CEL expression failed, or gave no boolean. Callers must treat that as false."""


class Condition:
    def __init__(self, source: str, where: str) -> None:
        self.source, self.where = source, where
        try:
            written = cel.compile(source)
        except ValueError as error:
            found = re.search(r"<input>:\d+:(\d+): (.*?)(?: expecting .*)?$", str(error), re.M)
            detail = f"column {found[1]}: {found[2]}" if found else str(error)
            raise UsageError(f"{where}: this is not valid CEL ({detail})") from None
        self.variables = set(written.variables())
        called = set(written.functions())
        for name in called - _KNOWN:
            if name[0].isalpha():
                raise UsageError(f'{where}: CEL has no function "{name}"; {suggest(name, _KNOWN)}')
        self._functions = {
            _ALIASES.get(name, name): function
            for name, function in (ADDED | REPLACED).items()
            if name.rpartition(".")[2] in called
        }
        aliased = _TEXT_OR_CALL.sub(lambda found: _ALIASES.get(found[0], found[0]), source)
        self._program = cel.compile(aliased)

    def check_names(self, scope: Mapping[str, Shape]) -> None:
        code = _TEXT.sub('""', self.source)
        looped = set(_LOOP_VARIABLE.findall(code))
        for name in sorted(self.variables - looped - _TYPES - _NAMESPACES - set(scope)):
            if not name.startswith("@"):
                raise UsageError(f'{self.where}: "{name}" is undefined; {suggest(name, scope)}')
        for path in _PATH.findall(code):
            first, *rest = path.split(".")
            shape = None if first in looped else scope.get(first)
            for key in rest:
                if not isinstance(shape, Mapping):
                    break
                if key not in shape:
                    raise UsageError(f'{self.where}: there is no "{path}"; {suggest(key, shape)}')
                shape = shape[key]

    def value(self, values: Mapping[str, Any]) -> Any:
        used = {name: values[name] for name in self.variables if name in values}
        try:
            return self._program.execute(cel.Context(variables=used, functions=self._functions))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in the Rust evaluator is no `Exception`.
            raise ConditionError(type(error).__name__) from None

    def holds(self, values: Mapping[str, Any]) -> bool:
        if not isinstance(answer := self.value(values), bool):
            raise ConditionError("it gives neither true nor false")
        return answer
