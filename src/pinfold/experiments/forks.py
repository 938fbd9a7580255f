"""`pinfold fork`: rerun with one change, replaying the calls that it does not affect."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue

from pinfold import yaml_reader
from pinfold.bundles.bundle import activated
from pinfold.engine import inputs, planner
from pinfold.engine.job import BorrowedRecording, Job
from pinfold.errors import UsageError, suggest
from pinfold.experiments import factors
from pinfold.experiments.factors import Factor
from pinfold.experiments.variants import Variant
from pinfold.history.compare import tool_calls
from pinfold.recording.reader import Recording
from pinfold.records.recording import Call
from pinfold.stages import builds
from pinfold.store import runs


def calls_of(run: runs.Run, item: str | None) -> list[Call]:
    """One item's calls, or with no item, one successful call of each tool in the run."""
    if item is None:
        return list({call.name: call for call in tool_calls(run)}.values())
    return [call for _, _, calls in Recording.of(run).item_history(item) for call in calls]


def parse_setting(text: str) -> tuple[str, JsonValue]:
    """Parse `FACTOR=VALUE`, where the value is YAML, or `@FILE` for a file's text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f'--set takes FACTOR=VALUE, and "{text}" has no "="')
    if value.startswith("@"):
        return name, yaml_reader.read_text(Path(value[1:]), value[1:])
    if name.startswith(("prompt:", "rule:", "tool:")) or not value:
        return name, value
    return name, yaml_reader.parse(value, f"--set {name}").data


def job(
    run: runs.Run,
    settings: Sequence[tuple[str, JsonValue]],
    without: Sequence[str],
    item: str | None,
    scratch: Path,
) -> tuple[Job, str]:
    """Plan a fork. Return its job, and a description of its changes."""
    if not settings and not without:
        raise UsageError("say what to change, with --set or --without; see: pinfold factors")
    parent = planner.stored_job(run, {}, scratch)
    plan = run.plan
    if item is not None:
        rows = [row for row in inputs.stored_rows(run, scratch) if row.id == item]
        if not rows:
            raise UsageError(f'run {run.id} has no item "{item}"; check its id')
        snapshot = inputs.snapshot(f"run:{run.id}", rows, parent.input)
        plan = plan.model_copy(update={"input": snapshot})
    known = factors.discover(parent.bundle, plan.flow, calls_of(run, item))

    def named(name: str) -> Factor:
        kind, _, rest = name.partition(":")
        index, _, document = rest.partition("#")
        if kind == "document" and item is None and document:
            if index not in (indexes := parent.bundle.catalog.indexes):
                raise UsageError(f'no index is "{index}"; {suggest(index, indexes)}')
            return factors.document_factor(index, document)
        return factors.find(known, name)

    changes = [named(name).set_to(value) for name, value in settings]
    changes += [named(name).removed() for name in without]
    variant = Variant(parent.bundle)
    factors.perturb_all(changes, variant)
    bundle = variant.write(scratch / "varied")
    with activated(bundle):
        try:
            builds.inspect_code(bundle.root, bundle.manifest.params)
        except UsageError as error:
            raise UsageError(f"with this change the flow cannot run: {error}") from None
    forked = replace(parent, plan=plan, bundle=bundle, borrows=BorrowedRecording(run.id))
    job = planner.child_job(forked, purpose="fork", bundle_id=bundle.id, dirty=True, actions=False)
    return job, "; ".join(f"{each.name} {each.how}" for each in changes)
