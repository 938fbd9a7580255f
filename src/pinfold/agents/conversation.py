"""Reading the earlier turns of a conversation from an item's field, in the usual stored forms."""

import json
from typing import Literal, TypedDict

from pinfold.errors import UsageError

_Role = Literal["user", "assistant"]

_ROLES: dict[str, _Role] = {
    **dict.fromkeys(["user", "human", "customer"], "user"),
    **dict.fromkeys(["assistant", "ai", "model", "gpt", "bot", "agent"], "assistant"),
}
"""No name maps to `system`, so an item cannot give the model instructions in the bundle's voice."""
_ROLE_KEYS = ("role", "from", "type")
_CONTENT_KEYS = ("content", "text", "value", "parts")
_CALL_KEYS = ("tool_calls", "function_call")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


class Turn(TypedDict):
    role: _Role
    content: str


def read_turns(value: object, field: str) -> list[Turn]:
    """The turns that say something. An empty cell is a conversation that has not begun."""
    if isinstance(value, str):
        try:
            value = json.loads(value.strip() or "null")
        except json.JSONDecodeError as error:
            raise UsageError(
                f'"{field}" is not JSON from character {error.pos + 1}; write a list such as '
                f"[{_EXAMPLE}]"
            ) from None
    match value:
        case None:
            return []
        case list(stored) | {"messages": list(stored)}:
            turns = (_turn(each, f'turn {n} of "{field}"') for n, each in enumerate(stored, 1))
            return [turn for turn in turns if turn["content"].strip()]
    raise UsageError(f'"{field}" is not a list of turns; write one such as [{_EXAMPLE}]')


def _turn(stored: object, where: str) -> Turn:
    match stored:
        case {"type": str(role), "data": dict(data)}:  # LangChain's `messages_to_dict`.
            fields = data | {"role": role}
        case [str(role), content]:
            fields = {"role": role, "content": content}
        case _:
            fields = stored if isinstance(stored, dict) else {}
    # Parquet gives each turn every key that any turn has, with null for those that it lacks.
    name, content = (
        next((fields[key] for key in keys if fields.get(key) is not None), None)
        for keys in (_ROLE_KEYS, _CONTENT_KEYS)
    )
    if any(map(fields.get, _CALL_KEYS)):
        raise UsageError(f"{where} calls a tool; keep only what the user and the assistant said")
    if not isinstance(name, str) or content is None:
        raise UsageError(f"{where} needs a role and a content, as in {_EXAMPLE}")
    if (known := _ROLES.get(name.strip().lower())) is None:
        raise UsageError(
            f'{where} has the role "{name[:40]}", and an item may speak only as "user" or '
            '"assistant"; remove the turn, and put any instructions in the prompt'
        )
    parts = content if isinstance(content, list) else [content]
    return {"role": known, "content": "\n".join(_text(part, where) for part in parts)}


def _text(part: object, where: str) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
    raise UsageError(f"{where} holds something other than text; give a file a field of its own")
