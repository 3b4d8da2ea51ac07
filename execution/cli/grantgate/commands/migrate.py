import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from daemon_runtime.admin.migration import learn as learning
from daemon_runtime.admin.migration import rollback as undoing
from daemon_runtime.admin.migration import stages
from daemon_runtime.admin.migration.fleet import Fleet, read_fleet
from daemon_runtime.admin.migration.plans import apply_plans, review_plans
from daemon_runtime.admin.migration.status import RECENT, fleet_status
from daemon_runtime.admin.migration.steps import Step, in_force, read_log
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.progress import tracked
from daemon_runtime.base.timestamps import parse_moment
from daemon_runtime.identity.claim import operator_name
from grantgate.migration_output import (
    NOBODY,
    conclude,
    forecast_text,
    plan_json,
    print_breakages,
    print_plan,
    print_steps,
)
from grantgate.progress_bar import showing_progress
from grantgate.shell import (
    Commands,
    emit,
    first_few,
    hint,
    json_option,
    note,
    print_listing,
    print_table,
    reading_store,
    say,
    short_time,
    writing_store,
)

app = Commands(help="Take agents from permissive, through shadow, to enforced. Start with `status`.")

_subject_argument = click.argument("subject", metavar="[SUB]", required=False, help="The agent's subject.")
_all_option = click.option("--all", "everyone", is_flag=True, help="Every agent that the step applies to.")
_since_option = click.option(
    "--since",
    default=RECENT,
    show_default=True,
    help="Go by the calls from this time on: an age such as 7d, or an ISO date.",
)
_apply_option = click.option("--apply", is_flag=True, help="Make the changes; a permissive agent goes into shadow.")
_tighten_option = click.option("--tighten", is_flag=True, help="Replace wildcards with the tools that are needed.")
_force_option = click.option(
    "--force", is_flag=True, help="Go on in spite of a refusal. The step is recorded as forced."
)


def _moment(since: str) -> str:
    return parse_moment(since, time.time())


def _one_or_all(subject: str | None, everyone: bool) -> str | None:
    if bool(subject and subject.strip()) == everyone:
        raise InputError("say whom this is for; give one subject, or --all")
    return None if everyone else subject


@contextmanager
def _fleet(writing: bool = True) -> Iterator[Fleet]:
    with writing_store() if writing else reading_store() as store, read_fleet(store) as fleet:
        yield fleet


@app.command()
@_subject_argument
@_since_option
@json_option
@showing_progress()
def status(subject: str | None, since: str, as_json: bool) -> None:
    """Show each agent's mode, calls, what would be denied, what it never uses, and its next step."""
    with reading_store() as store:
        agents = fleet_status(store, _moment(since), None if subject is None else [subject.strip()])
    if subject is not None and not agents:
        raise InputError(f"`{subject}` has no grant and no recent call; see `grantgate migrate status`")
    emit(agents)
    print_table(
        ["agent", "mode", "calls", "would deny", "undecided", "next step", "never used"],
        (
            [it.agent_sub or NOBODY, it.mode, it.calls, it.would_deny, it.undecided, it.next_step, first_few(it.unused)]
            for it in agents
        ),
    )
    if subject is None:
        start = "No agent has a grant or a recent call. Start with `grantgate migrate derive FOLDER`."
        hint("Run `grantgate migrate status SUB` for one agent's details and its next command." if agents else start)
        return
    (agent,) = agents
    if agent.breakages:
        say()
        print_breakages(agent.breakages)
    say()
    for op in agent.unused:
        say(f"never used: {op}")
    say(f"next: {agent.advice}")


