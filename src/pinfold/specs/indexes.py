"""How a retrieval index is built."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from pinfold.specs.base import (
    Encoding,
    Name,
    ProjectPath,
    Spec,
)
from pinfold.specs.pointers import Weights


class Chunking(Spec):
    size: PositiveInt = 1200
    """The most characters in a chunk."""
    overlap: Annotated[int, Field(ge=0)] = 0
    """How many characters, at most, a chunk repeats from the one before."""

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.overlap * 2 > self.size:
            raise ValueError("overlap must be at most half of size")
        return self


class IndexSpec(Spec):
    """artifacts/indexes/NAME.yaml: how to build a retrieval index."""

    source: ProjectPath
    """A table, or a folder of Markdown or text files."""
    encoding: Encoding = None
    """The encoding of the source's text, where it is none of the usual ones."""
    text: str = "text"
    """The table's column to search. Its other columns come back with each document."""
    search: Literal["lexical", "dense", "hybrid"] = "lexical"
    embedder: Weights | None = None
    """The ONNX embedding model, for `dense` and `hybrid`."""
    model: Name | None = None
    """In place of `embedder`: the model pointer of a hosted embedding model."""
    pooling: Literal["mean", "cls"] = "mean"
    """How the embedder's token vectors become one."""
    chunk: Chunking = Chunking()

    @model_validator(mode="after")
    def _check_embedder(self) -> Self:
        if self.search != "lexical" and not (self.embedder or self.model):
            raise ValueError(f'"search: {self.search}" needs an "embedder", or a hosted "model"')
        if self.model and self.embedder:
            raise ValueError('give one of "embedder" and "model"')
        if self.model and self.search == "lexical":
            raise ValueError('a lexical search uses no "model"; set "search" to dense or hybrid')
        return self
