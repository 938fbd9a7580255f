"""All the artifacts under one folder, found by where they lie."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar

from pinfold import yaml_reader
from pinfold.errors import UsageError, suggest
from pinfold.records.bundles import FROZEN, Kind
from pinfold.specs import AgentSpec, IndexSpec, Pointer, Policy, Spec

PROMPTS = "artifacts/prompts"
INDEXES = "build/indexes"
LOCK = "requirements.lock"

_YAML = (".yaml", ".yml")
_PLACES: dict[Kind, tuple[str, tuple[str, ...]]] = {
    "agent": ("artifacts/agents", _YAML),
    "policy": ("artifacts/policies", _YAML),
    "model": ("artifacts/models", _YAML),
    "index-spec": ("artifacts/indexes", _YAML),
    "prompt": (PROMPTS, (".md",)),
    "index": (INDEXES, (".zip",)),
    "tool": (f"{FROZEN}/tools", (".json",)),
    "output": (f"{FROZEN}/outputs", (".json",)),
}

S = TypeVar("S", bound=Spec)


def path_of(kind: Kind, name: str) -> str:
    folder, endings = _PLACES[kind]
    return f"{folder}/{name}{endings[0]}"


def identify(path: str) -> tuple[Kind, str]:
    """The kind and name of a bundle's file."""
    parsed = PurePosixPath(path)
    for kind, (folder, endings) in _PLACES.items():
        if parsed.is_relative_to(folder) and parsed.suffix in endings:
            return kind, parsed.relative_to(folder).with_suffix("").as_posix()
    return "lock" if path == LOCK else "code" if parsed.suffix == ".py" else "data", path


def _paths(root: Path, kind: Kind) -> dict[str, str]:
    found: dict[str, str] = {}
    for file in sorted((root / _PLACES[kind][0]).rglob("*")):
        path = file.relative_to(root).as_posix()
        if "/." in path or file.is_dir():
            continue
        its_kind, name = identify(path)
        if its_kind == kind and found.setdefault(name, path) != path:
            raise UsageError(f'{found[name]} and {path} are both named "{name}"; keep one')
    return found


class Shelf(Mapping[str, S], Generic[S]):
    """The specs of one kind, by name, each with the document that it came from."""

    def __init__(self, root: Path, kind: Kind, model: type[S]) -> None:
        self._kind = kind
        self.documents = {
            name: yaml_reader.load(root / path, path) for name, path in _paths(root, kind).items()
        }
        self._specs = {name: document.validate(model) for name, document in self.documents.items()}

    def __getitem__(self, name: str) -> S:
        return self._specs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def need(self, name: str, where: str) -> S:
        if name not in self:
            raise UsageError(
                f"{where}: there is no {path_of(self._kind, name)}; {suggest(name, self)}"
            )
        return self[name]


def index_specs(root: Path) -> Shelf[IndexSpec]:
    return Shelf(root, "index-spec", IndexSpec)


@dataclass(frozen=True)
class Catalog:
    agents: Shelf[AgentSpec]
    policies: Shelf[Policy]
    pointers: Shelf[Pointer]
    indexes: Shelf[IndexSpec]
    prompts: dict[str, str]

    @classmethod
    def read(cls, root: Path) -> "Catalog":
        return cls(
            agents=Shelf(root, "agent", AgentSpec),
            policies=Shelf(root, "policy", Policy),
            pointers=Shelf(root, "model", Pointer),
            indexes=index_specs(root),
            prompts={
                name: yaml_reader.read_text(root / path, path)
                for name, path in _paths(root, "prompt").items()
            },
        )

    @property
    def has_budget(self) -> bool:
        return any(each.budget.tokens or each.budget.usd for each in self.policies.values())

    def policy_of(self, agent: str) -> Policy:
        name = self.agents[agent].policy
        if name is None:
            return Policy()
        return self.policies.need(name, self.agents.documents[agent].where("policy"))