@app.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, help="Definition files or folders.")
@click.option(
    "--entities", is_flag=True, help="Read the store's agent_definition entities; the default without a PATH."
)
@click.option("--mcp-config", metavar="FILE", help="Start these servers, and look names up among their tools.")
@click.option("--mapping", metavar="FILE", help="JSON or YAML that says what entries mean: NAME: SERVER:TOOL.")
@click.option("--agent", metavar="SUB", help="Whose the files are: needed for settings, which name nobody.")
@click.option("--domain", metavar="SUFFIX", help="Add @SUFFIX to each name without an @.")
@_tighten_option
@_apply_option
@json_option
@showing_progress()
def derive(
    paths: tuple[str, ...],
    entities: bool,
    mcp_config: str | None,
    mapping: str | None,
    agent: str | None,
    domain: str | None,
    tighten: bool,
    apply: bool,
    as_json: bool,
) -> None:
    """Make grants from agent definitions, slash commands and settings. Changes nothing without --apply."""
    from daemon_runtime.admin.migration import definitions  # loads the YAML reader
    from daemon_runtime.admin.migration import derive as deriving

    found = definitions.read_paths(paths)
    names, failures = deriving.tool_names(mcp_config, mapping, os.environ)
    with _fleet(writing=apply) as fleet:
        found += definitions.read_entities(fleet.store) if entities or not paths else []
        results = [*deriving.derive(fleet, found, names, tighten=tighten, agent=agent, domain=domain), *failures]
        plans = [result.plan for result in results if result.plan]
        review = review_plans(fleet, plans)
        if apply:
            apply_plans(fleet, plans, operator_name())
    for result in results:
        plan = plan_json(result.plan, apply) if result.plan else {"agent_sub": None}
        emit([plan | {"sources": result.sources, "unmapped": result.unmapped}])
        if result.plan:
            print_plan(result.plan)
        for problem in result.unmapped:
            say(f"{'  ' if result.plan else ''}! {problem}")
    if not plans:
        causes = (str(problem) for result in results for problem in result.unmapped)
        raise InputError(f"found no agent definition: {next(causes, 'there is none; give its file or folder')}")
    if entries := sum(it.entry is not None for result in results for it in result.unmapped):
        note(f"Entries that were not mapped: {entries}.")
    if sources := sum(result.plan is None for result in results):
        note(f"Files and servers that gave nothing: {sources}.")
    conclude(plans, apply, review)


@app.command()
@_subject_argument
@_all_option
@_since_option
@click.option("--tools-only", is_flag=True, help="Suggest no caps, value lists or rules.")
@_tighten_option
@_apply_option
@json_option
@showing_progress()
def learn(
    subject: str | None, everyone: bool, since: str, tools_only: bool, tighten: bool, apply: bool, as_json: bool
) -> None:
    """Make the smallest grant that covers an agent's recorded calls. Changes nothing without --apply."""
    name = _one_or_all(subject, everyone)
    with _fleet(writing=apply) as fleet:
        traffic = learning.read_traffic(fleet, name and fleet.find(name), _moment(since))
    # Read again, since a long history gives others time to change a grant.
    with _fleet(writing=apply) as fleet:
        results = [
            learning.learn(fleet, *it, tighten=tighten, with_terms=not tools_only)
            for it in tracked(traffic.items(), "Learning")
        ]
        plans = [result.plan for result in results]
        review = review_plans(fleet, plans)
        if apply:
            apply_plans(fleet, plans, operator_name())
    for result in results:
        emit(
            [
                plan_json(result.plan, apply)
                | {key: getattr(result, key) for key in ("capabilities", "evidence", "forecast")}
            ]
        )
        print_plan(result.plan)
        for seen in result.evidence:
            thin = f"; thin evidence: {'; '.join(seen.doubts)}" if seen.doubts else ""
            say(f"  seen: {seen.op}, {seen.calls:,} call{'s' * (seen.calls != 1)}{thin}")
        if result.evidence:
            say(f"  forecast: {forecast_text(result.forecast)}")
    conclude(plans, apply, review)


def _refuse(text: str) -> SystemExit:
    note(f"grantgate: {text}")
    return SystemExit(1)


@app.command()
@_subject_argument
@_all_option
@_since_option
@json_option
@showing_progress()
def shadow(subject: str | None, everyone: bool, since: str, as_json: bool) -> None:
    """Record what the grant would deny, and deny nothing. --all takes every permissive agent."""
    name = _one_or_all(subject, everyone)
    with _fleet() as fleet:
        steps = stages.shadow(fleet, name, _moment(since), operator_name())
    print_steps(steps, f"{name} is in shadow already." if name else "No agent is permissive.")


