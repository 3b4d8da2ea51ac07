import os

import typer

from daemon_runtime.admin.doctor import examine
from daemon_runtime.dispatch.sandbox.bubblewrap import examine_sandbox
from grantgate.shell import JsonFlag, new_app, print_listing

app = new_app()


@app.command()
def doctor(as_json: JsonFlag = False) -> None:
    """Check this home and its store, and say how to mend what is wrong. Exits 1 if any check fails."""
    findings = [*examine(), examine_sandbox(os.environ)]
    print_listing(findings, ["check", "state", "detail"], lambda it: [it.check, it.level, it.detail])
    raise typer.Exit(any(finding.level == "fail" for finding in findings))
