"""Finding and loading the artifacts of a project or a bundle by their paths."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

from pydantic import JsonValue

from pinfold import yaml_reader
from pinfold.errors import UsageError, suggest
from pinfold.records.bundles import FROZEN, Kind
from pinfold.specs import AgentSpec, IndexSpec, ParamError, Pointer, Policy, Spec

PROMPTS = "artifacts/prompts"
INDEXES = "build/indexes"
LOCK = "requirements.lock"

_YAML = (".yaml", ".yml")
_LOCATIONS: dict[Kind, tuple[str, tuple[str, ...]]] = {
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
    folder, endings = _LOCATIONS[kind]
    return f"{folder}/{name}{endings[0]}"


def identify(path: str) -> tuple[Kind, str]:
    """The kind and name of a bundle's file."""
    parsed = PurePosixPath(path)
    for kind, (folder, endings) in _LOCATIONS.items():
        if parsed.is_relative_to(folder) and parsed.suffix in endings:
            return kind, parsed.relative_to(folder).with_suffix("").as_posix()
    return "lock" if path == LOCK else "code" if parsed.suffix == ".py" else "data", path


def paths_by_name(root: Path, kind: Kind) -> dict[str, str]:
    found: dict[str, str] = {}
    for file in sorted((root / _LOCATIONS[kind][0]).rglob("*")):
        path = file.relative_to(root).as_posix()
        if "/." in path or file.is_dir():
            continue
        its_kind, name = identify(path)
        if its_kind == kind and found.setdefault(name, path) != path:
            raise UsageError(f'{found[name]} and {path} are both named "{name}"; keep one')
    return found


class SpecsByName(dict[str, S]):
    """The specs of one kind. `documents` has the YAML of each, for line numbers in errors."""

    def __init__(
        self, root: Path, kind: Kind, model: type[S], only: Container[str] | None = None
    ) -> None:
        """`only` keeps a mistake in another flow's spec from stopping this one's build."""
        self._kind, self._paths = kind, paths_by_name(root, kind)
        self.documents = {
            name: yaml_reader.load(root / path, path)
            for name, path in self._paths.items()
            if only is None or name in only
        }
        super().__init__({name: each.validate(model) for name, each in self.documents.items()})

    def need(self, name: str, where: str) -> S:
        if name not in self:
            path = path_of(self._kind, name)
            raise UsageError(f"{where}: there is no {path}; {suggest(name, self._paths)}")
        return self[name]


def index_specs(root: Path, only: Container[str] | None = None) -> SpecsByName[IndexSpec]:
    return SpecsByName(root, "index-spec", IndexSpec, only)


def embedder_pointer(root: Path, index: str) -> tuple[Pointer, str] | None:
    """The pointer that an index's spec names as its `model`, with its place for errors."""
    specs = index_specs(root, [index])
    if (name := specs[index].model) is None:
        return None
    known = SpecsByName(root, "model", Pointer, [name])
    return known.need(name, specs.documents[index].where("model")), known.documents[name].where()


@dataclass(frozen=True)
class Catalog:
    """The specs and prompts under one root folder, by name."""

    agents: SpecsByName[AgentSpec]
    """As they are written. For the `model` and `instructions` of one, use `agent`."""
    policies: SpecsByName[Policy]
    pointers: SpecsByName[Pointer]
    indexes: SpecsByName[IndexSpec]
    prompts: dict[str, str]

    @classmethod
    def read(cls, root: Path) -> "Catalog":
        return cls(
            agents=SpecsByName(root, "agent", AgentSpec),
            policies=SpecsByName(root, "policy", Policy),
            pointers=SpecsByName(root, "model", Pointer),
            indexes=index_specs(root),
            prompts={
                name: yaml_reader.read_text(root / path, path)
                for name, path in paths_by_name(root, "prompt").items()
            },
        )

    @property
    def has_budget(self) -> bool:
        """Whether any policy depends on the usage that models report."""
        return any(each.needs_usage for each in self.policies.values())

    def agent(self, name: str, params: Mapping[str, JsonValue], flow: str = "FLOW") -> AgentSpec:
        """An agent's spec, with the model and prompt that a flow's params choose for it."""
        written, where = self.agents[name], self.agents.documents[name].where

        def place(key: str) -> str:
            param = f"{flow}.params.{written.param_paths[key]}"
            return f'{where(key)}: "{key}" comes from {param} in params.yaml'

        try:
            spec = written.with_params(params)
        except ParamError as error:
            raise UsageError(f"{place(error.key)}, which {error}") from None
        for key in written.param_paths:
            kind: Kind = "model" if key == "model" else "prompt"
            known = self.pointers if key == "model" else self.prompts
            if (chosen := getattr(spec, key)) not in known:
                path = path_of(kind, chosen)
                raise UsageError(f"{place(key)}: there is no {path}; {suggest(chosen, known)}")
        return spec

    def agents_under(self, params: Mapping[str, JsonValue]) -> dict[str, AgentSpec]:
        """Every agent that a flow with these params could run, as `agent` gives it."""
        found = {}
        for name in self.agents:
            with suppress(UsageError):  # It takes its model or prompt from another flow's params.
                found[name] = self.agent(name, params)
        return found

    def judges_of(self, policy: str | None) -> list[str]:
        """The agents that a policy's checks ask. None of them has a judge in turn, or an action."""
        if policy is None or policy not in self.policies:
            return []
        checks = self.policies[policy].judges
        for name, check in checks.items():
            where = self.policies.documents[policy].where("checks", name, "judge")
            self.agents.need(check.judge, where)
            own = self.policy_of(check.judge)
            if own.judges or own.actions:
                raise UsageError(
                    f"{where}: a judge only reads, and is not judged in turn; give {check.judge} "
                    f"a policy with no {'judge' if own.judges else 'actions'}, or none"
                )
            if own.monitor:
                raise UsageError(
                    f"{where}: the watcher does not count a judge's verdicts; give {check.judge} "
                    "a policy with no monitor"
                )
        return list(dict.fromkeys(check.judge for check in checks.values()))

    def policy_of(self, agent: str) -> Policy:
        name = self.agents[agent].policy
        if name is None:
            return Policy()
        return self.policies.need(name, self.agents.documents[agent].where("policy"))
