"""A model judge as a small bundle of its own, so that it runs as any other trial does."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import jinja2
from jinja2 import meta

from pinfold import hashes, secrets, yaml_reader
from pinfold.agents import source_scan
from pinfold.artifacts.catalog import path_of
from pinfold.artifacts.templates import Templates
from pinfold.bundles import builder, secret_scan
from pinfold.bundles.bundle import Bundle
from pinfold.errors import UsageError, suggest
from pinfold.experiments.evals import judge_sources
from pinfold.experiments.trials import TrialRunner
from pinfold.records.bundles import MANIFEST, Flow, Kind, Manifest
from pinfold.records.encoding import encode
from pinfold.specs import AgentSpec, Check, Pointer, Policy

FOLDER = "evals/judges"
_SUBFOLDERS: dict[Kind, str] = {"model": "models", "policy": "policies"}
_FLOW_FILE = "flows/_judge.py"
# It has the name of the flow that is judged, under which its cost is then counted.
_FLOW = """\
import pinfold


@pinfold.flow
def {flow}(items, judge):
    return pinfold.agent(judge).map(items)
"""


class JudgeFiles:
    """All that decides what a judge says, as the working tree had it when the suite was read."""

    def __init__(self, root: Path, name: str, where: str) -> None:
        self.name, self._root = name, root
        self._contents: dict[str, bytes] = {}
        self._sources: dict[str, str] = {}
        """Both are by path in the bundle. This has each file's path in the project."""
        self._pointers: list[Pointer] = []
        self.document = self._document("agent", name, where)
        self.spec = self.document.validate(AgentSpec)
        self._add_dependencies()
        secrets.declare(root)
        secret_scan.check_files(secrets.Secrets.from_env(self._pointers), root, self.paths)

    @property
    def paths(self) -> list[str]:
        return sorted(self._sources.values())

    @property
    def digest(self) -> str:
        return hashes.digest({path: hashes.sha256(x) for path, x in sorted(self._contents.items())})

    def _add_dependencies(self) -> None:
        spec, where = self.spec, self.document.where
        if key := "retrieve" if spec.retrieve else "mcp" if spec.mcp else None:
            raise UsageError(f'{where(key)}: a judge cannot use "{key}"; remove it')
        if key := next(iter(spec.param_paths), None):
            raise UsageError(f'{where(key)}: no param may choose a judge\'s "{key}"; name it here')
        self._add_pointer(spec.model, where("model"))
        if spec.instructions:
            self._add_prompt(spec.instructions, where("instructions"))
        references = [spec.output, spec.function, *spec.tools]
        references += [each.tool for each in spec.lookups.values()]
        if spec.policy:
            references += self._add_policy(spec.policy, where("policy"))
        for use in source_scan.find_uses(self._root, spec.function) if spec.function else ():
            if use.name and use.kind != "index":
                (self._add_pointer if use.kind == "model" else self._add_prompt)(
                    use.name, use.where
                )
        if str(self._root) not in sys.path:
            sys.path.insert(0, str(self._root))
        modules = [each.partition(":")[0] for each in references if each]
        for file in judge_sources.used_by(modules, self._root, (self._root / FOLDER).parent):
            if file.is_relative_to(self._root):
                path = file.relative_to(self._root).as_posix()
                self._contents[path], self._sources[path] = file.read_bytes(), path

    def _add_policy(self, name: str, where: str) -> Iterator[str]:
        """Yields the references of its checks."""
        document = self._document("policy", name, where)
        for key, check in document.validate(Policy).checks.items():
            if not isinstance(check, Check):
                place = document.where("checks", key)
                raise UsageError(f"{place}: a judge is not judged in turn; remove this check")
            yield check.use

    def _add_pointer(self, name: str, where: str) -> None:
        if path_of("model", name) not in self._contents:
            document = self._document("model", name, where)
            self._pointers.append(pointer := document.validate(Pointer))
            for fallback in pointer.fallback:
                self._add_pointer(fallback, document.where("fallback"))

    def _add_prompt(self, name: str, where: str) -> None:
        if path_of("prompt", name) not in self._contents:
            path = self._add("prompt", name, where)
            for included in _includes(yaml_reader.read_text(self._root / path, path)):
                self._add_prompt(included.removesuffix(".md"), path)

    def _document(self, kind: Kind, name: str, where: str) -> yaml_reader.Document:
        path = self._add(kind, name, where)
        return yaml_reader.load(self._root / path, path)

    def _add(self, kind: Kind, name: str, where: str) -> str:
        """Take an artifact from the judges' folder, or else from the project's. Returns where."""
        target = PurePosixPath(path_of(kind, name))
        own = PurePosixPath(FOLDER, _SUBFOLDERS.get(kind, ""), name + target.suffix)
        endings = [".yaml", ".yml"] if target.suffix == ".yaml" else [target.suffix]
        places = [own] if kind == "agent" else [own, target]
        for path in (str(place.with_suffix(ending)) for place in places for ending in endings):
            if ".." not in own.parts and (self._root / path).is_file():
                self._contents[str(target)] = (self._root / path).read_bytes()
                self._sources[str(target)] = path
                return path
        known = [each.stem for each in (self._root / own.parent).glob(f"*{own.suffix}")]
        raise UsageError(
            f"{where}: there is no {own}; {suggest(name, known) if known else 'write it'}"
        )

    def shared(self) -> Iterator[tuple[str, str]]:
        """The artifacts that it takes from the project's own, each with where a copy would go."""
        for path in self.paths:
            first, kind, rest = [*path.split("/", 2), "", ""][:3]
            if first == "artifacts":
                yield path, str(PurePosixPath(FOLDER, "" if kind == "prompts" else kind, rest))

    def build(self, runner: TrialRunner) -> Bundle:
        """Write the bundle, and check it as the `bundle` stage would."""
        folder, flow = runner.scratch / "judges" / self.name, runner.flow
        files = self._contents | {_FLOW_FILE: _FLOW.format(flow=flow).encode()}
        if (declared := self._root / secrets.DECLARATION).is_file():
            files[secrets.DECLARATION] = declared.read_bytes()

        def write(files: dict[str, bytes], flows: dict[str, Flow]) -> Bundle:
            for path, content in files.items():
                hashes.save([content], folder / path)
            listed = [builder.describe(folder, path) for path in sorted(files)]
            params = {f"{flow}.params": {"judge": self.name}}
            manifest = Manifest(flows=flows, params=params, files=listed)
            hashes.save([encode(manifest)], folder / MANIFEST)
            return Bundle(folder, manifest)

        try:
            inspection = runner.inspect(write(files, {}))
        except UsageError as error:
            raise UsageError(self.in_project_terms(str(error))) from None
        return write(files | inspection.schemas, inspection.flows)

    def verdict_fields(self, bundle: Bundle) -> list[str] | None:
        """The fields of the judge's output, where its schema lists them at the top."""
        schema = json.loads((bundle.root / path_of("output", self.name)).read_bytes())
        return list(schema["properties"]) if "properties" in schema else None

    def in_project_terms(self, message: str) -> str:
        for in_bundle, in_project in self._sources.items():
            message = message.replace(in_bundle, in_project)
        return message


def _includes(prompt: str) -> Iterator[str]:
    with suppress(jinja2.TemplateSyntaxError):  # The bundle's own check reports it, with its line.
        tree = Templates({}).environment.parse(prompt)
        yield from filter(None, meta.find_referenced_templates(tree))
