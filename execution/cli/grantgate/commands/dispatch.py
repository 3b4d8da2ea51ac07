"""`grantgate dispatch`. It runs once for each agent, so it loads no command-line framework."""

import argparse
import json
import os
import signal
import sys
import threading
from typing import Any, NoReturn

from msgspec.structs import asdict

from daemon_runtime.base.errors import InputError
from daemon_runtime.base.settings import seconds_setting
from daemon_runtime.base.terminal import printable
from daemon_runtime.base.text_files import read_text
from daemon_runtime.dispatch import fork_server
from daemon_runtime.dispatch.run import RunResult, run_agent
from daemon_runtime.store.protocol import Record

STATUS = {"timeout": 124, "cancelled": 130, "revoked": 3, "ungated": 3, "parked": 4}
_DENIALS_SHOWN = 10


def run_parser(name: str, rest: str, description: str, statuses: str) -> argparse.ArgumentParser:
    """With the options that `run` has too."""
    parser = argparse.ArgumentParser(
        prog=name,
        usage=f"%(prog)s SUB [--mcp-config FILE | --gateway URL] [OPTIONS] {rest}",
        description=description,
        epilog=f"exit status: {statuses} 2 nothing was started, 3 stopped by the gate, 124 timed out, 130 cancelled",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("subject", metavar="SUB", nargs="?", default="", help="the agent, as its grant names it")
    add("--mcp-config", metavar="FILE", help="the servers; each gets a proxy")
    add("--gateway", metavar="URL", help="take the servers and the decisions from there")
    add("--grant-id", metavar="ID", help="count only this one of the agent's grants")
    add("--only", metavar="FILE", help="a second set of capabilities, which this run must satisfy too")
    add("--cwd", metavar="FOLDER", help="where the agent works")
    add("--timeout", metavar="TIME", default="", help="seconds, or as in 10m")
    add("--no-sandbox", action="store_true", help="do not confine an enforced agent; its records say so")
    return parser


def parse_options(parser: argparse.ArgumentParser, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """And the words after `--`. The proxies' code starts loading here."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    timeout = options.timeout.strip()
    options.timeout = seconds_setting({"--timeout": timeout}, "--timeout", 600) if timeout else None
    resumes = getattr(options, "resume", None)
    if not options.subject and not resumes:
        parser.error("the following arguments are required: SUB")
    if options.mcp_config or resumes:
        fork_server.start_by_forking()
    return options, arguments[split + 1 :]


def cancelled_by(*numbers: int) -> threading.Event:
    cancel = threading.Event()
    for number in numbers:
        # Under `nohup` a hang-up is ignored, and stays so.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: cancel.set())
    return cancel


def app(arguments: list[str], prog_name: str) -> None:
    parser = run_parser(
        prog_name,
        "[-- CLAUDE_ARGS...]",
        "Run `claude` under a grant, with no tool outside the gate. The prompt comes on standard input.",
        "0 done, 1 claude or a server failed, 4 parked until a person answers,",
    )
    parser.add_argument("--claude", metavar="PATH", help="default: the one on the PATH")
    parser.add_argument("--json", action="store_true", help="print each event, then the result, as lines of JSON")
    parser.add_argument("--resume", metavar="RUN_ID", help="go on with a parked run; it needs no SUB and no prompt")
    options, claude_args = parse_options(parser, arguments)
    if not options.resume and sys.stdin.isatty():
        raise InputError(f"the prompt comes on standard input; try `echo PROMPT | {prog_name} ...`")
    prompt = "" if options.resume else read_text("-")
    cancel = cancelled_by(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    result = run_agent(
        options.subject, prompt, mcp_config=options.mcp_config, gateway=options.gateway, grant_id=options.grant_id,
        claude=options.claude, claude_args=claude_args, cwd=options.cwd, timeout=options.timeout, cancel=cancel,
        resume=options.resume, only=options.only, no_sandbox=options.no_sandbox,
        on_event=_print_event if options.json else None,
    )  # fmt: skip
    notes = result.stderr.splitlines()
    if options.json:
        _print_event({"type": "grantgate_result", "ok": result.ok, **asdict(result)})
    else:
        _print_text(result.text)
        notes += _summary(result)
    for note in [*notes, *(f"grantgate: {problem}" for problem in (*result.notes, *result.problems))]:
        print(printable(note), file=sys.stderr)
    leave(STATUS.get(result.ending, int(not result.ok)))


def leave(status: int) -> NoReturn:
    """All of the run is closed by now, and unloading Python's modules would take a seventh as long as a short run."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _print_event(event: dict[str, Any]) -> None:
    print(json.dumps(event), flush=True)


def _print_text(text: str) -> None:
    for line in text.removesuffix("\n").split("\n") if text else ():
        print("\t".join(map(printable, line.split("\t"))))
    sys.stdout.flush()


def denial_lines(denied: list[Record]) -> list[str]:
    denials = [(f"{it['mcp_server']}:{it['tool_name']}: ", it["reason"]) for it in denied[:_DENIALS_SHOWN]]
    return [f"denied {label}{reason.removeprefix(label)}" for label, reason in denials]


def _summary(result: RunResult) -> list[str]:
    cost = "" if result.cost_usd is None else f", ${result.cost_usd:.4f}"
    mode = "enforced, no sandbox" if result.mode == "enforced" and not result.sandboxed else result.mode
    return [
        *denial_lines(result.denied),
        f"{result.run_id} ({mode}): {len(result.allowed)} allowed, {len(result.denied)} denied{cost}",
    ]
