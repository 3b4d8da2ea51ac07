"""Picks the command and loads nothing else, so that each starts quickly and the proxy never meets the CLI framework."""

import gc
import io
import os
import re
import sys
from importlib import import_module

from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.base.terminal import printable

# Each is the module of that name in commands/, but for those in _PROGRAMS.
COMMANDS = {
    "Start here": {
        "demo": "Watch a real client and server meet the gate",
        "doctor": "Check this home and its store, and say how to mend what is wrong",
    },
    "Policy": {
        "grant": "Review, apply, export, suspend and revoke grants, and see their history",
        "check": "Explain what would happen to a call, or test a file of calls",
        "acl": "Deny or pre-approve tools by operator and agent",
        "key": "Trust operators' keys; mint and revoke agents' keys",
        "lint": "Check grants against the tools that servers really have",
        "pin": "Record servers' tools, so that a changed one is denied",
        "migrate": "Take agents from permissive to enforced",
    },
    "Running agents": {
        "dispatch": "Run `claude` under a grant",
        "run": "Run any agent program under a grant, in the sandbox",
        "wrap": "Print an MCP config with every server behind a proxy",
        "login": "Sign in to a remote MCP server",
        "proxy": "Enforce a grant in front of one MCP server",
    },
    "Oversight": {
        "audit": "Show, verify and prune the record of calls",
        "consent": "See and answer the prompts of waiting calls",
        "freeze": "Stop all agents, or some, at once and on every host",
        "unfreeze": "Lift a freeze",
        "serve": "Run the web console, the HTTP API and the gateway",
        "operator": "Manage who may use the console and the API",
    },
    "Stores": {
        "sync": "Refresh the policy and ship records, once",
        "schema": "Register or check our entity types; repair Neotoma grants",
        "store": "Set up a store, or copy one into another",
        "home": "Back up this home, restore it, or start afresh what it has lost",
    },
}
# These run once for each server or call, and have a `main(arguments)` of their own.
_PROGRAMS = {"proxy": "mcp_tool_grant_proxy.proxy", "hook": "daemon_runtime.dispatch.hook"}


def _help() -> str:
    lines = [
        "Usage: grantgate COMMAND [ARGS]...",
        "",
        "Decides which tools an AI agent may call, and records every call.",
    ]
    for heading, commands in COMMANDS.items():
        lines += ["", f"{heading}:", *(f"  {name:<10}{summary}" for name, summary in commands.items())]
    return "\n".join([*lines, "", "Run `grantgate COMMAND --help` for more."])


def _run(name: str, arguments: list[str]) -> int:
    if name in _PROGRAMS:
        return int(import_module(_PROGRAMS[name]).main(arguments))
    if name in ("-h", "--help", "help"):
        print(_help())
        return 0
    if name == "--version":
        print(f"grantgate {import_module('importlib.metadata').version('grantgate')}")
        return 0
    names = [command for commands in COMMANDS.values() for command in commands]
    if name not in names:
        hint = import_module("daemon_runtime.base.spelling").suggestion(name, names)
        raise InputError(f"there is no command `{name}`{hint}; see `grantgate --help`")
    if unreadable := next((word for word in arguments if re.search("[\ud800-\udfff]", word)), None):
        raise InputError(f"the argument `{unreadable}` is not UTF-8 text; type it again")
    # Commands build many objects and few cycles, and collecting after every 700 took a third of their time.
    gc.set_threshold(100_000)
    app = import_module(f"grantgate.commands.{name}").app
    if not hasattr(app, "make_context"):  # `dispatch` and `run` read their own arguments.
        app(arguments, prog_name=f"grantgate {name}")
        return 0
    return int(import_module("grantgate.shell").run_command(app, arguments, f"grantgate {name}"))


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    name, *arguments = sys.argv[1:] or ["--help"]
    try:
        try:
            return _run(name, arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except KeyboardInterrupt:
        return 130
    except GrantgateError as error:
        message = str(error)
    except OSError as error:
        message = (
            f"cannot use {error.filename or 'a file'} ({error.strerror}); check its permissions and the free space"
        )
    print(f"grantgate: {printable(message)}", file=sys.stderr)
    return 2
