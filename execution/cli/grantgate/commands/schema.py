import sys
from collections.abc import Sequence

import click
from msgspec.structs import asdict

from daemon_runtime.admin.history.writing import commit_policy
from daemon_runtime.store.schemas import SchemaGap, check_schemas, our_schemas, register_schemas
from grantgate.shell import (
    Commands,
    emit,
    json_option,
    note,
    print_listing,
    print_table,
    reading_store,
    say,
    writing_store,
)

app = Commands(help="Register or check our entity types in the store.")

_dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")


def _print(gaps: Sequence[SchemaGap], state_with_gap: str) -> None:
    by_type = {gap.entity_type: gap for gap in gaps}
    states = {name: state_with_gap if name in by_type else "ok" for name in our_schemas()}
    emit(asdict(by_type.get(name, SchemaGap(name, True, [], False))) | {"state": it} for name, it in states.items())
    print_table(["type", "state", "gap"], ([name, state, by_type.get(name)] for name, state in states.items()))


@app.command()
@_dry_run_option
@json_option
def register(dry_run: bool, as_json: bool) -> None:
    """Add the types, fields and identity rules that the store lacks. It only adds, so it is safe to repeat."""
    with reading_store() if dry_run else writing_store() as store:
        gaps = check_schemas(store) if dry_run else register_schemas(store)
    _print(gaps, "would add" if dry_run else "added")


@app.command()
@json_option
def check(as_json: bool) -> None:
    """Compare the store's types with ours. Exits with 1 if it lacks anything."""
    with reading_store() as store:
        gaps = check_schemas(store)
    _print(gaps, "incomplete")
    if gaps:
        note("Run `grantgate schema register` to add what is missing.")
        sys.exit(1)


@app.command()
@_dry_run_option
@json_option
def repair(dry_run: bool, as_json: bool) -> None:
    """Mend the grants that Neotoma drops for a `tool:` op in `capabilities`. Each agent keeps the tools that it has."""
    from daemon_runtime.store.neotoma.diagnosis import repairs

    with reading_store() if dry_run else writing_store() as store:
        found = repairs(store) if store.location.is_neotoma else []
        if found and not dry_run:
            commit_policy(store, [change for _, change in found], "schema repair")
    action = "would repair" if dry_run else "repaired"
    rows = [{"action": action, "subject": grant.holder, "grant_id": grant.grant_id} for grant, _ in found]
    print_listing(rows, ["action", "subject", "grant id"])
    if not rows:
        say("No grant needs repair.")
