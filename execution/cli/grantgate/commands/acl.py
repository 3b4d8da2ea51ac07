from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated

import typer

from daemon_runtime.admin.acl import StoredRow, add_row, find_rows, list_rows, remove_rows
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.policy.acl import names_match
from grantgate.commands.freeze import note_freezes
from grantgate.shell import JsonFlag, Reason, new_app, note, print_listing, reading_store, writing_store

app = new_app("Deny or pre-approve tools by operator and agent. A change binds the very next call.", group=True)


def _print(rows: Sequence[StoredRow], if_none: str = "") -> None:
    columns = ["id", "effect", "operator", "agent", "tool"]
    print_listing(rows, columns, attrgetter(*columns), if_none=if_none)
    for row in (row for row in rows if row.problem):
        effect = "denies the whole tool" if row.effect == "deny" else "is not in force"
        note(f"warning: row {row.id} {effect}, since {row.problem}")


@app.command()
def add(
    operator: Annotated[str, typer.Option(help="For whom the agent runs: a name, a glob, or * for all.")],
    agent: Annotated[str, typer.Option(help="A subject, a glob, or * for all.")],
    tool: Annotated[str, typer.Option(help="A glob of SERVER:TOOL or, without a colon, of a tool on any server.")],
    effect: Annotated[str, typer.Option(help="deny, pre_approve (skips the prompt) or allow (still asks).")],
    reason: Reason = "",
    as_json: JsonFlag = False,
) -> None:
    """Add a row, unless it is there already."""
    with writing_store() as store:
        row, is_new = add_row(store, operator, agent, tool, effect, operator_name(), reason)
    _print([row])
    if not is_new:
        note("This row was there already.")


@app.command("list")
def list_(
    operator: Annotated[str | None, typer.Option(help="Only the rows that cover this operator.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only the rows that cover this agent.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the rows."""
    with reading_store() as store:
        rows = [
            row
            for row in list_rows(store)
            if (operator is None or names_match(operator, row.operator, generous=row.effect == "deny"))
            and (agent is None or names_match(agent, row.agent, generous=row.effect == "deny"))
        ]
    empty = "The ACL is empty. Add a row with `grantgate acl add`."
    _print(rows, "No ACL row matches." if operator or agent else empty)
    note_freezes(store.location)


@app.command()
def remove(
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="As `acl list` shows them.")],
    reason: Reason = "",
    as_json: JsonFlag = False,
) -> None:
    """Remove rows."""
    with writing_store() as store:
        rows = find_rows(store, ids)
        remove_rows(store, rows, reason)
    _print(rows)
