import pytest

from pinfold.bundles import builder
from pinfold.bundles.bundle import Bundle
from pinfold.errors import UsageError
from pinfold.experiments import changes, factor_discovery, factors, variant_trials
from pinfold.experiments.variants import Variant, join_sections, split_sections
from pinfold.records.bundles import Flow, Manifest
from pinfold.records.recording import FLOW
from pinfold.specs import Factors

PROMPT = (
    "Opening\n## Tone\nbe kind\n```\n## not a heading\n```\n## Tone\nagain\n## Évian, still!\nend"
)
FILES = {
    "artifacts/prompts/first.md": PROMPT + '\n{% include "shared.md" %}',
    "artifacts/prompts/shared.md": "## Safety\nnever",
    "artifacts/prompts/second.md": "## Task\ndo it\n",
    "artifacts/prompts/unused.md": "## Idle\n",
    "artifacts/models/default.yaml": "{provider: openai, name: a, settings: {temperature: 0}}",
    "artifacts/models/spare.yaml": "{provider: openai, name: b}",
    "artifacts/indexes/docs.yaml": "source: docs.csv",
    "artifacts/policies/strict.yaml": "rules: {short: 'size(output.x) < 9'}\nrepairs: 2",
    "artifacts/agents/first.yaml": "{instructions: first, sees: [text], output: 'a:B',"
    " tools: ['t:find'], retrieve: {index: docs, query: q, k: 5}}",
    "artifacts/agents/second.yaml": "{instructions: second, sees: [first], output: 'a:B',"
    " policy: strict}",
}


def _bundle(root, files=FILES, params=None):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    manifest = Manifest(
        flows={"f": Flow(entrypoint="flows.f:f", agents=["first", "second"], needs=["text"])},
        params={"f.params": params or {"polite": True}},
        files=[builder.describe(root, path) for path in sorted(files)],
    )
    return Bundle(root, manifest)


def _varied(base, folder, *chosen):
    variant = base if isinstance(base, Variant) else Variant(base)
    for factor in chosen:
        factor.perturb(variant)
    return variant.write(folder)


def test_a_section_begins_at_a_heading_outside_code():
    parts = split_sections(PROMPT)
    assert list(parts) == ["", "tone", "tone-2", "évian-still"]
    assert join_sections(parts) == PROMPT


def test_every_kind_of_factor_is_found_with_nothing_declared(tmp_path):
    found = {each.name: each.how for each in factor_discovery.discover(_bundle(tmp_path), "f")}
    assert found == {
        **{f"prompt:first#{slug}": "removed" for slug in ("tone", "tone-2", "évian-still")},
        "prompt:first": "removed",
        "prompt:shared#safety": "removed",
        "prompt:second#task": "removed",
        "tool:find": "disabled",
        "step:first": "skipped",
        "step:second": "skipped",
        "index:docs": "emptied",
        "param:first.k": "set to 1",
        "rule:strict.short": "off for the model, still on for the judge",
        "model:default": "set to spare",
        "param:default.temperature": "set to 1",
        "param:polite": "set to false",
    }


def test_a_prompt_with_no_heading_is_one_factor(tmp_path):
    base = _bundle(tmp_path / "base", FILES | {"artifacts/prompts/second.md": "Do it.\nNow.\n"})
    [factor] = factors.select(factor_discovery.discover(base, "f"), Factors(), ["prompt:sec*"])
    assert factor.name == "prompt:second"
    changed = _varied(base, tmp_path / "set", factor.set_to("Be brief."))
    assert changed.catalog.prompts["second"].strip() == "Be brief."
    assert _varied(base, tmp_path / "removed", factor).catalog.prompts["second"] == ""


def test_the_text_above_the_first_heading_is_a_factor_where_it_is_named(tmp_path):
    found = factor_discovery.discover(base := _bundle(tmp_path / "base"), "f")
    assert "prompt:first" not in [f.name for f in factors.select(found, Factors(), ["prompt:*"])]
    [opening] = factors.select(found, Factors(), ["prompt:first"])
    changed = _varied(base, tmp_path / "set", opening.set_to("Hello"))
    assert changed.catalog.prompts["first"] == base.catalog.prompts["first"].replace(
        "Opening", "Hello\n"
    )


