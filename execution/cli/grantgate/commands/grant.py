import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from daemon_runtime.admin.grants.declared import read_declared
from daemon_runtime.admin.grants.diff import diff_lines
from daemon_runtime.admin.grants.export import as_yaml, export_policy
from daemon_runtime.admin.grants.plan import ApplyPlan, plan_apply
from daemon_runtime.admin.grants.registry import (
    StoredGrant,
    apply_declared,
    delete_grants,
    find_grants,
    list_grants,
    set_status,
)
from daemon_runtime.admin.grants.review import Review
from daemon_runtime.admin.grants.temporary import allow, end_temporary
from daemon_runtime.admin.history.reading import read_history
from daemon_runtime.admin.usage import usages_of
from daemon_runtime.base import exact_json
from daemon_runtime.base.documents import Document
from daemon_runtime.base.errors import InputError
from daemon_runtime.base.timestamps import parse_duration, parse_moment
from daemon_runtime.gate.agents import default_ended
from daemon_runtime.policy.grant import Status
from daemon_runtime.store.entity_table import EntityTable
from daemon_runtime.store.protocol import Entity
from daemon_runtime.sync.refresh import refresh
from grantgate.commands.freeze import note_freezes
from grantgate.grant_output import HEADINGS, grant_fields, grant_row, print_items
from grantgate.progress_bar import clear_progress, showing_progress
from grantgate.review_output import print_denied, print_diff, print_findings
from grantgate.shell import (
    Commands,
    emit,
    hint,
    json_option,
    note,
    print_listing,
    print_table,
    reading_store,
    reason_option,
    say,
    writing_store,
)

if TYPE_CHECKING:
    from daemon_runtime.admin.migration.replay import Breakage

app = Commands(help="Say what each agent may do. A change binds the agent's very next call.")

_name_argument = click.argument(
    "name", metavar="ID_OR_SUBJECT", help="One grant's id, or a subject for all of its grants."
)


_SHOWN = "grant_id match_sub match_iss match_thumbprint label state status_reason mode expires_at".split()  # noqa: SIM905


class _Widens(Exception):
    def __init__(self, review: Review) -> None:
        self.review = review


def _refuse_widening(plan: ApplyPlan) -> None:
    if (review := Review(plan)).widens:
        raise _Widens(review)


@app.command()
@click.argument(
    "path", metavar="FILE_OR_FOLDER", help="Grants, roles and ACL rows in JSON or YAML. - is standard input."
)
@click.option("--dry-run", is_flag=True, help="Change nothing, and replay recent calls.")
@click.option("--prune", is_flag=True, help="End the grants, roles and rows that it does not name.")
@click.option("--fail-if-wider", is_flag=True, help="If anything widens or may widen, change nothing and exit with 1.")
@click.option("--since", default="7d", show_default=True, help="How far back --dry-run replays.")
@reason_option
@json_option
@showing_progress()
def apply(path: str, dry_run: bool, prune: bool, fail_if_wider: bool, since: str, reason: str, as_json: bool) -> None:
    """Create or update grants, roles and ACL rows, all or none, and print what changes."""
    declared, start = read_declared(path), parse_moment(since, time.time())
    denied: Sequence[Breakage] = ()
    written: dict[str, Entity] = {}
    with reading_store() if dry_run else writing_store() as store:
        if dry_run:
            from daemon_runtime.admin.grants.replaying import newly_denied

            review = Review(plan_apply(store, declared, prune=prune, reason=reason))
            denied = newly_denied(review, start)
        else:
            try:
                check = _refuse_widening if fail_if_wider else lambda plan: None
                plan, written = apply_declared(store, declared, prune=prune, reason=reason, check=check)
                review = Review(plan)
            except _Widens as refusal:
                review = refusal.review
    print_items(review, written, denied, as_json)
    print_diff(review)
    print_findings(review)
    if dry_run and review.changes:
        print_denied(denied, start[:16].replace("T", " ") + " UTC")
    for text in review.plan.notes:
        note(f"warning: {text}")
    note_freezes(store.location)
    if fail_if_wider and review.widens:
        note(f"Nothing was changed, since this {review.effect}. Once it is reviewed, apply it without --fail-if-wider.")
        sys.exit(1)
    if dry_run:
        hint("This was a dry run: nothing was changed.")


@app.command()
@json_option
@showing_progress()
def export(as_json: bool) -> None:
    """Print every role, grant and ACL row as YAML that `grant apply` accepts."""
    with reading_store() as store:
        refresh(store)
    with closing(EntityTable(store.location)) as table, table.database.snapshot():
        items = export_policy(table)
    emit(items)
    if not as_json:
        text = as_yaml(items)
        clear_progress()
        print(text, end="")


@app.command()
@click.argument("name", metavar="[NAME]", required=False, help="An agent, a role, a server, an operator or an id.")
@click.option("--since", help="An age such as 7d, or a date.")
@json_option
@showing_progress()
def history(name: str | None, since: str | None, as_json: bool) -> None:
    """List the changes of policy, oldest first, with who made them and why."""
    start = parse_moment(since, time.time()) if since else ""
    with reading_store() as store:
        entries = [it for it in read_history(store, name) if (it.changed_at or start) >= start]
    emit(it.as_json() | {"diff": diff_lines(it.revision)} for it in entries)
    for it in () if as_json else entries:
        when, by = (it.changed_at or "time unknown")[:19], f"by {it.author}" if it.author else "made in the store"
        say(
            f"{when}  {it.action}  {it.revision.kind} {it.revision.name}  {by}"
            + (f"  ({it.reason})" if it.reason else "")
        )
        for line in diff_lines(it.revision):
            say(f"  {line}")
    if not entries:
        hint(f"No change of `{name}` is recorded." if name else "No change is recorded.")


