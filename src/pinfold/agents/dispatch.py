"""Running an agent on one item, whether it is a spec or a function. Replays do the same."""

from pinfold.agents.adapters.functions import FunctionAgent
from pinfold.agents.agent import Agent
from pinfold.agents.invocation import Invocation, RunResources
from pinfold.agents.spec_loop import SpecLoop
from pinfold.items import Item
from pinfold.recording.tape import Tape
from pinfold.records.recording import Outcome


async def invoke(agent: Agent, item: Item, tape: Tape, run: RunResources) -> Outcome:
    invocation = Invocation(agent, tape, run)
    loop = FunctionAgent(invocation, agent.function) if agent.function else SpecLoop(invocation)
    return await invocation.outcome(item, loop.answer)
