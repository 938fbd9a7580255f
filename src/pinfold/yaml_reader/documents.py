"""Reading a text or YAML file, whichever editor saved it."""

import io
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, JsonValue, ValidationError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from pinfold.errors import UsageError
from pinfold.tables.text import open_text
from pinfold.yaml_reader.composing import MAX_YAML, Composer, Keys, Node, Refusal, syntax_fault
from pinfold.yaml_reader.explaining import MAPPING, explain, locate

MAX_BYTES = 16_000_000
"""Bytes in a text file."""

M = TypeVar("M", bound=BaseModel)


def read_text(path: Path, name: str, encoding: str | None = None) -> str:
    """A file as clean text. `name` is what messages call it."""
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1), name, encoding)
    except FileNotFoundError:
        raise UsageError(f"{name}: no such file; create it, or check the path") from None
    except OSError as error:
        raise UsageError(f"{name}: cannot be read ({error.strerror}); check the path") from None


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """The same text, whichever editor saved it: no byte-order mark, and line feeds."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name}: has over {MAX_BYTES:,} bytes; split or shorten it")
    return open_text(io.BytesIO(data), name, encoding).read().lstrip("\ufeff")


def load(path: Path, name: str) -> "Document":
    return parse(read_text(path, name), name)


def parse(text: str, name: str) -> "Document":
    """YAML 1.2, restricted to what JSON can hold."""
    if len(text) > MAX_YAML:
        raise UsageError(f"{name}: has over {MAX_YAML:,} characters; split or shorten it")
    try:
        return Document(name, Composer(text).document())
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        fault = f"remove the invisible character U+{error.character:04X}"
    except MarkedYAMLError as error:
        line, fault = syntax_fault(error, text.split("\n"))
    except Refusal as refusal:
        line, fault = refusal.args
    # The parser's own error quotes the line, which may hold a secret, so it is not chained.
    raise UsageError(f"{name}:{line}: {fault}")


class Document:
    """A YAML file's values, and the line that each came from."""

    def __init__(self, name: str, root: "Node") -> None:
        self.name = name
        self.data: JsonValue = root.plain()
        self._root = root

    def where(self, *keys: str | int) -> str:
        """`name:LINE` of a nested key, or of its nearest parent if it is absent."""
        return f"{self.name}:{self._root.nearest(keys)[0].line}"

    def validate(self, model: type[M], *keys: str | int) -> M:
        """The data under these keys as a model, or one error with a line for each mistake."""
        node, found = self._root.nearest(keys)
        if node.value is None or (not found and isinstance(node.value, dict | list)):
            node = Node(node.line, {})
        elif not found:
            raise UsageError(f"{self.where(*keys)}: this must be {MAPPING}")
        as_typed: set[Keys] = set()
        while True:
            try:
                return model.model_validate(node.plain(as_typed))
            except ValidationError as error:
                mistakes = [locate(model, details) for details in error.errors()]
            # Only the model knows that `3.10` was meant as text, and it says so by refusing.
            wants_text = {m.keys for m in mistakes if m.kind in ("string_type", "literal_error")}
            if wants_text <= as_typed:
                break
            as_typed |= wants_text
        report = sorted(
            ((self._root.nearest(keys + at)[0].line, text) for at, text in explain(mistakes, keys)),
            key=lambda entry: entry[0],
        )
        raise UsageError("\n".join(f"{self.name}:{n}: {text}" for n, text in dict.fromkeys(report)))
