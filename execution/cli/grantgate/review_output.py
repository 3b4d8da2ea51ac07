"""Prints a review of a change of policy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from daemon_runtime.admin.grants.review import Review
from grantgate.shell import first_few, print_table, say

if TYPE_CHECKING:
    from daemon_runtime.admin.migration.replay import Breakage

_NAMED = 10


def print_diff(review: Review) -> None:
    for change in review.changes.values():
        say()
        say(f"{change.action} {change.kind} {change.name}" + (f" ({change.effect})" if change.effect != "none" else ""))
        for line in change.lines:
            say(f"  {line}")
        if change.kind == "role":
            say(f"  reaches {first_few(change.agents, _NAMED) or 'no agent'}")


def print_findings(review: Review) -> None:
    findings = [it for it in review.findings() if it.effect != "narrows"]
    if findings:
        say()
    for it in findings:
        say(f"{it.effect}: {it.text}" + (f"  [{first_few(it.agents, _NAMED)}]" if it.agents else ""))


def print_denied(breakages: Sequence["Breakage"], since: str) -> None:
    say()
    say(
        f"These calls since {since} ran, and would now be denied:"
        if breakages
        else f"No call since {since} would now be denied."
    )
    rows = (
        [it.calls, it.agent_sub, it.op, it.reason if it.verdict == "deny" else f"perhaps: {it.reason}"]
        for it in breakages
    )
    print_table(["calls", "agent", "op", "why"], rows)
