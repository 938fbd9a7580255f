"""Actions on several channels, what a run's summary says of them, and erasing their receipts."""

import pytest

from harness import shop

CHANNELS = "staging", "production"


@pytest.fixture
def world(project, tmp_path):
    project.items(["a secret", "another"])
    return shop.Shop(project, tmp_path / "world")


def release(world):
    world.version(0)
    for channel in CHANNELS:
        world.project.pinfold("promote", "--channel", channel, "--force", "--reason", "a test")


def test_the_summary_names_the_other_channel_that_has_done_a_key(project, world):
    release(world)
    assert "ship: 2 taken\n" in project.pinfold("run", "--channel", "staging").stdout
    said = project.pinfold("run", "--channel", "production").stdout
    assert "ship: 0 taken, 2 done before (2 on the channel staging)" in said
    counts = {"taken": 0, "done_before": 2, "done_on": {"staging": 2}, "off": 0}
    assert project.json("show")["action_counts"] == {"ship": counts | {"without_output": 0}}


def test_an_action_scoped_to_its_channel_is_taken_and_undone_on_each(project, world):
    action = f"""
        from pathlib import Path

        import pinfold


        def place(item):
            it = pinfold.context()
            return Path({str(world.world)!r}, f"{{it.channel}}.{{item.id}}.{{it.run_id}}")


        @pinfold.action(key=lambda item: item.id, undo=lambda i: place(i).unlink(), scope="channel")
        def ship(item):
            place(item).write_text(pinfold.context().bundle_id)
    """
    project.write("tasks/shop.py", action)
    project.edit("artifacts/agents/classify.yaml", "tools: [tasks.shop:refund]", "")
    release(world)
    staged, live = (project.json("run", "--channel", channel) for channel in CHANNELS)
    assert world.effects() == {(channel, key) for channel in CHANNELS for key in "12"}
    assert (world.world / f"production.1.{live['run_id']}").read_text() == live["bundle_id"]
    assert project.json("rerun", "latest", "--actions")["action_counts"]["ship"]["taken"] == 0
    undone = project.json("undo", staged["run_id"], "--yes")["undone"]
    assert {each["key"] for each in undone} == {"1@staging", "2@staging"}
    assert world.effects() == {("production", "1"), ("production", "2")}


def test_with_actions_off_a_run_takes_none_and_still_writes_its_results(project, world):
    run = "{input: data/items.csv, output: out.jsonl, actions: false}"
    project.write("params.yaml", f"classify: {{params: {{}}, run: {run}}}")
    world.version(0)
    assert "ship: 0 taken, 2 not taken, since actions are off" in project.pinfold("run").stdout
    assert (world.effects(), len(project.lines("out.jsonl"))) == (set(), 2)


def test_items_with_no_output_and_items_that_share_a_key_are_not_counted_as_taken(project, world):
    project.items(["one", "two", "three"])
    project.edit("flows/classify.py", "map(items)", 'map(items, where=lambda i: i.id != "2")')
    project.edit("tasks/shop.py", "key=lambda item: item.id", 'key=lambda item: "all"')
    world.version(0)
    said = project.pinfold("run").stdout
    assert "ship: 1 taken, 1 done before, 1 skipped for want of an output" in said


def test_erasing_a_run_erases_its_receipts_and_lets_settle_free_its_keys(project, world):
    project.edit("tasks/shop.py", 'item.output["label"])', "'')\n    return item['text']")
    world.version(0)
    run_id, store = project.json("run")["run_id"], project.store
    assert any(b"a secret" in store.get(key) for key in store.keys("ledger/"))
    refused = project.pinfold("settle", "ship", "1", "--not-in-effect", status=2)
    assert f"pinfold undo {run_id}" in refused.error

    project.pinfold("gc", "--run", run_id, "--yes")
    assert not any(b"a secret" in store.get(key) for key in store.keys(""))
    project.pinfold("settle", "ship", "1", "--not-in-effect")
    counts = project.json("run")["action_counts"]["ship"]
    assert (counts["taken"], counts["done_before"]) == (1, 1)
    assert project.json("verify")["problems"] == []


def test_a_signed_url_in_the_input_replays_and_reaches_the_undo_as_it_was(project, world):
    url = "https://files.example/a.png?alt=media&token=3f2a9c1e77aa"
    project.write("data/items.csv", f"id,text\n{url},Lovely\n")
    project.edit("tasks/shop.py", 'effects("ship", item.id)[0].unlink()', "happen(item.id[-4:], 0)")
    project.edit("tasks/shop.py", 'happen("ship", item.id, item.output["label"])', "pass")
    world.version(0).pinfold("run")
    assert project.json("replay", "latest")["identical"]
    project.pinfold("undo", "latest", "--yes")
    assert world.effects() == {("77aa", "0")}
