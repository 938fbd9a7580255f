"""What Prefect is told of a run that waits. The server is real, and the worker is this process."""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import prefect
import pytest
from prefect.exceptions import Abort, CancelledRun, FailedRun
from prefect.flow_engine import run_flow

import pinfold
from harness.production import api
from pinfold.engine import loader
from pinfold.engine.batches import rounds
from pinfold.errors import ServiceError
from pinfold.flows import launcher, pull_step, replays, waiting
from pinfold.prefect_api.waiting import wake
from pinfold.recording.tools import current_tape
from pinfold.recording.waiting import Pending
from pinfold.records.encoding import now
from pinfold.store import runs


class Scene:
    """A run of one item, whose batch is open until `answered`. Its flow has a retry and hooks."""

    def __init__(self, flows, client, monkeypatch):
        self.flows, self.client, self.answered, self.raises, self.hooks = (
            flows,
            client,
            False,
            0,
            [],
        )
        with mock.patch.object(flows, "_attempt", lambda job: job):
            self.job = flows.run(self._body, [runs.new_id()], self._ask)
        self.options = {"retries": 1, "on_completion": [self._hook], "on_failure": [self._hook]}
        self.cancelled = mock.Mock(return_value=1)
        monkeypatch.setattr(rounds, "advance", lambda job, run: self.answered)
        monkeypatch.setattr(rounds, "cancel", self.cancelled)
        load = loader.load_flow

        def load_with_options(*arguments):
            flow = load(*arguments)
            changed = flow.with_options(**self.options)
            vars(changed)[loader.FLOW_FUNCTION] = loader.function_of(flow)
            return changed

        monkeypatch.setattr(loader, "load_flow", load_with_options)

    def _body(self, items):
        if self.raises:
            self.raises -= 1
            raise ConnectionError
        return pinfold.agent("a").map(items)

    def _ask(self, key):
        def ask():
            if not self.answered:
                raise Pending("batch", None)
            return 1

        return current_tape().call("tool", "ask", key, ask)

    def _hook(self, flow, flow_run, state):
        self.hooks.append(state.name)

    @property
    def run(self):
        return runs.load(self.job.store, self.job.plan.run_id)

    def schedule(self):
        flow = self.client.create_flow_from_name("waits")
        deployment = self.client.create_deployment(flow, self.run_id)
        self.id = self.client.create_flow_run_from_deployment(deployment).id

    @property
    def run_id(self):
        return self.job.plan.run_id

    def work(self):
        """As a worker would once the flow run is due."""
        self.client.set_flow_run_state(self.id, prefect.states.Pending(), force=True)
        flow = prefect.Flow(lambda: launcher.run_deployed(self.job), **self.options)
        with suppress(Abort, CancelledRun, FailedRun):
            run_flow(flow, self.client.read_flow_run(self.id))
        return self.client.read_flow_run(self.id)

    def command(self, **options):
        return launcher.run_live(self.job, lambda: None, **options).end

    def states(self):
        wanted = {"flow_runs": {"tags": {"all_": [f"run:{self.run_id}"]}}, "sort": "START_TIME_ASC"}
        return [
            (each["state_type"], each["state_name"]) for each in api("flow_runs/filter", wanted)
        ]


@pytest.fixture(scope="module")
def client(prefect_server):
    with prefect.get_client(sync_client=True) as client:
        yield client


@pytest.fixture
def scene(flows, client, monkeypatch):
    return Scene(flows, client, monkeypatch)


def test_a_deployment_waits_through_an_outage_and_keeps_its_retry(scene, monkeypatch):
    scene.schedule()
    first = scene.work()
    assert (first.state.type.value, first.state.name) == ("SCHEDULED", "Waiting")
    assert first.next_scheduled_start_time > scene.run.end.ended_at + timedelta(seconds=29)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "advance", mock.Mock(side_effect=ServiceError("it is down")))
        assert "The last look failed: it is down" in scene.work().state.message
    assert (scene.run.start.attempt, scene.hooks) == (1, [])
    assert wake(scene.run)
    assert scene.client.read_flow_run(scene.id).next_scheduled_start_time <= now()

    scene.answered, scene.raises = True, 1
    last = scene.work()
    assert (last.state.name, scene.hooks, scene.run.start.attempt) == (
        "Completed",
        ["Completed"],
        3,
    )
    assert "pinfold:waiting" not in last.tags