@app.command()
@_subject_argument
@_all_option
@_since_option
@_force_option
@json_option
@showing_progress()
def enforce(subject: str | None, everyone: bool, since: str, force: bool, as_json: bool) -> None:
    """Replay recent calls against the grant, and enforce it if none would break. Exits 1 if it refuses.

    --all skips agents that have no recent call; name such an agent to enforce it.
    """
    name = _one_or_all(subject, everyone)
    with _fleet() as fleet:
        result = stages.enforce(fleet, name, _moment(since), operator_name(), force=force)
        offline = [
            it.agent_sub for it in result.steps if it.agent_sub and stages.has_offline_shell(fleet, it.agent_sub)
        ]
    tallies = result.tallies.values()
    breakages = [breakage for tally in tallies for breakage in tally.breakages.values()]
    emit(breakages)
    print_breakages(breakages)
    emit([{"agent_sub": agent, "skipped": "no recent call"} for agent in result.idle])
    for agent in result.idle:
        say(f"{agent}: skipped, since no recent call of its own ran")
    if result.idle:
        note("Let the skipped agents run first, or enforce one without evidence: `grantgate migrate enforce SUB`.")
    denied, undecided = sum(it.would_deny for it in tallies), sum(it.undecided for it in tallies)
    if result.breaks and not result.steps:
        raise _refuse(
            f"nothing was enforced, since {denied:,} of the recent calls would be denied and {undecided:,} cannot be"
            " decided from their records; mend the grant, give a later --since, or add --force"
        )
    print_steps(
        result.steps, "No agent was enforced." if result.idle else f"{name or 'Every agent'} is enforced already."
    )
    if result.steps:
        replayed = sum(tally.calls - tally.denied for tally in tallies)
        note(f"Calls replayed: {replayed:,}. `grantgate migrate rollback` undoes this step.")
    if offline:
        note(
            f"The commands of {first_few(offline)} will reach no host, and records do not show whether they need one;"
            " if they do, add it to the grant's `hosts`."
        )
    if asks := sum(tally.would_ask for tally in tallies):
        note(f"Calls that may now wait for a person's consent: {asks:,}.")
    if idle := [agent for agent, tally in result.tallies.items() if agent and not tally.calls]:
        note(f"There was no recent call, and so no evidence, for {first_few(idle)}.")


@app.command()
@_subject_argument
@_all_option
@_force_option
@json_option
@showing_progress()
def rollback(subject: str | None, everyone: bool, force: bool, as_json: bool) -> None:
    """Undo an agent's last step; run it again for the step before.

    --all undoes the last command if that was for the whole fleet, and otherwise each agent's last step.
    """
    name = _one_or_all(subject, everyone)
    with _fleet() as fleet:
        print_steps(undoing.rollback(fleet, name, operator_name(), force=force), "There is no step to undo.")


@app.command()
@_since_option
@_force_option
@json_option
@showing_progress()
def finish(since: str, force: bool, as_json: bool) -> None:
    """End the permissive fallback: from now on an agent without a grant can call nothing. Exits 1 if it refuses."""
    with _fleet() as fleet:
        waiting, steps = stages.finish(fleet, _moment(since), operator_name(), force=force)
    headings = ["still permissive", "last call (UTC)"]
    print_listing(waiting, headings, lambda it: [it.agent_sub or NOBODY, short_time(it.last_call)])
    if waiting and not steps:
        raise _refuse("those listed still depend on the permissive fallback; migrate or suspend them, or add --force")
    print_steps(steps, "The permissive fallback has ended already.")


@app.command()
@_subject_argument
@json_option
@showing_progress()
def log(subject: str | None, as_json: bool) -> None:
    """List the steps that were taken, and by whom."""
    with reading_store() as store:
        logged = read_log(store)
    steps = [step for step, _ in logged if subject in (None, step.agent_sub)]
    authors = {step.step_id: str(author) for step, author in logged}
    if not steps:
        note("No step has been taken.")
    live = {step.step_id for step in in_force(steps)}

    def row(step: Step) -> list[object]:
        remarks = {"forced": step.forced, "undone": not step.undoes and step.step_id not in live}
        remark = ", ".join(word for word, applies in remarks.items() if applies)
        when = short_time(step.taken_at)
        return [when, authors[step.step_id], step.step, step.agent_sub, step.from_mode, step.to_mode, remark]

    print_listing(steps, ["time (UTC)", "by", "step", "agent", "from", "to", "remark"], row)
