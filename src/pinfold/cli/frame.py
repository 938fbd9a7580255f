"""What every command shares: `--json`, exit statuses, and errors without a traceback."""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from pinfold.errors import PinfoldError, ServiceError

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen
    from pinfold.store import Store

INTERRUPTED = 130

app = typer.Typer(
    help="Agent pipelines on Prefect, pinned by DVC: recorded, replayable and gated.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run id, its start, or `latest`.")]
FlowName = Annotated[
    str | None, typer.Argument(metavar="[FLOW]", help="Needed where the project has several.")
]
_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Write one JSON document instead.")],
)


@dataclass(frozen=True)
class Answer:
    """What a command has to say, for a program and for a person."""

    document: Any
    show: "Callable[[Screen], None]"
    exit_status: int = 0


Command = Callable[..., Answer]


def command(name: str | None = None) -> Callable[[Command], Command]:
    def add(function: Command) -> Command:
        @functools.wraps(function)
        def carry_out(*, as_json: bool, **arguments: Any) -> NoReturn:
            with _stdout_to_stderr():
                answer = _answer(functools.partial(function, **arguments))
            if as_json:
                print(json.dumps(answer.document, indent=2, default=str))
            else:
                from pinfold.cli.screen import Screen

                answer.show(Screen())
            raise typer.Exit(answer.exit_status)

        parameters = [*inspect.signature(function).parameters.values(), _JSON]
        vars(carry_out)["__signature__"] = inspect.Signature(parameters)
        carry_out.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name)(carry_out)
        return function

    return add


def _answer(function: Callable[[], Answer]) -> Answer:
    try:
        return function()
    except KeyboardInterrupt:
        return _failure("interrupted", INTERRUPTED)
    except PinfoldError as error:
        if os.environ.get("PINFOLD_DEBUG"):
            raise
        return _failure(str(error), error.exit_status)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _failure(f"{place}{error.strerror or error}", ServiceError.exit_status)


def _failure(message: str, exit_status: int) -> Answer:
    from pinfold.cli.screen import harmless
    from pinfold.secrets import Secrets

    message = Secrets.of().clean(message)
    print(f"error: {harmless(message)}", file=sys.stderr)
    return Answer({"error": message}, lambda _: None, exit_status)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever a project's code prints, standard output holds the answer alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def the_store() -> "Store":
    """The store of the project here. With PINFOLD_STORE set, no project is needed."""
    from pinfold.bundles.project import Project, store_address
    from pinfold.store import Store

    project = Project.around()
    if project:
        os.environ.setdefault("PINFOLD_PROJECT", str(project.root))
    return Store(store_address(project))
