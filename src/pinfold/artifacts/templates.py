"""Rendering prompts and a spec's other Jinja templates. Only a bundle's own text is compiled."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from pinfold.documents.file import File, by_name
from pinfold.records.encoding import dumps

_LONE_EXPRESSION = re.compile(r"\s*\{\{((?:(?!\{\{|\}\}).)*)\}\}\s*", re.DOTALL)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # A column named "items" or "values" is the column, not the method.
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


class Templates:
    def __init__(self, prompts: Mapping[str, str]) -> None:
        self.prompts = prompts
        self.environment = _Sandbox(
            loader=jinja2.FunctionLoader(lambda name: prompts.get(name.removesuffix(".md"))),
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
            finalize=_shown,
        )
        # What a template renders must follow from its context, or a replay could not match it.
        del self.environment.filters["random"], self.environment.globals["lipsum"]
        # Jinja's own `tojson` escapes for HTML, which a model would read as noise.
        self.environment.filters["tojson"] = lambda value: dumps(_to_json(_shown(value)))
        self._template = cache(self.environment.from_string)
        self._expression: Callable[[str], Callable[..., Any]] = cache(
            lambda source: self.environment.compile_expression(source, undefined_to_none=False)
        )

    def prompt(self, name: str, context: Mapping[str, Any]) -> str:
        return self.environment.get_template(name).render(context)

    def text(self, source: str, context: Mapping[str, Any]) -> str:
        return self._template(source).render(context)

    def value(self, source: JsonValue, context: Mapping[str, Any]) -> JsonValue:
        """`source` with every text in it rendered. A lone `{{ expression }}` keeps its type."""
        match source:
            case dict():
                return {key: self.value(each, context) for key, each in source.items()}
            case list():
                return [self.value(each, context) for each in source]
            case str() if lone := _LONE_EXPRESSION.fullmatch(source):
                return _to_json(self._expression(lone[1].strip("-"))(context))
            case str():
                return self.text(source, context)
        return source


def _shown(value: object) -> object:
    return by_name(_finalize(value))


def _finalize(value: object) -> object:
    """Expand generators and reject methods: they print as addresses, which break a replay."""
    match value:
        case jinja2.Undefined():
            value._fail_with_undefined_error()
        case File():
            return value
        case dict():
            return {key: _finalize(each) for key, each in value.items()}
        case list() | Iterator():
            return [_finalize(each) for each in value]
    if inspect.isroutine(value):
        raise jinja2.TemplateRuntimeError(f'"{value.__name__}" is a method; add () to call it')
    return value


def _to_json(value: object) -> JsonValue:
    settled: JsonValue = to_jsonable_python(_finalize(value), fallback=str, inf_nan_mode="null")
    return settled