def test_perturbations_made_together_each_do_their_own_part(tmp_path):
    base = _bundle(tmp_path / "base")
    found = factor_discovery.discover(base, "f")
    names = [
        "prompt:first#tone",
        "prompt:first#tone-2",
        "tool:find",
        "param:first.k",
        "model:default",
        "param:polite",
    ]

    varied = _varied(base, tmp_path / "varied", *(factors.find(found, name) for name in names))

    catalog = varied.catalog
    assert catalog.prompts["first"].startswith("Opening\n## Évian")
    assert (catalog.agents["first"].tools, catalog.agents["first"].retrieve.k) == ([], 1)
    assert (catalog.pointers["default"].name, varied.manifest.flow_params("f")) == (
        "b",
        {"polite": False},
    )
    assert Bundle.open(varied.root).id == varied.id != base.id
    assert (base.root / "artifacts/prompts/first.md").read_text() == FILES[
        "artifacts/prompts/first.md"
    ]


def test_values_that_differ_are_described_differently_however_long(tmp_path):
    [step] = [
        each
        for each in factor_discovery.discover(_bundle(tmp_path), "f")
        if each.name == "step:first"
    ]
    empty, a, b = (step.set_to(value).how for value in ("", "x" * 500 + "a", "x" * 500 + "b"))

    assert empty == 'set to ""'
    assert a != b
    assert len(a) < 80


def test_users_narrow_the_factors_and_declare_alternatives(tmp_path):
    found = factor_discovery.discover(_bundle(tmp_path), "f")
    declared = Factors(
        only=["step:*", "tool:*"], skip=["step:second"], alternatives={"step:first": {"x": "a"}}
    )

    assert [(f.name, f.how) for f in factors.select(found, declared)] == [
        *(("tool:find", "disabled"), ("step:first", 'set to {"x":"a"}'))
    ]
    with pytest.raises(UsageError, match='did you mean "tool:find"'):
        factors.select(found, Factors(), ["tool:fnd"])


def test_only_steps_before_the_perturbation_are_borrowed_and_never_all(tmp_path):
    found = factor_discovery.discover(_bundle(tmp_path), "f")

    def borrowed(*names):
        return variant_trials.upstream(["first", "second"], [factors.find(found, n) for n in names])

    assert borrowed("prompt:second#task", "rule:strict.short") == {FLOW, "first"}
    assert (
        borrowed("prompt:second#task", "tool:find")
        == borrowed("param:polite")
        == borrowed()
        == set()
    )


def test_all_the_changes_between_two_bundles_lead_from_one_to_the_other(tmp_path):
    edited = FILES | {
        "artifacts/prompts/first.md": "New opening\n## Évian, still!\nend\n"
        "## Added\nx\n## Tone\nbe curt\n",
        "artifacts/policies/strict.yaml": "rules: {long: 'size(output.x) > 1'}\nrepairs: 0",
        "artifacts/models/default.yaml": "{provider: openai, name: c}",
    }
    good, bad = _bundle(tmp_path / "good"), _bundle(tmp_path / "bad", edited, {"loud": 1})
    found = {each.factor.name: each for each in changes.find_changes(good, bad, "f")}
    assert set(found) == {
        *("model:default", "rule:strict.short", "rule:strict.long", "policy:strict.repairs"),
        *(
            f"prompt:first{part}"
            for part in ("", "#tone", "#tone-2", "#évian-still", "#added", "#(order)")
        ),
        *("param:polite", "param:loud"),
    }

    one = _varied(good, tmp_path / "one", found["prompt:first#added"].factor)
    assert list(split_sections(one.catalog.prompts["first"])) == [
        "",
        "tone",
        "tone-2",
        "évian-still",
        "added",
    ]
    every = _varied(
        changes.base_variant(good, bad), tmp_path / "all", *(c.factor for c in found.values())
    )
    assert every.catalog.prompts == bad.catalog.prompts
    assert dict(every.catalog.policies) == dict(bad.catalog.policies)
    assert every.manifest.params == bad.manifest.params
