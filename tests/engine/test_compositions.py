"""Steps composed at random, with failures: no item is lost or doubled, and each run replays."""

import random
import zlib
from collections import Counter

import pytest

import pinfold

AGENTS = [pinfold.agent(name) for name in "abc"]


def by_luck(key):
    """Recorded, so that only a replay gets the same again."""
    luck = pinfold.random()
    return None if luck < 0.08 else 0 if luck < 0.25 else 1 + int(luck * 3)


def number(item, salt):
    return zlib.crc32(f"{salt} {item.id}".encode())


def parts(salt):
    return lambda item: [{"n": 6 // (number(item, salt) % 9)}] * (number(item, salt) % 4)


def compose(chance, depth):
    """A function from items to results with the same ids."""
    salt, agent = chance.random(), chance.choice(AGENTS)
    kinds = ["agent", "where", "field", "output"]
    kinds += ["then", "rejected", "errored", "split", "branch"] * 2 * (depth > 0)
    kind = chance.choice(kinds)
    first, second = (compose(chance, depth - 1) if depth else None for _ in range(2))
    allow_failed, swapped = chance.random() < 0.3, chance.random() < 0.3

    def check_whole(item):
        assert allow_failed or all(each is None or each["value"] > 0 for each in item["parts"])
        assert len(item["parts"]) == len(parts(salt)(item)), "summed short"
        return {"value": 1}

    def body(items):
        match kind:
            case "agent":
                return agent.map(items)
            case "where":
                return agent.map(items, where=lambda item: number(item, salt) % 2)
            case "field":
                return agent.map(items.with_field("f", lambda item: 1 // (number(item, salt) % 7)))
            case "output":
                value = lambda item: {"value": number(item, salt) % 5}  # noqa: E731
                return items.with_output(value, policy="lenient")
            case "then":
                return second(first(items))
            case "rejected" | "errored":
                tried = first(items)
                again = second(getattr(tried, kind))
                return again.merge(tried) if swapped else tried.merge(again)
            case "split":
                joined = first(items.split(parts(salt))).join("parts", allow_failed=allow_failed)
                return joined.with_output(check_whole)
            case "branch":
                return first(items).merge(second(items))

    return body


@pytest.mark.parametrize("seed", range(60))
def test_every_item_is_accounted_for_once_and_the_replay_is_identical(flows, seed):
    chance = random.Random(seed)
    rows = {f"i{n}": {"shop": chance.choice("xyz")} for n in range(chance.randrange(9))}
    steps, last = compose(chance, 3), compose(chance, 1)
    ending = chance.choice(["items", "items", "parts", "groups"])

    def body(items):
        done = steps(items)
        if ending == "items":
            return done
        return last(done.split(parts("last")) if ending == "parts" else done.group("shop"))

    luck = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random, "SystemRandom", lambda: luck)
        ran = flows.run(body, rows, by_luck)
        again = flows.replay(ran)

    assert ran.end.results, ran.end.reason
    assert (again.end.results, again.end.reason) == (ran.end.results, ran.end.reason)
    assert len(ran.by_id) == len(ran.lines) == ran.end.counts.total
    whole = [line for line in ran.lines if "parent" not in line]
    accounted = Counter(each for line in whole for each in line.get("inputs", [line["id"]]))
    accounted.update({line["parent"] for line in ran.lines if "parent" in line})
    assert accounted == Counter(list(rows))
    if ending == "items":
        assert list(ran.by_id) == list(rows)
    for line in ran.lines:
        assert "AssertionError" not in (line["error"] or "")
        assert all(
            each["value"] > 0 for each in [line["output"], *line["earlier"].values()] if each
        )
