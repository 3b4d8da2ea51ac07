"""How `grantgate migrate` shows diffs and steps."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from daemon_runtime.admin.grants.diff import value_text
from daemon_runtime.admin.grants.review import Review
from daemon_runtime.admin.migration.learn import Forecast
from daemon_runtime.admin.migration.plans import Plan
from daemon_runtime.admin.migration.replay import Breakage
from daemon_runtime.admin.migration.steps import Step
from daemon_runtime.base import exact_json
from grantgate.review_output import print_findings
from grantgate.shell import emit, first_few, note, print_table, say, short_time

NOBODY = "(no AGENT_SUB)"


def print_breakages(breakages: Sequence[Breakage]) -> None:
    def row(it: Breakage) -> list[object]:
        why = f"{it.reason}  {it.args_summary}"
        return [it.agent_sub or NOBODY, it.op, it.calls, it.verdict, short_time(it.observed_at), why]

    headings = ["agent", "capability", "calls", "verdict", "last (UTC)", "why, and the last call's arguments"]
    print_table(headings, map(row, breakages))


def print_plan(plan: Plan) -> None:
    modes = plan.from_mode if plan.from_mode == plan.to_mode else f"{plan.from_mode} -> {plan.to_mode}"
    say(f"{plan.agent_sub}: {modes}{'' if plan.move else ', no change'}")
    lines = [*(("-", entry) for entry in plan.removed), *(("+", entry) for entry in plan.added)]
    for sign, entry in sorted(lines, key=lambda line: line[1]["op"]):
        say(f"  {sign} {value_text(entry)}")
    for key, items in plan.appended.items():
        say(f"  + {key} {exact_json.encode(items).decode()}")
    for text in plan.notes:
        say(f"  note: {text}")


def forecast_text(forecast: Forecast | None) -> str:
    if forecast is None:
        return "one run says nothing of how often a new one would be denied; let it run again"
    text = (
        f"{forecast.denied / forecast.runs:.1%} of new runs would meet a denial"
        f" ({forecast.denied:,} of {forecast.runs:,} runs, each judged by what the others teach)"
    )
    return text + (f", from {first_few(list(forecast.causes))}" if forecast.causes else "")


def plan_json(plan: Plan, applied: bool) -> dict[str, Any]:
    fields = asdict(plan)
    changes = fields.pop("move") is not None
    return fields | {"changes": changes, "applied": applied and changes}


def conclude(plans: Sequence[Plan], applied: bool, review: Review) -> None:
    print_findings(review)
    count = sum(plan.move is not None for plan in plans)
    if not count:
        note("There is nothing to change.")
    elif applied:
        note(f"Agents changed: {count}. Let them run, then see `grantgate migrate status`.")
    else:
        note(f"Nothing was changed. Agents that --apply would change: {count}.")


def print_steps(steps: Sequence[Step], otherwise: str) -> None:
    if not steps:
        note(otherwise)
    emit(steps)
    for step in steps:
        if step.agent_sub:
            say(f"{step.agent_sub}: {step.from_mode} -> {step.to_mode}")
        else:
            say(f"The permissive fallback {'is back' if step.undoes else 'has ended'}.")