@pytest.mark.parametrize("ending", ["Completed", "Failed", "Cancelled"])
def test_it_ends_to_match_what_was_done_by_hand(scene, ending):
    scene.schedule()
    scene.work()
    scene.answered, scene.raises = True, int(ending == "Failed")
    if ending == "Cancelled":
        waiting.cancel(scene.job)
    else:
        scene.flows._attempt(scene.job)

    assert (scene.work().state.name, scene.hooks, scene.run.start.attempt) == (ending, [], 2)


def test_the_next_pull_cancels_a_run_whose_flow_run_was_cancelled(scene, monkeypatch):
    scene.raises = 1
    scene.schedule()
    assert scene.work().empirical_policy.retry_type != "in_process", "no worker would take it"
    scene.client.set_flow_run_state(scene.id, prefect.states.Cancelling())
    monkeypatch.setenv("PINFOLD_STORE", scene.job.store.address.public_url)
    command = mock.Mock(side_effect=lambda *_, **__: waiting.cancel(scene.job))
    monkeypatch.setattr(pull_step.commands, "run", command)

    for _ in range(2):
        pull_step._cancel_runs_of_cancelled_flow_runs(scene.client)

    assert [each.args for each in command.call_args_list] == [("cancel", scene.run_id)]
    assert (scene.run.status, scene.cancelled.call_count) == ("interrupted", 1)


def test_a_command_that_leaves_it_waiting_fires_no_hook_and_reuse_goes_on_with_it(scene):
    assert [scene.command(wait=False).exit_status for _ in range(2)] == [5, 5]
    assert (scene.states(), scene.hooks) == ([("PAUSED", "Waiting")], [])

    scene.answered = True
    again = replace(scene.job, plan=scene.job.plan.model_copy(update={"run_id": runs.new_id()}))
    job, result = replays.reuse_or_run(again, None, lambda: None)

    assert (job.plan.run_id, result.end.status) == (scene.run_id, "succeeded")
    assert (scene.states(), scene.hooks) == ([("COMPLETED", "Completed")] * 2, ["Completed"])


def test_ctrl_c_cancels_the_batches_of_a_command_that_stays_for_them(scene, monkeypatch):
    scene.flows._attempt(scene.job)
    monkeypatch.setattr(rounds, "advance", mock.Mock(side_effect=[False, KeyboardInterrupt]))
    monkeypatch.setattr(waiting, "FIRST_POLL_SECONDS", 0)

    with pytest.raises(KeyboardInterrupt):
        scene.command()

    assert (scene.run.status, scene.cancelled.call_count) == ("interrupted", 1)


def test_a_run_that_another_process_resumes_at_the_same_moment_gets_no_second_attempt(
    scene, monkeypatch
):
    def overtake(job, run):
        scene.answered = True
        return bool(scene.flows._attempt(job))

    scene.flows._attempt(scene.job)
    monkeypatch.setattr(rounds, "advance", overtake)
    monkeypatch.setattr(waiting.liveness, "is_this_process", lambda process: False)
    with launcher.attempts.prepare(scene.job) as runner:
        run = waiting.drive(scene.job, runner.attempt, wait=False)

    assert (run.status, run.start.attempt, runner.result) == ("succeeded", 2, None)


def test_the_pause_grows_and_ends_at_the_deadline(scene, monkeypatch):
    end = scene.flows._attempt(scene.job).end

    def pause(at):
        monkeypatch.setattr(waiting, "now", lambda: at)
        return (waiting.next_look(scene.run) - at).total_seconds()

    assert [pause(end.ended_at + timedelta(minutes=n)) for n in (0, 20, 999)] == [30, 300, 900]
    assert [pause(end.waiting.deadline + timedelta(seconds=n)) for n in (-7, 1)] == [7, 900]
