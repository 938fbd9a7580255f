"""The `index` stage: build each retrieval index from its spec."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack

from pinfold import progress, retrieval
from pinfold.artifacts.catalog import INDEXES, index_specs, path_of
from pinfold.bundles.project import Project
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.specs import IndexSpec


def build_indexes(project: Project) -> dict[str, retrieval.IndexStats]:
    folder = project.root / INDEXES
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return {
        name: _build_index(project, name, spec) for name, spec in index_specs(project.root).items()
    }


def _build_index(project: Project, name: str, spec: IndexSpec) -> retrieval.IndexStats:
    with ExitStack() as stack:
        meters: list[Callable[[int], None]] = []

        def advance(done: int, total: int) -> None:
            if not meters:
                meters.append(stack.enter_context(progress.meter(f"Embedding {name}", total)))
            meters[0](done)

        target = project.root / path_of("index", name)
        built = retrieval.build(spec, project.root, target, progress=advance)
    embedded = f", {built.embedded:,} newly embedded" if spec.search != "lexical" else ""
    logger.info(f"Indexed {name}: {counted(built.documents, 'document')}{embedded}")
    return built
