from typing import Annotated

import typer

from daemon_runtime import exact_json
from daemon_runtime.errors import InputError
from daemon_runtime.grant_checker import GrantChecker
from daemon_runtime.policy.calls import Call
from grantgate.shell import JsonFlag, new_app, print_json, say

app = new_app()
_STATUS = {"allow": 0, "deny": 1, "ask": 3}


@app.command()
def check(
    subject: Annotated[str, typer.Argument(metavar="SUB")],
    target: Annotated[str, typer.Argument(metavar="SERVER:TOOL")],
    arguments: Annotated[str, typer.Argument(metavar="[ARGS_JSON]")] = "{}",
    as_json: JsonFlag = False,
) -> None:
    """Explain what would happen to a call. Nothing is run, spent or recorded.

    Exits 0 for allow, 1 for deny, 2 for an error and 3 for "would ask".
    """
    server, _, name = target.partition(":")
    if not server or not name:
        raise InputError(f"`{target}` names no tool; write SERVER:TOOL, as in wallet:send")
    try:
        parsed = exact_json.decode(arguments)
    except exact_json.DECODE_ERRORS:
        parsed = None
    if not isinstance(parsed, dict):
        raise InputError("""the arguments are not a JSON object; write them as '{"amount": 5}'""")
    decision = (
        GrantChecker(subject)
        .load()
        .explain(Call(server, name, parsed, kind="builtin" if server == "builtin" else "tool"))
    )
    verdict = "ask" if decision.asks else "allow" if decision.allowed else "deny"
    if as_json:
        print_json(
            [
                {
                    "verdict": verdict,
                    "decision": decision.code,
                    "reason": decision.reason,
                    "mode": decision.mode,
                    "grant_id": decision.grant_id,
                }
            ]
        )
    else:
        say(f"{verdict}: {decision.reason} ({decision.mode})")
    raise typer.Exit(_STATUS[verdict])
