"""A declared action: its function, business key, undo and check."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from pinfold.documents.file import restore
from pinfold.errors import UsageError
from pinfold.items import Item, ItemPart
from pinfold.recording.tools import JsonFunction
from pinfold.records.ledger import ActionRequest

KeyScope = Literal["shared", "channel"]

_ITEMS = TypeAdapter(dict[str, ItemPart | Item])


class Action(JsonFunction):
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        key: Callable[..., object],
        undo: Callable[..., object] | None,
        irreversible: bool,
        check: Callable[..., bool] | None,
        idempotent: bool,
        scope: KeyScope = "shared",
    ) -> None:
        super().__init__(function)
        if (undo is None) != irreversible:
            raise UsageError(f"the action {self.name} needs either undo=… or irreversible=True")
        if scope not in get_args(KeyScope):
            raise UsageError(f'the scope of the action {self.name} must be "shared" or "channel"')
        self.reference = f"{function.__module__}:{self.name}"
        self.reversible, self.checkable, self.idempotent = bool(undo), bool(check), idempotent
        self._key, self._undo, self._check, self._scope = key, undo, check, scope

    @staticmethod
    def declared_by(value: object) -> "Action | None":
        """The action, if `value` is what `@pinfold.action` returned."""
        found = getattr(value, "_action", None)
        return found if isinstance(found, Action) else None

    def check_importable(self) -> None:
        """An undo, perhaps months later, has only the reference."""
        module = sys.modules.get(self.function.__module__)
        if Action.declared_by(getattr(module, self.name, None)) is not self:
            raise UsageError(
                f"{self.reference} does not name this action, so it could never be undone; declare "
                "it at the top of its module, with @pinfold.action(…) above its def"
            )

    def arguments_of(self, request: ActionRequest) -> dict[str, Any]:
        parse = _ITEMS.validate_python if request.mapped else self.bind
        return parse(restore(request.arguments, request.files))

    def key(self, arguments: Mapping[str, Any], channel: str | None) -> str:
        key = self._apply(self._key, arguments)
        if isinstance(key, bool) or not isinstance(key, str | int) or key == "":
            raise ValueError(f"its key must be a text or a whole number, not {type(key).__name__}")
        return f"{key}@{channel or '-'}" if self._scope == "channel" else str(key)

    def perform(self, arguments: Mapping[str, Any]) -> object:
        return self._apply(self.function, arguments)

    def is_in_effect(self, arguments: Mapping[str, Any]) -> bool:
        assert self._check
        answer = self._apply(self._check, arguments)
        if not isinstance(answer, bool):
            raise ValueError("its check must return True or False")
        return answer

    def undo(self, arguments: Mapping[str, Any], receipt: object) -> None:
        assert self._undo
        wanted = "receipt" in inspect.signature(self._undo).parameters
        self._apply(self._undo, arguments, **({"receipt": receipt} if wanted else {}))

    def _apply(
        self, function: Callable[..., Any], arguments: Mapping[str, Any], **extra: object
    ) -> Any:
        # By position where possible, so that `key=lambda t: t.id` may name its parameter freely.
        bound = self.signature.bind(**arguments)
        bound.apply_defaults()
        result = function(*bound.args, **bound.kwargs, **extra)
        return asyncio.run(result) if inspect.iscoroutine(result) else result