@app.command("allow")
@_name_argument
@click.argument("op", help="Such as tool:github:merge_pull_request.")
@click.option("--for", "duration", help="How long, such as 30m or 1h.")
@click.option("--rule", "rules", multiple=True, help="For a shell: a rule such as 'git push:*'. May be repeated.")
@click.option("--constraints", help="Its param_constraints, as JSON or YAML.")
@click.option("--end", is_flag=True, help="End it now.")
@reason_option
@json_option
def allow_(
    name: str,
    op: str,
    duration: str | None,
    rules: tuple[str, ...],
    constraints: str | None,
    end: bool,
    reason: str,
    as_json: bool,
) -> None:
    """Allow one more op for a time. It ends by itself, and `grant apply` leaves it."""
    if end == (duration is not None):
        raise InputError("say either how long it lasts, as in --for 1h, or --end")
    terms: dict[str, Any] = {"rules": list(rules)} if rules else {}
    if constraints is not None:
        terms["param_constraints"] = next(iter(Document(constraints, "--constraints").values), None)
    with writing_store() as store:
        if end:
            end_temporary(store, name, op, reason)
            say(f"{name} no longer has {op} for a time.")
            return
        access = allow(store, name, op, parse_duration(duration), reason, terms)
    emit([access])
    say(f"{access.agent_sub} may call {access.op} until {access.expires_at}.")
    for text in access.notes:
        hint(f"note: {text}")


@app.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List every grant, with its state and its agent's mode."""
    with reading_store() as store:
        grants = sorted(list_grants(store), key=lambda stored: stored.grant.holder)
    with closing(EntityTable(store.location)) as table:
        fate = "denied" if default_ended(table) else "permissive"
    if_none = f"There are no grants, so every agent is {fate}. Add one with `grantgate grant apply FILE`."
    print_listing(grants, HEADINGS, grant_row, grant_fields, if_none)
    note_freezes(store.location)


@app.command()
@_name_argument
@json_option
def show(name: str, as_json: bool) -> None:
    """Show a grant in full, with how much of each limit is used."""
    with reading_store() as store:
        grants = find_grants(store, name)
    usages = usages_of(store.location, grants)
    for index, stored in enumerate(grants):
        usage, fields = usages[stored.grant.grant_id], grant_fields(stored)
        emit([fields | {"usage": usage}])
        if index:
            say()
        for key in _SHOWN:
            if fields.get(key):
                say(f"{key + ':':<18}{fields[key]}")
        for key in ("roles", "recipients", "hosts", "env", "files"):
            if key in fields:
                say(f"{key + ':':<18}{exact_json.encode(fields[key]).decode()}")
        for problem in fields["problems"]:
            say(f"{'problem:':<18}{problem}")
        say()
        print_table(["effect", "op", "from", "terms"], _entry_rows(stored))
        if usage:
            say()
            rows = ([it.op, it.limit, "in each run" if it.used is None else f"{it.used:f}"] for it in usage)
            print_table(["capability", "limit", "used"], rows)


def _entry_rows(stored: StoredGrant) -> Iterator[list[object]]:
    roles = (stored.agent.roles[name] for name in stored.grant.roles if name in stored.agent.roles)
    for source, permissions in [(None, stored.grant.permissions), *((role.name, role.permissions) for role in roles)]:
        lasting = [it for it in permissions.temporary if it.expires_at > time.time()]
        for effect, entries in (("allow", permissions.capabilities), ("for now", lasting), ("deny", permissions.deny)):
            for it in entries:
                terms = {key: value for key, value in it.entry.items() if key != "op"}
                yield [effect, it.op, source, exact_json.encode(terms).decode() if terms else None]


def _set(name: str, status: Status, reason: str) -> None:
    with writing_store() as store:
        grants = set_status(store, name, status, reason)
    print_listing(grants, HEADINGS, grant_row, grant_fields)


@app.command()
@_name_argument
@reason_option
@json_option
def suspend(name: str, reason: str, as_json: bool) -> None:
    """Deny all of an agent's calls until it is restored."""
    _set(name, "suspended", reason)


@app.command()
@_name_argument
@reason_option
@json_option
def restore(name: str, reason: str, as_json: bool) -> None:
    """Make a suspended grant active again."""
    _set(name, "active", reason)


@app.command()
@_name_argument
@reason_option
@json_option
def revoke(name: str, reason: str, as_json: bool) -> None:
    """End a grant for good."""
    _set(name, "revoked", reason)


@app.command()
@_name_argument
@reason_option
@json_option
def delete(name: str, reason: str, as_json: bool) -> None:
    """Remove an ended grant, and with it what it still restricts."""
    with writing_store() as store:
        print_listing(delete_grants(store, name, reason), HEADINGS, grant_row, grant_fields)
