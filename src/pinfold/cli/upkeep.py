"""Commands that look after the store."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from pinfold.cli.frame import Answer, Yes, agreed, command, the_store
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen
    from pinfold.store.audit import Problem


@command()
def verify(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="One run, not the whole store.")
    ] = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Restore from a cache or the DVC remote.")
    ] = False,
) -> Answer:
    """Check every hash, and name what is damaged or missing and the runs that it affects."""
    from pinfold.bundles.project import Project
    from pinfold.history import store_repair
    from pinfold.store import runs
    from pinfold.store.audit import Audit

    store = the_store()
    run_id = runs.resolve(store, run) if run else None
    checked = 0

    def audit() -> "list[Problem]":
        nonlocal checked
        examination = Audit(store)
        if run_id:
            examination.run(run_id)
        else:
            examination.everything()
        checked = examination.checked
        return examination.problems

    mended, problems = (
        store_repair.repair(store, Project.around(), audit) if repair else ([], audit())
    )

    def show(screen: "Screen") -> None:
        for each in mended:
            screen.line(f"repaired: {each.what} ({each.key})")
        for each in problems:
            screen.line(each.fault, f": {each.what} ({each.key})")
            if each.runs:
                more = f", and {len(each.runs) - 10:,} more" if len(each.runs) > 10 else ""
                screen.block(f"affects {', '.join(each.runs[:10])}{more}")
        found = counted(len(problems), "problem") if problems else "all are whole"
        screen.line(f"Checked {counted(checked, 'object')}: {found}.")
        if problems and repair:
            screen.line("No good copy is here; try where the run was made, or in a backup.")
        elif problems:
            screen.next(("pinfold verify --repair", "restore what has a good copy elsewhere"))

    def listed(found: "list[Problem]") -> list[dict[str, Any]]:
        return [{"key": p.key, "fault": p.fault, "what": p.what, "runs": p.runs} for p in found]

    document = {
        "ok": not problems,
        "checked": checked,
        "problems": listed(problems),
        "repaired": listed(mended),
    }
    return Answer(document, show, int(bool(problems)))


@command()
def gc(
    keep_days: Annotated[float, typer.Option(min=0, help="Keep runs younger than this.")] = 90,
    keep_last: Annotated[int, typer.Option(min=0, help="Keep each flow's newest runs.")] = 100,
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="Erase this run, and no other.")
    ] = None,
    yes: Yes = False,
) -> Answer:
    """Delete old runs, and whatever no release or kept run needs."""

    from pinfold.recording import journal
    from pinfold.store import gc, runs

    store = the_store()
    retention = gc.Retention(keep_days, keep_last, runs.resolve(store, run) if run else None)
    garbage, deleted = gc.survey(store, retention), False

    def show(screen: "Screen") -> None:
        if not run:
            screen.line(
                f"Retention: runs of the last {keep_days:g} days, each flow's newest "
                f"{keep_last:,}, and all that a release needs. {garbage.kept_runs:,} stay."
            )
        if not garbage.keys:
            return screen.line("Nothing to delete.")
        screen.line(
            f"{'Deleted' if deleted else 'To delete:'} {counted(len(garbage.runs), 'run')} and "
            f"{counted(len(garbage.bundles), 'bundle')}, {counted(len(garbage.keys), 'object')} "
            f"of {garbage.size / 1e6:,.1f} MB in all."
        )
        screen.block("\n".join(f"run {each}" for each in list(garbage.runs)[:20]))
        screen.block("…" if len(garbage.runs) > 20 else "")
        return screen.line("" if deleted else "Their actions can then no longer be undone.")

    if garbage.keys and agreed(yes, show):
        garbage, deleted = gc.sweep(store, retention, garbage), True
        for run_id in garbage.runs:
            journal.erase(run_id)
    document = {
        "deleted": deleted,
        "runs": list(garbage.runs),
        "bundles": garbage.bundles,
        "objects": len(garbage.keys),
        "bytes": garbage.size,
    }
    return Answer(document, show).unless_agreed(deleted or not garbage.keys)
