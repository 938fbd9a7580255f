"""The public surface that docs/promises.md names, as sections of subjects with lists of facts.

A fact that goes is a break, and a new one is an addition, unless it begins with `requires`.
To take a release's snapshot, once, on its commit:

    PYTHONPATH=tests .venv/bin/python -m compatibility.surface \\
        tests/compatibility/surface-COMMIT.json
"""

import csv
import importlib
import inspect
import json
import re
import sys
import typing
from enum import Enum
from functools import partial
from importlib import metadata
from pathlib import Path

import typer.main

import pinfold
from compatibility import json_documents, support_desk
from compatibility.stored_release import StoredRelease
from harness.projects import REPOSITORY

HOLDS_DATA_KEYS = re.compile(
    r"(params|distributions|answered_by|catches|guarantees|output|earlier|earlier\.\*"
    r"|\[kind=model\]\.request\.(tools|body)|\[kind=(tool|action)\]\.request"
    r"|\[kind=tool\]\.response)$"
)
"""Paths of objects whose keys a project chooses, such as the names of its agents or packages."""

JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}

PROBE = """
import json
import os
from pathlib import Path

import pinfold


@pinfold.tool
def broken() -> None:
    raise OSError


def note(subject, value):
    with Path(os.environ["WORLD_LOG"]).open("a") as file:
        print(json.dumps([subject, dir(value)]), file=file)


def fail(item):
    try:
        broken()
    except pinfold.CallFailed as error:
        note("pinfold.CallFailed", error)
        note("pinfold.CallFailed.failure", error.failure)


def label(item):
    note("pinfold.model()", pinfold.model())
    return {"topic": "delivery"}
"""
PROBE_FLOW = """
import pinfold
from tasks.label import fail


@pinfold.flow
def support(tickets: pinfold.Items) -> pinfold.Results:
    return pinfold.agent("label").map(tickets.with_field("failed", fail))
"""


def breaks(frozen, current):
    """What a program written against `frozen` would miss in `current`, for one section."""
    found = []
    for subject, facts in frozen.items():
        if subject not in current:
            found.append(f"{subject}: is gone")
            continue
        for fact in sorted(set(facts) ^ set(current[subject])):
            if fact.startswith("requires ") != (fact in facts):
                found.append(f"{subject}: {'lost' if fact in facts else 'now'} {fact}")
    return found


