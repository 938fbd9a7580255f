"""The `@command` decorator: help, `--json`, exit statuses, and errors without a traceback."""

import functools
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from pinfold import credentials
from pinfold.cli import terminal
from pinfold.errors import PinfoldError, ServiceError, UsageError

UNDECIDED = 3
INTERRUPTED = 130
_MAY_BE_EMPTY = ("promote --reason", "rollback --reason", "show --item")

GROUPS = {
    "Projects": ["init", "build", "doctor"],
    "Runs": ["run", "cancel", "runs", "show", "diff", "report"],
    "Rebuilding a run": ["replay", "rerun", "checkout"],
    "Actions": ["approve", "undo", "settle"],
    "Evals": ["eval", "cases"],
    "Releases": ["plan", "promote", "rollback", "restate", "history", "diagnose", "watch"],
    "Scheduling": ["deploy", "serve", "backfill"],
    "Experiments": ["fork", "ablate", "bisect", "shadow", "factors"],
    "The store": ["verify", "gc"],
}
"""How `pinfold --help` and docs/cli.md list the commands."""


class GroupedCommands(TyperGroup):
    """Lists the first line of each command's docstring. Typer would cut it to fit."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        summary = {name: (each.help or "").split("\n")[0] for name, each in self.commands.items()}
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary[name]) for name in names])


app = typer.Typer(
    cls=GroupedCommands,
    help="Agent pipelines on Prefect, pinned by DVC: recorded, replayable and gated.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_CONTEXT = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Write one JSON document instead.")],
)


@dataclass(frozen=True)
class Output:
    """What a command returns: a value for `--json`, and a function that prints it as text."""

    value: Any
    render: Callable[[], None] = lambda: None
    exit_status: int = 0
    extra: dict[str, Any] = field(default_factory=dict)
    """Further keys for `--json`, beside those of the value."""

    def failed(self, error: PinfoldError) -> "Output":
        """Report an error, and keep the command's usual keys beside it."""
        return replace(_error(str(error), error.exit_status), value=self.value, render=self.render)

    def unconfirmed(self) -> "Output":
        """Report a plan that was not applied. On a terminal, `confirm` has shown it already."""

        def render() -> None:
            if not sys.stdin.isatty():
                self.render()
            terminal.line("Nothing was changed. To go ahead, add: --yes")

        return Output(self.value, render, UsageError.exit_status)


@dataclass
class Reexec(BaseException):
    """Raised to run the same command again with other packages, and perhaps more options.

    Its Pinfold may be any earlier version, so the two share nothing but the public command line.
    """

    python: Path
    variables: dict[str, str]
    options: tuple[str, ...] = ()


def command(name: str | None = None) -> Callable[[Callable[..., Output]], None]:
    """Register a function as a command. Add its name to `GROUPS` too."""

    def register(function: Callable[..., Output]) -> None:
        @functools.wraps(function)
        def invoke(*, context: typer.Context, as_json: bool, **arguments: Any) -> NoReturn:
            try:
                with _stdout_to_stderr():
                    output = _call(function, context, arguments)
            except Reexec as to:
                words = [str(to.python), "-P", "-m", "pinfold", *sys.argv[1:], *to.options]
                os.execve(to.python, words, to.variables)
            if as_json:
                from pinfold.history.serialization import to_json
                from pinfold.secrets import map_strings

                keys = output.value if isinstance(output.value, dict) else to_json(output.value)
                document = json.loads(json.dumps(keys | output.extra, default=to_json))
                # An earlier Pinfold stored credentials as they came.
                print(json.dumps(map_strings(document, credentials.redact), indent=2))
            else:
                output.render()
            raise typer.Exit(output.exit_status)

        parameters = [*inspect.signature(function).parameters.values(), _CONTEXT, _JSON]
        vars(invoke)["__signature__"] = inspect.Signature(parameters)
        invoke.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name)(invoke)

    return register


def confirm(yes: bool, print_plan: Callable[[Any], None], plan: Any) -> bool:
    """Show a plan and ask. Where there is no terminal, only `--yes` confirms it."""
    if yes or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return yes
    print_plan(plan)
    return typer.confirm("Go ahead?", err=True)


def interrupt_on_termination() -> None:
    """Make SIGTERM and SIGHUP end a command as Ctrl-C does, unless its caller ignores them."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        # A shell's background job ignores SIGINT, so it would not do to send that.
        usual = signal.getsignal(signal.SIGINT)
        (usual if callable(usual) else signal.default_int_handler)(signal.SIGINT, frame)

    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, interrupt)


def _call(function: Callable[..., Output], context: typer.Context, arguments: Any) -> Output:
    try:
        _refuse_empty_values(context)
        return function(**arguments)
    except KeyboardInterrupt:
        return _error("interrupted", INTERRUPTED)
    except PinfoldError as error:
        if os.environ.get("PINFOLD_DEBUG"):
            raise
        return _error(str(error), error.exit_status)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _error(f"{where}{error.strerror or error}", ServiceError.exit_status)


def _refuse_empty_values(context: typer.Context) -> None:
    """A shell variable that is not set must not turn `--channel "$NAME"` into the working tree."""
    for parameter in context.command.params:
        name = f"{context.command.name} {parameter.opts[0]}"
        if context.params.get(parameter.name or "") == "" and name not in _MAY_BE_EMPTY:
            raise UsageError(f"{parameter.opts[0]} is empty; give it a value, or leave it out")


def _error(message: str, exit_status: int) -> Output:
    from pinfold.secrets import Secrets

    message = Secrets.from_env().clean(message)
    print(f"error: {terminal.escape(message)}", file=sys.stderr)
    return Output({}, exit_status=exit_status, extra={"error": message})


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep whatever a project's code prints out of the command's own output."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
