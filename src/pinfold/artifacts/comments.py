"""Finding text that Jinja would drop as a comment, though it was hardly meant as one."""

from collections.abc import Iterator
from contextlib import suppress

import jinja2

from pinfold.artifacts.catalog import Catalog, path_of
from pinfold.artifacts.templates import Templates

_ADVICE = (
    "is a Jinja comment, which the model never sees; put a literal {# between {% raw %} and "
    "{% endraw %}, or write a comment with spaces: {# like this #}"
)
_TEMPLATE_KEYS = {"message", "retrieve", "lookups", "choices"}


def accidental(catalog: Catalog) -> Iterator[str]:
    """A warning for each such comment in a prompt, or in a template of an agent's spec."""
    for name, source in catalog.prompts.items():
        for first, last in _comments(source):
            lines = f"line {first}" if first == last else f"lines {first} to {last}"
            yield f"{path_of('prompt', name)}:{first}: from {{# to #}} on {lines} {_ADVICE}"
    for name, spec in catalog.agents.items():
        for key, value in spec.model_dump(include=_TEMPLATE_KEYS).items():
            if any(any(_comments(text)) for text in _texts(value)):
                yield f"{catalog.agents.documents[name].where(key)}: from {{# to #}} {_ADVICE}"


def _comments(source: str) -> Iterator[tuple[int, int]]:
    """The first and last line of each comment that opens with no space, as `{#rules}` does."""
    with suppress(jinja2.TemplateSyntaxError):  # The build refuses that where it is used.
        for line, token, text in Templates({}).environment.lex(source):
            if token == "comment" and not text[0].isspace():
                yield line, line + text.count("\n")


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
