"""`grantgate run`. Like `dispatch`, it starts once for each agent, and so loads no command-line framework."""

import os
import signal
import sys

from daemon_runtime.base.terminal import printable
from daemon_runtime.dispatch.command import PLACEHOLDER, AgentCommand
from daemon_runtime.dispatch.gated_run import GatedRun
from grantgate.commands.dispatch import STATUS, cancelled_by, denial_lines, leave, parse_options, run_parser


def app(arguments: list[str], prog_name: str) -> None:
    parser = run_parser(
        prog_name,
        "-- COMMAND...",
        "Run any agent program under a grant, in the sandbox. Its gated servers are in the MCP config at"
        f" $GRANTGATE_MCP_CONFIG, which also stands in for {PLACEHOLDER} in the command.",
        "that of the command,",
    )
    options, command = parse_options(parser, arguments)
    cancel = cancelled_by(signal.SIGTERM, signal.SIGHUP)
    with GatedRun(
        options.subject, mcp_config=options.mcp_config, gateway=options.gateway, grant_id=options.grant_id,
        cwd=options.cwd, timeout=options.timeout, no_sandbox=options.no_sandbox, environ=os.environ, only=options.only,
    ) as run:  # fmt: skip
        agent = AgentCommand(run, command)
        for note in _notes(run):
            print(printable(f"grantgate: {note}"), file=sys.stderr)
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH):
            signal.signal(number, lambda received, _: agent.signal(received))
        result = agent.run(options.timeout, cancel)
        notes = [*run.notes(), *filter(None, [result.problem])]
    for line in [*denial_lines(result.denied), *(f"grantgate: {note}" for note in notes)]:
        print(printable(line), file=sys.stderr)
    leave(STATUS.get(result.ending, result.exit_status))


def _notes(run: GatedRun) -> list[str]:
    if not run.policy.enforced:
        return [f"{run.backend.claim.subject} is {run.policy.mode}, so it is not confined; see `grantgate migrate`"]
    if any(isinstance(entry, dict) and entry.keys() - {"op"} for entry in run.policy.builtins):
        return ["the terms of `builtin:` entries do not bind this program's own tools; `files`, `hosts` and `env` do"]
    return []
