"""Moves of a channel, with bundles of one file."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.commands import Started
from harness.services import free_port
from pinfold import hashes
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import DamageError, UsageError
from pinfold.prefect_api import events
from pinfold.records.bundles import BundleFile, Manifest
from pinfold.releases import lineage, promotion
from pinfold.releases.moves import ChannelConflict, MoveRefused
from pinfold.releases.rollback import roll_back
from pinfold.store import Address, Store, channels


class Channel:
    def __init__(self, store, folder, flow="classify"):
        self.store, self.folder, self.flow, self.names = store, folder, flow, {}

    @property
    def history(self):
        return channels.history(self.store, self.flow, "production")

    @property
    def live(self):
        return self.names[self.history[-1].bundle_id]

    def promote(self, name, seen=None):
        (path := self.folder / name).write_text(name)
        file = BundleFile(path=name, kind="data", name=name, **hashes.hash_file(path)._asdict())
        bundle = Bundle(self.folder, Manifest(flows={}, params={}, files=[file]))
        self.names[bundle.id] = name
        pinned, seen = PinnedBundle(bundle, Origin(None, dirty=False), None), seen or self.history
        arguments = (self.store, self.flow, "production", pinned, seen, lambda: None)
        return promotion.promote(*arguments, force=True, reason=f"trying {name}")

    def roll_back(self, to=None):
        return self.names[roll_back(self.store, self.history, to=to).bundle_id]


@pytest.fixture(autouse=True)
def _no_events(monkeypatch):
    monkeypatch.setattr(events, "emit", lambda *_: None)


@pytest.fixture
def channel(tmp_path):
    return Channel(Store(Address(str(tmp_path / "store"))), tmp_path)


def test_rollbacks_go_back_one_good_release_each_until_there_is_none(channel):
    for name in "ABC":
        channel.promote(name)
    assert channel.roll_back() == "B"
    channel.promote("D")
    assert [channel.roll_back(), channel.roll_back()] == ["B", "A"]
    with pytest.raises(MoveRefused, match="no earlier release to return to"):
        channel.roll_back()
    assert (len(channel.history), channel.live) == (7, "A")


def test_a_target_is_named_by_its_bundle_or_its_number(channel):
    _, b, *_ = map(channel.promote, "ABCD")
    assert channel.roll_back(to=b.bundle_id[:8]) == "B"
    assert channel.roll_back() == "A"
    assert channel.roll_back(to="3") == "C"
    with pytest.raises(MoveRefused, match="is live already"):
        channel.roll_back(to="3")
    with pytest.raises(UsageError, match='"xyz" names no release'):
        channel.roll_back(to="xyz")


def test_a_bundle_is_compared_with_what_was_good_when_it_was_live(channel):
    a, b, c = map(channel.promote, "ABC")
    channel.roll_back()
    good = [lineage.known_good_for(channel.history, each.bundle_id) for each in (a, b, c)]
    assert good == [None, a, b]
    assert lineage.known_good_for(channel.history, "never released") == channel.history[-1]


@pytest.mark.parametrize("harm", ["missing", "cut short", "manifest"])
def test_a_damaged_target_changes_nothing(channel, harm):
    a, _ = map(channel.promote, "AB")
    backend, [file] = channel.store.backend, channel.store.manifest(a.bundle_id).files
    if harm == "missing":
        backend.delete(file.key)
    else:
        backend.overwrite(f"bundles/{a.bundle_id}.json" if harm == "manifest" else file.key, b"")
    with pytest.raises(DamageError, match=r"release 1 .* is incomplete: .* Nothing was changed"):
        channel.roll_back()
    assert (len(channel.history), channel.live) == (2, "B")


def test_a_rollback_downloads_none_of_its_target_and_leaves_other_flows_alone(channel, monkeypatch):
    other = Channel(channel.store, channel.folder, "classify-more")
    for name in "AB":
        channel.promote(name)
        other.promote(name)
    read, keys = channel.store.backend.read, []
    monkeypatch.setattr(channel.store.backend, "read", lambda key: keys.append(key) or read(key))
    assert (channel.roll_back(), other.live) == ("A", "B")
    assert {key.partition("/")[0] for key in keys} == {"channels", "bundles"}


def test_rollback_and_history_need_no_checkout_and_no_prefect(bucket, tmp_path):
    channel = Channel(bucket.store(), tmp_path)
    a, b = map(channel.promote, "AB")
    variables = channel.store.address.variables()

    def pinfold(*arguments, status=0, **more):
        return Started(arguments, tmp_path, variables | more).wait(status)

    down = {"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"}
    done = pinfold("rollback", "--reason", "it is rude", "--json", **down)
    moved = [done.json[key] for key in ("channel", "bundle_id", "previous")]
    assert moved == ["production", a.bundle_id, b.bundle_id]
    assert "Prefect did not take the event" in done.stderr
    assert pinfold("rollback", "--json", status=1).json["bundle_id"] == a.bundle_id

    newest = pinfold("history").stdout.splitlines()[1]
    assert all(word in newest for word in ("→ 3", "rollback", a.bundle_id[:12], "it is rude"))
    then = pinfold("history", "--at", b.at.isoformat(), "--json").json
    assert (then["live"]["bundle_id"], len(then["releases"])) == (b.bundle_id, 3)
    assert pinfold("history", "--at", "2020-01-01").stdout.endswith(": nothing\n")


def test_eight_racing_moves_leave_one_history_and_each_loser_is_told(minio_bucket, tmp_path):
    channel = Channel(minio_bucket.store(), tmp_path)
    together = threading.Barrier(8)

    def race(name, seen):
        together.wait()
        try:
            return channel.promote(name, seen) if name else roll_back(channel.store, seen)
        except ChannelConflict as moved:
            return str(moved)

    winners = [channel.promote("first")]
    for turn in range(3):
        winners.append(channel.promote(f"base {turn}"))
        names = [f"{turn} {n}" if n % 2 else None for n in range(8)]
        with ThreadPoolExecutor(8) as pool:
            ends = list(pool.map(race, names, [channel.history] * 8))
        [winner] = [each for each in ends if not isinstance(each, str)]
        told = f"moved meanwhile: release {winner.number} is {winner.bundle_id[:12]}"
        assert sum(told in each for each in ends if each is not winner) == 7
        winners.append(winner)
    assert channel.history == winners
    assert [each.previous for each in winners[1:]] == [each.bundle_id for each in winners[:-1]]


def test_a_lost_reply_is_not_taken_for_a_conflict(bucket, tmp_path):
    channel, statuses = Channel(bucket.store(), tmp_path), []
    for name in "AB":
        channel.promote(name)

    def send_the_first_again(response, attempts, **_):
        statuses.append(response[0].status_code)
        return 0 if attempts == 1 else None

    hooks = channel.store.backend._s3.meta.events
    hooks.register_first("needs-retry.s3.PutObject", send_the_first_again)
    assert (channel.roll_back(), statuses, len(channel.history)) == ("A", [200, 412], 3)


def test_no_channel_moves_in_a_store_that_ignores_the_condition(bucket, tmp_path):
    for name in "AB":
        Channel(bucket.store(), tmp_path).promote(name)
    careless = Channel(bucket.store(), tmp_path)
    careless.store.backend._s3.meta.events.register(
        "before-sign.s3.PutObject",
        lambda request, **_: request.headers.__delitem__("If-None-Match"),
    )
    for move in careless.roll_back, lambda: careless.promote("C"):
        with pytest.raises(UsageError, match="ignores conditional writes"):
            move()
    assert len(careless.history) == 2
