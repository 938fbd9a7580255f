"""What every command shares: `--json`, exit statuses, and errors without a traceback."""

import functools
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from pinfold.errors import PinfoldError, ServiceError, UsageError

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen
    from pinfold.records.experiments import Evidence
    from pinfold.store import Store

INTERRUPTED = 130
_MAY_BE_EMPTY = ("promote --reason", "rollback --reason", "show --item")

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
_CONTEXT = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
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

    @classmethod
    def refusal(cls, document: dict[str, Any], error: PinfoldError) -> "Answer":
        """A negative verdict, which still has the command's usual keys."""
        failure = _failure(str(error), error.exit_status)
        return cls(document | failure.document, failure.show, failure.exit_status)

    def unless_agreed(self, settled: bool) -> "Answer":
        """This answer, or where it is only a plan that nobody agreed to, the same as a refusal."""

        def show(screen: "Screen") -> None:
            if not sys.stdin.isatty():
                self.show(screen)
            screen.line("Nothing was changed. To go ahead, add: --yes")

        return self if settled else Answer(self.document, show, UsageError.exit_status)


class Handover(BaseException):
    """The command is to be given again, with one more option, to another Python's Pinfold.

    That may be any earlier version, so the two share nothing but the public command line.
    """

    def __init__(self, python: Path, variables: dict[str, str], option: str) -> None:
        self.python, self.variables, self.option = python, variables, option

    def carry_out(self) -> NoReturn:
        command = [str(self.python), "-P", "-m", "pinfold", *sys.argv[1:], self.option]
        os.execve(self.python, command, self.variables)


def agreed(yes: bool, plan: "Callable[[Screen], None]") -> bool:
    """Show a plan and ask. Where there is no terminal, only `--yes` agrees."""
    from pinfold.cli.screen import Screen

    if yes or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return yes
    plan(Screen())
    return typer.confirm("Go ahead?", err=True)


Yes = Annotated[bool, typer.Option("--yes", help="Go ahead without asking.")]
Command = Callable[..., Answer]


def command(name: str | None = None) -> Callable[[Command], Command]:
    def add(function: Command) -> Command:
        @functools.wraps(function)
        def carry_out(*, context: typer.Context, as_json: bool, **arguments: Any) -> NoReturn:
            def checked() -> Answer:
                _refuse_empty_values(context)
                return function(**arguments)

            try:
                with _stdout_to_stderr():
                    answer = _answer(checked)
            except Handover as handover:
                handover.carry_out()
            if as_json:
                print(json.dumps(answer.document, indent=2, default=str))
            else:
                from pinfold.cli.screen import Screen

                answer.show(Screen())
            raise typer.Exit(answer.exit_status)

        parameters = [*inspect.signature(function).parameters.values(), _CONTEXT, _JSON]
        vars(carry_out)["__signature__"] = inspect.Signature(parameters)
        carry_out.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name)(carry_out)
        return function

    return add


def _refuse_empty_values(context: typer.Context) -> None:
    """A shell variable that is not set must not turn `--channel "$NAME"` into the working tree."""
    for parameter in context.command.params:
        name = f"{context.command.name} {parameter.opts[0]}"
        if context.params.get(parameter.name or "") == "" and name not in _MAY_BE_EMPTY:
            raise UsageError(f"{parameter.opts[0]} is empty; give it a value, or leave it out")


def take_termination_as_interruption() -> None:
    """SIGTERM and SIGHUP end a command as Ctrl-C does, unless its caller has them ignored."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        # A shell's background job ignores SIGINT, so it would not do to send that.
        usual = signal.getsignal(signal.SIGINT)
        (usual if callable(usual) else signal.default_int_handler)(signal.SIGINT, frame)

    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, interrupt)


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


def document_of(record: "Evidence", id_key: str, *hidden: str) -> dict[str, Any]:
    """As JSON for programs. Its own id gets a key like those of the ids that it refers to."""
    return {id_key: record.id} | record.model_dump(mode="json", exclude={"format", "id", *hidden})


def the_store() -> "Store":
    """The store of the project here. With PINFOLD_STORE set, no project is needed."""
    from pinfold.bundles.project import Project, store_address
    from pinfold.store import Store

    project = Project.around()
    if project:
        os.environ.setdefault("PINFOLD_PROJECT", str(project.root))
    return Store(store_address(project))


def moment_of(text: str, option: str) -> datetime:
    """A time with no offset is this machine's."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f"{option} must be a time such as 2026-03-01T02:00+01:00") from None
    return moment if moment.tzinfo else moment.astimezone()
