import os
from collections.abc import Sequence
from contextlib import closing

import click

from daemon_runtime.admin.operators import Operator, Operators
from daemon_runtime.admin.prompts.upkeep import end_lapsed
from daemon_runtime.home import Home
from daemon_runtime.store.location import locate
from grantgate.shell import Commands, json_option, note, print_listing, reason_option, refuse_inside_agent, say
from mcp_gateway.address import DEFAULT_URL, PUBLIC_URL, origin_of

app = Commands(help="Manage who may use this home's console and HTTP API.")

_operator_name_argument = click.argument("name", help="The OPERATOR_ID under which this person's agents run.")


def _operators() -> closing[Operators]:
    return closing(Operators(Home.from_environment()))


def _print(operators: Sequence[Operator]) -> None:
    print_listing(
        operators,
        ["name", "state", "added", "admin of"],
        lambda it: [it.name, "revoked" if it.revoked_at else "active", it.created_at[:10], " ".join(it.admin_of)],
        if_none="There are no operators. Add one with `grantgate operator add NAME`.",
    )


@app.command()
@_operator_name_argument
@click.option("--admin", is_flag=True, help="An admin of every agent.")
@click.option("--admin-of", metavar="GLOB", multiple=True, help="An admin of the agents that match. May be repeated.")
@click.option("--replace", is_flag=True, help="End this name's token and sessions.")
@reason_option
def add(name: str, admin: bool, admin_of: tuple[str, ...], replace: bool, reason: str) -> None:
    """Add an operator and print the token, once."""
    refuse_inside_agent()
    with _operators() as operators:
        # With both options the narrower one holds: `--admin --admin-of 'team-*'` reads as a limit.
        say(operators.add(name, admin_of or (["*"] if admin else []), replace=replace, reason=reason))
    note("Keep this token now: only its hash is stored.")
    if replace:
        end_lapsed(locate(os.environ))


@app.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the operators and their rights."""
    with _operators() as operators:
        _print(operators.all())


@app.command()
@_operator_name_argument
@reason_option
@json_option
def revoke(name: str, reason: str, as_json: bool) -> None:
    """End an operator's token and sessions, at once."""
    refuse_inside_agent()
    with _operators() as operators:
        _print([operators.revoke(name, reason)])
    end_lapsed(locate(os.environ))


@app.command()
@_operator_name_argument
@click.option(
    "--url",
    envvar=PUBLIC_URL,
    default=DEFAULT_URL,
    show_default=True,
    show_envvar=True,
    help="Where the console is served.",
)
def link(name: str, url: str) -> None:
    """Print a link that signs a browser in, once, within 15 minutes."""
    refuse_inside_agent()
    with _operators() as operators:
        say(operators.link(name, origin_of(url)))
