import os
import sys
from contextlib import ExitStack, closing

import click
from msgspec.structs import asdict

from daemon_runtime.admin.store_copy.copying import Report, StoreCopy
from daemon_runtime.base import environment
from daemon_runtime.base.errors import InputError
from daemon_runtime.home import Home
from daemon_runtime.store.backends import open_location
from daemon_runtime.store.location import location_of
from daemon_runtime.store.schemas import register_schemas
from grantgate.progress_bar import showing_progress
from grantgate.shell import (
    Commands,
    emit,
    hint,
    json_option,
    note,
    print_table,
    refuse_inside_agent,
    say,
    writing_store,
)

app = Commands(help="Set up a store, or copy one into another.")


@app.command()
@click.option(
    "--agent-role",
    metavar="NAME",
    help="PostgreSQL: give this role an agent host's privileges. A new role's URL is printed, once.",
)
def setup(agent_role: str | None) -> None:
    """Prepare the store that the environment names. It only adds, so it is safe to repeat."""
    with writing_store() as store:
        url = store.location.url
        if not store.location.scheme.startswith("postgres"):
            if agent_role is not None:
                raise InputError(f"{url} has no roles; set GRANTGATE_STORE to a postgresql:// URL")
            register_schemas(store)
            note(f"{url} is set up.")
            return
        from daemon_runtime.store.postgres.setup import admit_agent_host
        from daemon_runtime.store.postgres.store import PostgresStore

        assert isinstance(store, PostgresStore)
        store.set_up()
        note(f"{url} is set up.")
        if agent_role is None:
            return
        if agent_url := admit_agent_host(store.connection, agent_role):
            note("Set GRANTGATE_STORE to this on an agent's host. It is not shown again.")
            say(agent_url)
        else:
            note(f"The role {agent_role} has an agent host's privileges, and keeps its password.")


@app.command()
@click.argument("source", help="`embedded`, or a store's URL.")
@click.argument("target", help="The same. It is set up if need be.")
@click.option("--type", "types", metavar="NAME", multiple=True, help="Also copy this entity type; may be repeated.")
@click.option("--overwrite", is_flag=True, help="Replace what was written or changed in the target by others.")
@click.option("--target-token-from", metavar="VARIABLE", help="Holds the target's token, where both are Neotoma.")
@json_option
@showing_progress()
def copy(
    source: str, target: str, types: tuple[str, ...], overwrite: bool, target_token_from: str | None, as_json: bool
) -> None:
    """Copy policy, records and budgets, and check the result. Run it again to resume or catch up.

    The source is kept. Exits 1 if the target then differs from it.
    """
    refuse_inside_agent()
    home, target_environ = Home.from_environment(), dict(os.environ)
    if target_token_from is not None:
        if not os.environ.get(target_token_from):
            raise InputError("the variable named by --target-token-from is not set; set it to the target's token")
        target_environ[environment.NEOTOMA_TOKEN] = os.environ[target_token_from]
    locations = location_of(source.strip(), os.environ, home), location_of(target.strip(), target_environ, home)
    with ExitStack() as stack:
        from_store, to_store = (stack.enter_context(closing(open_location(location))) for location in locations)
        report = StoreCopy(from_store, to_store, overwrites=overwrite).run(types)
    emit([{"ok": not report.differences, **asdict(report)}])
    _print_report(report, locations[1].url)
    sys.exit(bool(report.differences))


def _print_report(report: Report, target: str) -> None:
    tallies = (it for it in report.tallies if it.in_source or it.written)
    print_table(["what", "in source", "written"], ([it.what, it.in_source, it.written] for it in tallies))
    if report.grant_ids:
        say()
        print_table(["old grant id", "new grant id"], report.grant_ids.items())
        hint("Change any GRANT_ID that names an old id.")
    for problem in report.problems:
        hint(problem)
    if report.differences:
        hint(f"{report.differences} of the source's items are missing or different in {target}.")
    else:
        hint(f"{target} holds all that the source does. To use it, set GRANTGATE_STORE and run `grantgate sync`.")
