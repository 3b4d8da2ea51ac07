from collections.abc import Sequence
from operator import attrgetter

import click

from daemon_runtime.admin.acl import StoredRow, add_row, find_rows, list_rows, remove_rows
from daemon_runtime.identity.claim import operator_name
from daemon_runtime.policy.acl import names_match
from grantgate.commands.freeze import note_freezes
from grantgate.shell import (
    Commands,
    json_option,
    note,
    print_listing,
    reading_store,
    reason_option,
    writing_store,
)

app = Commands(help="Deny or pre-approve tools by operator and agent. A change binds the very next call.")


def _print(rows: Sequence[StoredRow], if_none: str = "") -> None:
    columns = ["id", "effect", "operator", "agent", "tool"]
    print_listing(rows, columns, attrgetter(*columns), if_none=if_none)
    for row in (row for row in rows if row.problem):
        effect = "denies the whole tool" if row.effect == "deny" else "is not in force"
        note(f"warning: row {row.id} {effect}, since {row.problem}")


@app.command()
@click.option("--operator", required=True, help="For whom the agent runs: a name, a glob, or * for all.")
@click.option("--agent", required=True, help="A subject, a glob, or * for all.")
@click.option("--tool", required=True, help="A glob of SERVER:TOOL or, without a colon, of a tool on any server.")
@click.option("--effect", required=True, help="deny, pre_approve (skips the prompt) or allow (still asks).")
@reason_option
@json_option
def add(operator: str, agent: str, tool: str, effect: str, reason: str, as_json: bool) -> None:
    """Add a row, unless it is there already."""
    with writing_store() as store:
        row, is_new = add_row(store, operator, agent, tool, effect, operator_name(), reason)
    _print([row])
    if not is_new:
        note("This row was there already.")


@app.command("list")
@click.option("--operator", help="Only the rows that cover this operator.")
@click.option("--agent", help="Only the rows that cover this agent.")
@json_option
def list_(operator: str | None, agent: str | None, as_json: bool) -> None:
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
@click.argument("ids", metavar="ID...", nargs=-1, required=True, help="As `acl list` shows them.")
@reason_option
@json_option
def remove(ids: tuple[str, ...], reason: str, as_json: bool) -> None:
    """Remove rows."""
    with writing_store() as store:
        rows = find_rows(store, ids)
        remove_rows(store, rows, reason)
    _print(rows)
