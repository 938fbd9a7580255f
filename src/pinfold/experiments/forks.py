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
from pinfold.experiments import factor_discovery, factors
from pinfold.experiments.factors import Factor
from pinfold.experiments.variants import Variant
from pinfold.history import cases
from pinfold.history.cases import CaseResult
from pinfold.history.compare import tool_calls
from pinfold.history.flow_shape import shape_of_flow
from pinfold.recording.item_tree import ItemTree
from pinfold.recording.reader import Recording
from pinfold.records.recording import Call
from pinfold.stages import builds
from pinfold.store import runs


def calls_of(run: runs.Run, item: str | None) -> list[Call]:
    """The calls for an item, its parts and its members. With no item, one of each tool."""
    if item is None:
        return list({call.name: call for call in tool_calls(run)}.values())
    tree = ItemTree(Recording.of(run))
    family = tree.find(item).with_descendants()
    return [call for node in family for _, _, calls in tree.history(node) for call in calls]


def cases_with(run: runs.Run, item: str, scratch: Path) -> list[CaseResult]:
    """The whole case that an input item, a part or a group is in. A summary spans several."""
    rows = set(ItemTree(Recording.of(run)).find(item).input_ids())
    found = cases.of_run(run, scratch)
    if wanted := [each for each in found if not rows.isdisjoint(r.id for r in each.case.rows)]:
        return wanted
    # No group is made where none of its rows was accepted, yet they are a case with its name.
    if wanted := [each for each in cases.of_run(run, scratch) if each.case.id == item]:
        return wanted
    raise UsageError(f'run {run.id} has no item "{item}"; check its id')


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
        if not (run.end and run.end.results) and shape_of_flow(parent.bundle, plan.flow).groups:
            raise UsageError(
                f'run {run.id} has no results to tell which rows are grouped with "{item}"; '
                "resume it first, or drop --item"
            )
        rows = cases.rows_in(each.case for each in cases_with(run, item, scratch))
        snapshot = inputs.snapshot(f"run:{run.id}", rows, parent.input)
        plan = plan.model_copy(update={"input": snapshot})
    known = factor_discovery.discover(parent.bundle, plan.flow, calls_of(run, item))

    def named(name: str) -> Factor:
        kind, _, rest = name.partition(":")
        index, _, document = rest.partition("#")
        if kind == "document" and item is None and document:
            if index not in (indexes := parent.bundle.catalog.indexes):
                raise UsageError(f'no index is "{index}"; {suggest(index, indexes)}')
            return factor_discovery.document_factor(index, document)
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
