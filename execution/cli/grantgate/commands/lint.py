import os
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import typer

from daemon_runtime.admin.lint.linter import lint as find_problems
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.mcp.config import Config, Server
from daemon_runtime.sync.refresh import refresh
from grantgate.shell import JsonFlag, new_app, note, print_listing, reading_store

app = new_app()


@app.command()
def lint(
    configs: Annotated[
        list[Path] | None, typer.Option("--mcp-config", metavar="FILE", help="The servers to start. May be repeated.")
    ] = None,
    agents: Annotated[
        list[str] | None, typer.Option("--agent", metavar="SUB", help="Check only this agent. May be repeated.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check grants and ACL rows against the tools that the servers really have.

    Exits 0 if all is well, 1 for a problem, and 2 if a server could not be asked.
    """
    from daemon_runtime.dispatch.sandbox.listing import confined
    from daemon_runtime.mcp.list_tools import list_tools  # loads the SDK

    servers: dict[str, Server] = {}
    read = list(map(Config, configs or ()))
    for config in read:
        for name, server in config.servers.items():
            if servers.setdefault(name, server) != server:
                raise InputError(f"{config.name} has another server called `{name}`; lint it apart, with --agent")
    with reading_store() as store:
        refresh(store)
    others = [it for config in read for it in config.secret_holders()]
    listed = list_tools(servers, os.environ, others=others, confine=confined)
    listed |= {name: fault for config in read for name, fault in config.ungated.items()}
    tools = {name: None if isinstance(found, GrantgateError) else found for name, found in listed.items()}
    problems = find_problems(store.location, tools, agents or ())
    print_listing(problems, ["level", "agent", "target", "problem"], attrgetter("level", "agent", "target", "message"))
    failures = [found for found in listed.values() if isinstance(found, GrantgateError)]
    for failure in failures:
        note(f"grantgate: {failure}")
    errors = sum(problem.level == "error" for problem in problems)
    count = sum(len(found or ()) for found in tools.values())
    note(f"Tools checked against: {count}. Errors: {errors}. Warnings: {len(problems) - errors}.")
    raise typer.Exit(2 if failures else int(bool(errors or (strict and problems))))
