import os
import sys
from operator import attrgetter
from pathlib import Path

import click

from daemon_runtime.admin.lint.linter import lint as find_problems
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.progress import report_progress
from daemon_runtime.mcp.config import Config, Server
from daemon_runtime.sync.refresh import refresh
from grantgate.progress_bar import showing_progress
from grantgate.shell import PATH, json_option, note, print_listing, reading_store


@click.command()
@click.option(
    "--mcp-config", "configs", metavar="FILE", type=PATH, multiple=True, help="The servers to start. May be repeated."
)
@click.option("--agent", "agents", metavar="SUB", multiple=True, help="Check only this agent. May be repeated.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
@showing_progress()
def app(configs: tuple[Path, ...], agents: tuple[str, ...], strict: bool, as_json: bool) -> None:
    """Check grants and ACL rows against the tools that the servers really have.

    Exits 0 if all is well, 1 for a problem, and 2 if a server could not be asked.
    """
    servers: dict[str, Server] = {}
    read = list(map(Config, configs))
    for config in read:
        for name, server in config.servers.items():
            if servers.setdefault(name, server) != server:
                raise InputError(f"{config.name} has another server called `{name}`; lint it apart, with --agent")
    with reading_store() as store:
        refresh(store)
    listed = {}
    if servers:
        from daemon_runtime.dispatch.sandbox.listing import confined
        from daemon_runtime.mcp.list_tools import list_tools  # loads the SDK

        report_progress("Asking the servers")
        others = [it for config in read for it in config.secret_holders()]
        listed = list_tools(servers, os.environ, others=others, confine=confined)
    listed |= {name: fault for config in read for name, fault in config.ungated.items()}
    tools = {name: None if isinstance(found, GrantgateError) else found for name, found in listed.items()}
    problems = find_problems(store.location, tools, agents)
    print_listing(problems, ["level", "agent", "target", "problem"], attrgetter("level", "agent", "target", "message"))
    failures = [found for found in listed.values() if isinstance(found, GrantgateError)]
    for failure in failures:
        note(f"grantgate: {failure}")
    errors = sum(problem.level == "error" for problem in problems)
    count = sum(len(found or ()) for found in tools.values())
    note(f"Tools checked against: {count}. Errors: {errors}. Warnings: {len(problems) - errors}.")
    sys.exit(2 if failures else int(bool(errors or (strict and problems))))
