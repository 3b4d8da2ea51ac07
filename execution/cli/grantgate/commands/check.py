import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from daemon_runtime.admin.explain import Caller, Explainer, Explanation, parse_call, read_cases
from daemon_runtime.base import exact_json
from daemon_runtime.base.errors import GrantgateError, InputError
from daemon_runtime.policy.calls import Call
from daemon_runtime.policy.marks import parse_marks
from grantgate.progress_bar import showing_progress
from grantgate.shell import PATH, emit, hint, json_option, note, say

_STATUS = {"allow": 0, "deny": 1, "ask": 3}


@click.command()
@click.argument("first", metavar="SUB|FILE", help="An agent, or a file of expected decisions.")
@click.argument(
    "target",
    metavar="[SERVER:TOOL]",
    required=False,
    help="Or builtin:NAME, resource:SERVER:URI or prompt:SERVER:NAME.",
)
@click.argument("arguments", metavar="[ARGS_JSON]", default="{}")
@click.option("--operator", metavar="NAME", help="As this operator, for the ACL.")
@click.option("--grant-id", metavar="ID", help="As if GRANT_ID named this grant.")
@click.option("--mark", "marks", metavar="NAME", multiple=True, help="As if the run had this mark. May be repeated.")
@click.option("--subagent", metavar="TYPE", help="As a call of this type of sub-agent.")
@click.option("--mcp-config", "config", metavar="FILE", type=PATH, help="Ask the server for the tool's schema.")
@json_option
@showing_progress()
def app(
    first: str,
    target: str | None,
    arguments: str,
    operator: str | None,
    grant_id: str | None,
    marks: tuple[str, ...],
    subagent: str | None,
    config: Path | None,
    as_json: bool,
) -> None:
    """Explain what would happen to a call, or test a file of calls. Nothing is run, spent or recorded.

    For one call, exits 0 for allow, 1 for deny and 3 for "would ask". For a file, exits 0 if every call is decided
    as expected, else 1. An error is 2.
    """
    if not f"{operator}{grant_id}".isprintable():
        raise InputError("--operator or --grant-id is not text; type it again")
    named = tuple(sorted(parse_marks("marks", [it.strip() for mark in marks for it in mark.split(",")])))
    if target is None:
        sys.exit(
            _check_file(
                first, {"operator": operator, "grant_id": grant_id, "marks": named, "subagent": subagent}, config
            )
        )
    caller = Caller(first.strip(" "), operator, grant_id, named, subagent)
    call = parse_call(target, _arguments(arguments))
    [found] = _explainer(config, [call]).explain(caller, [call])
    emit([_as_json(found)])
    why = "; ".join(approval.why) if found.decision.asks and (approval := found.decision.approval) else ""
    say(f"{found.verdict}: {why or found.decision.reason} ({found.decision.mode})")
    for text in found.terms:
        hint(f"  {text}")
    for text in found.notes:
        hint(f"note: {text}")
    if found.warning:
        note(f"warning: {found.warning}; see `grantgate grant list`")
    sys.exit(_STATUS[found.verdict])


def _arguments(text: str) -> dict[str, Any]:
    try:
        if isinstance(parsed := exact_json.decode(text), dict):
            return parsed
    except exact_json.DECODE_ERRORS:
        pass
    raise InputError("""the arguments are not a JSON object; write them as '{"amount": 5}'""")


def _explainer(config: Path | None, calls: Iterable[Call]) -> Explainer:
    if config is None:
        return Explainer()
    from daemon_runtime.dispatch.sandbox.listing import confined
    from daemon_runtime.mcp.config import Config
    from daemon_runtime.mcp.list_tools import list_config  # loads the SDK

    wanted, listed = {call.server for call in calls if call.kind == "tool"}, {}
    for name, tools in list_config(Config(config), os.environ, wanted, confined).items():
        if isinstance(tools, GrantgateError):
            raise tools
        listed[name] = tools
    return Explainer(listed=listed)


def _as_json(found: Explanation) -> dict[str, Any]:
    decision = found.decision
    return {
        "verdict": found.verdict,
        "decision": decision.code,
        "reason": decision.reason,
        "mode": decision.mode,
        "grant_id": decision.grant_id,
        "terms": found.terms,
        "notes": [*filter(None, [found.warning]), *found.notes],
    }


def _check_file(path: str, shared: dict[str, Any], config: Path | None) -> int:
    if path != "-" and not os.path.exists(path):
        raise InputError(f"there is no file `{path}`; give a file of calls, or a subject and then SERVER:TOOL")
    cases = read_cases(path, shared)
    failed = 0
    for case, found in zip(cases, _explainer(config, (case.call for case in cases)).run(cases), strict=True):
        failure = case.failure(found)
        failed += failure is not None
        about = {"where": case.where, "name": case.name, "agent": case.caller.subject, "call": case.call.op}
        emit([about | {"expect": case.expect, "passed": not failure, "failure": failure} | _as_json(found)])
        if failure:
            say(f"{case.where}: {case.name or f'{case.caller.subject} {case.call.label}'}: {failure}")
    say(f"{len(cases) - failed} passed, {failed} failed")
    return int(failed > 0)
