"""A spec agent's conversation, as recorded model calls."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pinfold import hashes
from pinfold.models.messages import History, Message, RequestSetup
from pinfold.models.pointers import identity
from pinfold.recording.tape import Tape
from pinfold.records.recording import Reply

Send = Callable[[RequestSetup, History], Awaitable[Reply]]


class Conversation:
    """A request holds its new messages and a digest of all before, so each is stored once."""

    def __init__(self, setup: RequestSetup, tape: Tape, send: Send) -> None:
        self._setup, self._tape, self._send = setup, tape, send
        self._history: list[Message | Reply] = []
        self._so_far: dict[str, Any] = {
            "model": identity(setup.pointer),
            "instructions": setup.instructions,
            "tools": {tool["name"]: hashes.digest(tool) for tool in setup.tools},
            "output": hashes.digest(setup.output),
        }

    async def send(self, messages: Sequence[Message]) -> Reply:
        self._history += messages
        request: dict[str, Any] = self._so_far | {"messages": list(messages)}
        response = await self._tape.acall(
            "model", self._setup.model, request, lambda: self._send(self._setup, self._history)
        )
        self._so_far = {"after": hashes.digest([request, response])}
        reply = Reply.model_validate(response)
        self._history.append(reply)
        return reply