def written(value):
    if callable(value):
        return "a function"
    if repr(value) == "<factory>":  # A dataclass's.
        return "an empty collection"
    # 90 and 90.0 are the same default.
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def parameter_facts(function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name.startswith("_"):
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"takes {each.kind.description} arguments"
            continue
        name = f"argument {position}" if each.kind is each.POSITIONAL_ONLY else each.name
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"takes {name} by keyword"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"takes {name} at position {position}"
        required = each.default is each.empty
        yield f"requires {name}" if required else f"{name} defaults to {written(each.default)}"


def member_facts(present, *documented):
    return [f"has {name}" for name in documented if name in present]


def python_names(folder, endpoint):
    import prefect  # It reads its settings at import, so not before the services are set up.

    found = {}
    for name in "pinfold", "pinfold.checks", "pinfold.testing":
        module = importlib.import_module(name)
        found[name] = [f"exports {each}" for each in sorted(module.__all__)]
        for each in sorted(module.__all__):
            if inspect.isfunction(value := getattr(module, each)):
                found[f"{name}.{each}()"] = list(parameter_facts(value))

    action = pinfold.action(key=lambda item: item.id, irreversible=True)(lambda item: None)
    item, draft = pinfold.Item("1", {}), pinfold.Draft({})
    for subject, function in {
        "pinfold.agent(...).map()": pinfold.agent("name").map,
        "pinfold.action(...)(f).map()": action.map,
        "pinfold.index(...).search()": pinfold.index("name").search,
        "pinfold.Items.with_field()": partial(pinfold.Items.with_field, None),
        "pinfold.Item()": pinfold.Item,
        "pinfold.Draft()": pinfold.Draft,
        "pinfold.Draft.correct()": draft.correct,
    }.items():
        found[subject] = list(parameter_facts(function))

    flows = {"a flow": pinfold.flow(lambda items: items), "pinfold.watch": pinfold.watch}
    for subject, flow in flows.items():
        found[subject] = [
            *["is a Prefect flow"] * isinstance(flow, prefect.Flow),
            *(f"has the Prefect parameter {name}" for name in flow.parameters.properties),
            *parameter_facts(flow.fn),
        ]
    for name in "Items", "Results":
        kind = getattr(pinfold, name)
        found[f"pinfold.{name}"] = member_facts(dir(kind), "__iter__", "__len__", "with_field")
    found["pinfold.Results"] += ["is Items"] * issubclass(pinfold.Results, pinfold.Items)
    found["pinfold.Item"] = member_facts(
        dir(item), "id", "fields", "output", "outputs", "__getitem__", "__contains__"
    )
    found["pinfold.Draft"] = member_facts(
        dir(draft), "output", "item", "retrieved", "tools", "calls", "params", "prompt", "correct"
    )
    return found


def objects_within_a_run(folder, endpoint):
    old = StoredRelease(json_documents.RELEASE, folder, endpoint)
    project = support_desk.create_project(folder / "project")
    project.write("tasks/label.py", PROBE)
    project.write("flows/support.py", PROBE_FLOW)
    project.pinfold("build", "indexes")
    source = support_desk.write_tickets(project, "probe", {"1": "plain"})
    project.freeze().pinfold("run", "--input", source, env=old.env)
    seen = dict(map(json.loads, old.world_log()))
    documented = {
        "pinfold.CallFailed": ["failure"],
        "pinfold.CallFailed.failure": ["kind", "message"],
        "pinfold.model()": ["name", "base_url", "api_key", "settings"],
    }
    return {subject: member_facts(seen[subject], *names) for subject, names in documented.items()}


def choices_of(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [each.value for each in annotation]
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def option_facts(command):
    """An argument goes by its position, since nobody types its name."""
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        names, default = [*each.opts, *each.secondary_opts], written(each.default)
        values = 0 if getattr(each, "is_flag", False) else each.nargs
        for name in [f"argument {arguments.index(each)}"] if each in arguments else names:
            yield f"takes {name} with {values} value(s)"
            yield f"requires {name}" if each.required else f"{name} defaults to {default}"
            yield from [f"{name} may be repeated"] * each.multiple
            for choice in choices_of(each.type_descriptor.annotation):
                yield f"{name} may be {choice}"


def commands(folder, endpoint):
    [script] = metadata.entry_points(group="console_scripts", name="pinfold")
    root = typer.main.get_command(importlib.import_module(script.module).app)
    found = {"pinfold": list(option_facts(root))}
    found |= {f"pinfold {name}": list(option_facts(each)) for name, each in root.commands.items()}
    old = StoredRelease(json_documents.RELEASE, folder, endpoint)
    for program, start in {"pinfold": [], "python": ["-m", "pinfold"]}.items():
        for flag in "-h", "--help":
            said = old.start(*start, flag, program=program).wait().stdout
            found[" ".join([program, *start, flag])] = ["lists commands"] * ("rollback" in said)
    return found


def schema_facts(schema, definitions, path, found):
    """`path` is a mapping in the file and a place within it.

    Each mapping is a subject of its own, so that a new one may have required keys.
    """
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    facts = found.setdefault(path[0], [])
    if "default" in schema and not (schema["default"] and isinstance(schema["default"], dict)):
        facts.append(f"{path[1]} defaults to {written(schema['default'])}")
    kinds = map(json.dumps, schema["enum"]) if "enum" in schema else [schema.get("type")]
    facts += [f"{path[1]} may be {kind}" for kind in kinds if kind]
    for alternative in schema.get("anyOf", ()):
        schema_facts(alternative, definitions, path, found)
    if "items" in schema:
        schema_facts(schema["items"], definitions, (path[0], f"{path[1]}[]"), found)
    if isinstance(values := schema.get("additionalProperties"), dict):
        schema_facts(values, definitions, (path[0], f"{path[1]}.*"), found)
    if "properties" in schema:
        subject = f"{path[0]}{path[1]}"
        found.setdefault(subject, []).extend(
            f"requires .{key}" for key in schema.get("required", ())
        )
        for key, value in schema["properties"].items():
            found[subject].append(f"takes .{key}")
            schema_facts(value, definitions, (subject, f".{key}"), found)


def file_keys(folder, endpoint):
    """From schemas/, which tests/test_generated.py holds to the code."""
    found = {}
    for file in sorted(REPOSITORY.glob("schemas/*.json")):
        schema = json.loads(file.read_text())
        schema_facts(schema, schema.get("$defs", {}), (file.stem, ""), found)
    return {subject: [each.strip() for each in facts] for subject, facts in found.items()}


def key_paths(value, path="", *, data_keys=False):
    """Such as `.steps[].catches.*: number`. Each kind of recorded call has paths of its own."""
    found = {f"{path or '.'}: {JSON_TYPES.get(type(value), 'number')}"}
    if isinstance(value, dict):
        data_keys = data_keys or HOLDS_DATA_KEYS.search(path)
        for key, each in value.items():
            found.update(key_paths(each, f"{path}.{'*' if data_keys else key}"))
    elif isinstance(value, list):
        for each in value:
            kind = f"kind={each.get('kind')}" if path.endswith("steps[].calls") else ""
            found.update(key_paths(each, f"{path}[{kind}]"))
    return sorted(found, key=lambda fact: fact.split(": "))


def results_files(folder, endpoint):
    old = StoredRelease(json_documents.RELEASE, folder, endpoint)
    again = ["run", "--channel", "production", "--input", f"run:{old.runs['first']}", "--dry-run"]
    run = old.json(*again, "--out", "results.jsonl", "--metrics", "metrics.json")["run_id"]
    old.pinfold("replay", run, "--out", "results.csv")
    columns = next(csv.reader(old.read("results.csv").splitlines()))
    return {
        "results.jsonl": key_paths(old.lines("results.jsonl")),
        "results.csv": [f"has the column {name}" for name in columns],
        "metrics.json": key_paths(json.loads(old.read("metrics.json"))),
    }


def json_keys(scenario, folder, endpoint):
    return {
        variant: [
            f"exit status {finished.status}",
            *key_paths(finished.json, data_keys=variant == "build indexes"),
        ]
        for variant, finished in scenario(folder, endpoint).items()
    }


SECTIONS = {
    **{
        each.__name__: each
        for each in [python_names, objects_within_a_run, commands, file_keys, results_files]
    },
    **{f"json_{each.__name__}": partial(json_keys, each) for each in json_documents.SCENARIOS},
}
"""Each takes an empty folder and the scripted endpoint, and gives facts by subject."""


def main(target):
    snapshot = {}
    with support_desk.outside_pytest(warm=True) as (scratch, endpoint):
        for name, section in SECTIONS.items():
            (scratch / name).mkdir()
            snapshot[name] = section(scratch / name, endpoint)
    target.write_text(json.dumps(snapshot, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
