"""Running an agent on one item, and the judges of its policy on each output that it gives."""

from collections.abc import Mapping
from typing import Any

from pinfold import hashes
from pinfold.agents.adapters.functions import FunctionAgent
from pinfold.agents.agent import Agent, GateJudge
from pinfold.agents.invocation import AgentLoop, Invocation, Rejected, RunResources
from pinfold.agents.limits import Meter
from pinfold.agents.spec_loop import SpecLoop
from pinfold.gate.draft import FOR_JUDGES, Draft
from pinfold.items import Item
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.recording import Failure, Outcome, Violation


async def run_agent(agent: Agent, item: Item, tape: Tape, run: RunResources) -> Outcome:
    return (await invoke(agent, item, tape, run))[0]


async def invoke(
    agent: Agent, item: Item, tape: Tape, run: RunResources
) -> tuple[Outcome, Invocation]:
    """The outcome, and the invocation with all that the agent gathered on the way."""
    meter = Meter(agent.policy)
    review = Review(agent.judges, tape, run, meter)
    invocation = Invocation(agent, tape, run, meter, review.violations)
    return await invocation.outcome(item, _loop), invocation


def _loop(invocation: Invocation) -> AgentLoop:
    return FunctionAgent(invocation) if invocation.agent.function else SpecLoop(invocation)


class Review:
    """A policy's judges at work on one item. They use its tape, and count on its meter."""

    def __init__(
        self, judges: Mapping[str, GateJudge], tape: Tape, run: RunResources, meter: Meter
    ) -> None:
        self._judges, self._tape, self._run, self._meter = judges, tape, run, meter
        self._verdicts: dict[str, Any] = {}

    async def violations(self, draft: Draft) -> list[Violation]:
        """Raises `CallFailed` where a judge gives no verdict, and `Rejected` at a limit."""
        found = []
        for agent, rule in self._judges.values():
            given = {name: getattr(draft, name) for name in FOR_JUDGES if name in agent.spec.sees}
            # An output that is offered again must not get a second chance with a noisy judge.
            if (key := hashes.digest([agent.name, given])) not in self._verdicts:
                item = Item(self._tape.item, draft.item | given)
                self._verdicts[key] = await self._ask(agent, item)
            found += rule.violations(self._verdicts[key], draft)
        return found

    async def _ask(self, judge: Agent, item: Item) -> Any:
        meter = Meter(judge.policy, within=self._meter)
        outcome = await Invocation(judge, self._tape, self._run, meter).outcome(item, _loop)
        if outcome.failure:
            raise CallFailed(outcome.failure)
        if outcome.status == "accepted":
            return outcome.output
        if violations := self._meter.exceeded():
            raise Rejected(violations)
        reasons = "; ".join(f"{each.rule}: {each.message}" for each in outcome.violations)
        message = f"the judge {judge.name} gave no verdict ({reasons})"
        raise CallFailed(
            Failure(kind="exception", message=message, code=f"no_verdict:{judge.name}")
        )
