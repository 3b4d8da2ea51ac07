from typing import Annotated

import typer

from daemon_runtime.errors import InputError
from daemon_runtime.store.schemas import register_schemas
from grantgate.shell import new_app, note, say, writing_store

app = new_app("Set up a store, or copy one into another.", group=True)


@app.callback()
def _group() -> None:
    pass


@app.command()
def setup(
    agent_role: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="PostgreSQL: give this role an agent host's privileges. A new role's URL is printed, once.",
        ),
    ] = None,
) -> None:
    """Prepare the store that the environment names. It only adds, so it is safe to repeat."""
    with writing_store() as store:
        url = store.location.url
        if not store.location.scheme.startswith("postgres"):
            if agent_role is not None:
                raise InputError(f"{url} has no roles; set GRANTGATE_STORE to a postgresql:// URL")
            register_schemas(store)
            note(f"{url} is set up.")
            return
        from daemon_runtime.store.postgres import PostgresStore
        from daemon_runtime.store.postgres.setup import admit_agent_host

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
