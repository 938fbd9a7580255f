"""A bundle's manifest. Its SHA-256 is the bundle's id, so every field changes the id."""

from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal, Self

from pydantic import JsonValue, field_validator

from pinfold import hashes
from pinfold.records.encoding import Md5, Part, Record, Sha256, encode

BUNDLE_FOLDER = "build/bundle"
"""The output of the stage that a project's flows share."""
FLOW_BUNDLES = "build/bundles"
"""Holds a folder for each flow that has a stage of its own."""
FROZEN = "_frozen"
"""The folder, inside a bundle, of what the build derived from the sources."""
MANIFEST = f"{FROZEN}/manifest.json"

Kind = Literal[
    "agent",
    "prompt",
    "policy",
    "model",
    "index",
    "index-spec",
    "tool",
    "output",
    "code",
    "lock",
    "data",
]


class Blob(Part):
    """An object in the store, addressed by its MD5 and verified by its SHA-256."""

    md5: Md5
    sha256: Sha256
    size: int

    @property
    def key(self) -> str:
        return f"files/md5/{self.md5[:2]}/{self.md5[2:]}"


class BundleFile(Blob):
    path: str
    kind: Kind
    name: str

    @field_validator("path")
    @classmethod
    def _check_path(cls, path: str) -> str:
        parsed = PurePosixPath(path)
        if not parsed.parts or parsed.is_absolute() or ".." in parsed.parts or "\0" in path:
            raise ValueError("leaves the bundle's folder")
        return path

    @property
    def is_frozen(self) -> bool:
        return self.path.startswith(f"{FROZEN}/")

    @property
    def project_path(self) -> str:
        return f"{BUNDLE_FOLDER}/{self.path}" if self.is_frozen else self.path


class Flow(Part):
    entrypoint: str
    agents: list[str]
    """The agents that the flow's code names."""
    needs: list[str]
    """The input columns that those agents see."""


class Manifest(Record):
    flows: dict[str, Flow]
    params: dict[str, JsonValue]
    """By the keys that the `bundle` stage lists, such as `triage.params`."""
    files: list[BundleFile]

    @cached_property
    def id(self) -> str:
        return hashes.sha256(encode(self))

    def __copy__(self) -> Self:
        """A copy is made in order to be changed, so it must work out its own id."""
        copied = super().__copy__()
        vars(copied).pop("id", None)
        return copied

    def with_id(self, bundle_id: str) -> Self:
        """Keep the id that it was stored under, which a later version's encoding might not give."""
        self.__dict__["id"] = bundle_id
        return self

    @property
    def artifacts(self) -> list[BundleFile]:
        return [file for file in self.files if file.kind not in ("code", "lock", "data")]

    def flow_params(self, flow: str) -> dict[str, JsonValue]:
        params = self.params.get(f"{flow}.params")
        return params if isinstance(params, dict) else {}


class Claim(Record):
    """A lease on keys that a writer is about to refer to, or that `gc` is about to delete."""

    keys: list[str]
