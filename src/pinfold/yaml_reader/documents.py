"""Reading text and YAML files, and validating YAML against a Pydantic model."""

import io
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, JsonValue, ValidationError

from pinfold.errors import UsageError
from pinfold.tables.decoding import open_text
from pinfold.yaml_reader.parser import Keys, Node, parse_tree
from pinfold.yaml_reader.schema_errors import MAPPING, explain, locate

MAX_BYTES = 16_000_000
"""The most bytes in a text file."""

M = TypeVar("M", bound=BaseModel)


def read_text(path: Path, name: str, encoding: str | None = None) -> str:
    """Read and decode a file. `name` is what messages call it."""
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1), name, encoding)
    except FileNotFoundError:
        raise UsageError(f"{name}: no such file; create it, or check the path") from None
    except OSError as error:
        raise UsageError(f"{name}: cannot be read ({error.strerror}); check the path") from None


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Decode bytes as text, with no byte-order mark, and a line feed for every line end."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name}: has over {MAX_BYTES:,} bytes; split or shorten it")
    return open_text(io.BytesIO(data), name, encoding).read().lstrip("\ufeff")


def load(path: Path, name: str) -> "Document":
    return parse(read_text(path, name), name)


def parse(text: str, name: str) -> "Document":
    """Parse YAML 1.2, restricted to what JSON can hold."""
    return Document(name, parse_tree(text, name))


class Document:
    """A YAML file's values, and the line that each came from."""

    def __init__(self, name: str, root: Node) -> None:
        self.name = name
        self.data: JsonValue = root.plain()
        self._root = root

    def where(self, *keys: str | int) -> str:
        """`name:LINE` of a nested key, or of its nearest parent if it is absent."""
        return f"{self.name}:{self._root.nearest(keys)[0].line}"

    def validate(self, model: type[M], *keys: str | int) -> M:
        """The data under these keys as a model. One error lists every schema error by line."""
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
                errors = [locate(model, details) for details in error.errors()]
            # Only the model knows that `3.10` was meant as text, and it says so by refusing.
            wants_text = {e.keys for e in errors if e.kind in ("string_type", "literal_error")}
            if wants_text <= as_typed:
                break
            as_typed |= wants_text
        report = sorted(
            ((self._root.nearest(keys + at)[0].line, text) for at, text in explain(errors, keys)),
            key=lambda entry: entry[0],
        )
        raise UsageError("\n".join(f"{self.name}:{n}: {text}" for n, text in dict.fromkeys(report)))
