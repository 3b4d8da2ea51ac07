import os
from collections.abc import Sequence
from contextlib import closing
from typing import Annotated

import typer

from daemon_runtime.admin.operators import Operator, Operators
from daemon_runtime.admin.prompts.upkeep import end_lapsed
from daemon_runtime.home import Home
from daemon_runtime.store.location import locate
from grantgate.shell import JsonFlag, Reason, new_app, note, print_listing, refuse_inside_agent, say
from mcp_gateway.address import DEFAULT_URL, PUBLIC_URL, origin_of

app = new_app("Manage who may use this home's console and HTTP API.", group=True)

OperatorName = Annotated[
    str, typer.Argument(metavar="NAME", help="The OPERATOR_ID under which this person's agents run.")
]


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
def add(
    name: OperatorName,
    admin: Annotated[bool, typer.Option("--admin", help="An admin of every agent.")] = False,
    admin_of: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="An admin of the agents that match. May be repeated.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="End this name's token and sessions.")] = False,
    reason: Reason = "",
) -> None:
    """Add an operator and print the token, once."""
    refuse_inside_agent()
    with _operators() as operators:
        # With both options the narrower one holds: `--admin --admin-of 'team-*'` reads as a limit.
        say(operators.add(name, admin_of or (["*"] if admin else []), replace=replace, reason=reason))
    note("Keep this token now: only its hash is stored.")
    if replace:
        end_lapsed(locate(os.environ))


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the operators and their rights."""
    with _operators() as operators:
        _print(operators.all())


@app.command()
def revoke(name: OperatorName, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """End an operator's token and sessions, at once."""
    refuse_inside_agent()
    with _operators() as operators:
        _print([operators.revoke(name, reason)])
    end_lapsed(locate(os.environ))


@app.command()
def link(
    name: OperatorName,
    url: Annotated[str, typer.Option(envvar=PUBLIC_URL, help="Where the console is served.")] = DEFAULT_URL,
) -> None:
    """Print a link that signs a browser in, once, within 15 minutes."""
    refuse_inside_agent()
    with _operators() as operators:
        say(operators.link(name, origin_of(url)))
