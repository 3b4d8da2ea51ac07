import os
import sys

import click

from daemon_runtime.admin.doctor import examine
from daemon_runtime.dispatch.sandbox.bubblewrap import examine_sandbox
from grantgate.progress_bar import showing_progress
from grantgate.shell import json_option, print_listing


@click.command()
@json_option
@showing_progress()
def app(as_json: bool) -> None:
    """Check this home and its store, and say how to mend what is wrong. Exits 1 if any check fails."""
    findings = [*examine(), examine_sandbox(os.environ)]
    print_listing(findings, ["check", "state", "detail"], lambda it: [it.check, it.level, it.detail])
    sys.exit(any(finding.level == "fail" for finding in findings))
