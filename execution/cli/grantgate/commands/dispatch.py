import json
import signal
import sys
import threading
from typing import Annotated, Any

import msgspec
import typer

from daemon_runtime.dispatch.run import RunResult, run_agent
from daemon_runtime.errors import InputError
from daemon_runtime.terminal import printable
from daemon_runtime.text_files import read_text
from daemon_runtime.timestamps import parse_duration
from grantgate.shell import new_app, note

app = new_app()

_STATUS = {"timeout": 124, "cancelled": 130, "revoked": 3, "ungated": 3}
_DENIALS_SHOWN = 10


@app.command()
def dispatch(
    subject: Annotated[str, typer.Argument(metavar="SUB", help="The agent, as its grant names it.")],
    claude_args: Annotated[list[str] | None, typer.Argument(metavar="[-- CLAUDE_ARGS...]")] = None,
    mcp_config: Annotated[str | None, typer.Option(metavar="FILE", help="The servers; each gets a proxy.")] = None,
    gateway: Annotated[str | None, typer.Option(metavar="URL", help="Take servers and decisions from there.")] = None,
    grant_id: Annotated[str | None, typer.Option(metavar="ID", help="Count only this one of its grants.")] = None,
    claude: Annotated[str | None, typer.Option(metavar="PATH", help="Default: the one on the PATH.")] = None,
    cwd: Annotated[str | None, typer.Option(metavar="FOLDER", help="Where the agent works.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Seconds, or as in 10m.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event, then the result, as JSON lines.")] = False,
) -> None:
    """Run `claude` under a grant, with no tool outside the gate. The prompt comes on standard input.

    Exit status: 0 done, 1 claude or a server failed, 2 nothing was started, 3 stopped by the policy, 124 timed out,
    130 cancelled.
    """
    seconds = None if timeout is None else parse_duration(timeout + "s" if timeout[-1:].isdigit() else timeout)
    if sys.stdin.isatty():
        raise InputError(f"the prompt comes on standard input; try `echo PROMPT | grantgate dispatch {subject} ...`")
    prompt, cancel = read_text("-"), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under `nohup` a hang-up is ignored, and stays so.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: cancel.set())
    result = run_agent(
        subject, prompt, mcp_config=mcp_config, gateway=gateway, grant_id=grant_id, claude=claude, cwd=cwd,
        claude_args=claude_args or (), timeout=seconds, cancel=cancel, on_event=_print_event if as_json else None,
    )  # fmt: skip
    if as_json:
        _print_event({"type": "grantgate_result", "ok": result.ok, **msgspec.structs.asdict(result)})
    else:
        _summarize(result)
    for problem in result.problems:
        note(f"grantgate: {problem}")
    raise typer.Exit(_STATUS.get(result.ending) or result.exit_status or int(not result.ok))


def _print_event(event: dict[str, Any]) -> None:
    print(json.dumps(event), flush=True)


def _summarize(result: RunResult) -> None:
    for line in result.text.splitlines():
        print("\t".join(map(printable, line.split("\t"))))
    for line in result.stderr.splitlines():
        note(line)
    for call in result.denied[:_DENIALS_SHOWN]:
        note(f"denied {call.get('mcp_server')}:{call.get('tool_name')}: {call.get('reason')}")
    cost = "" if result.cost_usd is None else f", ${result.cost_usd:.4f}"
    note(f"{result.run_id} ({result.mode}): {len(result.allowed)} allowed, {len(result.denied)} denied{cost}")
